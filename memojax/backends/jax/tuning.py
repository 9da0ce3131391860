"""All that the language model does differently on a CPU and on a GPU."""

import re
from collections.abc import Callable
from typing import NamedTuple

from jax.sharding import Mesh

from memojax import devices
from memojax.backends.jax.unembedding import CpuUnembedding, Unembedding
from memojax.kernels import fence, matmul
from memojax.model.tree_attention import attend_fused


class Tuning(NamedTuple):
    lanes: int  # how many batches of rows run side by side, each in its own thread
    precision: str  # the default of `--precision`
    stacked: bool  # The layers are one array and one loop, so the time to compile does not grow with depth.
    exact_matmul: matmul.Matmul
    fence: fence.Fence
    fast_bfloat16: bool  # whether a copy of float32 weights in bfloat16 is fast enough to serve as a cheap pass
    unembedding: Unembedding
    scoring_tokens: int  # in one teacher-forced pass on one device; more would be no faster
    tree_slots: int  # in a row of prefix trees, as a rule
    attention_block: int  # the queries of such a row that attend together
    fused_attention: Callable | None  # a kernel that takes the place of those blocks in a pass in 16 bits
    rough_flops: float  # Scoring that takes so much arithmetic pays for the programs and the checks of such a pass.
    decoding_rows: int  # A decoding step has one token a row, so it needs many rows to pay for reading the weights.
    decoding_tokens: int  # the most that the rows of a decoding batch hold together
    compile_flops: float  # about the arithmetic that it could do in the time that one more program takes to compile
    prefill_rows: int | None  # contexts that are read together before decoding; None means all
    block_scale: int  # how many times more rows than a CPU it is handed between two updates of a progress bar
    feeders: int  # threads that hand it windows to extract; with two, it has work while one sorts out its results


# A CPU would copy each layer's weights out of a stack, and it wants activations and logits to stay in its cache.
# Many kernels are too small to keep a CPU's cores busy, so two lanes share them.
CPU = Tuning(
    lanes=2,
    precision="float32",
    stacked=False,
    exact_matmul=matmul.on_a_cpu,
    fence=fence.fenced,
    fast_bfloat16=devices.cpu_has_bfloat16(),
    unembedding=CpuUnembedding(band=1 << 18, unbanded_rows=1536),
    scoring_tokens=1024,
    tree_slots=1024,
    attention_block=128,
    fused_attention=None,
    rough_flops=5e12,
    decoding_rows=128,
    decoding_tokens=8192,
    compile_flops=1e11,
    prefill_rows=32,
    block_scale=1,
    feeders=1,
)

GPU = Tuning(
    lanes=1,
    precision="mixed",
    stacked=True,
    exact_matmul=matmul.in_pieces,
    fence=fence.unfenced,
    fast_bfloat16=False,
    unembedding=Unembedding(band=1 << 26),
    scoring_tokens=8192,
    tree_slots=2048,
    attention_block=512,
    fused_attention=attend_fused,
    rough_flops=3e15,
    decoding_rows=256,
    decoding_tokens=32768,
    compile_flops=1e15,
    prefill_rows=None,
    block_scale=16,
    feeders=2,
)


def tuning_for(mesh: Mesh | None = None) -> Tuning:
    """Returns the tuning for this job's devices, or for those of a mesh, which may be GPUs that this machine lacks."""
    device = (mesh or devices.mesh()).devices.flat[0]
    if device.platform == "cpu":
        return CPU
    # cuDNN fuses attention on NVIDIA's cards from the A100 on.
    has_kernel = re.fullmatch(r"([89]|1\d)\.\d", str(getattr(device, "compute_capability", "")))
    return GPU if has_kernel else GPU._replace(fused_attention=None)
