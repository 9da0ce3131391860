"""The decoder, its weights and greedy decoding."""
