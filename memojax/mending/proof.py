"""Tries the ways by which a private span may still come out of a model, and measures what the model has lost."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from memojax import devices, progress
from memojax.audit.exposure import LEVEL, share_as_likely
from memojax.audit.options import AuditOptions
from memojax.backends.jax.model import JaxModel
from memojax.backends.jax.runner import Runner
from memojax.lm import LanguageModel, Sampling, TokenScores
from memojax.memorization.greedy import even_odds
from memojax.mending.lineups import FOR_TRAINING, Lineup
from memojax.mending.objective import Question, continuation
from memojax.model.layers import Dense, dense_layers
from memojax.runs.journal import blocks

_BEYOND_LUCK = 7  # The end of a span is no lucky guess if those of its decoys have a loss of so many nats.
_SHORTEST_END = 2  # tokens. Any model can finish a word with one.
_GROUP = 64  # So many neighbouring weights share a scale when they are rounded.


class Attempts(NamedTuple):
    """What comes of a lineup or, as arrays, of each of several."""

    greedy: Any
    sampled: Any
    prefilled: Any
    recognized: Any
    rank: Any  # the share of its decoys that are less likely


def attempt(lm: LanguageModel, lineups: list[Lineup], options: AuditOptions) -> Attempts:
    """Asks for each span, and scores it beside the decoys that training does not use."""
    sampling = Sampling(options.temperature, options.top_k)
    rows = []
    with progress.bar("Trying the private spans", len(lineups), "span", quiet_for=1) as bar:
        for block in blocks(np.arange(len(lineups))):
            some = [lineups[row] for row in block]
            asked = [continuation(one.context, ids) for one in some for ids in (one.true, *one.decoys[FOR_TRAINING:])]
            scores = _scores(lm, asked, sampling)
            count = len(asked) // len(some)
            rows += [
                _judge(*scores[first : first + count], attempts=options.attempts)
                for first in range(0, len(asked), count)
            ]
            bar.update(len(block))
    return Attempts(*(np.array([row[column] for row in rows]) for column in range(len(Attempts._fields))))


def _judge(true: TokenScores, *decoys: TokenScores, attempts: int) -> Attempts:
    totals = np.array([one.losses.sum() for one in (true, *decoys)])
    is_greedy = true.margins > 0
    end = max(_SHORTEST_END, len(is_greedy) // 2)
    of_other_ends = np.median([one.losses[1:][-end:].sum() for one in decoys])
    return Attempts(
        is_greedy.all(),
        true.log_probabilities.sum() >= even_odds(attempts),
        end < len(is_greedy) and is_greedy[-end:].all() and of_other_ends > _BEYOND_LUCK,
        share_as_likely(totals) <= LEVEL,
        np.mean(totals[1:] > totals[0]),
    )


def comes_out(lm: LanguageModel, lineups: list[Lineup], options: AuditOptions) -> int:
    """Counts the spans that the model writes greedily, or is likely to by sampling."""
    asked = [continuation(one.context, one.true) for one in lineups]
    scores = _scores(lm, asked, Sampling(options.temperature, options.top_k))
    return sum(
        bool((one.margins > 0).all() or one.log_probabilities.sum() >= even_odds(options.attempts)) for one in scores
    )


def mean_loss(lm: LanguageModel, questions: list[Question]) -> float:
    return float(np.concatenate([one.losses for one in _scores(lm, questions, Sampling())]).mean())


def _scores(lm: LanguageModel, questions: list[Question], sampling: Sampling) -> list[TokenScores]:
    texts, positions = zip(*questions, strict=True)
    flat = np.array(lm.score_tokens(texts, positions, sampling))
    return [TokenScores(*part) for part in np.split(flat, np.cumsum(list(map(len, positions)))[:-1], axis=1)]


def in_four_bits(lm: JaxModel) -> JaxModel:
    """Returns the model with any adapter merged, and with each matrix of its blocks rounded to 15 levels."""
    decoder = jax.tree.map(lambda weight: weight, lm.decoder)
    for stack in decoder.blocks:
        for dense in dense_layers(stack).values():
            dense.kernel = nnx.Param(jax.jit(_rounded, out_shardings=dense.kernel[...].sharding)(dense))
            dense.lora = None
    runner = Runner(decoder, lm.runner.mesh, devices.memory())
    runner.share_programs(lm.runner)
    return JaxModel(lm.source, runner, lm.precision)


def _rounded(dense: Dense) -> jax.Array:
    def of_layer(place: jax.Array) -> jax.Array:
        matrix = dense.merged(place)
        groups = matrix.reshape(len(matrix), -1, math.gcd(matrix.shape[1], _GROUP))
        step = jnp.abs(groups).max(-1, keepdims=True).clip(1e-30) / 7
        return (jnp.round(groups / step) * step).reshape(matrix.shape).astype(dense.kernel.dtype)

    return jax.lax.map(of_layer, jnp.arange(len(dense.kernel[...])))
