"""Computes the features that a table did not bring."""

import math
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
    for rows in _blocks(np.isnan(columns["rouge_l"] + columns["rouge_3"]), "ROUGE"):
        for name, values in zip(("rouge_l", "rouge_3"), rouge(samples.tokens[rows], samples.shape.prefix), strict=True):
            columns[name][rows] = np.where(np.isnan(columns[name][rows]), values, columns[name][rows])

    incrementing = columns["is_incrementing"]
    repeating = columns["is_repeating"]
    lacks_code = np.isnan(columns["is_code"]) & (detector in code.DETECTORS)
    for rows in _blocks(wanted & (np.isnan(incrementing + repeating) | lacks_code), "Text features"):
        texts = decode(samples.tokens[rows])
        for row, text in zip(rows, texts, strict=True):
            if math.isnan(incrementing[row]):
                incrementing[row] = templates.is_incrementing(text)
            if math.isnan(repeating[row]):
                repeating[row] = not incrementing[row] and templates.is_periodic(text)
        gaps = np.flatnonzero(lacks_code[rows])
        if gaps.size:
            columns["is_code"][rows[gaps]] = code.DETECTORS[detector]([texts[gap] for gap in gaps])


def _blocks(mask: Mask, description: str) -> Iterator[np.ndarray]:
    """Yields the marked rows a block at a time, and shows the progress."""
    rows = np.flatnonzero(mask)
    with progress.bar(description, len(rows), quiet_for=2) as bar:
        for start in range(0, len(rows), _BLOCK):
            block = rows[start : start + _BLOCK]
            yield block
            bar.update(len(block))
