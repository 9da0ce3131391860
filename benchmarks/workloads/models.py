"""The shapes of the large models that the GPU check and the GPU benchmark use. No weights are needed."""

import json
import tempfile
from pathlib import Path
from typing import Any

from memojax.model.architecture import Architecture, read_architecture


def _config(kind: str, layers: int, width: int, heads: int, hidden: int, vocab: int, **more: Any) -> dict[str, Any]:
    shape = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    rest = {"intermediate_size": hidden, "vocab_size": vocab, "dtype": "float16", "bos_token_id": 0, "eos_token_id": 0}
    return {"model_type": kind, **shape, **rest, **more}


_CURRENT = {"num_key_value_heads": 8, "dtype": "bfloat16"}
# Each value is a config.json. `more` takes any other key of that file, such as `num_key_value_heads` or `dtype`.
CONFIGS = {
    "Pythia-2.8B": _config("gpt_neox", 32, 2560, 32, 10240, 50304),
    "Pythia-6.9B": _config("gpt_neox", 32, 4096, 32, 16384, 50432),
    "Pythia-12B": _config("gpt_neox", 36, 5120, 40, 20480, 50688),
    "Qwen3-8B": _config("qwen3", 36, 4096, 32, 12288, 151936, head_dim=128, **_CURRENT),
    "Gemma-3-12B": _config("gemma3_text", 48, 3840, 16, 15360, 262208, head_dim=256, sliding_window=1024, **_CURRENT),
}
# The models of the paper's study.
STUDY = ("Pythia-2.8B", "Pythia-6.9B", "Pythia-12B")
# The model whose adapter is audited.
CHAT = "Qwen3-8B"
# These two stand in for all the others where a benchmark runs on a CPU as a test.
TOY = _config("gpt_neox", 2, 64, 4, 256, 512)
TOY_CHAT = _config("qwen3", 2, 64, 4, 128, 512, head_dim=16, num_key_value_heads=2, dtype="bfloat16")


def architecture(config: dict[str, Any]) -> Architecture:
    """Reads the config as memojax reads a checkpoint's."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return read_architecture(Path(folder), config["model_type"])
