"""The same work in PyTorch, as an oracle and as the peer to beat."""
