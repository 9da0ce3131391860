"""What `memojax.load_model` returns: a language model together with the study's policy."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from memojax import devices
from memojax.errors import UserError
from memojax.kernels.tuning import tuning_for
from memojax.memorization import programs
from memojax.memorization import windows as definition
from memojax.memorization.policy import Policy
from memojax.model import weights
from memojax.model.architecture import Architecture
from memojax.model.checkpoint import Checkpoint
from memojax.model.decoder import Knockout
from memojax.model.merging import Merged
from memojax.model.model import LanguageModel
from memojax.model.naming import Tensors
from memojax.model.runner import Runner
from memojax.model.sizing import Sizing, matrix_type
from memojax.model.source import Source, find_model
from memojax.shapes import PAPER, Mask, Shape


class StudyModel(LanguageModel):
    def __init__(
        self,
        source: Source,
        runner: Runner,
        precision: str,
        shape: Shape,
        lead: Sequence[int] | None = None,
        tensors: Tensors | None = None,
    ) -> None:
        super().__init__(source, runner, precision)
        self.shape, self._lead = shape, lead
        self._tensors = tensors  # the checkpoint's, or for an adapter its base's

    def unload(self, keep_base: bool = True) -> None:
        """Frees the devices for the next model. After this, the model serves only as `load_model`'s `reuse`.

        With `keep_base`, a full model's weights move to the host, where an adapter's base already is.
        """
        if keep_base:
            self._held_tensors()
        else:
            self._tensors = None
        for weight in jax.tree.leaves(self.decoder):
            weight.delete()
        self._rough = self._screen = None

    def _held_tensors(self) -> Tensors | None:
        if self._tensors and not self._tensors.holding:
            weights.fetch_back(self.decoder, self._tensors)
            self._tensors.holding = True
        return self._tensors

    @functools.cached_property
    def policy(self) -> Policy:
        lead = self.source.lead if self._lead is None else self._lead
        return Policy(self.shape, tuple(lead), self.architecture.end_of_text)

    def memorized(self, windows: ArrayLike) -> Mask:
        """Returns whether greedy decoding from each window's prefix gives exactly its suffix."""
        return definition.memorized(self, self.policy, self.matrix(windows, self.shape.length))

    def greedy(self, prefixes: ArrayLike) -> Int[np.ndarray, "window step"]:
        """Returns the suffix that the model writes after each prefix. `generate` takes prefixes of unequal length."""
        return definition.greedy_suffixes(self, self.policy, self.matrix(prefixes))

    def losses(
        self,
        tokens: ArrayLike,
        targets: Iterable[int] | None = None,
        knock_out: ArrayLike | None = None,
        keep_bias: bool = False,
    ) -> tuple[Float[np.ndarray, "batch target"], Bool[np.ndarray, "batch target"]]:
        """Returns the loss in nats of the tokens at `targets`, and whether each is the greedy one.

        The default targets are all tokens but the first. Nothing is put before the tokens. The heads in `knock_out`, a
        mask [layer, head], give zero or, with `keep_bias`, the constant part of their values.
        """
        ids, shape = self.matrix(tokens), (self.architecture.layers, self.architecture.heads)
        places = np.array(list(range(1, ids.shape[1]) if targets is None else targets), int)
        heads = np.zeros(shape, bool) if knock_out is None else np.asarray(knock_out)
        if heads.shape != shape or heads.dtype != bool:
            raise UserError(f"knock_out must be a mask of booleans of shape {shape}, not {heads.dtype} {heads.shape}")
        if not places.size or places.min() < 1 or places.max() >= ids.shape[1]:
            raise UserError(f"targets must be positions from 1 to {ids.shape[1] - 1}")
        knockout, barred = Knockout(heads, np.array(keep_bias)), self.architecture.end_of_text
        scores = self.score_at(ids[:, : places.max() + 1], places, barred=barred, losses=True, knockout=knockout)
        self.require_finite(np.isfinite(scores.losses).all())
        return scores.losses, scores.margins > 0


def sizing_here(
    architecture: Architecture,
    precision: str,
    model_shards: int | None,
    batch_size: int | None,
    shape: Shape,
) -> Sizing:
    """Fits the model to this job's devices, or says why it does not fit."""
    hardware = tuning_for(), jax.device_count(), devices.memory()
    return programs.size_study(architecture, precision, *hardware, batch_size, model_shards, shape)


def load_model(
    model: str | Source,
    precision: str | None = None,
    model_shards: int | None = None,
    batch_size: int | None = None,
    *,
    shape: tuple[int, int] = PAPER,
    lead: Sequence[int] | None = None,
    tokenizer: str | None = None,
    base_model: str | None = None,
    reuse: StudyModel | None = None,
) -> StudyModel:
    """Loads a model or a LoRA adapter, from a Hub id (`id` or `id@revision`) or a folder, onto all devices.

    `precision` is "float32" (the default on a CPU) or "mixed" (elsewhere). `model_shards` and `batch_size` are chosen
    to fit memory. `shape` has the lengths of a window's prefix and suffix. `lead` replaces the ids that the study puts
    before a prefix, which by default are the tokenizer's. `tokenizer` names a folder or Hub id to take that from.

    `base_model` replaces the base that an adapter names. `reuse` is a model that was loaded before. If the two have one
    base, that is not read again, and if their weights have the same shapes and types, they share compiled programs.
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
    precision, full = precision or tuning_for().precision, source.base or source
    base = _base_tensors(full, reuse)
    stored = weights.stored_type(base)
    tensors: Tensors | Merged = base
    if source.base:
        base.holding = True
        tensors, stored = Merged(base, source.adapter), "float32"
    planned = dataclasses.replace(tensors.architecture, weight_type=stored)
    mesh = devices.mesh(sizing_here(planned, precision, model_shards, batch_size, Shape(*shape)).model_shards)
    decoder = weights.load_decoder(tensors, matrix_type(stored, precision), mesh)
    runner = Runner(decoder, mesh, devices.memory(), batch_size)
    if reuse:
        runner.share_programs(reuse.runner)
    return StudyModel(source, runner, precision, Shape(*shape), lead, base)


def _base_tensors(full: Source, reuse: StudyModel | None) -> Tensors:
    stamp = full.stamp  # It is taken before the weights are read, for a later model to compare its own with.
    if reuse and reuse._tensors:
        other = reuse.source.base or reuse.source
        if (other.stamp, other.architecture) == (stamp, full.architecture) and (held := reuse._held_tensors()):
            return held
    return Tensors(full.name, full.architecture, Checkpoint(full.weight_files))


def random_model(
    architecture: Architecture, precision: str, model_shards: int | None = None, batch_size: int | None = None
) -> StudyModel:
    """Makes a model of any size for benchmarks. Its weights are drawn on the devices, and it has no tokenizer."""
    mesh = devices.mesh(sizing_here(architecture, precision, model_shards, batch_size, PAPER).model_shards)
    decoder = weights.random_decoder(architecture, matrix_type(architecture.weight_type, precision), mesh)
    source = Source("a random model", Path(os.devnull))
    return StudyModel(source, Runner(decoder, mesh, devices.memory(), batch_size), precision, PAPER, lead=())
