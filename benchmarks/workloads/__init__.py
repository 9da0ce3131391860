"""What the benchmarks run on: texts, the shapes of models, and programs without weights."""
