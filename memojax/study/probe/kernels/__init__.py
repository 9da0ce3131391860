"""Ways to compute the CNNs' layers. `probe/tuning` chooses among them for a CPU or a GPU."""
