"""Kernels in their plain form, and as tuned for a kind of device."""
