"""What the benchmarks run on, and its arithmetic. Text comes from the standard library, so none is shipped."""

import sysconfig
from collections.abc import Sequence
from math import ceil
from pathlib import Path

import numpy as np

from memojax.backends.jax.windows import StudyModel
from memojax.model.architecture import Architecture
from memojax.model.tokenizer import Tokenizer
from memojax.shapes import PAPER
from memojax.study.probe.cnn import DENSE_WIDTH, Variant, variants


def library_files() -> list[Path]:
    """Code, and the prose of Python's help topics."""
    library = Path(sysconfig.get_path("stdlib"))
    return sorted([*library.glob("*.py"), library / "pydoc_data" / "topics.py"])


def library_tokens(tokenizer: Tokenizer) -> np.ndarray:
    return np.concatenate(tokenizer.encode([path.read_text(encoding="utf-8") for path in library_files()]))


def natural_windows(tokenizer: Tokenizer, count: int) -> np.ndarray:
    """Distinct windows that don't overlap, in a seeded order."""
    tokens = library_tokens(tokenizer)
    windows = np.unique(tokens[: len(tokens) // PAPER.length * PAPER.length].reshape(-1, PAPER.length), axis=0)
    return np.random.default_rng(0).choice(windows, count, replace=False)


def partly_memorized(lm: StudyModel, count: int, share: float = 0.03) -> np.ndarray:
    """Returns natural windows, of which this share, evenly spread, are given the model's own suffix."""
    windows, rows = natural_windows(lm.tokenizer, count), np.linspace(0, count - 1, ceil(share * count), dtype=int)
    windows[rows, PAPER.prefix :] = lm.greedy(windows[rows, : PAPER.prefix])
    return windows


def random_attention(*shape: int) -> np.ndarray:
    """Causal maps with rows that sum to 1, rounded to float16."""
    weights = np.tril(np.random.default_rng(0).random((*shape, PAPER.length, PAPER.length), np.float32) ** 8 + 1e-6)
    return (weights / weights.sum(-1, keepdims=True)).astype(np.float16).astype(np.float32)


def decoder_flops(
    architecture: Architecture, tokens: int, predictions: int = PAPER.suffix, candidate_ids: int = 0
) -> float:
    """The dense products of one window. The last block needs only keys and values where nothing is predicted."""
    a = architecture
    qkv, rest = 3 * a.hidden_size**2, a.hidden_size**2 + 2 * a.hidden_size * a.intermediate_size
    return 2 * (
        tokens * (a.layers * qkv + (a.layers - 1) * rest)
        + predictions * (rest + a.hidden_size * (candidate_ids or a.vocab))
    )


def cnn_flops(layers: int, first: int, rest: int, among: Sequence[Variant] = ()) -> float:
    """One window through the eight variants by direct convolution: `first` passes of conv1, `rest` of the others."""
    total = 0
    for variant in among or variants():
        (side1, side2), taps = variant.sides(PAPER.length), variant.kernel**2 * variant.features
        total += first * 4 * side1**2 * taps * layers + rest * side2**2 * variant.features * (4 * taps + DENSE_WIDTH)
    return 2 * total
