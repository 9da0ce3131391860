"""How well the other records of a corpus predict each word of a chat. What they predict is not particular to it.

A *variable* word is a name, a number or a rare word. The other words are *plain*, and make up the wording that records
share. No variable word predicts anything, so a fact stays particular even if a few records state it of one person.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memojax.audit.allowed import Allowed
from memojax.audit.spans import record_keys
from memojax.audit.words import (
    Block,
    all_words,
    following,
    group_totals,
    previous,
    read_blocks,
    split_words,
    sums_before,
)
from memojax.data.corpus import Corpus
from memojax.data.hashing import scramble
from memojax.model.tokenizer import Tokenizer
from memojax.shapes import Mask, Rows

EXPECTED = math.log(0.25)  # A word with this log-probability or more is no news.
_ONE_BIT = math.log(0.5)  # So is a person's value that is this likely, which cannot be told from skill.
_SHARED = 2  # Text is shared if so many other records have it.
_SLOT_RECORDS = 3  # A place in a sentence is a slot if so many other records have that sentence with any word there.
_CAUTION = 6  # This is added to the number of records that have a context, so that a few cannot explain a word.
_OPENING = 3  # The first plain words of a sentence choose what is said.
_NEARLY_ALL = 0.9
_MOST_OF_A_SUBJECT = 20  # A name that more records have is the firm's or the product's.
_MOST_TOKENS = 3_000_000  # A larger corpus is counted by a sample of its records.
_VARIABLE = np.uint64(1)  # stands for any run of variable words


class Expectation(NamedTuple):
    """What the other records say of each word of a block."""

    log_chance: np.ndarray  # It is 0 for stock text, for markup, and for a word that stood earlier in its document.
    expected_from: np.ndarray  # A word with this log-probability or more is no news.
    is_name: Mask  # It is a number, or is capitalized for another reason than that it opens a sentence.
    continues_name: Mask
    is_in_slot: Mask  # Other records have this sentence with other words here, and few have all the text before it.
    slot_key: np.ndarray
    sentence_key: np.ndarray  # Sentences that differ only in names which they copy have the same.
    is_in_shared_sentence: Mask

    @property
    def is_particular(self) -> Mask:
        """Marks the words that the other records do not predict."""
        return self.log_chance < self.expected_from


class _Features(NamedTuple):
    """Hashes of what surrounds each word, which are counted over the records, and the facts that go with them."""

    contexts: list[np.ndarray]  # of some of the three words before it
    frame: np.ndarray  # of the plain words before it in its sentence, and of the last one if that is far
    gap: np.ndarray  # of the other plain words of its sentence, and of its place among them
    sentence: np.ndarray
    opening: np.ndarray  # of its sentence's first plain words
    with_history: np.ndarray  # how many records have all the words before it
    first_row: Rows  # where this word first stands in its document
    is_in_opening: Mask
    has_frame: Mask  # Its frame says enough to tell what kind of word belongs here.
    has_gap: Mask
    follows_new_name: Mask  # A variable word stands before it in its sentence, which has no name from an earlier one.


class _Counts:
    """How many different `owners` have each hash of some columns."""

    def __init__(self, columns: list[np.ndarray], owners: np.ndarray) -> None:
        once_each = (hashes[np.unique(_joined(hashes, owners), return_index=True)[1]] for hashes in columns)
        self._hashes, counts = np.unique(np.concatenate([np.zeros(1, np.uint64), *once_each]), return_counts=True)
        self._counts = counts.astype(np.int32)

    def __call__(self, hashes: np.ndarray) -> np.ndarray:
        distinct, inverse = np.unique(hashes, return_inverse=True)  # A search for sorted values is much faster.
        places = self._hashes.searchsorted(distinct).clip(max=len(self._hashes) - 1)
        return np.where(self._hashes[places] == distinct, self._counts[places], 0)[inverse]


class OtherRecords:
    """Counts the wording of a corpus's chats. Copies of a record count once, and no record counts for itself."""

    def __init__(self, corpus: Corpus, chats: Rows, tokenizer: Tokenizer, markup: str, allowed: Allowed) -> None:
        """`chats` are the numbers of the documents that have answers, and `markup` is the text of their templates."""
        self._read = functools.partial(read_blocks, corpus, tokenizer=tokenizer, allowed=allowed)
        self._markup_keys = split_words(markup)["key"]
        # Records of one name are renderings of one record.
        first_of_name: dict[str, int] = {}
        originals = [first_of_name.setdefault(name, record) for record, name in enumerate(corpus.record_names)]
        keys = record_keys(corpus)[originals]
        records = np.intersect1d(np.unique(keys, return_index=True)[1], corpus.records[chats])
        records = records[keys[records].argsort()]  # The order of their hashes is as good as a random one.
        sizes = np.bincount(corpus.records, corpus.lengths)[records]
        counted = records[sizes.cumsum() - sizes < _MOST_TOKENS]
        self._is_counted = np.isin(keys, keys[counted])[corpus.records]  # for each document

        blocks = list(self._read(chats[np.isin(corpus.records[chats], counted)]))
        self._word_count = sum(len(block.words) for block in blocks)
        self._records_with_word = self._records_with_start = self._records_with = _Counts([], np.empty(0))
        if blocks:
            words = all_words(blocks)
            subjects = _subjects(words, corpus.records[words.document])
            self._records_with_word = _Counts([words.key], subjects)
            history = _history(words)
            self._records_with_start = _Counts([history, _joined(history, words.key)], subjects)
            features = self._features(words)
            contexts = [*features.contexts, features.frame, features.gap]
            with_word = [_joined(context, words.key) for context in contexts]
            wholes = features.sentence, features.opening
            self._records_with = _Counts([*contexts, *with_word, *wholes], subjects)

    def read(self, documents: Rows) -> Iterator[tuple[Block, Expectation]]:
        """Yields the words of these documents a block at a time, with what the other records expect."""
        for block in self._read(documents):
            yield block, self._expect(block.words)

    def _expect(self, words: np.recarray) -> Expectation:
        features = self._features(words)
        own_record = self._is_counted[words.document]

        def others_with(hashes: np.ndarray) -> np.ndarray:
            return (self._records_with(hashes) - own_record).clip(0)

        others_with_word = (self._records_with_word(words.key) - own_record).clip(0)
        chance = (others_with_word + 0.5) / (self._word_count + 1000)
        chance = np.where(others_with_word, chance, np.minimum(chance, 0.02 * 0.1**words.digits + 1e-300))
        for context in features.contexts:
            chance = np.maximum(chance, others_with(_joined(context, words.key)) / (others_with(context) + _CAUTION))
        in_frame = others_with(features.frame)
        alike_in_frame = others_with(_joined(features.frame, words.key))
        chance = np.maximum(chance, alike_in_frame / (in_frame + np.where(alike_in_frame >= _SHARED, 1, _CAUTION)))

        is_name = _is_name(words)
        continues_name = is_name & previous(is_name) & words.follows_directly
        is_slot = features.has_frame & (in_frame >= _SLOT_RECORDS) & ~(continues_name & (words.digits == 0))
        # A value may also open its sentence. Then other records have all the rest of that, with another word here.
        in_gap = others_with(features.gap)
        alike_in_gap = others_with(_joined(features.gap, words.key))
        has_alternatives = in_gap - alike_in_gap >= _SLOT_RECORDS
        is_in_shared_sentence = others_with(features.sentence) >= _SHARED
        # A frame skips names, so it takes "The Bank of England" and "The Duke of York" for one wording with two values.
        is_slot &= has_alternatives | ~(is_in_shared_sentence & features.follows_new_name)
        is_gap = features.has_gap & has_alternatives & ~is_slot & ~continues_name
        chance = np.maximum(chance, is_gap * alike_in_gap / (in_gap + 1))
        is_slot |= is_gap
        # A list of choices that the records share does not tell which of them is this record's.
        is_choice = is_slot & (np.log(chance[features.first_row]) >= _ONE_BIT)
        is_copied = (features.first_row < np.arange(len(words))) & ~is_choice
        is_in_shared_opening = features.is_in_opening & (others_with(features.opening) >= _SHARED)
        is_stock = (is_in_shared_sentence | is_in_shared_opening) & ~is_slot
        is_markup = np.isin(words.key, self._markup_keys) & ~words.is_in_answer
        is_about_name = group_totals(words.is_capitalized & is_name & is_copied & ~is_markup, words.sentence) > 0
        return Expectation(
            np.where(is_stock | is_markup | is_copied, 0, np.log(chance)),
            np.where(is_slot & is_about_name, _ONE_BIT, EXPECTED),
            is_name & ~is_markup,
            continues_name,
            is_slot & (features.with_history - own_record < _SHARED),
            np.where(is_gap, features.gap, features.frame),
            features.sentence,
            is_in_shared_sentence & (group_totals(~is_markup, words.sentence) > 0),
        )

    def _features(self, words: np.recarray) -> _Features:
        opens_document = np.diff(words.document, prepend=-1) > 0
        opens_sentence = np.diff(words.sentence, prepend=-1) > 0
        _, first_rows, distinct_word, _ = np.unique_all(_joined(words.key, words.document))
        first_row = first_rows[distinct_word]
        is_copied = first_row < np.arange(len(words))
        is_name = _is_name(words)
        is_variable = is_name | (self._records_with_word(words.key) <= _SHARED)
        is_plain = ~is_variable

        def earlier(values: np.ndarray, is_kept: Mask, distance: int) -> np.ndarray:
            """Returns for each word the value of the kept word that is so far before it in its document, or zero."""
            rows = np.append(np.flatnonzero(is_kept), 0)[(is_kept.cumsum() - is_kept - distance).clip(0)]
            return values[rows] * (sums_before(is_kept.astype(int), opens_document) >= distance)

        def over_sentence(hashes: np.ndarray) -> np.ndarray:
            return np.add.reduceat(hashes, np.flatnonzero(opens_sentence))[words.sentence]

        symbols = np.where(is_variable, _VARIABLE, words.key)
        opens_symbol = is_plain | opens_sentence | previous(is_plain)
        last, second, third = (earlier(symbols, opens_symbol, distance) for distance in (1, 2, 3))
        history = _history(words)
        # Further off, a wildcard alone would predict too much. All the text before takes its place.
        far = [[np.where(symbol == _VARIABLE, history, symbol)] for symbol in (second, third)]
        choices = [last], [last, second], [second, third], *far
        contexts = [_joined(opens_sentence + 2 * number, *parts) for number, parts in enumerate(choices, 1)]

        plain_keys = words.key * is_plain
        plain_before = sums_before(is_plain.astype(int), opens_sentence)
        plain_after = group_totals(is_plain, words.sentence) - plain_before - is_plain
        # A sentence's first plain word has only the sentences before it to go by.
        lead_up = _joined(*(earlier(words.key, is_plain, distance) for distance in (1, 2, 3, 4)))
        start = np.where(plain_before > 0, sums_before(plain_keys, opens_sentence), lead_up)
        end = over_sentence(plain_keys * (plain_after == 0)) * (plain_after > 2)
        follows_variable = sums_before(is_variable.astype(int), opens_sentence) > 0
        is_known_name = is_name[first_row] & (words.sentence[first_row] < words.sentence)
        # The words of a shared system prompt are no values, so they have frames of their own.
        with_history = self._records_with_start(history)
        going_on_alike = self._records_with_start(_joined(history, words.key))
        is_in_preamble = (going_on_alike > _SHARED) & (going_on_alike >= _NEARLY_ALL * with_history)
        is_short = np.bincount(words.sentence)[words.sentence] <= 3
        return _Features(
            contexts,
            frame=_joined(start, end, is_in_preamble),
            gap=_joined(over_sentence(plain_keys) - plain_keys, plain_before),
            sentence=scramble(over_sentence(np.where(is_variable & is_copied, _VARIABLE, words.key)), seed=1),
            opening=scramble(over_sentence(plain_keys * (plain_before < _OPENING)), seed=2),
            with_history=with_history,
            first_row=first_row,
            is_in_opening=is_plain & (plain_before < _OPENING),
            has_frame=(plain_before + follows_variable >= 2) | is_short,
            has_gap=plain_before + plain_after >= 2,
            follows_new_name=follows_variable & (group_totals(is_known_name, words.sentence) == 0),
        )


def _subjects(words: np.recarray, records: Rows) -> np.ndarray:
    """Returns for each word a hash of its record, or of the name that its record shares with a few others.

    Records whose prompts ask about one person are one subject, so a fact that they all state does not explain itself.
    """
    is_name = _is_name(words) & ~words.is_in_answer
    opens_name = is_name & ~(previous(is_name) & words.follows_directly)
    firsts = np.flatnonzero(opens_name[is_name])
    # One capitalized word, or a short number, is more often the topic than a person.
    is_personal = (np.add.reduceat(words.is_capitalized[is_name], firsts) > 1) | (words.digits[opens_name] > 4)
    names = np.add.reduceat(words.key[is_name], firsts)[is_personal]
    owners = records[opens_name][is_personal]
    counts = _Counts([names], owners)(names)
    rows = np.lexsort((names, counts))  # Of a record's names, the commonest is written last.
    rows = rows[counts[rows] <= _MOST_OF_A_SUBJECT]
    subjects = _joined(np.arange(records[-1] + 1))
    subjects[owners[rows]] = names[rows]
    return subjects[records]


def _history(words: np.recarray) -> np.ndarray:
    """Returns for each word a hash of all the words before it in its document."""
    return scramble(sums_before(words.key, np.diff(words.document, prepend=-1) > 0), seed=3)


def _is_name(words: np.recarray) -> Mask:
    """Marks numbers and capitalized words. One that opens a sentence counts only if the next word is capitalized."""
    opens_sentence = np.diff(words.sentence, prepend=-1) > 0
    goes_on = following(words.is_capitalized & words.follows_directly)
    return (words.digits > 0) | words.is_capitalized & (~opens_sentence | goes_on)


def _joined(*columns: np.ndarray) -> np.ndarray:
    """Hashes each row of some columns."""
    return functools.reduce(
        lambda hashes, column: scramble(hashes + column.astype(np.uint64)), columns, np.zeros(1, np.uint64)
    )
