"""Induction heads: their scores, their likeness to CMR, and what they do for in-context learning."""
