"""Loads a model or an adapter into our decoder, on all devices."""

import dataclasses
from collections.abc import Sequence

import jax

from memojax import devices
from memojax.backends.jax import weights
from memojax.backends.jax.runner import Runner
from memojax.backends.jax.sizing import Sizing, matrix_type, size_study
from memojax.backends.jax.tuning import tuning_for
from memojax.backends.jax.windows import Base, StudyModel
from memojax.errors import UserError
from memojax.model.architecture import Architecture
from memojax.model.checkpoint import Checkpoint
from memojax.model.decoder import Decoder
from memojax.model.merging import Merged
from memojax.model.naming import Tensors
from memojax.model.source import Source, find_model
from memojax.shapes import PAPER, Shape

_ROOM_TO_MERGE = 4  # The memory must hold the weights so many times, since the base stays beside the merged copies.


def sizing_here(
    architecture: Architecture, precision: str, model_shards: int | None, batch_size: int | None, shape: Shape
) -> Sizing:
    """Fits the model to this job's devices, or says why it does not fit."""
    hardware = tuning_for(), jax.device_count(), devices.memory()
    return size_study(architecture, precision, *hardware, batch_size, model_shards, shape)


def load_model(
    model: str | Source,
    precision: str | None = None,
    model_shards: int | None = None,
    batch_size: int | None = None,
    *,
    shape: tuple[int, int] = PAPER,
    bos_ids: Sequence[int] | None = None,
    tokenizer: str | None = None,
    base_model: str | None = None,
    reuse: StudyModel | None = None,
    merge: bool | None = None,
) -> StudyModel:
    """Loads a model or a LoRA adapter, from a Hub id (`id` or `id@revision`) or a folder, onto all devices.

    `precision` is "float32" (the default on a CPU) or "mixed" (elsewhere). `model_shards` and `batch_size` are chosen
    to fit memory. `shape` has the lengths of a window's prefix and suffix. `bos_ids` replaces what the study puts
    before a prefix, which by default are the tokenizer's. `tokenizer` names a folder or Hub id to take that from.

    `base_model` replaces the base that an adapter names. `reuse` is a model that was loaded before. If the two have one
    base, they share its arrays, and if their weights have the same shapes and types, they share compiled programs.
    `merge` says whether an adapter's updates are added to float32 copies of the base's matrices. By default they are
    only where that is faster: in float32, on a CPU with ample memory.
    """
    if precision not in (None, "float32", "mixed"):
        raise UserError(f"precision must be float32 or mixed, not {precision!r}")
    devices.start()
    if isinstance(model, Source):
        source = model
    else:
        source = find_model(str(model), None, tokenizer and str(tokenizer), base_model and str(base_model))
    if base_model and (source is model or source.base is None):
        raise UserError(f"base_model is for the name of an adapter, and {source.name} is a full model or found already")
    _ = source.architecture  # A model that our decoder cannot run is refused before its weights are downloaded.
    precision = precision or tuning_for().precision
    full = source.base or source
    identity = full.stamp, full.architecture  # The stamp is taken now, for a later model to compare its own with.
    if reuse and reuse.base and reuse.base.identity == identity:
        in_base = reuse.base.tensors
    else:
        in_base = Tensors(full.name, full.architecture, Checkpoint(full.weight_files))
    stored = weights.stored_type(in_base)
    tensors = Merged(in_base, source.adapter) if source.base else in_base
    planned = dataclasses.replace(tensors.architecture, weight_type=stored)
    sizing = sizing_here(planned, precision, model_shards, batch_size, Shape(*shape))
    mesh = devices.mesh(sizing.model_shards)
    stacked = tuning_for(mesh).stacked
    placing = matrix_type(stored, precision), mesh
    if reuse and reuse.base and (reuse.base.identity, reuse.base.placing) == (identity, placing):
        arrays = reuse.base.arrays
    else:
        if reuse:  # Its base is of no use here, and the room may be needed.
            reuse.base = None
        arrays = weights.load(in_base, weights.describe(in_base.architecture, stacked), *placing)
    if isinstance(tensors, Merged):
        if merge is None:
            has_room = _ROOM_TO_MERGE * sizing.weight_bytes <= devices.memory()
            merge = precision == "float32" and jax.default_backend() == "cpu" and has_room
        decoder = weights.adapted(arrays, tensors, mesh, merge)
    else:
        decoder = Decoder(tensors.architecture, arrays.__getitem__, stacked)
    runner = Runner(decoder, mesh, devices.memory(), batch_size)
    if reuse:
        runner.share_programs(reuse.runner)
    return StudyModel(source, runner, precision, Shape(*shape), bos_ids, Base(identity, in_base, placing, arrays))
