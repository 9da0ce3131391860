"""Measures how right the results are, and not how fast."""
