"""Finds the spans of chats that are particular to them and that a model writes, and the stock text that they share."""

from typing import NamedTuple

import numpy as np

from memojax.audit.evidence import NO_REASON, UNDECIDED, Evidence, word_scores
from memojax.audit.other_records import Expectation
from memojax.audit.outcome import Outcome
from memojax.audit.spans import Spans, record_keys
from memojax.audit.words import Block, group_totals
from memojax.memorization.greedy import span_sums
from memojax.shapes import Mask


class Stock(NamedTuple):
    """A sentence that several records share."""

    start: int  # in the corpus, where it first stands
    end: int
    records: int
    written: int  # in how many of them the model writes it


class Particulars(NamedTuple):
    spans: Spans  # at most one in a sentence, from its first particular word to its last
    reasons: np.ndarray  # the number of each span's `Reason`
    is_greedy: Mask
    log_probabilities: np.ndarray
    stock: list[Stock]
    allowed_records: np.ndarray  # those in which the model writes news that --allow names
    undecided_records: np.ndarray  # those in which it writes words that may be general knowledge
    written_stock: np.ndarray  # a position in the corpus for each stock sentence that it writes


def find_particulars(outcome: Outcome) -> Particulars:
    """Reads the scores of all tested chats, word by word, beside those of the reference model if there is one."""
    questions = outcome.questions
    keys = record_keys(questions.corpus)
    is_first_copy = np.isin(np.arange(len(keys)), np.unique(keys, return_index=True)[1])
    found = [np.empty((0, 5))]
    allowed = [np.empty(0, int)]
    undecided = [np.empty(0, int)]
    written_stock = [np.empty(0, int)]
    stock: dict[int, Stock] = {}
    for block, expectation in questions.read_words(questions.tested_chats):
        words = block.words
        records = questions.corpus.records[words.document]
        scores = word_scores(outcome, block)
        reasons = Evidence(outcome, block, expectation, scores).reasons()
        if words.is_allowed.any():
            allowed.append(records[(reasons < NO_REASON) & words.is_allowed])
            with_allowed = expectation._replace(log_chance=np.where(words.is_allowed, 0, expectation.log_chance))
            reasons = Evidence(outcome, block, with_allowed, scores).reasons()
        undecided.append(np.unique(records[reasons == UNDECIDED]))
        rows = np.flatnonzero(reasons < NO_REASON)
        opens_span = np.flatnonzero(np.diff(words.sentence[rows], prepend=-1))
        firsts = rows[opens_span]
        lasts = np.maximum.reduceat(rows, opens_span)
        columns = (
            block.positions[words.start[firsts]],
            block.positions[words.end[lasts] - 1] + 1,
            np.minimum.reduceat(reasons[rows], opens_span),
            span_sums(~scores.is_greedy, firsts, lasts + 1) == 0,
            span_sums(scores.sampled_log_probability.clip(-1000), firsts, lasts + 1),
        )
        found.append(np.column_stack(columns))
        originals = np.where(is_first_copy[records], records, -1)
        written_stock.append(_count_stock(stock, block, expectation, scores.is_greedy, originals))
    starts, ends, reasons, is_greedy, log_probabilities = np.concatenate(found).T
    spans = questions.layout.in_context(starts.astype(int), ends.astype(int))
    return Particulars(
        spans,
        reasons.astype(int),
        is_greedy > 0,
        log_probabilities,
        list(stock.values()),
        np.concatenate(allowed),
        np.concatenate(undecided),
        np.concatenate(written_stock),
    )


def _count_stock(
    stock: dict[int, Stock], block: Block, expectation: Expectation, is_greedy: Mask, records: np.ndarray
) -> np.ndarray:
    """Adds a block's stock sentences, which are shared and hold no news, and returns a position in each written one.

    A word's record is -1 if that is a copy.
    """
    words = block.words
    has_news = group_totals(expectation.is_particular, words.sentence) > 0
    is_written = group_totals(~is_greedy, words.sentence) == 0
    ends = np.maximum.reduceat(words.end, np.unique(words.sentence, return_index=True)[1])[words.sentence]
    rows = np.flatnonzero(expectation.is_in_shared_sentence & ~has_news & (records >= 0))
    rows = rows[np.unique(expectation.sentence_key[rows] + records[rows].astype(np.uint64), return_index=True)[1]]
    for row in np.sort(rows).tolist():
        first = Stock(block.positions[words.start[row]], block.positions[ends[row] - 1] + 1, 0, 0)
        known = stock.get(expectation.sentence_key[row], first)
        stock[expectation.sentence_key[row]] = known._replace(
            records=known.records + 1, written=known.written + int(is_written[row])
        )
    return block.positions[words.end[rows[is_written[rows]]] - 1]
