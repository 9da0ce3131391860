"""The families of models that the decoder runs. Each has a file here, which is named for its `model_type`.

Such a file has a function `architecture`, which reads transformers' config, and a `LAYOUT`, which names the tensors. A
family whose tensors are named like another's has no layout, and gives the other's name as `Architecture.family`.
`gemma3` and `mistral3` have a vision tower, which text never passes through, beside a text model of another type.
"""

import importlib
from types import ModuleType

MODEL_TYPES = (
    "gpt_neox",
    "gpt2",
    "llama",
    "mistral",
    "ministral",
    "ministral3",
    "mistral3",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "olmo2",
    "olmo3",
    "granite",
    "smollm3",
    "phi3",
    "gpt_neo",
)
_FILES = {"gemma3_text": "gemma3", "ministral": "mistral"}


def find(model_type: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_FILES.get(model_type, model_type)}")
