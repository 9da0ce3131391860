"""A loaded model, as users and the study call it: NumPy in, NumPy out, any number of rows."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Bool, Float, Integer
from numpy.typing import ArrayLike

from memojax import devices
from memojax.errors import UserError
from memojax.lm import passes
from memojax.lm.architecture import Architecture
from memojax.lm.checkpoint import Checkpoint
from memojax.lm.decoder import Decoder, Knockout
from memojax.lm.sizing import Sizing, size_model
from memojax.lm.source import Source, find_model
from memojax.lm.tokenizer import Tokenizer
from memojax.lm.unembed import NOT_FINITE
from memojax.lm.weights import load_decoder
from memojax.shapes import PREFIX, WINDOW, Mask, Suffixes

# The memorization check tries this many suffix tokens first, against this many rivals. Few windows get past them.
FIRST_TRY, RIVALS = 5, 2048
# Tokens in a pass on a CPU. More gain nothing, and cost a page fault for each new page.
_CPU_TOKENS = 1024
_STRAYS = 4

Pooled = Float[np.ndarray, "window pooling layer query key"]


def default_precision(on_cpu: bool) -> str:
    return "float32" if on_cpu else "mixed"


def default_batch(on_cpu: bool) -> int:
    """Windows in a decoding step."""
    return 128 if on_cpu else 256


def compile_pass(function: Callable[..., Any], decoder: Decoder, mesh: Mesh, **constants: Any) -> Any:
    """One of `passes`, with the batch split over the mesh's data axis. Every device gets its further arguments."""
    specs, data = jax.tree.map(lambda weight: weight.sharding.spec, decoder), P(devices.DATA)

    def program(decoder: Decoder, tokens: Any, *whole: Any) -> Any:
        bound, inputs = functools.partial(function, **constants), (specs, data, *[P()] * len(whole))
        return jax.shard_map(bound, mesh=mesh, in_specs=inputs, out_specs=data, check_vma=False)(
            decoder, tokens, *whole
        )

    program.__name__ = function.__name__
    return jax.jit(program)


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

    def scores(self, tokens: ArrayLike) -> Float[np.ndarray, "batch layer head query key"]:
        """What goes into the softmax, without the causal mask."""
        return self._run(passes.scores, self._checked(tokens), self._replicas)

    def losses(
        self,
        tokens: ArrayLike,
        targets: Iterable[int] | None = None,
        knock_out: ArrayLike | None = None,
        keep_bias: bool = False,
    ) -> tuple[Float[np.ndarray, "batch target"], Bool[np.ndarray, "batch target"]]:
        """The loss in nats of the tokens at `targets` (default: all but the first), and whether each is the greedy one.

        The heads in `knock_out`, a mask [layer, head], give zero or, with `keep_bias`, their values' constant part.
        """
        tokens, shape = self._checked(tokens), (self.architecture.layers, self.architecture.heads)
        places = tuple(map(int, range(1, tokens.shape[1]) if targets is None else targets))
        heads = np.zeros(shape, bool) if knock_out is None else np.asarray(knock_out)
        if heads.shape != shape or heads.dtype != bool:
            raise UserError(f"knock_out must be a mask of booleans of shape {shape}, not {heads.dtype} {heads.shape}")
        if not places or min(places) < 1 or max(places) >= tokens.shape[1]:
            raise UserError(f"targets must be positions from 1 to {tokens.shape[1] - 1}")
        knockout = devices.put(Knockout(heads, np.array(keep_bias)), self.mesh, P())
        loss, greedy = self._run(passes.losses, tokens, self._batch(max(places)), knockout, targets=places)
        self._require(np.isfinite(loss).all())
        return loss, greedy

    def logits(self, tokens: ArrayLike) -> Float[np.ndarray, "batch position vocab"]:
        return self._run(passes.logits, self._checked(tokens), self._replicas)

    def memorized(self, windows: ArrayLike) -> Mask:
        """Whether greedy decoding from each window's prefix gives exactly its suffix."""
        tokens = self._checked(windows, WINDOW)
        # One better token refutes a window, and one is nearly always among the text's own commonest. So the first try
        # skips the rest of the vocabulary, and only the second can say yes.
        counts = np.bincount(tokens.ravel(), minlength=self.architecture.vocab)
        common = np.argsort(-counts, kind="stable")[: min(RIVALS, -(-len(counts) // 8))].astype(np.int32)
        rivals, starts = devices.put(common, self.mesh, P()), tokens[:, : PREFIX + FIRST_TRY]
        alive: Any = self._finite(self._run(passes.predict, starts, self._batch(PREFIX), rivals)).all(1)
        if alive.any():
            # Few windows get here, so the batch is that of longer rows, to waste little on padding.
            alive[alive] = self._finite(self._run(passes.predict, tokens[alive], self._batch(2 * WINDOW))).all(1)
        return alive

    def matches(self, windows: ArrayLike, prefix: int, least: int) -> Integer[np.ndarray, " window"]:
        """How many suffix tokens greedy decoding gets right, or -1 where that is less than `least`."""
        tokens = self._checked(windows)
        suffixes = tokens[:, prefix:]
        length = suffixes.shape[1]
        spare = length - least
        counts, alive = np.full(len(tokens), -1), np.arange(len(tokens))
        # Once decoding has left the text it seldom finds its way back, so most windows are out after a few tokens.
        batch = self._batch(tokens.shape[1], decoding=True)
        for steps in sorted({min(length, spare + 4), min(length, 4 * spare + 4), length}):
            if alive.size:
                written = self._finite(self._run(passes.decode, tokens[alive, :prefix], batch, steps=steps))
                wrong = (written != suffixes[alive, :steps]).sum(1)
                alive, wrong = alive[wrong <= spare], wrong[wrong <= spare]
                batch = max(1, batch // self._replicas // 2) * self._replicas
        counts[alive] = length - wrong
        return counts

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
            confirmed, pooled[rows] = self._run(passes.teacher_forced, tokens[rows], self._batch(WINDOW))
            decode[rows] = (confirmed != 1).any(1)
        if decode.any():
            # One near tie among memorized windows must not cost a whole decoding batch.
            few = likely_memorized.all() and decode.sum() <= _STRAYS * self._replicas
            batch = min(self.decoding_batch, _STRAYS * self._replicas) if few else self.decoding_batch
            suffixes[decode], pooled[decode] = self._run(passes.greedy, tokens[decode, :PREFIX], batch)
        return self._finite(suffixes), pooled

    def _batch(self, length: int, decoding: bool = False) -> int:
        """Rows of that length in a pass: no more than fit where a decoding batch of windows does."""
        most = self.decoding_batch // self._replicas
        rows = min(most, most * WINDOW // length)
        if devices.on_cpu() and not decoding:
            rows = min(rows, _CPU_TOKENS // length)
        return max(1, rows) * self._replicas

    def _run(
        self, function: Callable[..., Any], tokens: np.ndarray, batch: int, *whole: Any, keep: Any = None, **fixed: Any
    ) -> Any:
        """The last batch is padded, so each pass compiles once. `keep` picks one of several outputs."""
        padded = np.pad(tokens, ((0, -len(tokens) % batch), (0, 0)))
        results, waiting = [], None
        for part in np.split(padded, len(padded) // batch):
            # The next batch is queued before the last is fetched, so the device never waits for the host.
            queued = self._program(function, **fixed)(
                self.decoder, devices.put(part, self.mesh, P(devices.DATA)), *whole
            )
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
        if array.shape[1] > self.architecture.context:
            raise UserError(
                f"{self.source.name} takes at most {self.architecture.context} tokens, not {array.shape[1]}"
            )
        # JAX would clamp a bad id, or fill with NaN.
        if (bad := np.argwhere((array < 0) | (array >= self.architecture.vocab))).size:
            raise UserError(
                f"row {bad[0, 0]} has the token id {array[tuple(bad[0])]}, "
                f"out of the model's range 0 to {self.architecture.vocab - 1}"
            )
        return array.astype(np.int32)

    def _finite(self, chosen: np.ndarray) -> np.ndarray:
        self._require((chosen != NOT_FINITE).all())
        return chosen

    def _require(self, finite: bool | np.bool_) -> None:
        if not finite:
            advice = "try --precision=float32" if self.precision == "mixed" else "its weights may be damaged"
            raise UserError(f"{self.source.name} gives values that are not finite; {advice}")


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
