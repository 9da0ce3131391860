"""What an audit leaves for other work: a table of windows for a study, and cases for knock-outs."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa

from memojax.ablation.cases import NON_MEMO, PRIVATE, STOCK, Cases
from memojax.audit.leaks import Leaks
from memojax.audit.outcome import GUESS, RECALL, Outcome, Questions
from memojax.audit.records import AUDIT, stored_table, table_path
from memojax.audit.spans import Spans, record_keys
from memojax.data.features import complete_features
from memojax.data.files import read_records
from memojax.data.formats import identify
from memojax.data.table import CATEGORIES, Samples, write_samples
from memojax.errors import UserError
from memojax.report.section import Row, grouped
from memojax.runs.folder import RunFolder, Writer
from memojax.runs.inputs import corpus_signature
from memojax.runs.models import Model
from memojax.shapes import Rows, Shape

_BACKGROUND = 20_000  # windows that are not memorized, for a study to draw Non-Memo from
_CASES = 1000  # of each class
_CASE = pa.struct(
    {
        "category": pa.string(),
        "record": pa.uint64(),
        "file": pa.string(),
        "context": pa.list_(pa.int32()),
        "continuation": pa.list_(pa.int32()),
        # A study's window of an answer ends so many tokens into the continuation. It is 0 if there is to be none.
        "focus": pa.int64(),
    }
)
_ANSWER_SUFFIX = 8  # tokens, which few answers lack
_SHORTEST_WINDOW = 25  # that the study's CNNs take
_MOST_GROUPS = 12


def study_table(model: Model, outcome: Outcome, cases: pa.Table) -> dict[Path, Writer]:
    """Returns the writer of a table of windows for a study. If most of the audit is of chats, they end in answers."""
    questions, source = outcome.questions, model.source
    if not source.tokenizer:
        return {}
    windows, corpus = questions.windows, questions.corpus
    if len(questions.answers) and (windows.answers >= 0).mean() > 0.5:
        samples = _answer_windows(questions, cases)
        categories = np.full(len(samples), -1)
    else:
        shape = Shape(questions.cutting.prefix, questions.cutting.suffix)
        rows = _plain_rows(outcome, shape, source.config_end_ids)
        if not rows.size:
            return {}
        samples = corpus.table(windows.positions[rows], shape, source.tokenizer, source.vocab_size)
        # A study shows the model no more than a prefix, so it labels anew the windows that were given more here.
        is_labelled = windows.cut[rows]
        samples.record_verdicts(np.flatnonzero(is_labelled), outcome.windows.verbatim[rows[is_labelled]])
        samples.columns["sequence_duplicates"][:] = questions.duplicates[rows]
        complete_features(samples, np.ones(len(rows), bool), source.tokenizer.decode, "builtin")
        categories = np.where(is_labelled, outcome.windows.category[rows], -1)
    stamp = model.stamp(samples.shape)._replace(corpus_sha256=corpus.digest)
    return {model.table: lambda path: write_samples(path, samples, categories, stamp)}


def _plain_rows(outcome: Outcome, shape: Shape, end_ids: tuple[int, ...]) -> Rows:
    """Returns the hits among the whole windows of plain documents, and a sample of the other such windows.

    A study bars end-of-text, so a hit whose suffix holds that is left out.
    """
    questions = outcome.questions
    windows = questions.windows
    is_whole = (windows.lengths == shape.suffix) & (windows.ends - windows.positions == shape.length)
    is_whole &= windows.answers < 0
    is_hit = outcome.windows.verbatim
    hits = np.flatnonzero(is_whole & is_hit)
    holds_end = np.isin(questions.corpus.windows(windows.splits[hits], shape.suffix), end_ids).any(1)
    others = np.random.default_rng(questions.options.seed).permutation(np.flatnonzero(is_whole & ~is_hit))
    return np.union1d(hits[~holds_end], others[:_BACKGROUND])


def _answer_windows(questions: Questions, cases: pa.Table) -> Samples:
    """Cuts a window of one length from each case that has a focus and enough tokens.

    A window ends at its case's focus, or a suffix's length into the continuation if that is later. The prefix is the
    longest that nine in ten prompts can fill, of those that are long enough for the CNNs.
    """
    cutting, answers = questions.cutting, questions.answers
    suffix = min(_ANSWER_SUFFIX, cutting.suffix)
    shortest_prefix = _SHORTEST_WINDOW - suffix
    longest_prefix = cutting.prefix + cutting.suffix - suffix
    prompt_lengths = answers.splits - answers.origins
    usable = prompt_lengths[prompt_lengths >= shortest_prefix].clip(max=longest_prefix)
    shape = Shape(int(np.quantile(usable, 0.1)) if usable.size else shortest_prefix, suffix)
    rows = cases.to_pylist()
    for row in rows:
        up_to_focus = row["context"] + row["continuation"][: max(row["focus"], suffix)]
        row["tokens"] = up_to_focus[-shape.length :]
    kept = np.flatnonzero([row["focus"] > 0 and len(row["tokens"]) == shape.length for row in rows])
    windows = np.reshape([rows[number]["tokens"] for number in kept], (-1, shape.length))
    carried = {"file": cases["file"].take(kept), "audit_class": cases["category"].take(kept)}
    return Samples(pa.array(kept), windows, shape, carried=carried)


def case_table(outcome: Outcome, leaks: Leaks, heldout: Outcome | None) -> pa.Table:
    """Returns the cases for knock-outs: a sample of each class of hits, and of other text.

    The hits of plain documents are Guess or Recall, and those of chats Private or Stock. The other text is held-out
    text as far as there is any.
    """
    questions = outcome.questions
    rng = np.random.default_rng(questions.options.seed)

    def draw(category: str, spans: Spans, focus_ends: np.ndarray) -> list[tuple]:
        """Returns the cases of some spans, of which none is a copy."""
        corpus = spans.corpus
        keys = record_keys(corpus)[spans.records]
        documents = corpus.documents_at(spans.splits)
        offsets = spans.splits - corpus.starts[documents]
        distinct = np.unique(keys + offsets.astype(np.uint64), return_index=True)[1]
        chosen = rng.permutation(distinct)[:_CASES]
        focus = focus_ends - spans.splits
        return [
            (category, keys[row], corpus.names[documents[row]], *pair, focus[row])
            for row, *pair in zip(chosen, *spans[chosen].pairs(), strict=True)
        ]

    cases: list[tuple] = []
    for one in filter(None, (heldout, outcome)):
        windows = one.questions.windows
        is_answer = windows.answers >= 0
        is_unwritten = np.where(is_answer, ~one.windows.verbatim, one.matches < 0)
        # An answer's focus ends with the model's last mistake. A study never mixes held-out answers with others.
        greedy_tails = np.nan_to_num(one.windows.extraction_strength * windows.lengths).round().astype(int)
        focus_ends = np.where(is_answer & (not cases), windows.ends - greedy_tails, windows.splits)
        cases += draw(NON_MEMO, windows[is_unwritten], focus_ends[is_unwritten])
    del cases[_CASES:]
    if not cases and questions.tokenizer:  # The model knows all by heart, so Python's own manual is the other text.
        ids = questions.tokenizer.encode("".join(topics[name] for name in sorted(topics))[:50_000])
        for number, (context, rest) in enumerate(ids[: len(ids) // 64 * 64].reshape(-1, 2, 32)):
            cases.append((NON_MEMO, number, "", [*questions.cutting.bos_ids, *context], rest, 0))
    # Without a tokenizer a chat has no words, so it is judged as a plain document is.
    is_plain = (questions.windows.answers < 0) | (questions.tokenizer is None)
    for category in (GUESS, RECALL):
        hits = questions.windows[is_plain & (outcome.windows.category == category)]
        cases += draw(CATEGORIES[category], hits, hits.splits)
    if questions.tokenizer:
        private, value_ends, stock = _written_answers(outcome, leaks)
        cases += draw(PRIVATE, private, value_ends) + draw(STOCK, stock, stock.ends)
    return pa.Table.from_struct_array(pa.array(cases, _CASE))


def _written_answers(outcome: Outcome, leaks: Leaks) -> tuple[Spans, np.ndarray, Spans]:
    """Returns the private cases, the position in the corpus at which each one's flagged span ends, and the stock cases.

    Each flagged span that greedy decoding reproduces in an answer gives a private case. That is the whole answer if it
    is verbatim, and otherwise the span alone. A stock case is a verbatim answer without a flagged span, from a record
    that is not undecided.
    """
    questions = outcome.questions
    answers, secrets, particulars = questions.answers, questions.secrets.spans, leaks.particulars
    flagged = secrets[leaks.is_flagged_secret].joined(particulars.spans)
    is_greedy = np.r_[outcome.secrets.verbatim[leaks.is_flagged_secret], particulars.is_greedy]
    answer_of_span = answers.holding(flagged.ends - 1)
    greedy_spans = np.flatnonzero(is_greedy & (answer_of_span >= 0))
    is_in_verbatim = outcome.answers.verbatim[answer_of_span[greedy_spans]]
    with_answer, alone = greedy_spans[is_in_verbatim], greedy_spans[~is_in_verbatim]
    private = answers[answer_of_span[with_answer]].joined(flagged[alone])
    span_ends = flagged.ends[np.r_[with_answer, alone]]

    is_stock = outcome.answers.verbatim & ~np.isin(np.arange(len(answers)), answer_of_span)
    stock = answers[is_stock & ~np.isin(answers.records, particulars.undecided_records)]
    return private, span_ends, stock


def hit_cases(folder: RunFolder, model: Model, count: int, group_by: str | None = None) -> Cases:
    """Reads at most `count` cases of each class that the model's audit has.

    With `group_by`, the same hits are sorted into classes by that field of their records.
    """
    if not table_path(model, "cases").exists():
        raise UserError(
            f"{model.root} has no current audit; `memojax scan` comes first or, without --group_by, `memojax run`"
        )
    by_class = grouped(stored_table(model, "cases").to_pylist(), "category")
    if NON_MEMO not in by_class or len(by_class) < 2:
        lacking = "hits" if NON_MEMO in by_class else "other text"
        raise UserError(f"the audit of {model.name} has no {lacking} to compare")
    rows = [row for of_class in by_class.values() for row in of_class[:count]]
    names = _groups(folder, model, rows, group_by) if group_by else [row["category"] for row in rows]
    classes = NON_MEMO, *sorted(set(names) - {NON_MEMO})
    return Cases(
        "audit",
        "audit",
        classes,
        ids=list(range(len(rows))),
        labels=np.array(list(map(classes.index, names))),
        groups=np.unique(np.array([row["record"] for row in rows], np.uint64), return_inverse=True)[1],
        contexts=[np.array(row["context"]) for row in rows],
        continuations=[np.array(row["continuation"]) for row in rows],
    )


def _groups(folder: RunFolder, model: Model, cases: list[Row], field: str) -> list[str]:
    """Returns each case's class, which for a hit is a name such as "team=sales", by a field of its record."""
    facts = AUDIT.of(model)
    audited = facts and facts.fingerprint and facts.fingerprint.files["corpus"]
    if audited != corpus_signature(folder.record.config["corpus"]) or "file" not in cases[0]:
        raise UserError("--group_by reads the corpus, which has changed since the audit; `memojax scan` comes first")
    values: dict[str, object] = {}
    for origin in {case["file"].rpartition(":")[0] for case in cases if case["category"] != NON_MEMO}:
        path = Path(origin)
        records = read_records(path, identify(path, [field]), [field]) if path.is_file() else ()
        values |= {f"{origin}:{number}": record[field] for number, record in records if record.get(field) is not None}
    if not values:
        raise UserError(f"group_by: no record in the corpus's local data files has a field `{field}`")
    names = [
        NON_MEMO if case["category"] == NON_MEMO else f"{field}={values.get(case['file'], '(none)')}" for case in cases
    ]
    if len(set(names) - {NON_MEMO}) > _MOST_GROUPS:  # The page shows each, so they must not be the records' own values.
        raise UserError(f"group_by: `{field}` has over {_MOST_GROUPS} different values among the hits")
    return names
