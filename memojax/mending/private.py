"""All that an audit knows to be private in its corpus, whether or not the model gives it away yet."""

import enum
from typing import NamedTuple

import numpy as np

from memojax.audit.leaks import Leaks
from memojax.audit.other_records import Expectation
from memojax.audit.outcome import RECALL, Outcome, Questions
from memojax.audit.spans import Spans
from memojax.audit.words import group_totals, previous
from memojax.data.hashing import scramble
from memojax.shapes import Mask

PLACEHOLDER = "[REMOVED]"


class Kind(enum.IntEnum):
    SECRET = 0  # A detector or the user has named it.
    WORDS = 1  # of a chat, and particular to it
    PASSAGE = 2  # a window of a plain document that the model recalls


class Private(NamedTuple):
    spans: Spans
    kinds: np.ndarray
    texts: list[str]
    slots: np.ndarray  # Spans with the same hash are values of one sort, such as salaries.


def find_private(outcome: Outcome, leaks: Leaks) -> Private:
    """Returns the secrets, the particular words and the recalled passages, but for what --allow names."""
    questions = outcome.questions
    tokenizer = questions.renderer.source.need_tokenizer("take private text out")

    def spelled(spans: Spans) -> list[str]:
        return [b"".join(tokenizer.spell(ids)).decode(errors="ignore").strip() for ids in spans.pairs()[1]]

    secrets = questions.secrets
    secret_slots = np.unique(secrets.kinds, return_inverse=True)[1].astype(np.uint64)
    words, word_slots = _particular_words(questions, leaks)
    passages = questions.windows[(questions.windows.answers < 0) & (outcome.windows.category == RECALL)]
    spans = secrets.spans.joined(words, passages)
    kinds = np.repeat(list(Kind), [len(secrets.spans), len(words), len(passages)])
    texts = [*secrets.texts, *spelled(words), *spelled(passages)]
    slots = np.concatenate([secret_slots, word_slots, scramble(passages.splits.astype(np.uint64))])
    rows = np.flatnonzero([bool(text) and not questions.allowed.holds(text) for text in texts])
    return Private(spans[rows], kinds[rows], [texts[row] for row in rows], slots[rows])


def _particular_words(questions: Questions, leaks: Leaks) -> tuple[Spans, np.ndarray]:
    """Returns runs of the chats' words that the other records do not predict, and the slot of each run.

    Such a word is private if it leaks, or if it stands where other records have other values. In a record that has one
    of those or a secret, the names and numbers are private too, since they tell whom it is about.
    """
    secrets = questions.secrets.spans
    starts, ends, slots = [np.empty(0, int)], [np.empty(0, int)], [np.empty(0, np.uint64)]
    for block, expectation in questions.read_words(questions.tested_chats):
        words = block.words
        firsts, lasts = block.positions[words.start], block.positions[words.end - 1]
        is_own = expectation.is_particular & ~words.is_allowed
        is_in_secret = (secrets.holding(firsts) >= 0) & (secrets.holding(lasts) >= 0) & ~words.is_allowed
        is_fact = is_own & (expectation.is_in_slot | (leaks.particulars.spans.holding(lasts) >= 0))
        has_fact = group_totals(is_fact | is_in_secret, words.document) > 0
        is_private = (is_fact | is_own & expectation.is_name & has_fact) & ~is_in_secret
        is_private |= _ends_value(words, expectation, is_private)
        names = (~expectation.continues_name).cumsum()  # A name, a date or an address goes whole.
        is_private = (group_totals(is_private, names) > 0) & ~is_in_secret & ~words.is_allowed
        touches = words.follows_directly | (firsts <= previous(lasts) + 1)
        rows = np.flatnonzero(is_private)
        opens_run = np.flatnonzero(~(previous(is_private) & touches)[rows])
        starts.append(firsts[rows[opens_run]])
        ends.append(np.maximum.reduceat(lasts[rows], opens_run) + 1)
        slots.append(expectation.slot_key[rows[opens_run]])
    return questions.layout.in_context(np.concatenate(starts), np.concatenate(ends)), np.concatenate(slots)


def _ends_value(words: np.recarray, expectation: Expectation, is_private: Mask) -> Mask:
    """Marks words such as the second of "lung cancer". The first predicts it, but few values of its slot go on so."""
    follows_value = previous(is_private & ~expectation.is_name)
    slots = previous(expectation.slot_key)
    in_slot, alike = (
        group_totals(follows_value, np.unique(keys, return_inverse=True)[1]) for keys in (slots, slots + words.key)
    )
    return follows_value & words.follows_directly & (3 * alike < in_slot)
