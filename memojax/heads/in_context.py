"""The in-context score: how much better a model predicts late in a document than early. Lower is better."""

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from memojax.backends.jax.windows import StudyModel
from memojax.report.section import Row

LENGTH = 512  # of a document, with the token that begins it
_EARLY, _LATE = 51, 501  # the tokens that follow positions 50 and 500
CONTEXT = _LATE + 1


def in_context_scores(
    lm: StudyModel, documents: Int[np.ndarray, "document 512"], heads: Bool[np.ndarray, "layer head"]
) -> Float[np.ndarray, " document"]:
    """Returns each document's late loss less its early loss, with these heads knocked out.

    The heads keep their biases, since the authors zero values after a library has moved the biases elsewhere.
    """
    early, late = lm.losses(documents[:, :CONTEXT], (_EARLY, _LATE), heads, keep_bias=True)[0].T
    return late - early


def random_heads(total: int, count: int, seed: int, draw: int) -> np.ndarray:
    """Draws the numbers of `count` heads. They come from all heads, as the authors' do, so some may be CMR-like."""
    return np.sort(np.random.default_rng([seed, draw]).choice(total, count, replace=False))


def compare(intact: np.ndarray, ablated: np.ndarray, draws: Float[np.ndarray, "draw document"]) -> list[Row]:
    """Returns the rows of icl.csv, with paired t-tests. `random` is each document's mean over the draws."""
    conditions = {"intact": intact, "cmr_ablated": ablated, "random": draws.mean(0)}
    conditions |= {f"random_{number}": scores for number, scores in enumerate(draws, 1)}
    rows = []
    for name, scores in conditions.items():
        row = {"condition": name, "documents": len(scores), "mean": scores.mean(), "sem": scipy.stats.sem(scores)}
        row["sd_over_draws"] = draws.mean(1).std(ddof=1) if name == "random" and len(draws) > 1 else None
        for other, baseline in (("intact", intact), ("cmr", ablated)):
            # The test is not defined if the differences do not vary, as when the two are the same.
            test = scipy.stats.ttest_rel(scores, baseline) if np.ptp(scores - baseline) else (None, None)
            row[f"t_vs_{other}"], row[f"p_vs_{other}"] = test
        rows.append(row)
    return rows
