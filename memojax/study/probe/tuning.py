"""How the CNNs are computed on a CPU and on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jax.sharding import Mesh

from memojax import devices
from memojax.kernels.matmul import FLOAT32, TF32
from memojax.study.probe.kernels import dense, direct, patches, pool, rows, spectral
from memojax.study.probe.kernels.pool import Bias, Keep, Kernel, Maps

# block(maps, kernel, bias, keep, causal) is pool(dropout(relu(convolve(maps, kernel) + bias))) on square maps.
# With `causal`, the caller promises that the maps are stored attention: float16 numbers, zero above the diagonal.
ConvBlock = Callable[[Maps, Kernel, Bias, Keep, bool], Maps]


class Kernels(NamedTuple):
    """One way to compute a CNN. All ways give the same result up to rounding."""

    block: ConvBlock
    product: dense.DenseMatmul
    batched: bool = False  # whether a device's taxonomies go through each kernel together, rather than in turn


class CnnTuning(NamedTuple):
    lanes: int  # how many waves of taxonomies run side by side, each in its own thread
    convolutions: dict[str, Kernels]  # for training and evaluation, by the name that `--convolution` takes
    convolution: str  # the default among them
    exact: Kernels  # for Delta: float32, and equal patches give equal outputs, so that the pools keep their ties
    taxonomy_megabytes: tuple[float, float]  # for training at the paper's window: a fixed part, and one for each layer
    data_share: float  # the share of a device's memory that holds attention

    def kernels(self, convolution: str | None = None) -> Kernels:
        """Returns the kernels of that convolution, or of the default one."""
        return self.convolutions[convolution or self.convolution]


def _convolutions(precision: str, pool: pool.Pool, product: dense.DenseMatmul, for_cpu: bool) -> dict[str, Kernels]:
    """Returns the kernels for each value of `--convolution`."""
    blocks: dict[str, ConvBlock] = {
        "patches": partial(patches.block, precision=precision, pool=pool),
        "direct": partial(direct.block, convolve=partial(direct.convolve, precision=precision), pool=pool),
        "spectral": partial(spectral.block, for_cpu=for_cpu),
    }
    return {name: Kernels(block, product, batched=not for_cpu) for name, block in blocks.items()}


# Many kernels are too small to keep a CPU's cores busy, so two lanes share them. A CPU also shares its memory
# with other programs, and reads attention from disk faster than it trains on it.
CPU = CnnTuning(
    lanes=2,
    convolutions=_convolutions(FLOAT32, pool.fenced, dense.product_in_short_sums, for_cpu=True),
    convolution="spectral",
    exact=Kernels(rows.block, dense.product_in_short_sums),
    taxonomy_megabytes=(200, 6),
    data_share=0.05,
)

# The paper's authors train with TF32 convolutions, which are PyTorch's default. docs/performance.md has the times of
# the three convolutions, from which the default was chosen.
GPU = CnnTuning(
    lanes=1,
    convolutions=_convolutions(TF32, pool.plain, partial(dense.product, precision=TF32), for_cpu=False),
    convolution="patches",
    exact=Kernels(
        partial(direct.block, convolve=rows.convolve_at_once, pool=pool.plain),
        partial(dense.product, precision=FLOAT32),
    ),
    taxonomy_megabytes=(70, 2),
    data_share=0.4,
)


def cnn_tuning(mesh: Mesh | None = None) -> CnnTuning:
    """Returns the tuning for this job's devices, or for those of a mesh, which may be GPUs that this machine lacks."""
    return CPU if (mesh or devices.mesh()).devices.flat[0].platform == "cpu" else GPU
