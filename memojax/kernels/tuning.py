"""All that the language model does differently on a CPU and on a GPU."""

from typing import NamedTuple

from jax.sharding import Mesh

from memojax.kernels import products
from memojax.kernels.unembedding import CpuUnembedding, Unembedding


class Tuning(NamedTuple):
    stacked: bool  # The layers are one array and one loop, so the time to compile does not grow with depth.
    exact_product: products.Product
    unembedding: Unembedding
    scoring_tokens: int  # in one teacher-forced pass on one device; more would be no faster
    decoding_rows: int  # A decoding step has one token a row, so it needs many rows to pay for reading the weights.
    decoding_tokens: int  # the most that the rows of a decoding batch hold together
    prefill_rows: int | None  # contexts that are read together before decoding; None means all
    block_scale: int  # how many times more rows than a CPU it is handed between two updates of a progress bar


# A CPU would copy each layer's weights out of a stack, and it wants activations and logits to stay in its cache.
CPU = Tuning(
    stacked=False,
    exact_product=products.widened,
    unembedding=CpuUnembedding(band=1 << 18),
    scoring_tokens=1024,
    decoding_rows=128,
    decoding_tokens=8192,
    prefill_rows=16,
    block_scale=1,
)
GPU = Tuning(
    stacked=True,
    exact_product=products.in_pieces,
    unembedding=Unembedding(band=1 << 26),
    scoring_tokens=8192,
    decoding_rows=256,
    decoding_tokens=32768,
    prefill_rows=None,
    block_scale=16,
)


def tuning_for(mesh: Mesh) -> Tuning:
    """The mesh decides and not the default backend, because programs are also compiled for a GPU that is absent."""
    return CPU if mesh.devices.flat[0].platform == "cpu" else GPU
