"""All that is done differently on a CPU and on a GPU, and the one function that chooses between the two."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from jax.sharding import Mesh

from memojax import devices
from memojax.kernels import dense, direct, fence, patches, pool, products, rows, spectral
from memojax.kernels.pool import Bias, Keep, Maps
from memojax.kernels.products import FLOAT32, TF32
from memojax.kernels.unembedding import CpuUnembedding, Unembedding

# block(maps, kernel, bias, keep, causal) is pool(dropout(relu(convolve(maps, kernel) + bias))) on square maps.
# With `causal`, the caller promises that the maps are stored attention: float16 numbers, zero above the diagonal.
Block = Callable[[Maps, direct.Kernel, Bias, Keep, bool], Maps]
Product = Callable[[dense.Weights, dense.Inputs], dense.Outputs]


class Kernels(NamedTuple):
    """One way to compute a CNN. All ways give the same result up to rounding."""

    block: Block
    product: Product
    batched: bool = False  # whether a device's taxonomies go through each kernel together, rather than in turn


class Tuning(NamedTuple):
    lanes: int  # how many batches of rows, or waves of taxonomies, run side by side, each in its own thread

    # The language model
    precision: str  # the default of `--precision`
    stacked: bool  # The layers are one array and one loop, so the time to compile does not grow with depth.
    exact_product: products.Product
    fence: fence.Fence
    rough_tries: bool  # whether weights that are rounded to bfloat16 may rule out windows and rivals for float32
    unembedding: Unembedding
    scoring_tokens: int  # in one teacher-forced pass on one device; more would be no faster
    decoding_rows: int  # A decoding step has one token a row, so it needs many rows to pay for reading the weights.
    decoding_tokens: int  # the most that the rows of a decoding batch hold together
    compile_flops: float  # about the arithmetic that it could do in the time that one more program takes to compile
    prefill_rows: int | None  # contexts that are read together before decoding; None means all
    block_scale: int  # how many times more rows than a CPU it is handed between two updates of a progress bar
    feeders: int  # threads that hand it windows to extract; with two, it has work while one sorts out its results

    # The CNNs
    convolutions: Mapping[str, Kernels]  # for training and evaluation, by the name that `--convolution` takes
    convolution: str  # the default among them
    exact: Kernels  # for Delta: float32, and equal patches give equal outputs, so that the pools keep their ties
    many_at_once: bool  # whether a device trains as many taxonomies at once as fit, rather than one
    taxonomy_megabytes: tuple[float, float]  # for training at the paper's window: a fixed part, and one for each layer
    data_share: float  # the share of a device's memory that holds attention

    def kernels(self, convolution: str | None = None) -> Kernels:
        return self.convolutions[convolution or self.convolution]


def _convolutions(precision: str, pool: pool.Pool, product: Product, small_cache: bool) -> dict[str, Kernels]:
    blocks: dict[str, Block] = {
        "patches": partial(patches.block, precision=precision, pool=pool),
        "direct": partial(direct.block, convolve=partial(direct.convolve, precision=precision), pool=pool),
        "spectral": partial(spectral.block, precision=precision, pool=pool, small_cache=small_cache),
    }
    return {name: Kernels(block, product, batched=not small_cache) for name, block in blocks.items()}


# A CPU would copy each layer's weights out of a stack, and it wants activations and logits to stay in its cache.
# Many kernels are too small to keep a CPU's cores busy, so two lanes share them. A CPU also shares its memory
# with other programs, and reads attention from disk faster than it trains on it.
CPU = Tuning(
    lanes=2,
    precision="float32",
    stacked=False,
    exact_product=products.on_a_cpu,
    fence=fence.fenced,
    rough_tries=devices.cpu_has_bfloat16(),
    unembedding=CpuUnembedding(band=1 << 18),
    scoring_tokens=1024,
    decoding_rows=128,
    decoding_tokens=8192,
    compile_flops=1e11,
    prefill_rows=32,
    block_scale=1,
    feeders=1,
    convolutions=_convolutions(FLOAT32, pool.fenced, dense.product_in_short_sums, small_cache=True),
    convolution="spectral",
    exact=Kernels(rows.block, dense.product_in_short_sums),
    many_at_once=False,
    taxonomy_megabytes=(200, 6),
    data_share=0.05,
)

# The paper's authors train with TF32 convolutions, which are PyTorch's default. docs/performance.md has the times of
# the three convolutions, from which the default was chosen.
GPU = Tuning(
    lanes=1,
    precision="mixed",
    stacked=True,
    exact_product=products.in_pieces,
    fence=fence.unfenced,
    rough_tries=False,
    unembedding=Unembedding(band=1 << 26),
    scoring_tokens=8192,
    decoding_rows=256,
    decoding_tokens=32768,
    compile_flops=1e15,
    prefill_rows=None,
    block_scale=16,
    feeders=2,
    convolutions=_convolutions(TF32, pool.plain, partial(dense.product, precision=TF32), small_cache=False),
    convolution="patches",
    exact=Kernels(
        partial(direct.block, convolve=rows.convolve_at_once, pool=pool.plain),
        partial(dense.product, precision=FLOAT32),
    ),
    many_at_once=True,
    taxonomy_megabytes=(70, 2),
    data_share=0.4,
)


def tuning_for(mesh: Mesh | None = None) -> Tuning:
    """Returns the tuning for this job's devices, or for those of a mesh, which may be GPUs that this machine lacks."""
    return CPU if (mesh or devices.mesh()).devices.flat[0].platform == "cpu" else GPU
