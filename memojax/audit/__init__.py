"""The audit: what a model has memorized of a corpus, tested as the model was trained and is used."""
