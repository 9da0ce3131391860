"""Timings on a CPU. Each module is a command, and `benchmarks.all` runs those that have a peer."""
