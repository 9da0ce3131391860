"""Meshes, device memory, and start-up on several hosts.

Every process runs the same host code on the same data and so takes the same decisions. Device work is split over all
processes' devices and gathered back to each. Only process 0, the leader, writes files.
"""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from memojax.errors import UserError, first_line
from memojax.options import cache_folder

DATA, MODEL = "data", "model"


# Without the first flag a GPU may add in another order each time, and a job that was killed would end with another
# result. It also keeps XLA from tuning its own matrix kernels, so the second flag leaves the products to cuBLAS.
GPU_FLAGS = {"--xla_gpu_exclude_nondeterministic_ops": "true", "--xla_gpu_enable_triton_gemm": "false"}


def add_flags(flags: dict[str, str]) -> None:
    """Adds to XLA_FLAGS those of the flags that the user has not set. XLA reads them once, when it starts."""
    given = os.getenv("XLA_FLAGS", "")
    added = [f"{flag}={value}" for flag, value in flags.items() if flag not in given]
    os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()


def has_partners(coordinator: str | None) -> bool:
    """Tells whether this process is one of several in a job.

    Only srun sets this variable. A batch script that calls us without srun is one process, whatever --ntasks.
    """
    return bool(coordinator) or int(os.getenv("SLURM_STEP_NUM_TASKS", 1)) > 1


def start(coordinator: str | None = None, processes: int | None = None, process_index: int | None = None) -> None:
    """Starts the devices, joins the other processes if there are any, and keeps compiled programs between runs."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    gpu_build = any(plugin.name.startswith("xla_cuda") for plugin in metadata.entry_points(group="jax_plugins"))
    if gpu_build:
        add_flags(GPU_FLAGS)
    if not jax.distributed.is_initialized() and has_partners(coordinator):
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow the SIGTERM that stops us.
        # Unless it is told an address, the coordinator listens on every interface.
        jax.distributed.initialize(
            coordinator, processes, process_index, _slurm_device_ids(), coordinator_bind_address=coordinator
        )
    fault = _start_backend(gpu_expected=gpu_build and jax.config.values["jax_platforms"] != "cpu")
    if fault:
        raise UserError(
            f"the GPU could not be started: {fault.rstrip('.')}. The extra `cuda` needs NVIDIA's driver 580 and "
            "compute capability 7.5, and `cuda12` works with older ones. To use the CPU, set JAX_PLATFORMS=cpu"
        )


def _start_backend(gpu_expected: bool) -> str | None:
    """Starts JAX's backend, and returns why there is no GPU where one is expected.

    JAX itself only logs that, and then uses the CPU.
    """
    faults = []

    def keep_fault(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            faults.append(first_line(record.exc_info[1]))
        elif record.levelno >= logging.WARNING:
            faults.append(record.getMessage())
        return not gpu_expected

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(keep_fault)
    try:
        if jax.default_backend() != "cpu" or not gpu_expected:
            return None
        faults.append("JAX's CUDA build is installed, but no NVIDIA GPU is visible")
    except (RuntimeError, AssertionError) as error:  # JAX asserts when none of JAX_PLATFORMS is there.
        faults.append(first_line(error))
    finally:
        logger.removeFilter(keep_fault)
    return faults[0]


def cpu_has_bfloat16() -> bool:
    """Tells whether the processor has instructions that multiply in bfloat16. Only Linux says so."""
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text()


def describe() -> str:
    """Returns the devices in words, such as "8 x NVIDIA H100" or "the CPU"."""
    kind = jax.devices()[0].device_kind.replace("cpu", "CPU")
    text = f"{jax.device_count()} x {kind}"
    if jax.process_count() > 1:
        text += f" in {jax.process_count()} processes"
    return "the CPU" if text == "1 x CPU" else text


@contextlib.contextmanager
def explaining_memory() -> Iterator[None]:
    """Turns a device that runs out of memory into a message."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # A transfer to the device raises ValueError.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            "a device ran out of memory. Finished work is kept; go on with a lower --batch_size or --data_megabytes, "
            f"a higher --model_shards, or a GPU that nothing else uses ({first_line(error):.120})"
        ) from error


def _slurm_device_ids() -> list[int] | None:
    """Returns this process's share of the GPUs that it sees, or None outside Slurm.

    JAX's own rule is one each, which idles seven on a node of eight.
    """
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    layout = os.getenv("SLURM_STEP_TASKS_PER_NODE")  # such as "8(x2),4", for nodes with 8, 8 and 4 tasks
    if not layout or not visible:
        return None
    tasks_by_node = []
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        tasks_by_node += [int(tasks)] * int(repeats or 1)
    tasks_here = tasks_by_node[int(os.environ["SLURM_NODEID"])]
    gpus = list(range(len(visible.split(","))))
    if len(gpus) < max(tasks_here, int(os.getenv("SLURM_GPUS_ON_NODE", 0))):
        return gpus  # Slurm has already bound each task to GPUs of its own.
    share = len(gpus) // tasks_here
    first = share * int(os.environ["SLURM_LOCALID"])
    return gpus[first : first + share]


def mesh(model_shards: int = 1) -> Mesh:
    """Arranges all devices so that `model_shards` neighbours share a model, and such groups split the data."""
    return Mesh(np.array(jax.devices()).reshape(-1, model_shards), (DATA, MODEL))


def memory() -> int:
    """Returns the bytes that one device may use. It is the least over the processes, so that all plan alike."""
    stats = jax.local_devices()[0].memory_stats()
    own = stats["bytes_limit"] if stats else psutil.virtual_memory().total // jax.local_device_count()
    if jax.process_count() == 1:
        return own
    return int(multihost_utils.process_allgather(np.int32(own >> 20)).min()) << 20  # Mebibytes fit in 32 bits.


def put(tree: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    """Gives each of this process's devices its part of arrays that every process holds whole."""
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__), tree)


def gather(tree: Any) -> Any:
    """Returns the whole arrays as NumPy's, in every process."""
    return jax.device_get(tree) if jax.process_count() == 1 else multihost_utils.process_allgather(tree, tiled=True)


def is_leader() -> bool:
    """Tells whether this is process 0, which alone writes files and prints."""
    return jax.process_index() == 0


def on_leader(action: Callable[[], object]) -> None:
    """Runs `action` in the leader while the others wait, so that no process sees files that another doesn't."""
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
