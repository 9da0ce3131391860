"""The benchmark for a machine that has a GPU: python -m benchmarks.gpu"""
