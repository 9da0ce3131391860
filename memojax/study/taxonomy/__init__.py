"""Nodes, taxonomies and the choice of windows for their classes."""
