"""A step of `repair` on an 8B model with an adapter, compiled for a card that this machine need not have."""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.gpu_check.cards import A100, Card, absent_mesh
from benchmarks.workloads import models
from memojax.devices import DATA
from memojax.mending import training
from memojax.mending.lineups import FOR_TRAINING, LONGEST
from memojax.mending.objective import PARTS, Goals
from memojax.mending.step import OPTIMIZER, Batch, State, Stepper
from memojax.mending.trainable import trainable
from memojax.model.decoder import Decoder
from memojax.model.layers import LoRA, dense_layers
from memojax.model.source import find_model

_MODEL = "Qwen3-8B"
_RANK = 16
_WHOLE = P()
_SCORED = 1_000_000  # tokens in an epoch


def _write_empty(path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    """Writes a safetensors file of zeros in bfloat16. It is sparse, and so takes no room on the disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end + 2 * math.prod(shape)]}
        end += 2 * math.prod(shape)
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def _write_adapter(folder: Path) -> Path:
    """Writes the base's matrices, and an adapter on all of them."""
    config = models.CONFIGS[_MODEL]
    width, wide = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    block = {"self_attn.q_proj": (queries, width), "self_attn.o_proj": (width, queries), "mlp.down_proj": (width, wide)}
    block |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, width))
    block |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (wide, width))
    matrices = {f"model.layers.{n}.{name}": block[name] for n in range(config["num_hidden_layers"]) for name in block}
    factors: dict[str, tuple[int, ...]] = {}
    for name, (outputs, inputs) in matrices.items():
        factors |= {f"{name}.lora_A.weight": (_RANK, inputs), f"{name}.lora_B.weight": (outputs, _RANK)}
    (folder / "config.json").write_text(json.dumps(config))
    _write_empty(folder / "model.safetensors", {f"{name}.weight": shape for name, shape in matrices.items()})
    adapter = folder / "adapter"
    adapter.mkdir()
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(folder)}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    _write_empty(adapter / "adapter_model.safetensors", factors)
    return adapter


def step_bytes(card: Card) -> int:
    """Returns the memory of the largest step, with the longest rows, by the compiler's count."""
    mesh = absent_mesh(card, 1)

    def shaped(shape: tuple[int, ...], dtype: Any = np.int32, spec: P = _WHOLE) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    with tempfile.TemporaryDirectory() as folder:
        model = trainable(find_model(str(_write_adapter(Path(folder)))))
    frozen = Decoder(model.architecture, lambda w: shaped(w.shape, "bfloat16" if w.matrix else "float32", w.spec), True)
    for module, dense in dense_layers(frozen.blocks[0]).items():
        layers, outputs, inputs = dense.kernel.shape
        rank = _RANK * (3 if module == "qkv" else 1)
        dense.lora = LoRA(shaped((layers, rank, inputs), "float32"), shaped((layers, outputs, rank), "float32"))
    parameters = {name: shaped(model.checkpoint.tensors[name].shape, "float32") for name in model.names}
    moments = jax.tree.map(lambda one: shaped(one.shape, one.dtype), jax.eval_shape(OPTIMIZER.init, parameters))
    state = State(parameters, moments, *[shaped((_SCORED,), "float32")] * 2)
    links = _SCORED, FOR_TRAINING, PARTS
    goals = Goals(shaped((_SCORED,)), shaped((_SCORED,)), shaped(links), shaped(links, "float32"))
    batch = Batch(*[shaped((training.STEP_TOKENS[1] // LONGEST, LONGEST), spec=P(DATA))] * len(Batch._fields))
    step = training.jitted(Stepper(model, model.specs(frozen), mesh, "mixed"), state, mesh)
    use = step.lower(state, frozen, goals, batch, shaped((), "float32")).compile().memory_analysis()
    return use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes


def check_repair() -> list[str]:
    """Prints the memory of a step, and returns a fault if it does not fit."""
    needed = step_bytes(A100)
    line = f"A step of repair on {_MODEL} with an adapter takes {needed / 1e9:.1f} GB of {A100.memory / 1e9:.1f} GB."
    print(f"\n{line}")
    return [line] if needed > A100.memory else []
