"""A loaded model, as users and the study call it: NumPy in, NumPy out, any number of rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Float, Integer
from numpy.typing import ArrayLike

from memojax import devices
from memojax.errors import UserError
from memojax.lm import passes
from memojax.lm.architecture import Architecture
from memojax.lm.checkpoint import Checkpoint
from memojax.lm.decoder import Decoder
from memojax.lm.sizing import Sizing, size_model
from memojax.lm.source import Source, find_model
from memojax.lm.tokenizer import Tokenizer
from memojax.lm.weights import load_decoder
from memojax.shapes import PREFIX, WINDOW, Mask, Suffixes

# The memorization check tries this many suffix tokens first. Few windows get past them.
FIRST_TRY = 3

Pooled = Float[np.ndarray, "window pooling layer query key"]


def default_precision(on_cpu: bool) -> str:
    return "float32" if on_cpu else "mixed"


def default_batch(on_cpu: bool) -> int:
    """Windows in a decoding step."""
    return 128 if on_cpu else 256


def compile_pass(function: Callable[..., Any], decoder: Decoder, mesh: Mesh) -> Any:
    """One of `passes`, with the batch split over the mesh's data axis."""
    specs = jax.tree.map(lambda weight: weight.sharding.spec, decoder)
    data = P(devices.DATA)
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=(specs, data), out_specs=data, check_vma=False))


class LanguageModel:
    def __init__(self, source: Source, decoder: Decoder, mesh: Mesh, precision: str, batch_size: int) -> None:
        self.source, self.decoder, self.mesh, self.precision = source, decoder, mesh, precision
        self.architecture = decoder.architecture
        self._replicas = mesh.shape[devices.DATA]
        # A decoding step has one token a window, so it needs many windows to pay for reading the weights.
        self.decoding_batch = batch_size * self._replicas
        self._program = functools.cache(functools.partial(compile_pass, decoder=decoder, mesh=mesh))

    @property
    def tokenizer(self) -> Tokenizer:
        return self.source.need_tokenizer("read or write text")

    def attention(self, tokens: ArrayLike) -> Float[np.ndarray, "batch layer head query key"]:
        """Every head's attention after the softmax, for sequences of any one length."""
        return self._run(passes.attention, self._checked(tokens), self._replicas)

    def logits(self, tokens: ArrayLike) -> Float[np.ndarray, "batch position vocab"]:
        return self._run(passes.logits, self._checked(tokens), self._replicas)

    def memorized(self, windows: ArrayLike) -> Mask:
        """Whether greedy decoding from each window's prefix gives exactly its suffix."""
        tokens = self._checked(windows, WINDOW)
        alive = np.ones(len(tokens), bool)
        # Few windows get to the second try, so its batches are small, to waste little on padding.
        for end, batch in ((PREFIX + FIRST_TRY, self._batch(4)), (WINDOW, self._batch(16, 8))):
            if alive.any():
                tried = tokens[alive, :end]
                alive[alive] = (self._finite(self._run(passes.predict, tried, batch)) == tried[:, PREFIX:]).all(1)
        return alive

    def greedy(self, prefixes: ArrayLike) -> Suffixes:
        """The 32 tokens that the model writes after each 32-token prefix."""
        return self._finite(self._run(passes.greedy, self._checked(prefixes, PREFIX), self.decoding_batch, keep=0))

    def continuation(self, windows: ArrayLike, likely_memorized: Mask) -> tuple[Suffixes, Pooled]:
        """Each window's greedy suffix, and the pooled attention of its prefix followed by that suffix.

        `likely_memorized` only saves time: one teacher-forced pass settles those windows if it is right.
        """
        tokens = self._checked(windows, WINDOW)
        suffixes = tokens[:, PREFIX:].copy()
        pooled = np.empty((len(tokens), 2, self.architecture.layers, WINDOW, WINDOW), np.float16)
        decode = ~likely_memorized
        if (rows := np.flatnonzero(likely_memorized)).size:
            predicted, pooled[rows] = self._run(passes.teacher_forced, tokens[rows], self._batch(8))
            decode[rows] = (predicted != suffixes[rows]).any(1)
        if decode.any():
            suffixes[decode], pooled[decode] = self._run(passes.greedy, tokens[decode, :PREFIX], self.decoding_batch)
        return self._finite(suffixes), pooled

    def _batch(self, cpu_divisor: int, divisor: int = 1) -> int:
        """For whole passes. On a CPU a thousand tokens are enough, and more cost a page fault for each new page."""
        own = self.decoding_batch // self._replicas // (cpu_divisor if devices.on_cpu() else divisor)
        return max(1, own) * self._replicas

    def _run(self, function: Callable[..., Any], tokens: np.ndarray, batch: int, keep: int | None = None) -> Any:
        """The last batch is padded, so each pass compiles once. `keep` picks one of several outputs."""
        padded = np.pad(tokens, ((0, -len(tokens) % batch), (0, 0)))
        results, waiting = [], None
        for part in np.split(padded, len(padded) // batch):
            # The next batch is queued before the last is fetched, so the device never waits for the host.
            queued = self._program(function)(self.decoder, devices.put(part, self.mesh, P(devices.DATA)))
            if waiting is not None:
                results.append(devices.gather(waiting))
            waiting = queued if keep is None else queued[keep]
        results.append(devices.gather(waiting))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(tokens)], *results)

    def _checked(self, tokens: ArrayLike, length: int | None = None) -> Integer[np.ndarray, "batch position"]:
        array = np.asarray(tokens)
        if array.ndim != 2 or not array.size or array.dtype.kind not in "iu" or length not in (None, array.shape[1]):
            raise UserError(
                f"expected token ids of shape [rows, {length or 'length'}], got {array.dtype} {array.shape}"
            )
        # JAX would clamp a bad id, or fill with NaN.
        if (bad := np.argwhere((array < 0) | (array >= self.architecture.vocab))).size:
            raise UserError(
                f"row {bad[0, 0]} has the token id {array[tuple(bad[0])]}, "
                f"out of the model's range 0 to {self.architecture.vocab - 1}"
            )
        return array.astype(np.int32)

    def _finite(self, chosen: np.ndarray) -> np.ndarray:
        if (chosen == passes.NO_TOKEN).any():
            advice = "try --precision=float32" if self.precision == "mixed" else "its weights may be damaged"
            raise UserError(f"{self.source.name} gives values that are not finite; {advice}")
        return chosen


def sizing_here(architecture: Architecture, precision: str, model_shards: int | None, batch_size: int | None) -> Sizing:
    largest = batch_size or default_batch(devices.on_cpu())
    return size_model(architecture, precision, jax.device_count(), devices.memory(), largest, model_shards)


def load_model(
    model: str | Source, precision: str | None = None, model_shards: int | None = None, batch_size: int | None = None
) -> LanguageModel:
    """Load a Hub id (`id` or `id@revision`) or a folder onto all devices.

    `precision` is "float32" (the default on a CPU) or "mixed" (elsewhere). The other two are chosen to fit memory.
    """
    if precision not in (None, "float32", "mixed"):
        raise UserError(f"precision must be float32 or mixed, not {precision!r}")
    source = model if isinstance(model, Source) else find_model(str(model))
    precision = precision or default_precision(devices.on_cpu())
    sizing = sizing_here(source.architecture, precision, model_shards, batch_size)
    mesh = devices.mesh(sizing.model_shards)
    decoder = load_decoder(source.name, source.architecture, Checkpoint(source.weight_files), precision, mesh)
    return LanguageModel(source, decoder, mesh, precision, sizing.batch)
