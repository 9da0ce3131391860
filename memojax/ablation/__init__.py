"""Knock-outs: what memorized text a model loses without some of its heads."""
