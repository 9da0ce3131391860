"""memojax beside plain PyTorch, in one run on the same cores. docs/performance.md has the results."""

import os

# On a GPU, JAX would otherwise leave PyTorch too little memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TQDM_DISABLE", "1")
