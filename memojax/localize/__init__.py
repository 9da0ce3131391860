"""Where in the model each class shows."""
