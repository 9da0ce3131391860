"""Scores every head of a model and fits CMR to it, which gives the rows of heads.csv."""

import itertools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import scipy
from jaxtyping import Float

from memojax import progress
from memojax.backends.jax.windows import StudyModel
from memojax.heads import cmr, measures
from memojax.heads.cmr.fitting import FIT_LAGS, Curves, is_flat
from memojax.heads.prompt import WORDS, choose_words, prompt
from memojax.heads.records import Surveyed
from memojax.model.architecture import head_label

PARAMETERS = ("beta_enc", "beta_rec", "gamma_ft", "inverse_temperature")
FLAT = "flat lag curve: nothing to fit"


class Survey(NamedTuple):
    table: pa.Table  # heads.csv
    facts: Surveyed
    prompt: np.ndarray  # the first prompt
    pattern: Float[np.ndarray, "query key"]  # the attention on it of the head with the highest matching score


def top_count(heads: int) -> int:
    """Returns a tenth of the heads, and at least one."""
    return max(1, heads // 10)


def ranked(table: pa.Table, by: str) -> np.ndarray:
    """Returns row numbers from the best on, by `matching` or by `cmr_distance`. Heads without a fit are left out."""
    values = np.array(table[by], float)
    order = np.argsort(-values if by == "matching" else values, kind="stable")
    return order[: np.isfinite(values).sum()]


def curves_of(table: pa.Table, kind: str = "mean") -> Curves:
    """Returns the columns `mean`, `sem` or `centred_sem` of heads.csv, at the lags that are fitted."""
    return np.transpose([table[f"{kind}_{lag}"] for lag in FIT_LAGS])


class ShownCurve(NamedTuple):
    """A head's lag curve and CMR's fit to it, both less the curve's mean, since the softmax ignores any offset."""

    curve: tuple
    errors: tuple | None  # A table from before version 0.3 has none that leave out each query's offset.
    fit: tuple | None  # A flat curve has none.


def shown_curves(table: pa.Table) -> list[ShownCurve]:
    """Returns what the report plots of each head of heads.csv."""
    curves = curves_of(table)
    curves -= curves.mean(1, keepdims=True)
    shaped = ranked(table, "cmr_distance")
    fits = dict(zip(shaped, map(tuple, cmr.fit(curves[shaped]).fitted), strict=True))
    errors = {}
    if "centred_sem_0" in table.column_names:
        errors = dict(enumerate(map(tuple, curves_of(table, "centred_sem"))))
    return [ShownCurve(tuple(curve), errors.get(head), fits.get(head)) for head, curve in enumerate(curves)]


def _fit_columns(curves: Curves) -> dict[str, np.ndarray]:
    """Fits CMR and a Gaussian to curves over all lags. Returns columns of heads.csv, with NaN for a flat curve."""
    curves = curves[:, FIT_LAGS - cmr.LAGS[0]]
    shaped = ~is_flat(curves)
    names = ("cmr_distance", *PARAMETERS, "gaussian_distance")
    columns = np.full((len(names), len(curves)), np.nan)
    columns[:, shaped] = *cmr.fit(curves[shaped])[:-1], cmr.gaussian_distance(curves[shaped])
    return dict(zip(names, columns, strict=True))


def _rank_stability(name: str, values: Float[np.ndarray, "prompt head"]) -> tuple[dict, float]:
    """Ranks the heads on each prompt, with the lowest value first.

    Returns columns on how each head's rank varies, and the mean share of their top heads that two prompts share.
    """
    values = np.nan_to_num(values, nan=np.inf)
    ranks = scipy.stats.rankdata(values, axis=1)
    count = top_count(values.shape[1])
    is_top = scipy.stats.rankdata(values, "ordinal", axis=1) <= count
    shared = [(first & second).sum() for first, second in itertools.combinations(is_top, 2)]
    columns = {
        f"{name}_rank_mean": ranks.mean(0),
        f"{name}_rank_sd": ranks.std(0, ddof=1),
        f"{name}_top_share": is_top.mean(0),
    }
    return columns, sum(shared) / len(shared) / count


def survey(lm: StudyModel, prompts: int = 1) -> Survey:
    """Scores each head on that many orders of the word list. CMR is fitted to the mean of a head's lag curves."""
    words, rule = choose_words(lm)
    tokens = np.array([prompt(words, lm.architecture.beginning_of_text, seed) for seed in range(prompts)])
    losses = lm.losses(tokens)[0]
    facts = Surveyed(prompts, rule, float(losses.mean()), float(losses[:, WORDS + 1 :].mean()))
    matchings, scores_by_prompt = [], []
    with progress.bar("Scoring heads", prompts, "prompt", quiet_for=2) as bar:
        for row in tokens[:, None]:
            matchings.append(measures.matching(lm.attention(row)).ravel())
            scores_by_prompt.append(np.concatenate(measures.lag_scores(lm.scores(row)[0])))
            bar.update()
    scores = np.dstack(scores_by_prompt)  # [head, lag, query]
    curves = scores.mean(2)
    copying = measures.copying(lm.decoder)
    layers, heads = np.indices(copying.shape).reshape(2, -1)
    fits = _fit_columns(curves)
    columns = {
        "label": [*map(head_label, layers, heads)],
        "layer": layers,
        "head": heads,
        "matching": np.mean(matchings, axis=0),
        "copying": copying.ravel(),
        **fits,
        "note": [FLAT if flat else None for flat in np.isnan(fits["cmr_distance"])],
    }
    if prompts > 1:
        distances = np.array([_fit_columns(one.mean(2))["cmr_distance"] for one in scores_by_prompt])
        by_distance, facts.cmr_top_overlap = _rank_stability("cmr", distances)
        by_matching, facts.matching_top_overlap = _rank_stability("matching", np.negative(matchings))
        columns |= by_distance | by_matching
    # All scores of one query may share a large offset. The softmax ignores it, and so does the shape of the curve.
    centred = scores - scores.mean(1, keepdims=True)
    root_count = scores.shape[2] ** 0.5
    by_lag = {"mean": curves, "sem": scores.std(2) / root_count, "centred_sem": centred.std(2) / root_count}
    for kind, values in by_lag.items():
        columns |= {f"{kind}_{lag}": column for lag, column in zip(cmr.LAGS, values.T, strict=True)}
    table = pa.table({name: pa.array(column, from_pandas=True) for name, column in columns.items()})
    best = ranked(table, "matching")[0]
    pattern = lm.attention(tokens[:1])[0, layers[best], heads[best]]
    return Survey(table, facts, tokens[0], pattern.copy())
