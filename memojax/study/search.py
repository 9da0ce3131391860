"""An ordered search for memorized windows.

A random window is almost never memorized, so candidates wait in queues of promising sorts. A hit is a window that
proves to be memorized. Each round tries the queue that has lately paid best, for the kind of hit (Guess-like or
Recall-like) of which there are fewer. A window's position is the index of its first token in the corpus.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator

import numpy as np
import scipy

from memojax import progress
from memojax.data.corpus import Corpus
from memojax.data.formats import shown
from memojax.data.hashing import run_hashes, scramble, window_hashes
from memojax.data.listing import LICENCE
from memojax.data.rouge import rouge
from memojax.data.table import Samples
from memojax.data.templates import is_incrementing, is_periodic
from memojax.errors import UserError
from memojax.model.tokenizer import Tokenizer
from memojax.runs.inputs import open_corpus, reading
from memojax.runs.models import Model
from memojax.shapes import Mask, Shape
from memojax.study import inputs
from memojax.study.job import StudyJob
from memojax.study.labelling import Labeller
from memojax.study.options import StudyOptions
from memojax.study.taxonomy.selector import PAPER_SIZES, Selection, Selector, Sizes, asked_sizes
from memojax.study.taxonomy.taxonomy import GUESS_RECALL

QUICKSTART_SIZES = Sizes(120, 60)
QUICKSTART_LIMIT = 30_000
ROUND = 128  # windows tried before a queue is chosen again
_RECALL_LIKE, _GUESS_LIKE = 0, 1
_NEIGHBOURS = np.array([-12, 12])  # tokens from a hit, which is one step
# The most steps to go from a first hit, for each kind. Recall is rare but comes in passages; Guess is more varied if we
# don't follow its tables far.
_MOST_STEPS = (3, 1)
_TEMPLATES_AMONG = 40_000  # windows with the highest ROUGE-L
_WINDOWS_A_TURN = 8  # of one document
_BLOCK = 8192

Labels = dict[int, bool]  # whether the window at each position is memorized


def target_sizes(options: StudyOptions) -> Sizes:
    """Returns the sizes of a class that the search goes on until it can fill."""
    default = PAPER_SIZES if options.corpus else QUICKSTART_SIZES
    return asked_sizes(options.train_per_class, options.eval_per_class) or default


def search(job: StudyJob, model: Model) -> inputs.Found:
    """Searches the corpus until the study's classes can be filled."""
    options, source, shape = job.options, model.source, job.shape
    sizes = target_sizes(options)
    limit = options.scan_limit or (np.inf if options.corpus else QUICKSTART_LIMIT)
    counts = Counter[str]()
    found: Labels = {}

    def table(count_duplicates: bool) -> Samples:
        """Returns the windows that have been found so far, with their features."""
        positions, memorized = np.array(sorted(found.items()), int).reshape(-1, 2).T
        samples = corpus.table(positions, shape, source.tokenizer, source.vocab_size)
        samples.record_verdicts(np.arange(len(samples)), memorized)
        inputs.add_features(samples, source, options, every_row=True)
        if count_duplicates:
            samples.columns["sequence_duplicates"][:] = corpus.duplicates(samples.tokens[:, shape.prefix :])
        return samples

    def fills_all_classes() -> bool:
        # The columns that a user's nodes read come only once the table is stored.
        taxonomies = [taxonomy for taxonomy in job.taxonomies if not taxonomy.conditions] or [GUESS_RECALL]
        samples = table(any("sequence_duplicates" in taxonomy.needs for taxonomy in taxonomies))
        selector = Selector(samples, options.seed, options.split, label=lambda _: None)
        return all(isinstance(selector.select(taxonomy, sizes), Selection) for taxonomy in taxonomies)

    progress.note(f"Searching {shown(', '.join(options.corpus)) or 'this Python installation'} for memorized windows")
    with open_corpus(options.corpus, reading(options, source), counts) as corpus:
        if corpus.lengths.max() < shape.length:
            raise UserError(f"no document of the corpus is as long as a window of {shape.length} tokens")
        tried = 0
        next_check = sum(sizes)
        with progress.bar("Searching", None) as bar:
            for tried, kept in _rounds(job, model, corpus, int(1.5 * sum(sizes)), np.ceil(limit / 2)):
                found |= kept
                hits = sum(found.values())
                bar.set_postfix(memorized=hits, refresh=False)
                bar.update(tried - bar.n)
                if tried >= limit:
                    break
                if hits >= next_check:
                    if fills_all_classes():
                        break
                    next_check = int(1.05 * hits) + 1
        totals = {"documents in the corpus": len(corpus.names), "tokens in the corpus": int(corpus.lengths.sum())}
        return inputs.Found(table(count_duplicates=True), corpus.digest, {**totals, "windows tried": tried, **counts})


@dataclasses.dataclass
class _Queue:
    """Windows that wait to be tried, from the most promising on."""

    positions: np.ndarray
    kind: int = _RECALL_LIKE
    hits: float = 1  # Both decay, and start as those of a queue that always pays, so that each queue is tried.
    tried: float = 1
    steps: dict = dataclasses.field(default_factory=dict)  # by position, how far a neighbour is from its first hit


def _rounds(job: StudyJob, model: Model, corpus: Corpus, non_memo: int, limit: float) -> Iterator[tuple[int, Labels]]:
    """Yields, after each round, the number of windows tried so far and the round's windows that are worth keeping.

    First come windows drawn uniformly, all of which are kept, until `non_memo` of them are not memorized or `limit`
    have been tried. Then come the hits of the queues, until no candidate is left.
    """
    shape, label = job.shape, Labeller(job, model)
    uniform, *promising = _queues(corpus, shape, model.source.tokenizer, job.options.seed)
    neighbours = [_Queue(np.empty(0, int), kind) for kind in (_RECALL_LIKE, _GUESS_LIKE)]
    seen = set()

    def try_next(queue: _Queue, count: float) -> Labels:
        """Labels the queue's next windows. A suffix is tried once, or one line of boilerplate could fill a class."""
        chosen: list[int] = []
        while queue.positions.size and len(chosen) < count:
            position, queue.positions = queue.positions[0], queue.positions[1:]
            suffix = hash(corpus.read(position + shape.prefix, shape.suffix).tobytes())
            if suffix not in seen:
                seen.add(suffix)
                chosen.append(position)
        memorized = label(corpus.windows(np.array(chosen, int), shape.length))
        return dict(zip(chosen, memorized.tolist(), strict=True))

    while non_memo > 0 and len(seen) < limit and uniform.positions.size:
        labels = try_next(uniform, min(non_memo, ROUND, limit - len(seen)))
        non_memo -= len(labels) - sum(labels.values())
        yield len(seen), labels

    hits_by_kind = [0, 0]
    while waiting := [queue for queue in neighbours + promising if queue.positions.size]:
        # The kind with fewer hits goes first, and of its queues the one with the best recent rate of hits.
        queue = min(waiting, key=lambda one: (hits_by_kind[one.kind], one.kind, -(one.hits + 0.5) / one.tried))
        labels = try_next(queue, ROUND)
        hits = {position: True for position in labels if labels[position]}
        queue.hits = 0.7 * queue.hits + len(hits)
        queue.tried = 0.7 * queue.tried + len(labels)
        hits_by_kind[queue.kind] += len(hits)
        nearby = neighbours[queue.kind]
        for position in hits:
            steps = queue.steps.get(position, 0) + 1
            around = position + _NEIGHBOURS
            if steps <= _MOST_STEPS[queue.kind]:
                for neighbour in around[corpus.holds_window(around, shape.length)]:
                    nearby.steps.setdefault(neighbour, steps)
                    nearby.positions = np.append(nearby.positions, neighbour)
        yield len(seen), hits


def _queues(corpus: Corpus, shape: Shape, tokenizer: Tokenizer | None, seed: int) -> list[_Queue]:
    """Returns a queue of the corpus's distinct windows in a seeded order, and then four that share them out."""

    def describe(positions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the hashes of the windows and of their suffixes, and the ROUGE-L between prefix and suffix."""
        windows = corpus.windows(positions, shape.length)
        suffixes = run_hashes(windows[:, shape.prefix :], shape.suffix).ravel()
        return window_hashes(windows), suffixes, rouge(windows, shape.prefix)[0].astype(np.float32)

    positions = corpus.positions(shape.suffix, shape.length)
    blocks = np.array_split(positions, len(positions) // _BLOCK + 1)
    hashes, suffixes, overlap = map(np.concatenate, zip(*map(describe, blocks), strict=True))
    order = np.unique(scramble(hashes, seed), return_index=True)[1]  # It breaks all ties below.
    positions, overlap = positions[order], overlap[order]
    duplicates = corpus.count_runs(suffixes[order], shape.suffix)
    documents = corpus.documents_at(positions)
    licence = np.take([bool(LICENCE.search(name.rpartition("/")[2])) for name in corpus.names], documents)
    templated = np.zeros(len(positions), bool)
    if tokenizer:
        likeliest = np.argsort(-overlap, kind="stable")[:_TEMPLATES_AMONG]
        texts = tokenizer.decode(corpus.windows(positions[likeliest], shape.length))
        templated[likeliest] = [is_incrementing(text) or is_periodic(text) for text in texts]
    similar = (overlap >= 0.5) | templated

    def queue(kind: int, members: Mask, score: np.ndarray) -> _Queue:
        """Orders the members by score, but lets documents take turns, so that no one file fills a class."""
        rows = np.flatnonzero(members)[np.argsort(-score[members], kind="stable")]
        owners = documents[rows]
        place_in_document = scipy.stats.rankdata(owners, "ordinal") - scipy.stats.rankdata(owners, "min")
        turns = place_in_document // _WINDOWS_A_TURN
        return _Queue(positions[rows][np.argsort(turns, kind="stable")], kind)

    return [
        _Queue(positions),
        queue(_RECALL_LIKE, ~similar & licence, duplicates),
        queue(_RECALL_LIKE, ~similar & ~licence, duplicates),
        queue(_GUESS_LIKE, templated, duplicates),
        queue(_GUESS_LIKE, similar & ~templated, overlap),
    ]
