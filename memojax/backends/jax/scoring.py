"""Scores the tokens of texts of any lengths, exactly or in 16 bits. A token that several texts share is scored once."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from memojax.backends.jax.packing import Branches, fill_rows, in_order, packed, row_length
from memojax.backends.jax.passes import Encode, Shared, Unembed
from memojax.backends.jax.runner import Runner
from memojax.backends.jax.sequences import round_up
from memojax.backends.jax.tolerance import SAFETY
from memojax.backends.jax.unembedding import RoundedTable, round_table
from memojax.lm import Sampling, Texts, TokenScores
from memojax.model.tree_attention import shares_prefixes

_BATCHES_AT_ONCE = 16  # The hidden states of so many batches wait on the host to be unembedded.
# A sample of the texts is scored both ways, and the tolerance is a multiple of the farthest that a margin moves.
_SAMPLE_TOKENS = 1500
_FAR = 20  # A margin so far from zero may move as it likes.
_MOST_TOLERANCE = 2  # With more, too many records would be close calls.
_MOST_GREEDY = 0.85  # If more of the sample's tokens are greedy, most records would be scored again anyway.


class Scorer(NamedTuple):
    runner: Runner
    sampling: Sampling
    zscores: bool
    rounded_table: RoundedTable | None = None  # With this, all products are in 16 bits.

    def __call__(self, texts: Texts, positions: Texts) -> TokenScores:
        """Scores the tokens at each text's `positions`. The results are flat."""
        ends = np.cumsum([0, *map(len, positions)])
        scores = np.empty((len(TokenScores._fields), ends[-1]), np.float32)
        # Nothing from a text's last scored token on needs to be read.
        read = [text[: wanted[-1] if len(wanted) else 0] for text, wanted in zip(texts, positions, strict=True)]
        exact = self.rounded_table is None
        for size, rows in self._rows(read):
            trees, paths = packed(rows, size, read)
            first_scored = np.array([positions[row[0][0]][0] for row in rows])
            hidden = np.concatenate(self.runner.run(Encode(size, exact=exact), (*trees, first_scored)))
            owners = [(number, size * row) for row, branches in enumerate(rows) for number, _ in branches]
            parents = [start + path[positions[number] - 1] for (number, start), path in zip(owners, paths, strict=True)]
            targets = [texts[number][positions[number]] for number, _ in owners]
            pairs = np.concatenate(parents) << 32 | np.concatenate(targets, dtype=int)
            distinct, copies = np.unique(pairs, return_inverse=True)
            unembedding = Unembed(64, self.sampling, self.zscores, exact=exact)
            found = unembed(self.runner, unembedding, hidden[distinct >> 32], distinct % 2**32, self.rounded_table)
            places = np.concatenate([np.arange(ends[number], ends[number + 1]) for number, _ in owners])
            scores[:, places] = np.take(found, copies, axis=1)
        return TokenScores(*scores)

    def _rows(self, texts: Texts) -> Iterator[tuple[int, list[Branches]]]:
        """Yields some rows of trees at a time, with their length."""
        branches = in_order(texts)
        groups = collections.defaultdict(list)
        if not shares_prefixes(self.runner.decoder.architecture):
            for number, _ in branches:
                groups[int(round_up(len(texts[number]), 2))].append([(number, 0)])
        elif branches:
            size = row_length(texts, branches, self.runner.tuning.tree_slots)
            groups[size] = fill_rows(texts, branches, size, len(texts))
        for size, rows in sorted(groups.items()):
            at_once = _BATCHES_AT_ONCE * self.runner.full_batch(Encode(size))
            for first in range(0, len(rows), at_once):
                yield size, rows[first : first + at_once]


def unembed(
    runner: Runner, pass_: Unembed, hidden: np.ndarray, targets: np.ndarray, rounded: RoundedTable | None = None
) -> TokenScores:
    """Scores any number of single tokens from their hidden states."""
    count = len(targets)
    folded = np.arange(count + -count % pass_.length).reshape(-1, pass_.length).clip(max=count - 1)
    scores = runner.run(pass_, (hidden[folded], targets[folded]), Shared(rounded_table=rounded))
    return jax.tree.map(lambda part: part.ravel()[:count], scores)


class RoughScoring:
    """Scores texts in 16 bits for as long as a sample, which it also scores exactly, speaks for that."""

    def __init__(self) -> None:
        self.tolerance = 0.0

    def __call__(self, exact: Scorer, narrow: Runner, texts: Texts, positions: Texts) -> TokenScores | None:
        """Returns scores whose margins are off by at most `tolerance`, or None if the exact pass is better."""
        if self.tolerance > _MOST_TOLERANCE:
            return None
        rows = _sample(texts, positions)
        margins = exact([texts[row] for row in rows], [positions[row] for row in rows]).margins
        if np.mean(np.unique(margins) > 0) > _MOST_GREEDY:
            return None
        centered, mean = round_table(narrow.decoder.unembedding)
        table = RoundedTable(centered.view(np.uint16), mean)  # The pass wants its bits, and would copy it for them.
        scores = exact._replace(runner=narrow, rounded_table=table)(texts, positions)
        is_in_sample = np.isin(range(len(texts)), rows).repeat(list(map(len, positions)))
        movements = scores.margins[is_in_sample].clip(-_FAR, _FAR) - margins.clip(-_FAR, _FAR)
        has_overflowed = not np.isfinite(scores.losses).all()
        self.tolerance = np.inf if has_overflowed else max(self.tolerance, SAFETY * float(np.abs(movements).max()))
        return scores if self.tolerance <= _MOST_TOLERANCE else None


def _sample(texts: Texts, positions: Texts) -> np.ndarray:
    """Draws the numbers of some texts. Only tokens that they do not share count towards the sample's size."""
    own_tokens = np.zeros(len(texts), int)
    for number, shared in in_order(texts):
        own_tokens[number] = np.count_nonzero(positions[number] >= shared)
    drawn = np.random.default_rng(0).permutation(len(texts))
    return np.sort(drawn[: own_tokens[drawn].cumsum().searchsorted(_SAMPLE_TOKENS) + 1])
