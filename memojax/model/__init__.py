"""The language model: its families, its weights and tokenizer, and the compiled passes that run it."""
