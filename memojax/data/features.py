"""Computes the features that a table did not bring."""

from collections.abc import Callable, Iterator

import numpy as np

from memojax import progress
from memojax.data import code, templates
from memojax.data.rouge import rouge
from memojax.data.table import Samples
from memojax.shapes import Mask, Windows

_BLOCK = 8192


def complete_features(samples: Samples, wanted: Mask, decode: Callable[[Windows], list[str]], detector: str) -> None:
    """Fills the gaps in place: ROUGE in every row, and the features that need text in the `wanted` rows."""
    columns = samples.columns
    for rows in _blocks(np.isnan(columns["rouge_l"]) | np.isnan(columns["rouge_3"]), "ROUGE"):
        for name, values in zip(("rouge_l", "rouge_3"), rouge(samples.tokens[rows], samples.shape.prefix), strict=True):
            columns[name][rows] = np.where(np.isnan(columns[name][rows]), values, columns[name][rows])

    rules: dict[str, Callable[[list[str], np.ndarray], object]] = {
        "is_incrementing": lambda texts, _: list(map(templates.is_incrementing, texts)),
        "is_repeating": lambda texts, rows: (
            np.array(list(map(templates.is_periodic, texts)), bool) & (columns["is_incrementing"][rows] == 0)
        ),
    }
    if detector in code.DETECTORS:
        rules["is_code"] = lambda texts, _: code.DETECTORS[detector](texts)
    for rows in _blocks(wanted & np.any([np.isnan(columns[name]) for name in rules], axis=0), "Text features"):
        texts = decode(samples.tokens[rows])
        for name, rule in rules.items():
            gaps = np.flatnonzero(np.isnan(columns[name][rows]))
            columns[name][rows[gaps]] = rule([texts[gap] for gap in gaps], rows[gaps])


def _blocks(mask: Mask, description: str) -> Iterator[np.ndarray]:
    rows = np.flatnonzero(mask)
    with progress.bar(description, len(rows), quiet_for=2) as bar:
        for start in range(0, len(rows), _BLOCK):
            yield rows[start : start + _BLOCK]
            bar.update(min(_BLOCK, len(rows) - start))
