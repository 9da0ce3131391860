"""Runs our own decoder: batching, compiled passes, and cheap passes that rule out what exact ones need not decide."""
