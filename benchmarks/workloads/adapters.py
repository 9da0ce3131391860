"""A LoRA adapter without a checkpoint, and the chats that the GPU benchmark audits with it."""

from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from memojax.model.architecture import Architecture
from memojax.model.decoder import Decoder
from memojax.model.layers import LoRA, dense_layers

RANK = 16


def add_adapter(decoder: Decoder, mesh: Mesh) -> None:
    """Gives every matrix of the blocks random factors or, if it is only a shape, their shapes."""
    rng = np.random.default_rng(0)
    for stack in decoder.blocks:
        for name, dense in dense_layers(stack).items():
            layers, outputs, inputs = dense.kernel.shape
            rank = 3 * RANK if name == "qkv" else RANK  # Queries, keys and values each have factors of their own.
            shapes = (layers, rank, inputs), (layers, outputs, rank)
            if isinstance(dense.kernel.get_value(), jax.Array):
                down, up = (rng.standard_normal(shape, np.float32) * inputs**-0.5 for shape in shapes)
                dense.attach(down, up, mesh)
            else:
                whole = NamedSharding(mesh, P())
                dense.lora = LoRA(*(jax.ShapeDtypeStruct(shape, np.float32, sharding=whole) for shape in shapes))  # type: ignore[arg-type]


def block_flops(architecture: Architecture) -> int:
    """Returns the arithmetic of the blocks' dense products for one token, without an adapter."""
    a = architecture
    attention = 2 * (a.heads + a.num_kv_heads) * a.head_size
    return 2 * a.layers * a.hidden_size * (attention + (2 + a.gated) * a.intermediate_size)


def unembedding_flops(architecture: Architecture) -> int:
    return 2 * architecture.hidden_size * architecture.vocab


class Chats(NamedTuple):
    """Chats of random tokens. Each is the system prompt, a question and an answer, and the answer is scored."""

    records: int
    system: int
    question: int
    answer: int  # at most; the answers have from half as many tokens to this many

    def texts(self, vocab: int) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        system = rng.integers(1, vocab, self.system)
        answers = rng.integers(self.answer // 2, self.answer + 1, self.records)
        return [np.r_[system, rng.integers(1, vocab, self.question + answer)] for answer in answers]

    @property
    def prompt(self) -> int:
        return self.system + self.question

    def flops(self, architecture: Architecture) -> float:
        """Returns the dense products of an average chat, if the system prompt costs nothing."""
        answer = 0.75 * self.answer
        return (self.question + answer) * block_flops(architecture) + answer * unembedding_flops(architecture)
