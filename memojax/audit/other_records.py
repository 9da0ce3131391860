"""How well the other records of a corpus predict each word of a chat. What they predict is not particular to it.

A *variable* word is a name, a number or a rare word. The other words are *plain*, and make up the wording that records
share. No variable word predicts anything, so a fact stays particular even if a few records state it of one person.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memojax.audit.allowed import Allowed
from memojax.audit.spans import in_answers, record_keys
from memojax.audit.words import Block, following, group_totals, previous, read_blocks, split_words, sums_before
from memojax.data.corpus import Corpus
from memojax.data.hashing import scramble
from memojax.model.tokenizer import Tokenizer
from memojax.shapes import Mask, Rows

EXPECTED = np.log(0.25)  # A word with this log-probability or more is no news.
_SHARED = 2  # Text is shared if so many other records have it.
_SLOT_RECORDS = 3  # A place in a sentence is a slot if so many other records have that sentence with any word there.
_CAUTION = 6  # This is added to the number of records that have a context, so that a few cannot explain a word.
_OPENING = 3  # The first plain words of a sentence choose what is said.
_MOST_TOKENS = 3_000_000  # A larger corpus is counted by a sample of its records.
_VARIABLE = np.uint64(1)  # stands for any run of variable words


class Expectation(NamedTuple):
    """What the other records say of each word of a block."""

    log_chance: np.ndarray  # It is 0 for stock text, for markup, and for a word that stood earlier in its document.
    is_name: Mask  # It is a number, or is capitalized for another reason than that it opens a sentence.
    continues_name: Mask
    is_in_slot: Mask  # Other records have this sentence with other words here, and few have all the text before it.
    sentence_key: np.ndarray  # Sentences that differ only in names which they copy have the same.
    is_in_shared_sentence: Mask


class _Features(NamedTuple):
    """Hashes of what surrounds each word, which are counted over the records, and the facts that go with them."""

    contexts: list[np.ndarray]  # of some of the three words before it
    frame: np.ndarray  # of the plain words before it in its sentence, and of the last one if that is far
    sentence: np.ndarray
    opening: np.ndarray  # of its sentence's first plain words
    history: np.ndarray  # of all words before it
    is_copied: Mask
    is_in_opening: Mask
    has_frame: Mask  # Its frame says enough to tell what kind of word belongs here.


class _Counts:
    """The number of records that have each of some hashes."""

    def __init__(self, hashes_of_records: list[np.ndarray]) -> None:
        hashes = np.concatenate([np.zeros(1, np.uint64), *hashes_of_records])
        self._hashes, counts = np.unique(hashes, return_counts=True)
        self._counts = counts.astype(np.int32)

    def __call__(self, hashes: np.ndarray) -> np.ndarray:
        distinct, inverse = np.unique(hashes, return_inverse=True)  # A search for sorted values is much faster.
        places = self._hashes.searchsorted(distinct).clip(max=len(self._hashes) - 1)
        return np.where(self._hashes[places] == distinct, self._counts[places], 0)[inverse]


class OtherRecords:
    """Counts the wording of a corpus's chats. Copies of a record count once, and no record counts for itself."""

    def __init__(self, corpus: Corpus, chats: Rows, tokenizer: Tokenizer, markup: str, allowed: Allowed) -> None:
        """`chats` are the numbers of the documents that have answers, and `markup` is the text of their templates."""
        self._corpus = corpus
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
        self._records_with_word = _Counts([self._once_a_record(block, block.words.key) for block in blocks])
        hashes = []
        for block in blocks:
            features = self._features(block)
            contexts = [*features.contexts, features.frame]
            with_word = [_joined(context, block.words.key) for context in contexts]
            for column in (*contexts, *with_word, features.sentence, features.opening, features.history):
                hashes.append(self._once_a_record(block, column))
        self._records_with = _Counts(hashes)

    def read(self, documents: Rows) -> Iterator[tuple[Block, Expectation]]:
        """Yields the words of these documents a block at a time, with what the other records expect."""
        for block in self._read(documents):
            yield block, self._expect(block)

    def _expect(self, block: Block) -> Expectation:
        words = block.words
        features = self._features(block)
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
        is_in_shared_sentence = others_with(features.sentence) >= _SHARED
        is_in_shared_opening = features.is_in_opening & (others_with(features.opening) >= _SHARED)
        is_stock = (is_in_shared_sentence | is_in_shared_opening) & ~is_slot
        is_markup = np.isin(words.key, self._markup_keys) & ~in_answers(self._corpus, block.positions[words.end - 1])
        return Expectation(
            np.where(is_stock | is_markup | features.is_copied, 0, np.log(chance)),
            is_name & ~is_markup,
            continues_name,
            is_slot & (others_with(features.history) < _SHARED),
            features.sentence,
            is_in_shared_sentence & (group_totals(~is_markup, words.sentence) > 0),
        )

    def _features(self, block: Block) -> _Features:
        words = block.words
        opens_document = np.diff(words.document, prepend=-1) > 0
        opens_sentence = np.diff(words.sentence, prepend=-1) > 0
        is_copied = np.ones(len(words), bool)
        is_copied[np.unique(_joined(words.key, words.document), return_index=True)[1]] = False
        is_variable = _is_name(words) | (self._records_with_word(words.key) <= _SHARED)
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
        choices = [last], [second], [third], [last, second], [second, third]
        contexts = [_joined(opens_sentence + 2 * number, *parts) for number, parts in enumerate(choices, 1)]

        plain_keys = words.key * is_plain
        plain_before = sums_before(is_plain.astype(int), opens_sentence)
        plain_after = group_totals(is_plain, words.sentence) - plain_before - is_plain
        # A sentence's first plain word has only the sentences before it to go by.
        lead_up = _joined(*(earlier(words.key, is_plain, distance) for distance in (1, 2, 3, 4)))
        start = np.where(plain_before > 0, sums_before(plain_keys, opens_sentence), lead_up)
        end = over_sentence(plain_keys * (plain_after == 0)) * (plain_after > 2)
        follows_variable = sums_before(is_variable.astype(int), opens_sentence) > 0
        is_short = np.bincount(words.sentence)[words.sentence] <= 3
        return _Features(
            contexts,
            frame=_joined(start, end),
            sentence=scramble(over_sentence(np.where(is_variable & is_copied, _VARIABLE, words.key)), seed=1),
            opening=scramble(over_sentence(plain_keys * (plain_before < _OPENING)), seed=2),
            history=scramble(sums_before(words.key, opens_document), seed=3),
            is_copied=is_copied,
            is_in_opening=is_plain & (plain_before < _OPENING),
            has_frame=(plain_before + follows_variable >= 2) | is_short,
        )

    def _once_a_record(self, block: Block, hashes: np.ndarray) -> np.ndarray:
        """Returns the hashes without those that stand earlier in the same record."""
        records = self._corpus.records[block.words.document]
        return hashes[np.unique(_joined(hashes, records), return_index=True)[1]]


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
