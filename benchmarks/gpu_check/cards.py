"""Two NVIDIA cards: their peak rates, and meshes of them that XLA can compile for on a machine that has none."""

import functools
from typing import NamedTuple

import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from benchmarks.gpu_check.hlo import FLOAT32, HALF, TF32
from memojax.devices import DATA, MODEL


class Card(NamedTuple):
    name: str
    capability: int
    cores: int
    units_per_core: int
    gigahertz: float
    shared_kibibytes: int  # on each core
    cache_mebibytes: int
    bandwidth: float  # bytes a second
    half_rate: float  # FLOP/s of the tensor cores in 16 bits, without sparsity
    bytes: int = 85_100_068_864

    @property
    def rates(self) -> dict[str, float]:
        """Returns the peak FLOP/s of each unit that multiplies."""
        plain = 2e9 * self.cores * self.units_per_core * self.gigahertz
        return {HALF: self.half_rate, TF32: self.half_rate / 2, FLOAT32: plain}

    @property
    def memory(self) -> int:
        """JAX takes three quarters of a card unless it is told otherwise."""
        return int(0.75 * self.bytes)


# Both are the SXM models with 80 GB.
A100 = Card("A100", 8, 108, 64, 1.41, 164, 40, 2.039e12, 312e12)
H100 = Card("H100", 9, 132, 128, 1.98, 228, 50, 3.352e12, 989e12)
CARDS = {card.name: card for card in (A100, H100)}


def _target(card: Card) -> str:
    """Returns the card as the text form of XLA's GpuTargetConfigProto."""
    extension = " feature_extension: ACCELERATED_FEATURES" if card.capability >= 9 else ""
    fields = {
        "cuda_compute_capability": f"{{ major: {card.capability}{extension} }}",
        "core_count": card.cores,
        "fpus_per_core": card.units_per_core,
        "clock_rate_ghz": card.gigahertz,
        "device_memory_size": card.bytes,
        "memory_bandwidth": int(card.bandwidth),
        "l2_cache_size": card.cache_mebibytes << 20,
        "shared_memory_per_core": card.shared_kibibytes << 10,
        "shared_memory_per_block_optin": (card.shared_kibibytes - 1) << 10,
        "shared_memory_per_block": 48 << 10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1 << 10,
        "threads_per_core_limit": 1 << 11,
        **{f"registers_per_{scope}_limit": 1 << 16 for scope in ("block", "core")},
        **{f"block_dim_limit_{axis}": (1 << bits) - 1 for axis, bits in zip("xyz", (31, 16, 16), strict=True)},
    }
    device = " ".join(f"{key}: {value}" for key, value in fields.items())
    names = f'platform_name: "CUDA" device_description_str: "{card.name}"'
    return f"{names} dnn_version_info {{ major: 9 minor: 12 }} gpu_device_info {{ {device} }}"


@functools.cache
def absent_mesh(card: Card, count: int, model_shards: int = 1) -> Mesh:
    """Programs can be compiled for this mesh, but not run on it. JAX's CUDA plugin must be importable."""
    found = topologies.get_topology_desc(platform="cuda", target_config=_target(card), topology=f"1x1x{count}")
    return Mesh(np.array(found.devices).reshape(-1, model_shards), (DATA, MODEL))
