"""Tables of windows: readers, features and the corpus scan."""
