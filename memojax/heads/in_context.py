"""The in-context score: how much better a model predicts late in a document than early. Lower is better."""

from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from memojax.memorization.model import StudyModel

LENGTH = 512  # of a document, with the token that begins it
_EARLY, _LATE = 51, 501  # the tokens that follow positions 50 and 500
CONTEXT = _LATE + 1


def in_context_scores(
    lm: StudyModel, documents: Int[np.ndarray, "document 512"], heads: Bool[np.ndarray, "layer head"]
) -> Float[np.ndarray, " document"]:
    """The authors zero values after a library has moved their biases elsewhere, so the biases stay."""
    losses = lm.losses(documents[:, :CONTEXT], (_EARLY, _LATE), heads, keep_bias=True)[0]
    return losses[:, 1] - losses[:, 0]


def random_heads(total: int, count: int, seed: int, draw: int) -> np.ndarray:
    """From all heads, as the authors draw them: some may be CMR-like."""
    return np.sort(np.random.default_rng([seed, draw]).choice(total, count, replace=False))


def _paired(first: np.ndarray, second: np.ndarray) -> tuple[float | None, float | None]:
    """Blank where the test is not defined, as when the two are the same."""
    if not np.ptp(first - second):
        return None, None
    result = scipy.stats.ttest_rel(first, second)
    return float(result.statistic), float(result.pvalue)


def compare(intact: np.ndarray, ablated: np.ndarray, draws: Float[np.ndarray, "draw document"]) -> list[dict[str, Any]]:
    """Returns the rows of icl.csv. `random` is each document's mean over the draws."""
    conditions = {"intact": intact, "cmr_ablated": ablated, "random": draws.mean(0)}
    conditions |= {f"random_{number}": scores for number, scores in enumerate(draws, 1)}
    rows = []
    for name, scores in conditions.items():
        row = {"condition": name, "documents": len(scores), "mean": scores.mean(), "sem": scipy.stats.sem(scores)}
        row["sd_over_draws"] = draws.mean(1).std(ddof=1) if name == "random" and len(draws) > 1 else None
        row["t_vs_intact"], row["p_vs_intact"] = _paired(scores, intact)
        row["t_vs_cmr"], row["p_vs_cmr"] = _paired(scores, ablated)
        rows.append(row)
    return rows
