"""Delta, which shows where in the model attention speaks for each class."""
