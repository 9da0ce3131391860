"""An ordered search for memorized windows.

A random window is almost never memorized, so candidates wait in queues of promising kinds. Each round tries the queue
that has lately paid best, for the kind of hit (Guess-like or not) of which there are fewer.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from memojax import progress
from memojax.data import templates
from memojax.data.corpus import Corpus
from memojax.data.formats import shown
from memojax.data.hashing import run_hashes, scramble, window_hashes
from memojax.data.listing import LICENCE
from memojax.data.rouge import rouge
from memojax.data.table import Samples
from memojax.errors import UserError
from memojax.model.tokenizer import Tokenizer
from memojax.runs.inputs import Counts, open_corpus, reading
from memojax.runs.models import Model
from memojax.shapes import Mask, Shape, Windows
from memojax.study import inputs
from memojax.study.job import StudyJob
from memojax.study.labelling import Labeller
from memojax.study.options import StudyOptions
from memojax.study.taxonomy.selector import PAPER_SIZES, Selection, Selector, Sizes, asked_sizes
from memojax.study.taxonomy.taxonomy import GUESS_RECALL

QUICKSTART_SIZES, QUICKSTART_LIMIT = Sizes(120, 60), 30_000
ROUND = 128  # windows tried before a queue is chosen again
_STEP = 12  # tokens from a hit to its neighbours
# Steps from a window of the stride, for each kind. Recall is rare but comes in passages; Guess is more varied if we
# don't follow its tables far.
_FURTHEST = (3, 1)
_TEMPLATES_AMONG = 40_000  # windows with the highest ROUGE-L
_BLOCK = 8192


def target_sizes(options: StudyOptions) -> Sizes:
    default = PAPER_SIZES if options.corpus else QUICKSTART_SIZES
    return asked_sizes(options.train_per_class, options.eval_per_class) or default


def search(job: StudyJob, model: Model) -> inputs.Found:
    """Searches the corpus until the study's classes can be filled."""
    options, source, shape, sizes = job.options, model.source, job.shape, target_sizes(job.options)
    limit = options.scan_limit or (np.inf if options.corpus else QUICKSTART_LIMIT)
    counts: Counts = collections.Counter()
    progress.note(f"Searching {shown(', '.join(options.corpus)) or 'this Python installation'} for memorized windows")
    with open_corpus(options.corpus, reading(options, source), counts) as corpus:
        if corpus.lengths.max() < shape.length:
            raise UserError(f"no document of the corpus is as long as a window of {shape.length} tokens")
        state = Search(corpus, shape, source.tokenizer, Labeller(job, model), options.seed)

        def table(with_counts: bool) -> Samples:
            positions, memorized = np.array(sorted(state.found.items()), np.int64).reshape(-1, 2).T
            samples = corpus.table(positions, shape, source.tokenizer, source.vocab_size)
            samples.record_verdicts(np.arange(len(samples)), memorized)
            inputs.add_features(samples, source, options, every_row=True)
            if with_counts:
                samples.columns["sequence_duplicates"][:] = corpus.duplicates(samples.tokens[:, shape.prefix :])
            return samples

        def enough() -> bool:
            # The columns that a user's nodes read come only once the table is stored.
            taxonomies = [taxonomy for taxonomy in job.taxonomies if not taxonomy.conditions] or [GUESS_RECALL]
            samples = table(any("sequence_duplicates" in taxonomy.needs for taxonomy in taxonomies))
            selector = Selector(samples, options.seed, options.split, label=lambda _: None)
            return all(isinstance(selector.select(taxonomy, sizes), Selection) for taxonomy in taxonomies)

        next_check = sum(sizes)
        background = state.draw_background(int(1.5 * sum(sizes)), np.ceil(limit / 2))
        with progress.bar("Searching", None) as bar:
            for _ in itertools.chain(background, state.rounds()):
                hits = sum(state.found.values())
                bar.set_postfix(memorized=hits, refresh=False)
                bar.update(state.tried - bar.n)
                if state.tried >= limit or (hits >= next_check and enough()):
                    break
                if hits >= next_check:
                    next_check = int(1.05 * hits) + 1
        totals = {"documents in the corpus": len(corpus.names), "tokens in the corpus": int(corpus.lengths.sum())}
        return inputs.Found(table(with_counts=True), corpus.digest, {**totals, "windows tried": state.tried, **counts})


@dataclasses.dataclass
class _Queue:
    waiting: np.ndarray  # rows of: position, steps taken from the stride
    hits: float = 1  # Both decay, and start as a queue that always pays, so that each is tried.
    tried: float = 1


class Search:
    """`found` maps the position of each window worth keeping to whether it is memorized."""

    def __init__(
        self, corpus: Corpus, shape: Shape, tokenizer: Tokenizer | None, label: Callable[[Windows], Mask], seed: int
    ) -> None:
        self._corpus, self._shape, self._tokenizer, self._label = corpus, shape, tokenizer, label
        self.found: dict[int, bool] = {}
        self.tried = 0
        self._seen: set[int] = set()
        self._hits = [0, 0]

        positions = corpus.positions(shape.suffix, shape.length)
        hashes, suffixes = np.empty((2, len(positions)), np.uint64)
        overlap = np.empty(len(positions), np.float32)
        for start in range(0, len(positions), _BLOCK):
            rows = slice(start, start + _BLOCK)
            windows = self._windows(positions[rows])
            hashes[rows], suffixes[rows], overlap[rows] = (
                window_hashes(windows),
                run_hashes(windows[:, shape.prefix :], shape.suffix)[:, 0],
                rouge(windows, shape.prefix)[0],
            )
        # Distinct windows, in a seeded order that breaks all ties below.
        order = np.unique(scramble(hashes, seed), return_index=True)[1]
        positions, overlap, duplicates = (
            positions[order],
            overlap[order],
            corpus.count_runs(suffixes[order], shape.suffix),
        )
        documents = corpus.documents_at(positions)
        licence = np.array([bool(LICENCE.search(name.rpartition("/")[2])) for name in corpus.names], bool)[documents]
        templated = np.zeros(len(positions), bool)
        likeliest = np.argsort(-overlap, kind="stable")[:_TEMPLATES_AMONG]
        templated[likeliest] = self._templated(self._windows(positions[likeliest]))

        def queue(members: Mask, score: np.ndarray) -> _Queue:
            rows = np.flatnonzero(members)
            rows = rows[np.argsort(-score[rows], kind="stable")]
            return _Queue(_waiting(positions[rows[_spread(documents[rows])]]))

        similar = (overlap >= 0.5) | templated
        self._random = _Queue(_waiting(positions))
        self._neighbours = [_Queue(_waiting(positions[:0])) for _ in _FURTHEST]
        self._queues = (
            [self._neighbours[0], queue(~similar & licence, duplicates), queue(~similar & ~licence, duplicates)],
            [self._neighbours[1], queue(templated, duplicates), queue(similar & ~templated, overlap)],
        )

    def _windows(self, positions: np.ndarray) -> Windows:
        return self._corpus.windows(positions, self._shape.length)

    def _templated(self, windows: Windows) -> list[bool]:
        if self._tokenizer is None:
            return [False] * len(windows)
        return [
            templates.is_incrementing(text) or templates.is_periodic(text) for text in self._tokenizer.decode(windows)
        ]

    def draw_background(self, count: int, limit: float) -> Iterator[None]:
        """Keep windows drawn uniformly until `count` are Non-Memo, or `limit` have been tried. Yields each round."""
        while count > 0 and self.tried < limit and self._random.waiting.size:
            positions, _, memorized = self._try(self._random, int(min(count, ROUND, limit - self.tried)))
            self.found |= dict(zip(positions.tolist(), memorized.tolist(), strict=True))
            count -= int((~memorized).sum())
            yield

    def rounds(self) -> Iterator[None]:
        """Yields after each round, until no candidate is left."""
        while kinds := [kind for kind in (0, 1) if any(queue.waiting.size for queue in self._queues[kind])]:
            kind = min(kinds, key=self._hits.__getitem__)
            queue = max((q for q in self._queues[kind] if q.waiting.size), key=lambda q: (q.hits + 0.5) / q.tried)
            positions, steps, memorized = self._try(queue, ROUND)
            queue.hits, queue.tried = 0.7 * queue.hits + memorized.sum(), 0.7 * queue.tried + len(positions)
            self._hits[kind] += memorized.sum()
            self.found |= dict.fromkeys(positions[memorized].tolist(), True)
            centres = np.stack([positions, steps + 1], axis=1)[memorized & (steps < _FURTHEST[kind])].repeat(2, axis=0)
            centres[:, 0] += np.resize([-_STEP, _STEP], len(centres))
            near = self._neighbours[kind]
            near.waiting = np.concatenate(
                [near.waiting, centres[self._corpus.holds_window(centres[:, 0], self._shape.length)]]
            )
            yield

    def _try(self, queue: _Queue, count: int) -> tuple[np.ndarray, np.ndarray, Mask]:
        """Labels the queue's next windows. A suffix is tried once, or one line of boilerplate could fill a class."""
        chosen: list[np.ndarray] = []
        while queue.waiting.size and len(chosen) < count:
            entries, queue.waiting = np.split(queue.waiting, [count - len(chosen)])
            suffixes = self._corpus.hashes(entries[:, 0] + self._shape.prefix, self._shape.suffix)
            for entry, key in zip(entries, suffixes.tolist(), strict=True):
                if key not in self._seen:
                    self._seen.add(key)
                    chosen.append(entry)
        positions, steps = np.array(chosen, np.int64).reshape(-1, 2).T
        self.tried += len(chosen)
        return positions, steps, self._label(self._windows(positions))


def _waiting(positions: np.ndarray) -> np.ndarray:
    return np.stack([positions, np.zeros_like(positions)], axis=1)


def _spread(documents: np.ndarray, each: int = 8) -> np.ndarray:
    """An order in which every document has had `each` turns before any has more, so that no one file fills a class."""
    by_document = np.argsort(documents, kind="stable")
    turn = np.empty(len(documents), np.int64)
    turn[by_document] = np.arange(len(documents)) - np.searchsorted(documents[by_document], documents[by_document])
    return np.argsort(turn // each, kind="stable")
