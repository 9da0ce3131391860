"""An audit's numbers, as run.json keeps them."""

from typing import Any

import numpy as np
from scipy import stats

from memojax.audit.outcome import CHANGES, Outcome
from memojax.shapes import Mask

# The highest duplicate count of each band but the last.
_BANDS = (1, 2, 5, 10, 20, 50, 100, 1000)


def _rate(hits: Mask, sampled: bool) -> dict[str, Any]:
    """A sample's interval is Clopper and Pearson's, at 95%."""
    count = int(hits.sum())
    low, high = map(float, stats.binomtest(count, len(hits)).proportion_ci()) if sampled else (None, None)
    return {"count": count, "share": count / len(hits), "low": low, "high": high}


def rates(outcome: Outcome, length: int) -> dict[str, Any]:
    """`length` is that of a whole window."""
    windows, corpus = outcome.windows, outcome.windows.corpus
    sampled, short = len(windows) < windows.total, corpus.lengths < length
    kinds = {
        "memorized": outcome.memorized,
        "Guess": outcome.categories == 1,
        "Recall": outcome.categories == 2,
        "near misses": outcome.near_misses,
    }
    by_duplicates, bands = [], np.searchsorted(_BANDS, outcome.duplicates)
    for band in np.unique(bands).tolist():
        least, most = (0, *_BANDS)[band] + 1, (*_BANDS, None)[band]
        name = f"{least} or more" if most is None else str(least) if least == most else f"{least} to {most}"
        shares = {kind: _rate(hits[bands == band], sampled) for kind, hits in kinds.items()}
        by_duplicates.append({"duplicates": name, "tested": int((bands == band).sum()), "rates": shares})
    if outcome.before is not None:
        kinds |= {name: outcome.changes == index for index, name in enumerate(CHANGES) if index}
    return {
        "documents": len(corpus.names),
        "tokens": int(corpus.lengths.sum()),
        "short_documents": int(short.sum()),
        "short_tokens": int(corpus.lengths[short].sum()),
        "tokens_tested": int((windows.ends - np.maximum(windows.splits, np.r_[0, windows.ends][:-1])).sum()),
        "windows": windows.total,
        "tested": len(windows),
        "rates": {kind: _rate(hits, sampled) for kind, hits in kinds.items()},
        "by_duplicates": by_duplicates,
    }
