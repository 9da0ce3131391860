"""Compiles the programs for a GPU that is absent, and checks their kernels and memory."""
