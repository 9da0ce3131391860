"""What a model has memorized of a corpus, as rates and passages."""
