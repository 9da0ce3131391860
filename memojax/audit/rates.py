"""An audit's numbers, as run.json keeps them."""

from typing import Any

import numpy as np
from scipy import stats

from memojax.audit.windows import CHANGES, Tested
from memojax.shapes import Mask

# The highest duplicate count of each band but the last.
_BANDS = (1, 2, 5, 10, 20, 50, 100, 1000)


def _rate(hits: Mask, sampled: bool) -> dict[str, Any]:
    """A sample's interval is Clopper and Pearson's, at 95%."""
    count = int(hits.sum())
    low, high = map(float, stats.binomtest(count, len(hits)).proportion_ci()) if sampled else (None, None)
    return {"count": count, "share": count / len(hits), "low": low, "high": high}


def rates(tested: Tested) -> dict[str, Any]:
    corpus, shape = tested.corpus, tested.shape
    windows = int(corpus.window_counts(shape.stride, shape.length).sum())
    sampled, short = len(tested.positions) < windows, corpus.lengths < shape.length
    kinds = {
        "memorized": tested.memorized,
        "Guess": tested.categories == 1,
        "Recall": tested.categories == 2,
        "near misses": tested.near_misses,
    }
    by_duplicates, bands = [], np.searchsorted(_BANDS, tested.duplicates)
    for band in np.unique(bands).tolist():
        least, most = (0, *_BANDS)[band] + 1, (*_BANDS, None)[band]
        name = f"{least} or more" if most is None else str(least) if least == most else f"{least} to {most}"
        shares = {kind: _rate(hits[bands == band], sampled) for kind, hits in kinds.items()}
        by_duplicates.append({"duplicates": name, "tested": int((bands == band).sum()), "rates": shares})
    if tested.before is not None:
        kinds |= {name: tested.changes == index for index, name in enumerate(CHANGES) if index}
    return {
        "documents": len(corpus.names),
        "tokens": int(corpus.lengths.sum()),
        "short_documents": int(short.sum()),
        "short_tokens": int(corpus.lengths[short].sum()),
        "tokens_tested": int(np.minimum(np.diff(tested.positions), shape.suffix).sum()) + shape.suffix,
        "windows": windows,
        "tested": len(tested.positions),
        "rates": {kind: _rate(hits, sampled) for kind, hits in kinds.items()},
        "by_duplicates": by_duplicates,
    }
