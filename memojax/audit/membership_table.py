"""The table of each record's membership scores. docs/run-folder.md describes its columns."""

import zlib

import numpy as np
import pyarrow as pa

from memojax.audit import membership
from memojax.audit.outcome import Outcome
from memojax.audit.spans import Spans, record_keys
from memojax.audit.text_columns import Columns, id_column, strings
from memojax.shapes import Rows


def membership_table(trained: Outcome, heldout: Outcome) -> pa.Table:
    """Returns a row of membership scores for each scored record, with a column `key` that its copies share.

    A held-out record that also stands in the corpus was not really held out, so it gets no row. The last column is a
    control, which scores the tokens without any model.
    """
    parts, ids, tokens = [], [], list[np.ndarray]()
    for outcome in (trained, heldout):
        corpus = outcome.questions.corpus
        spans, groups = _scored_spans(outcome)
        records = np.unique(spans.records)
        scored = [np.concatenate(spans[rows].pairs()[1]) for rows in groups]
        columns = {
            "file": strings(corpus.record_names).take(records),
            "member": np.full(len(records), outcome is trained),
            "key": record_keys(corpus)[records],
            **_score_columns(outcome, scored),
        }
        parts.append(pa.table(columns))
        ids += [corpus.ids[record] for record in records]
        tokens += scored
    table = pa.concat_tables(parts).add_column(1, "id", id_column(ids))
    is_member = np.array(table["member"])
    keys = np.array(table["key"])
    rows = np.flatnonzero(is_member | ~np.isin(keys, record_keys(trained.questions.corpus)))
    seed = trained.questions.options.seed
    control = membership.text_only([tokens[row] for row in rows], is_member[rows], keys[rows], seed)
    return table.take(rows).append_column(membership.TEXT_ONLY, [control])


def _scored_spans(outcome: Outcome) -> tuple[Spans, list[Rows]]:
    """Returns the spans on which membership is scored, and for each record in turn the indices of its spans.

    Those spans are the answers, and the start of each plain document.
    """
    spans = outcome.questions.answers.joined(outcome.questions.openings)
    order = spans.splits.argsort()
    rows_by_record = np.split(order, np.flatnonzero(np.diff(spans.records[order])) + 1) if spans else []
    return spans, rows_by_record


def _model_scores(outcome: Outcome) -> np.ndarray:
    """Returns the scores of `membership.from_the_model`, as an array with a row for each of the three."""
    spans, groups = _scored_spans(outcome)
    lengths = spans.lengths
    scores = (outcome.examiner.token_scores(outcome.membership_addresses[rows], lengths[rows]) for rows in groups)
    return np.reshape([membership.from_the_model(one.losses, one.logprob_zscores) for one in scores], (-1, 3)).T.astype(
        float
    )


def _score_columns(outcome: Outcome, scored_tokens: list[np.ndarray]) -> Columns:
    """Returns the membership scores that need the model. `scored_tokens` has the tokens of each scored record."""
    columns = dict(zip(membership.FROM_THE_MODEL, _model_scores(outcome), strict=True))
    tokenizer = outcome.questions.tokenizer
    if tokenizer:
        texts = (tokenizer.decode([tokens])[0] for tokens in scored_tokens)
        columns["zlib"] = columns["loss"] / [len(zlib.compress(text.encode())) for text in texts]
    if outcome.before:
        columns["reference"] = columns["loss"] - _model_scores(outcome.before)[0]
    return {name: pa.array(values, from_pandas=True) for name, values in columns.items()}
