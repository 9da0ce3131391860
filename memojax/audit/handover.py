"""What an audit leaves for other work: a table of windows for a study, and cases for knock-outs."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa

from memojax.ablation.cases import Cases
from memojax.audit import rates
from memojax.audit.outcome import Outcome
from memojax.audit.records import table_path
from memojax.audit.spans import Spans
from memojax.data.features import complete_features
from memojax.data.table import CATEGORIES, write_samples
from memojax.errors import UserError
from memojax.runs import sheets
from memojax.runs.folder import Writer
from memojax.runs.models import Model
from memojax.shapes import Shape

_BACKGROUND = 20_000  # windows that are not memorized, for a study to draw Non-Memo from
_CASES = 256  # of each class
_CASE = pa.schema(
    {
        "category": pa.string(),
        "record": pa.uint64(),
        "context": pa.list_(pa.int32()),
        "continuation": pa.list_(pa.int32()),
    }
)


def study_table(model: Model, outcome: Outcome, duplicates: np.ndarray) -> dict[Path, Writer]:
    """A study takes only whole windows, and it bars end-of-text, so a hit whose suffix holds that is left out.

    It shows the model no more than a prefix, so it labels anew the windows that were given more here.
    """
    questions, source, memorized = outcome.questions, model.source, outcome.windows.verbatim
    windows, corpus, shape = questions.windows, questions.corpus, Shape(*questions.cutting[:2])
    whole = (windows.lengths == shape.suffix) & (windows.ends - windows.positions == shape.length)
    hits = np.flatnonzero(whole & memorized)
    hits = hits[~np.isin(corpus.windows(windows.splits[hits], shape.suffix), source.config_end_ids).any(1)]
    others = np.random.default_rng(questions.options.seed).permutation(np.flatnonzero(whole & ~memorized))
    if not source.tokenizer or not (rows := np.sort(np.r_[hits, others[:_BACKGROUND]])).size:
        return {}
    samples, cut = (
        corpus.table(windows.positions[rows], shape, source.tokenizer, source.vocab_size),
        windows.cut[rows],
    )
    samples.record_verdicts(np.flatnonzero(cut), memorized[rows[cut]])
    samples.columns["sequence_duplicates"][:] = duplicates[rows]
    complete_features(samples, np.ones(len(rows), bool), source.tokenizer.decode, "builtin")
    stamp, categories = model.stamp(shape)._replace(corpus_sha256=corpus.digest), outcome.window_categories[rows]
    return {model.table: lambda path: write_samples(path, samples, np.where(cut, categories, -1), stamp)}


def case_table(outcome: Outcome, heldout: Outcome | None) -> pa.Table:
    """Holds a sample of the hits, and of other text. A hit is a whole answer if one comes out, or else a window."""
    questions, rng, rows = outcome.questions, np.random.default_rng(outcome.questions.options.seed), list[tuple]()

    def add(category: int, spans: Spans) -> None:
        keys, corpus = rates.record_keys(spans.corpus)[spans.records], spans.corpus
        places = spans.splits - corpus.starts[corpus.documents_at(spans.splits)]
        distinct = np.unique(keys + places.astype(np.uint64), return_index=True)[1]
        chosen = rng.permutation(distinct)[: _CASES - sum(row[0] == CATEGORIES[category] for row in rows)]
        rows.extend((CATEGORIES[category], *one) for one in zip(keys[chosen], *spans[chosen].pairs(), strict=True))

    for one in filter(None, (heldout, outcome)):
        add(0, one.questions.windows[one.matches < 0])
    if not rows and questions.tokenizer:  # The model knows all by heart, so Python's own manual is the other text.
        ids = questions.tokenizer.encode("".join(topics[name] for name in sorted(topics))[:50_000])
        pieces = ids[: len(ids) // 64 * 64].reshape(-1, 2, 32)[:_CASES]
        rows += [(CATEGORIES[0], n, np.r_[questions.cutting.lead, a].astype(int), b) for n, (a, b) in enumerate(pieces)]
    apart = ~np.isin(questions.windows.answers, questions.answer_numbers[outcome.answers.verbatim])
    for category in (1, 2):
        windows = questions.windows[apart & (outcome.window_categories == category)]
        add(category, questions.answers[outcome.answer_categories == category].joined(windows))
    return pa.Table.from_pylist([dict(zip(_CASE.names, row, strict=True)) for row in rows], _CASE)


def hit_cases(model: Model, count: int) -> Cases:
    """Returns at most `count` cases of each class that the model's audit has."""
    if not (path := table_path(model, "cases")).exists():
        raise UserError(
            f"{model.root} has neither a study nor a current audit; `memojax run` or `memojax scan` comes first"
        )
    stored = sheets.read_table(path).to_pylist()
    kinds = {name: some for name in CATEGORIES if (some := [row for row in stored if row["category"] == name][:count])}
    if CATEGORIES[0] not in kinds or len(kinds) < 2:
        raise UserError(
            f"the audit of {model.name} has no {'hits' if CATEGORIES[0] in kinds else 'other text'} to compare"
        )
    rows = [row for some in kinds.values() for row in some]
    labels = np.repeat(np.arange(len(kinds)), list(map(len, kinds.values())))
    groups = np.unique(np.array([row["record"] for row in rows], np.uint64), return_inverse=True)[1]
    contexts, continuations = ([np.array(row[name]) for row in rows] for name in ("context", "continuation"))
    return Cases("audit", "audit", tuple(kinds), list(range(len(rows))), labels, groups, contexts, continuations)
