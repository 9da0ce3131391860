"""Every head's scores and fits: the rows of heads.csv."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy
from jaxtyping import Float

from memojax import progress
from memojax.heads import cmr, measures
from memojax.heads.cmr.fitting import FIT_LAGS, is_flat
from memojax.heads.prompt import WORDS, choose_words, prompt
from memojax.heads.records import Surveyed
from memojax.memorization.model import StudyModel
from memojax.model.architecture import head_label

PARAMETERS = ("beta_enc", "beta_rec", "gamma_ft", "inverse_temperature")
FLAT = "flat lag curve: nothing to fit"
_FITTED = np.isin(cmr.LAGS, FIT_LAGS)


class Survey(NamedTuple):
    table: pa.Table
    facts: Surveyed
    prompt: np.ndarray  # the first
    pattern: Float[np.ndarray, "query key"]  # on it, of the head with the highest matching score


def top_count(heads: int) -> int:
    """Returns a tenth of the heads, and at least one."""
    return max(1, heads // 10)


def ranked(table: pa.Table, by: str) -> np.ndarray:
    """Returns row numbers from the best on, by `matching` or by `cmr_distance`. Heads without a fit are left out."""
    values = np.array(table[by], np.float64) * (-1 if by == "matching" else 1)
    return np.argsort(values, kind="stable")[: np.isfinite(values).sum()]


def curves_of(table: pa.Table, kind: str = "mean") -> Float[np.ndarray, "head lag"]:
    """Returns the columns `mean`, `sem` or `centred_sem` at the lags that are fitted."""
    return np.stack([np.array(table[f"{kind}_{lag}"], np.float64) for lag in FIT_LAGS], axis=1)


class Shown(NamedTuple):
    """A head's lag curve and CMR's fit to it, both less the curve's mean, since the softmax ignores any offset."""

    curve: list[float]
    errors: list[float] | None  # A table from before version 0.3 has none that leave out each query's offset.
    fit: list[float] | None


def shown_curves(table: pa.Table) -> list[Shown]:
    curves, shaped = curves_of(table), np.array(table["cmr_distance"].is_valid())
    centred, fits = curves - curves.mean(1, keepdims=True), np.zeros_like(curves)
    if shaped.any():
        fits[shaped] = cmr.fit(curves[shaped]).fitted - curves[shaped].mean(1, keepdims=True)
    errors = curves_of(table, "centred_sem").tolist() if "centred_sem_0" in table.column_names else [None] * len(table)
    rows = zip(centred.tolist(), errors, fits.tolist(), shaped, strict=True)
    return [Shown(curve, error, fit if fitted else None) for curve, error, fit, fitted in rows]


def _fits(curves: Float[np.ndarray, "head lag"]) -> dict[str, np.ndarray]:
    """Returns the columns of the fits, which are NaN for a flat curve."""
    columns = {name: np.full(len(curves), np.nan) for name in ("cmr_distance", *PARAMETERS, "gaussian_distance")}
    if (shaped := ~is_flat(curves)).any():
        for name, values in zip(
            columns, (*cmr.fit(curves[shaped])[:5], cmr.gaussian_distance(curves[shaped])), strict=True
        ):
            columns[name][shaped] = values
    return columns


def _stability(name: str, values: Float[np.ndarray, "prompt head"]) -> tuple[dict[str, np.ndarray], float]:
    """Returns columns on how the heads' ranks vary, and the share of their top heads that two prompts share."""
    values = np.nan_to_num(values, nan=np.inf)
    ranks = scipy.stats.rankdata(values, axis=1)
    top = scipy.stats.rankdata(values, "ordinal", axis=1) <= top_count(values.shape[1])
    shared = (top.astype(float) @ top.T)[np.triu_indices(len(top), 1)].mean() / top[0].sum()
    columns = {"rank_mean": ranks.mean(0), "rank_sd": ranks.std(0, ddof=1), "top_share": top.mean(0)}
    return {f"{name}_{kind}": column for kind, column in columns.items()}, float(shared)


def survey(lm: StudyModel, prompts: int = 1) -> Survey:
    """Scores and curves are means over the prompts, and the fit is to the mean curve."""
    words, rule = choose_words(lm)
    layers, heads = lm.architecture.layers, lm.architecture.heads
    tokens = np.array([prompt(words, lm.architecture.beginning_of_text, seed) for seed in range(prompts)])
    losses = lm.losses(tokens)[0]
    matchings, by_query = [], []
    with progress.bar("Scoring heads", prompts, "prompt", quiet_for=2) as bar:
        for row in tokens[:, None]:
            matchings.append(measures.matching(lm.attention(row)).ravel())
            by_query.append(measures.lag_scores(lm.scores(row)).reshape(layers * heads, len(cmr.LAGS), -1))
            bar.update()
    means, scores = [one.mean(-1) for one in by_query], np.concatenate(by_query, axis=-1)
    curves = np.mean(means, axis=0)
    # All scores of one query may share a large offset. The softmax ignores it, and so does the shape of the curve.
    errors = {"sem": scores.std(-1), "centred_sem": (scores - scores.mean(1, keepdims=True)).std(-1)}
    places = np.indices((layers, heads)).reshape(2, -1)
    columns: dict[str, Any] = {
        "label": list(map(head_label, *places)),
        "layer": places[0],
        "head": places[1],
        "matching": np.mean(matchings, axis=0),
        "copying": measures.copying(lm.decoder).ravel(),
        **_fits(curves[:, _FITTED]),
        "note": pa.array([FLAT if flat else None for flat in is_flat(curves[:, _FITTED])], pa.string()),
    }
    facts = Surveyed(prompts, rule, float(losses.mean()), float(losses[:, WORDS + 1 :].mean()))
    if prompts > 1:
        distances = np.array([_fits(mean[:, _FITTED])["cmr_distance"] for mean in means])
        by_distance, facts.cmr_top_overlap = _stability("cmr", distances)
        by_matching, facts.matching_top_overlap = _stability("matching", -np.array(matchings))
        columns |= by_distance | by_matching
    for kind, values in (
        {"mean": curves} | {kind: one / np.sqrt(scores.shape[-1]) for kind, one in errors.items()}
    ).items():
        columns |= {f"{kind}_{lag}": column for lag, column in zip(cmr.LAGS, values.T, strict=True)}
    table = pa.table({name: pa.array(column, from_pandas=True) for name, column in columns.items()})
    pattern = lm.attention(tokens[:1]).reshape(layers * heads, *[tokens.shape[1]] * 2)[ranked(table, "matching")[0]]
    return Survey(table, facts, tokens[0], pattern.copy())
