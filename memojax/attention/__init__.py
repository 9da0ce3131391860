"""Extraction of pooled attention, and the store that keeps it."""
