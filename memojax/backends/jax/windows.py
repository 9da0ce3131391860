"""The model of a study, which works on windows: a prefix and then its suffix. `memojax.load_model` returns one."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from memojax.backends.jax.greedy_check import GreedyCheck
from memojax.backends.jax.model import JaxModel
from memojax.backends.jax.passes import Generate, Inspect, PooledAttention, Shared
from memojax.backends.jax.runner import Runner
from memojax.backends.jax.sequences import SequencesLike
from memojax.backends.jax.sizing import RECHECK_DIVISOR
from memojax.backends.jax.tolerance import Margins
from memojax.backends.jax.unembedding import NOT_FINITE, Suppressed
from memojax.backends.jax.weights import Arrays
from memojax.errors import UserError
from memojax.lm import TokenScores
from memojax.memorization.greedy import is_verbatim
from memojax.memorization.policy import Policy
from memojax.model.block import Knockout
from memojax.model.naming import Tensors
from memojax.model.source import Source
from memojax.model.tokenizer import Tokenizer
from memojax.shapes import POOLINGS, Mask, Rows, Shape, Windows

# A few near ties among memorized windows must not cost a whole decoding batch, so they get one this much smaller.
NEAR_TIES_DIVISOR = 32
_FEW_NEAR_TIES = 4


class Continued(NamedTuple):
    suffixes: Int[np.ndarray, "window step"]
    attention: PooledAttention


class Base(NamedTuple):
    """A full model, or an adapter's base, whose arrays the next model to be loaded may share."""

    identity: tuple  # of its files
    tensors: Tensors
    placing: tuple[str, Mesh]  # the type of its matrices, and their devices
    arrays: Arrays


class StudyModel(JaxModel):
    """A method that takes a `policy` follows the model's own if it is given none."""

    def __init__(
        self,
        source: Source,
        runner: Runner,
        precision: str,
        shape: Shape,
        bos_ids: Sequence[int] | None = None,
        base: Base | None = None,
    ) -> None:
        super().__init__(source, runner, precision)
        self.shape = shape
        self.check = GreedyCheck(self)
        self._bos_ids = bos_ids
        self.base = base

    @property
    def tokenizer(self) -> Tokenizer:
        return self.source.need_tokenizer("read or write text")

    @functools.cached_property
    def policy(self) -> Policy:
        bos_ids = self.source.bos_ids if self._bos_ids is None else self._bos_ids
        return Policy(self.shape, tuple(bos_ids), self.architecture.end_of_text)

    def unload(self, keep_base: bool = True) -> None:
        """Frees the devices for the next model. After this, the model serves only as `load_model`'s `reuse`.

        With `keep_base`, the base's arrays stay until a model with another base is loaded in its place.
        """
        self.base = self.base if keep_base else None
        # Another model may share the arrays, so they are let go and not deleted.
        state = nnx.state(self.decoder)
        nnx.update(self.decoder, jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype), state))
        self.check = GreedyCheck(self)  # The old one may hold copies of the weights.

    def memorized(self, windows: ArrayLike, policy: Policy | None = None) -> Mask:
        """Returns whether greedy decoding from each window's prefix gives exactly its suffix."""
        policy = policy or self.policy
        ids = self.matrix(windows, policy.shape.length)
        verdicts = np.empty(len(ids), bool)
        for rows, tokens, added in policy.shown(ids):
            self.require_fit(tokens.shape[1])
            verdicts[rows] = is_verbatim(
                self.check.margins(tokens, added + policy.shape.prefix, policy.suppress_tokens)
            )
        return verdicts

    def greedy(self, prefixes: ArrayLike) -> Int[np.ndarray, "window step"]:
        """Returns the suffix that the model writes after each prefix. `generate` takes prefixes of unequal length."""
        ids = self.matrix(prefixes)
        suffixes = np.empty((len(ids), self.shape.suffix), np.int32)
        for rows, tokens, _ in self.policy.shown(ids):
            suffixes[rows] = self.generate(
                tokens, self.shape.suffix, suppress_tokens=self.policy.suppress_tokens
            ).tokens
        return suffixes

    def token_losses(self, windows: Windows, policy: Policy | None = None) -> Float[np.ndarray, "window token"]:
        """Returns the loss of each token but the first, which most models have no token to predict from."""
        losses = np.empty((len(windows), windows.shape[1] - 1), np.float32)
        for rows, tokens, added in (policy or self.policy).shown(windows):
            positions = np.arange(added + 1, tokens.shape[1])
            pass_ = self.scoring(tokens.shape[1], len(positions), losses=True)
            losses[rows] = self.score_at(pass_, self.matrix(tokens), positions).scores.losses
        self.require_finite(np.isfinite(losses).all(), exact=False)
        return losses

    def continued(self, windows: Windows, likely_memorized: Mask, policy: Policy | None = None) -> Continued:
        """Returns each window's greedy suffix, and the pooled attention of its prefix followed by that suffix.

        The attention leaves out the ids that the policy adds. `likely_memorized` only saves time: where it is right,
        one teacher-forced pass takes the place of decoding.
        """
        policy = policy or self.policy
        prefix, suffix = policy.shape
        suffixes = windows[:, prefix:].astype(np.int32)
        cells = np.empty((len(windows), len(POOLINGS), self.architecture.layers, policy.shape.cells), np.float16)
        for rows, tokens, added in policy.shown(windows):
            tokens = self.matrix(tokens)
            split = added + prefix
            if split <= self.architecture.rotary_switch < split + suffix:
                raise UserError(f"pooled attention cannot span token {self.architecture.rotary_switch} of this model")
            is_likely = likely_memorized[rows]
            must_decode = ~is_likely
            if is_likely.any():
                scored = self.check.score(tokens[is_likely], split, policy.suppress_tokens, attention_from=added)
                cells[rows[is_likely]] = scored.attention
                # Any overflow reaches the last layer's last cell. Decoding then makes the attention again in float32.
                overflowed = np.isnan(scored.attention[:, :, -1, -1]).any(1)
                must_decode[is_likely] = overflowed | ~is_verbatim(scored.scores.margins)
            count = must_decode.sum()
            if not count:
                continue
            are_few = is_likely.all() and count <= _FEW_NEAR_TIES * self.runner.replicas
            pass_ = Generate(
                split, suffix, policy.suppress_tokens, added, batch_divisor=NEAR_TIES_DIVISOR if are_few else 1
            )
            padding = np.zeros(count, int)
            steps = np.full(count, suffix)
            generated = self.runner.run(pass_, (tokens[must_decode, :split], padding, steps, None))
            suffixes[rows[must_decode]] = generated.tokens
            cells[rows[must_decode]] = generated.attention
        self.require_finite((suffixes != NOT_FINITE).all())
        return Continued(suffixes, cells)

    def score_knockouts(
        self, contexts: SequencesLike, continuations: SequencesLike, knockout: Knockout, suppress_tokens: Suppressed
    ) -> TokenScores:
        """Returns margins and losses as [row, condition, token]. Whether a row is verbatim is float32's answer."""
        contexts = self.sequences(contexts)
        continuations = self.sequences(continuations)
        scores = self.score(contexts, continuations, knockout, losses=True, suppress_tokens=suppress_tokens)
        self.require_finite(np.isfinite(scores.losses).all(), exact=False)

        def exact(heads: Mask, rows: Rows) -> Margins:
            return self.score(
                contexts.take(rows),
                continuations.take(rows),
                knockout._replace(heads=heads),
                suppress_tokens=suppress_tokens,
                exact=True,
                batch_divisor=RECHECK_DIVISOR,
            ).margins

        for margins, heads in zip(scores.margins.swapaxes(0, 1), knockout.heads, strict=True):
            margins[:] = self.settle(margins, functools.partial(exact, heads))
        return scores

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
        ids = self.matrix(tokens)
        shape = self.architecture.layers, self.architecture.heads
        positions = np.fromiter(range(1, ids.shape[1]) if targets is None else targets, int)
        heads = np.zeros(shape, bool) if knock_out is None else np.asarray(knock_out)
        if heads.shape != shape or heads.dtype != bool:
            raise UserError(f"knock_out must be a mask of booleans of shape {shape}, not {heads.dtype} {heads.shape}")
        if not positions.size or positions.min() < 1 or positions.max() >= ids.shape[1]:
            raise UserError(f"targets must be positions from 1 to {ids.shape[1] - 1}")
        pass_ = self.scoring(int(positions.max()) + 1, len(positions), self.architecture.end_of_text, losses=True)
        scores = self.score_at(pass_, ids, positions, Shared(knockout=Knockout(heads, np.array(keep_bias)))).scores
        self.require_finite(np.isfinite(scores.losses).all(), exact=False)
        return scores.losses, scores.margins > 0

    def attention(self, tokens: ArrayLike) -> Float[np.ndarray, "batch layer head query key"]:
        """Returns every head's attention after the softmax, for sequences of any one length."""
        return self._inspect(tokens, "attention")

    def scores(self, tokens: ArrayLike) -> Float[np.ndarray, "batch layer head query key"]:
        """Returns what goes into attention's softmax, without the causal mask."""
        return self._inspect(tokens, "scores")

    def logits(self, tokens: ArrayLike) -> Float[np.ndarray, "batch position vocab"]:
        return self._inspect(tokens, "logits")

    def matrix(self, tokens: ArrayLike, length: int | None = None) -> Int[np.ndarray, "batch position"]:
        """Checks rows of ids that must all have one length, and returns them as an array."""
        sizes = set(map(np.size, tokens)) if isinstance(tokens, list | tuple) else set()
        if len(sizes) > 1:
            raise UserError(
                f"the rows have from {min(sizes)} to {max(sizes)} tokens, and this call needs rows of one length; "
                "call it once for each row, as [row]"
            )
        array = np.asarray(tokens)
        if array.ndim != 2 or not array.size or array.dtype.kind not in "iu" or length not in (None, array.shape[1]):
            advice = "; `tokenizer.encode([text])` gives the ids of a text" if array.dtype.kind == "U" else ""
            raise UserError(
                f"expected token ids of shape [rows, {length or 'length'}], got {array.dtype} {array.shape}{advice}"
            )
        self.require_fit(array.shape[1])
        return self.sequences(array).ids

    def _inspect(self, tokens: ArrayLike, what: str) -> np.ndarray:
        ids = self.matrix(tokens)
        return self.runner.run(Inspect(ids.shape[1], what, exact=self.precision == "float32"), (ids,))
