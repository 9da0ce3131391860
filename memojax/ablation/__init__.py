"""Knock-outs: what memorized windows lose when heads or layers are switched off."""
