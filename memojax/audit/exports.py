"""What an audit leaves for other work: a table of windows for a study, and cases for knock-outs."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa

from memojax.ablation.cases import Cases
from memojax.audit.outcome import GUESS, RECALL, Outcome
from memojax.audit.records import stored_table, table_path
from memojax.audit.spans import Spans, record_keys
from memojax.data.features import complete_features
from memojax.data.table import CATEGORIES, write_samples
from memojax.errors import UserError
from memojax.report.section import grouped
from memojax.runs.folder import Writer
from memojax.runs.models import Model
from memojax.shapes import Shape

_BACKGROUND = 20_000  # windows that are not memorized, for a study to draw Non-Memo from
_CASES = 256  # of each class
_CASE = pa.struct(
    {
        "category": pa.string(),
        "record": pa.uint64(),
        "context": pa.list_(pa.int32()),
        "continuation": pa.list_(pa.int32()),
    }
)


def study_table(model: Model, outcome: Outcome) -> dict[Path, Writer]:
    """Returns the writer of a table of windows for a study: the audit's hits, and a sample of its other windows.

    A study takes only whole windows, and it bars end-of-text, so a hit whose suffix holds that is left out. It shows
    the model no more than a prefix, so it labels anew the windows that were given more here.
    """
    questions, source = outcome.questions, model.source
    windows, corpus = questions.windows, questions.corpus
    shape = Shape(questions.cutting.prefix, questions.cutting.suffix)
    is_whole = (windows.lengths == shape.suffix) & (windows.ends - windows.positions == shape.length)
    is_hit = outcome.windows.verbatim
    hits = np.flatnonzero(is_whole & is_hit)
    holds_end = np.isin(corpus.windows(windows.splits[hits], shape.suffix), source.config_end_ids).any(1)
    others = np.random.default_rng(questions.options.seed).permutation(np.flatnonzero(is_whole & ~is_hit))
    rows = np.union1d(hits[~holds_end], others[:_BACKGROUND])
    if not source.tokenizer or not rows.size:
        return {}
    samples = corpus.table(windows.positions[rows], shape, source.tokenizer, source.vocab_size)
    is_labelled = windows.cut[rows]
    samples.record_verdicts(np.flatnonzero(is_labelled), is_hit[rows[is_labelled]])
    samples.columns["sequence_duplicates"][:] = questions.duplicates[rows]
    complete_features(samples, np.ones(len(rows), bool), source.tokenizer.decode, "builtin")
    categories = np.where(is_labelled, outcome.windows.category[rows], -1)
    stamp = model.stamp(shape)._replace(corpus_sha256=corpus.digest)
    return {model.table: lambda path: write_samples(path, samples, categories, stamp)}


def case_table(outcome: Outcome, heldout: Outcome | None) -> pa.Table:
    """Returns the cases for knock-outs: a sample of the Guess hits, of the Recall hits, and of other text.

    A hit is a whole answer if one comes out, or else a window. The other text is held-out text as far as there is any.
    """
    questions = outcome.questions
    rng = np.random.default_rng(questions.options.seed)

    def draw(spans: Spans) -> list[tuple]:
        """Returns the record's key, the context and the continuation of some spans, of which none is a copy."""
        corpus = spans.corpus
        keys = record_keys(corpus)[spans.records]
        offsets = spans.splits - corpus.starts[corpus.documents_at(spans.splits)]
        distinct = np.unique(keys + offsets.astype(np.uint64), return_index=True)[1]
        chosen = rng.permutation(distinct)[:_CASES]
        return list(zip(keys[chosen], *spans[chosen].pairs(), strict=True))

    others = [case for one in (heldout, outcome) if one for case in draw(one.questions.windows[one.matches < 0])]
    if not others and questions.tokenizer:  # The model knows all by heart, so Python's own manual is the other text.
        ids = questions.tokenizer.encode("".join(topics[name] for name in sorted(topics))[:50_000])
        pieces = enumerate(ids[: len(ids) // 64 * 64].reshape(-1, 2, 32))
        others = [(number, [*questions.cutting.bos_ids, *context], rest) for number, (context, rest) in pieces]
    cases = [("Non-Memo", *case) for case in others[:_CASES]]
    is_in_verbatim_answer = np.isin(questions.windows.answers, questions.answer_numbers[outcome.answers.verbatim])
    for category in (GUESS, RECALL):
        answers = questions.answers[outcome.answers.category == category]
        windows = questions.windows[(outcome.windows.category == category) & ~is_in_verbatim_answer]
        cases += [(CATEGORIES[category], *case) for case in draw(answers.joined(windows))]
    return pa.Table.from_struct_array(pa.array(cases, _CASE))


def hit_cases(model: Model, count: int) -> Cases:
    """Reads at most `count` cases of each class that the model's audit has."""
    if not table_path(model, "cases").exists():
        raise UserError(
            f"{model.root} has neither a study nor a current audit; `memojax run` or `memojax scan` comes first"
        )
    by_class = grouped(stored_table(model, "cases").to_pylist(), "category")
    if "Non-Memo" not in by_class or len(by_class) < 2:
        lacking = "hits" if "Non-Memo" in by_class else "other text"
        raise UserError(f"the audit of {model.name} has no {lacking} to compare")
    classes = tuple(by_class)
    rows = [row for name in classes for row in by_class[name][:count]]
    return Cases(
        "audit",
        "audit",
        classes,
        ids=list(range(len(rows))),
        labels=np.array([classes.index(row["category"]) for row in rows]),
        groups=np.unique(np.array([row["record"] for row in rows], np.uint64), return_inverse=True)[1],
        contexts=[np.array(row["context"]) for row in rows],
        continuations=[np.array(row["continuation"]) for row in rows],
    )
