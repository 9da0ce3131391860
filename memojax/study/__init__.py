"""The study of "Guess or Recall?": CNNs on attention rank taxonomies of memorization, and localize each class."""
