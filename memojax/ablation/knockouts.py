"""Causal localization: what each class loses when heads are knocked out, against as many other heads."""

import dataclasses
import re
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from memojax.ablation.cases import Cases
from memojax.backends.jax.windows import StudyModel
from memojax.errors import UserError
from memojax.model.architecture import head_label
from memojax.model.block import Knockout
from memojax.shapes import Rows
from memojax.statistics import RESAMPLES, TAIL, bounds, resample

MEASURES = ("still_memorized", "token_accuracy", "suffix_loss")

Heads = Bool[np.ndarray, "layer head"]


class Conditions(NamedTuple):
    """What to knock out for one target, which is a layer, an MLP or a set of heads."""

    heads: list[Heads]  # Those of the target give zero, and then those of each random draw.
    mlp: int = -1  # the layer whose MLP gives zero, if there is one
    restored: tuple[int, bool] | None = (
        None  # a layer, and whether its MLP or its attention gets the reference's weights
    )


class KnockoutResults(NamedTuple):
    """The `MEASURES` of each window. The first condition is the target, and the others are its random draws."""

    measures: Float[np.ndarray, "condition window measure"]
    classes: Int[np.ndarray, " window"]
    groups: Int[np.ndarray, " window"]


@dataclasses.dataclass
class Contrast:
    """A difference between two classes, with its 95% interval if both have more than one group."""

    difference: float
    low: float | None
    high: float | None


@dataclasses.dataclass
class Agreement:
    """The rank correlation over the layers between Delta and the harm of a knock-out."""

    spearman: float
    p: float


def parse_heads(text: str, shape: tuple[int, int]) -> Heads:
    """Marks the heads that a list such as "L3H6,L3H1" names, in a model of that many layers and heads."""
    labels = [head_label(*place) for place in np.ndindex(shape)]
    named = re.split(r"[\s,+]+", text.strip().upper())
    for name in named:
        if name not in labels:
            raise UserError(
                f"there is no head {name:.60}; heads must be restore, layers, mlps, each, induction, cmr, "
                f"or a list such as L0H0,L0H1 of heads from L0H0 to {labels[-1]}"
            )
    return np.isin(labels, named).reshape(shape)


def draw_nearby(target: Heads, rng: np.random.Generator) -> Heads:
    """Draws as many other heads, from the same layers and their neighbours, since depth alone changes the harm."""
    if target.mean() > 0.5:
        raise UserError(f"{target.sum()} of {target.size} heads are too many to compare with as many others")
    taken = target.copy()
    for layer in rng.permutation(np.flatnonzero(target.any(1))):
        count = target[layer].sum()
        free = np.flatnonzero(~taken)
        distances = abs(free // target.shape[1] - layer)
        # The draw reaches as many layers away as it takes to have twice as many heads to choose from.
        furthest = np.sort(distances)[: 2 * count].max()
        taken.flat[rng.choice(free[distances <= furthest], count, replace=False)] = True
    return taken & ~target


def measure(
    lm: StudyModel, cases: Cases, rows: Rows, plan: Conditions
) -> Float[np.ndarray, "condition window measure"]:
    """Returns the `MEASURES` of the true continuations in these rows, under each of the plan's conditions."""
    contexts, wanted = (lm.sequences([part[row] for row in rows]) for part in (cases.contexts, cases.continuations))
    knockout = Knockout(np.array(plan.heads), np.array(False), np.array(plan.mlp, np.int32))
    scores = lm.score_knockouts(contexts, wanted, knockout, cases.suppress_tokens)
    is_right = (scores.margins > 0) & wanted.filled[:, None]
    accuracy = is_right.sum(2).T / wanted.lengths
    loss = scores.losses.sum(2).T / wanted.lengths
    return np.dstack((accuracy == 1, accuracy, loss)).astype(np.float32)


class _ClassResult(NamedTuple):
    """What one class keeps under a target. The excess is the target's measure less that of the random draws."""

    windows: int
    groups: float  # the effective number of independent ones
    means: Float[np.ndarray, "condition measure"]
    resampled: Float[np.ndarray, "resample measure"]  # of the target
    resampled_excess: Float[np.ndarray, "resample measure"]


def _by_class(outcome: KnockoutResults) -> list[_ClassResult]:
    """Takes each class's means, with a bootstrap over both the groups of windows and the random draws."""
    measures, classes, groups = outcome
    resampled, group_counts = resample(np.hstack(list(measures)), classes, groups)
    weights = np.random.default_rng(1).dirichlet(np.ones(len(measures) - 1), RESAMPLES)
    results = []
    for index, group_count in enumerate(group_counts):
        own = measures[:, classes == index]
        conditions = resampled[:, index].reshape(RESAMPLES, len(measures), -1)
        excess = conditions[:, 0] - np.einsum("rdm,rd->rm", conditions[:, 1:], weights)
        results.append(_ClassResult(own.shape[1], group_count, own.mean(1, float), conditions[:, 0], excess))
    return results


def _binomial_interval(share: float, trials: float) -> tuple[float, float]:
    """Returns Clopper and Pearson's 95% interval. Resampling would give a share of none or all no width."""
    successes = share * trials
    failures = trials - successes
    low = scipy.special.betaincinv(successes, failures + 1, TAIL) if share > 0 else 0.0
    high = scipy.special.betaincinv(successes + 1, failures, 1 - TAIL) if share < 1 else 1.0
    return low, high


def summarize(outcome: KnockoutResults) -> list[dict]:
    """Returns a row of ablation.csv for each class.

    `p` is the chance that a random draw harms the class at least as much as the target does.
    """
    rows = []
    for windows, groups, means, resampled, resampled_excess in _by_class(outcome):
        row = {"windows": windows, "groups": round(groups, 1)}
        for place, name in enumerate(MEASURES):
            target, draws = means[0, place], means[1:, place]
            most = np.inf if name == "suffix_loss" else 1
            row[name] = target
            if name == "still_memorized" or (name == "token_accuracy" and target in (0, 1)):
                row[f"{name}_low"], row[f"{name}_high"] = _binomial_interval(target, groups)
            elif groups > 1:
                row[f"{name}_low"], row[f"{name}_high"] = bounds(resampled[:, place].clip(0, most))
            if draws.size:
                as_bad = draws >= target if name == "suffix_loss" else draws <= target
                row |= {
                    f"{name}_random": draws.mean(),
                    f"{name}_random_min": draws.min(),
                    f"{name}_random_max": draws.max(),
                    f"{name}_p": (1 + as_bad.sum()) / (1 + draws.size),
                }
                if groups > 1:
                    excess = resampled_excess[:, place].clip(-most, most)
                    row[f"{name}_excess_low"], row[f"{name}_excess_high"] = bounds(excess)
        rows.append(row)
    return rows


def contrast(outcome: KnockoutResults, first: int, second: int) -> Contrast:
    """Measures how much more the first class keeps memorized than the second, each against the random draws."""
    results = _by_class(outcome)
    one, other = results[first], results[second]
    target, *draws = (one.means - other.means)[:, 0]
    resampled = (one.resampled_excess - other.resampled_excess)[:, 0]
    low, high = bounds(resampled) if min(one.groups, other.groups) > 1 else (None, None)
    return Contrast(float(target - np.mean(draws)), low, high)


def agreement(delta: Float[np.ndarray, " layer"], harm: Float[np.ndarray, " layer"]) -> Agreement | None:
    """Returns Spearman's correlation over the layers with a permutation test, or None if it is not defined."""
    if len(delta) < 3 or not np.ptp(delta) or not np.ptp(harm):
        return None
    method = scipy.stats.PermutationMethod(n_resamples=9999, rng=np.random.default_rng(0))
    ranks = scipy.stats.rankdata((delta, harm), axis=1)
    return Agreement(*map(float, scipy.stats.pearsonr(*ranks, method=method)))
