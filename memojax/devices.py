"""Meshes, device memory, and start-up on several hosts.

Every process runs the same host code on the same data and so takes the same decisions. Device work is split over all
processes' devices and gathered back to each. Only process 0, the leader, writes files.
"""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from memojax.config import cache_folder
from memojax.errors import UserError

DATA, MODEL = "data", "model"


def start(coordinator: str | None, processes: int | None, process_index: int | None) -> None:
    """Join the other processes, if there are any, and keep compiled programs between runs."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    # Only srun sets SLURM_STEP_NUM_TASKS. A batch script that calls us without it is one process, whatever --ntasks.
    if jax.distributed.is_initialized() or not (coordinator or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1):
        return
    # Unless it is told an address, the coordinator listens on every interface.
    jax.distributed.initialize(
        coordinator, processes, process_index, _slurm_device_ids(), coordinator_bind_address=coordinator
    )


def _slurm_device_ids() -> list[int] | None:
    """This process's share of the GPUs it can see. JAX's own rule is one each, which idles seven on a node of eight."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if "SLURM_STEP_TASKS_PER_NODE" not in os.environ or not visible:
        return None
    tasks_by_node = []
    for entry in os.environ["SLURM_STEP_TASKS_PER_NODE"].split(","):  # such as "8(x2),4"
        tasks, _, repeats = entry.rstrip(")").partition("(x")
        tasks_by_node += [int(tasks)] * int(repeats or 1)
    neighbours = tasks_by_node[int(os.environ["SLURM_NODEID"])]
    count = len(visible.split(","))
    if count < int(os.environ.get("SLURM_GPUS_ON_NODE", count)) or count < neighbours:
        return list(range(count))  # Slurm has already bound each task to GPUs of its own.
    share, rank = count // neighbours, int(os.environ["SLURM_LOCALID"])
    return list(range(rank * share, (rank + 1) * share))


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def mesh(model_shards: int = 1) -> Mesh:
    """All devices: `model_shards` neighbours share a model, and such groups split the data."""
    return Mesh(np.array(jax.devices()).reshape(-1, model_shards), (DATA, MODEL))


def memory() -> int:
    """Bytes that one device may use; the least over the processes, so that all plan alike."""
    stats = jax.local_devices()[0].memory_stats()
    own = stats["bytes_limit"] if stats else psutil.virtual_memory().total // jax.local_device_count()
    if jax.process_count() == 1:
        return own
    return int(multihost_utils.process_allgather(np.int32(own >> 20)).min()) << 20


def put(tree: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    """Give each of this process's devices its part of arrays that every process holds whole."""
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__), tree)


def gather(tree: Any) -> Any:
    """Whole NumPy arrays, in every process."""
    return jax.device_get(tree) if jax.process_count() == 1 else multihost_utils.process_allgather(tree, tiled=True)


def is_leader() -> bool:
    return jax.process_index() == 0


def on_leader(action: Callable[[], object]) -> None:
    """Run `action` in the leader while the others wait, so that no process sees files that another doesn't."""
    if jax.process_count() == 1:
        action()
        return
    multihost_utils.sync_global_devices("before the leader acts")
    done = False
    try:
        if is_leader():
            action()
        done = True
    finally:
        all_done = multihost_utils.process_allgather(np.int32(done)).all()
    if not all_done:
        raise UserError("process 0 stopped; its log says why")
