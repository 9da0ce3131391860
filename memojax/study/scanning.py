"""Scans a corpus until the study's classes can be filled."""

import collections
import itertools

import numpy as np
import pyarrow as pa

from memojax import progress
from memojax.config import Config
from memojax.data.corpus import Corpus
from memojax.data.formats import shown
from memojax.data.search import Search
from memojax.data.table import Samples, token_type
from memojax.errors import UserError
from memojax.model.source import Source
from memojax.shapes import WINDOW, Mask
from memojax.study import inputs
from memojax.study.job import Job, Model
from memojax.study.journal import labeller
from memojax.study.taxonomy.selection import PAPER_SIZES, Selection, Selector, Sizes, asked_sizes
from memojax.study.taxonomy.taxonomy import GUESS_RECALL

QUICKSTART_SIZES = Sizes(120, 60)
QUICKSTART_LIMIT = 30_000


def target_sizes(config: Config) -> Sizes:
    return asked_sizes(config.train_per_class, config.eval_per_class) or (
        PAPER_SIZES if config.corpus else QUICKSTART_SIZES
    )


def scan(job: Job, model: Model) -> inputs.Input:
    config, source, sizes = job.config, model.source, target_sizes(job.config)
    limit = config.scan_limit or (np.inf if config.corpus else QUICKSTART_LIMIT)
    counts: collections.Counter[str] = collections.Counter()
    progress.note(f"Scanning {shown(', '.join(config.corpus)) or 'this Python installation'} for memorized windows")
    with inputs.open_corpus(config, source, counts) as corpus:
        if corpus.lengths.max() < WINDOW:
            raise UserError(f"no document of the corpus is as long as a window of {WINDOW} tokens")
        search = Search(corpus, source.tokenizer, labeller(job, model), job.option("seed"))

        def table(with_counts: bool) -> Samples:
            positions, memorized = np.array(sorted(search.found.items()), np.int64).reshape(-1, 2).T
            samples = table_at(corpus, source, config, positions, memorized == 1)
            if with_counts:
                samples.columns["sequence_duplicates"][:] = corpus.duplicates(samples.tokens)
            return samples

        def enough() -> bool:
            # The columns that a user's nodes read come only once the table is stored.
            taxonomies = [taxonomy for taxonomy in job.taxonomies if not taxonomy.conditions] or [GUESS_RECALL]
            samples = table(any("sequence_duplicates" in taxonomy.needs for taxonomy in taxonomies))
            selector = Selector(samples, job.option("seed"), job.option("split"), label=lambda _: None)
            return all(isinstance(selector.select(taxonomy, sizes), Selection) for taxonomy in taxonomies)

        next_check = sum(sizes)
        background = search.draw_background(int(1.5 * sum(sizes)), np.ceil(limit / 2))
        with progress.bar("Scanning", None) as bar:
            for _ in itertools.chain(background, search.rounds()):
                hits = sum(search.found.values())
                bar.set_postfix(memorized=hits, refresh=False)
                bar.update(search.tried - bar.n)
                if search.tried >= limit:
                    break
                if hits >= next_check:
                    if enough():
                        break
                    next_check = int(1.05 * hits) + 1

        samples = table(with_counts=True)
        describe(samples, corpus, source)
        totals = {
            "documents in the corpus": len(corpus.names),
            "tokens in the corpus": corpus.length - len(corpus.names),
        }
        return inputs.Input(samples, corpus.digest, {**totals, "windows tried": search.tried, **counts})


def table_at(corpus: Corpus, source: Source, config: Config, positions: np.ndarray, memorized: Mask) -> Samples:
    """A window's id is its position in the corpus."""
    samples = Samples(pa.array(positions), corpus.windows(positions).astype(token_type(source.architecture.vocab)))
    samples.record_verdicts(np.arange(len(samples)), memorized)
    inputs.add_features(samples, source, config, every_row=True)
    return samples


def describe(samples: Samples, corpus: Corpus, source: Source) -> None:
    """Adds where each window stands and, if the model has a tokenizer, its text."""
    positions = np.array(samples.ids)
    documents = corpus.documents_at(positions)
    described = {
        "source": [corpus.names[document] for document in documents],
        "token_offset": positions - corpus.starts[documents],
    }
    if source.tokenizer:
        described["text"] = source.tokenizer.decode(samples.tokens)
    samples.carried = {name: pa.chunked_array([values]) for name, values in described.items()}
