"""Causal localization: what each class loses when heads are knocked out, against as many other heads."""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from memojax.ablation.cases import Cases
from memojax.errors import UserError
from memojax.memorization.greedy import judged
from memojax.model.decoder import Knockout
from memojax.model.model import LanguageModel
from memojax.shapes import Rows
from memojax.statistics import bounds, resample

MEASURES = ("still_memorized", "token_accuracy", "suffix_loss")

Heads = Bool[np.ndarray, "layer head"]


class Plan(NamedTuple):
    heads: list[Heads]  # Those of the target give zero, and then those of each random draw.
    mlp: int = -1  # the layer whose MLP gives zero, if there is one


class Outcome(NamedTuple):
    """The first condition is the target, and the others are its random draws."""

    measures: Float[np.ndarray, "condition window measure"]
    classes: Int[np.ndarray, " window"]
    groups: Int[np.ndarray, " window"]


@dataclasses.dataclass
class Contrast:
    difference: float
    low: float | None
    high: float | None


@dataclasses.dataclass
class Agreement:
    spearman: float
    p: float


def parse_heads(text: str, shape: tuple[int, int]) -> Heads:
    heads = np.zeros(shape, bool)
    for part in re.split(r"[\s,+]+", text.strip()):
        if not (match := re.fullmatch(r"l(\d{1,6})h(\d{1,6})", part.lower())):
            raise UserError(
                f"heads must be layers, mlps, each, induction, cmr, or a list such as L3H6,L3H1; not {part!r:.60}"
            )
        if int(match[1]) >= shape[0] or int(match[2]) >= shape[1]:
            raise UserError(f"there is no head {part.upper()}: they go from L0H0 to L{shape[0] - 1}H{shape[1] - 1}")
        heads[int(match[1]), int(match[2])] = True
    return heads


def draw_nearby(target: Heads, rng: np.random.Generator) -> Heads:
    """Draws as many other heads, from the same layers and their neighbours, since depth alone changes the harm."""
    if 2 * target.sum() > target.size:
        raise UserError(f"{target.sum()} of {target.size} heads are too many to compare with as many others")
    drawn, layers = np.zeros_like(target), np.indices(target.shape)[0]
    for layer in rng.permutation(np.flatnonzero(target.any(1))):
        free, count = np.flatnonzero(~target & ~drawn), target[layer].sum()
        distances = abs(layers.ravel()[free] - layer)
        reach = np.sort(distances)[: 2 * count][-1]
        drawn.flat[rng.choice(free[distances <= reach], count, replace=False)] = True
    return drawn


def measure(lm: LanguageModel, cases: Cases, rows: Rows, plan: Plan) -> Float[np.ndarray, "condition window measure"]:
    """Returns the `MEASURES` of the true continuations in these rows, under each of the plan's conditions."""
    contexts, wanted = (lm.sequences([part[row] for row in rows]) for part in (cases.contexts, cases.continuations))
    knockout = Knockout(np.array(plan.heads), np.array(False), np.array(plan.mlp, np.int32))
    scores = judged(lm, contexts, wanted, knockout, cases.barred)
    right, losses = ((scores.margins > 0) & wanted.filled[:, None]).sum(2).T, scores.losses.sum(2).T
    return np.stack([right == wanted.lengths, right / wanted.lengths, losses / wanted.lengths], 2).astype(np.float32)


def _resampled(outcome: Outcome) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the target's measures and their excess over the draws, as [resample, class, measure], and the groups."""
    conditions, windows, measures = outcome.measures.shape
    flat = outcome.measures.swapaxes(0, 1).reshape(windows, -1)
    means, groups = resample(flat, outcome.classes, outcome.groups)
    means = means.reshape(*means.shape[:2], conditions, measures)
    if conditions == 1:
        return means[:, :, 0], means[:, :, 0], groups
    weights = np.random.default_rng(1).dirichlet(np.ones(conditions - 1), len(means))
    return means[:, :, 0], means[:, :, 0] - np.einsum("rcdm,rd->rcm", means[:, :, 1:], weights), groups


def summarize(outcome: Outcome) -> list[dict[str, Any]]:
    """Returns a row for each class. `p` is the chance that a draw harms it at least as much as the target."""
    own, excess, groups = _resampled(outcome)
    rows = []
    for index, count in enumerate(groups):
        means = outcome.measures[:, outcome.classes == index].mean(1, dtype=np.float64)
        row: dict[str, Any] = {"windows": int((outcome.classes == index).sum()), "groups": round(float(count), 1)}
        for place, name in enumerate(MEASURES):
            target, draws = means[0, place], means[1:, place]
            most = np.inf if name == "suffix_loss" else 1
            row[name] = target
            if count > 1:
                row[f"{name}_low"], row[f"{name}_high"] = bounds(own[:, index, place].clip(0, most))
            if draws.size and name == "still_memorized" and target in (0, 1):
                # Resampling cannot move a share of none or all, so the groups count as trials of a binomial.
                row[f"{name}_low"], row[f"{name}_high"] = scipy.stats.binomtest(
                    int(target * count), int(count)
                ).proportion_ci()
            if draws.size:
                as_bad = draws >= target if name == "suffix_loss" else draws <= target
                row |= {f"{name}_random": draws.mean(), f"{name}_random_min": draws.min()}
                row |= {f"{name}_random_max": draws.max(), f"{name}_p": (1 + as_bad.sum()) / (1 + draws.size)}
                if count > 1:
                    ends = bounds(excess[:, index, place].clip(-most, most))
                    row[f"{name}_excess_low"], row[f"{name}_excess_high"] = ends
        rows.append(row)
    return rows


def contrast(outcome: Outcome, first: int, second: int) -> Contrast:
    """Measures how much more the first class keeps than the second, each counted against the random draws."""
    _, excess, groups = _resampled(outcome)
    kept = [outcome.measures[:, outcome.classes == index, 0].mean(1, dtype=np.float64) for index in (first, second)]
    gap = kept[0] - kept[1]
    low, high = bounds(excess[:, first, 0] - excess[:, second, 0])
    bounded = min(groups[first], groups[second]) > 1
    return Contrast(float(gap[0] - gap[1:].mean()), *((low, high) if bounded else (None, None)))


def agreement(delta: Float[np.ndarray, " layer"], harm: Float[np.ndarray, " layer"]) -> Agreement | None:
    """Returns Spearman's correlation over the layers with a permutation test, or None if it is not defined."""
    if len(delta) < 3 or not np.ptp(delta) or not np.ptp(harm):
        return None
    method = scipy.stats.PermutationMethod(n_resamples=9999, rng=np.random.default_rng(0))
    result = scipy.stats.pearsonr(scipy.stats.rankdata(delta), scipy.stats.rankdata(harm), method=method)
    return Agreement(float(result.statistic), float(result.pvalue))
