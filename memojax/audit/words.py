"""Splits chats into words and sentences, a block of documents at a time."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import regex

from memojax.audit.allowed import Allowed
from memojax.audit.detectors import code_points
from memojax.audit.spans import corpus_tokens, in_answers
from memojax.data.corpus import Corpus
from memojax.data.hashing import scramble
from memojax.memorization.greedy import span_sums
from memojax.model.tokenizer import Tokenizer
from memojax.shapes import Mask, Rows

_BLOCK_TOKENS = 1 << 17
_JOINERS = list("-.,'\u2019@/:_")  # Between two letters or digits, these are part of the word.
_SIGNS = list("+-")  # So are these at its end, as in a blood group.
_SENTENCE_ENDS = list("\n\u0964\u3002\uff01\uff1f")
_ENDS_BEFORE_A_SPACE = list(".!?")
# Thai, Lao, Chinese and Japanese have no spaces, so each of their characters counts as a word.
_SCRIPTS_WITHOUT_SPACES = (0x0E00, 0x0F00, 0x2E80, 0xA000)


class Block(NamedTuple):
    """Some documents of a corpus, and their words."""

    positions: Rows  # in the corpus, of each of the documents' tokens
    # The columns of `split_words`, in which `start` and `end` count the block's tokens. Each word also has its
    # `document`, and whether it `is_in_answer` and `is_allowed`.
    words: Any


def split_words(text: str) -> dict[str, np.ndarray]:
    """Returns columns with a row for each word. Its `key` is a hash of it in lower case."""
    characters = code_points(text).view("U1")
    marks = regex.findall(r"\p{M}", "".join(set(text)))  # such as accents, and the vowels of Hindi
    is_alphanumeric = np.strings.isalnum(characters) | np.isin(characters, marks)
    joins = np.isin(characters, _JOINERS) & previous(is_alphanumeric) & following(is_alphanumeric)
    is_sign = np.isin(characters, _SIGNS) & previous(is_alphanumeric) & ~following(is_alphanumeric)
    is_inside = is_alphanumeric | joins | is_sign
    stands_alone = np.digitize(code_points(text), _SCRIPTS_WITHOUT_SPACES) % 2 == 1
    goes_on = is_inside & previous(is_inside) & ~stands_alone & ~previous(stands_alone)
    starts = np.flatnonzero(is_inside & ~goes_on)
    ends = np.flatnonzero(is_inside & ~following(goes_on)) + 1

    lower_case = code_points(text.replace("\u0130", "I").lower())  # That one letter would become two.
    places = np.arange(len(text)) - np.maximum.accumulate(np.where(goes_on, 0, np.arange(len(text))))
    hashes = np.append(np.uint64(0), scramble(places << 32 | lower_case).cumsum())
    is_space = np.strings.isspace(characters)
    ends_sentence = np.isin(characters, _SENTENCE_ENDS) | np.isin(characters, _ENDS_BEFORE_A_SPACE) & following(
        is_space
    )
    return {
        "start": starts,
        "end": ends,
        "key": hashes[ends] - hashes[starts],
        "sentence": np.unique(ends_sentence.cumsum()[starts], return_inverse=True)[1],
        "is_capitalized": np.strings.isupper(characters[starts]) & ((ends - starts > 1) | (characters[starts] != "I")),
        "digits": span_sums(np.strings.isdigit(characters), starts, ends),
        "follows_directly": (starts - previous(ends) == 1) & is_space[starts - 1],  # after one space
    }


def read_blocks(corpus: Corpus, documents: Rows, tokenizer: Tokenizer, allowed: Allowed) -> Iterator[Block]:
    """Yields the words of some documents, in order. No sentence spans a special token or the edge of an answer."""
    sizes = corpus.lengths[documents] + 1
    record_starts = np.flatnonzero(np.diff(corpus.records[documents], prepend=-1))  # A record stays in one block.
    block_numbers = (sizes.cumsum() - sizes)[record_starts] // _BLOCK_TOKENS
    for some in np.split(documents, record_starts[np.diff(block_numbers, prepend=-1) > 0])[1:]:
        positions, ids = corpus_tokens(corpus, some)
        ids[np.isin(ids, list(tokenizer.special_ids))] = -1
        spellings = [spelling or b"\n" for spelling in tokenizer.spell(ids)]
        is_in_answer = in_answers(corpus, positions)
        for edge in np.flatnonzero(np.diff(is_in_answer, prepend=False)):
            spellings[edge] = b"\n" + spellings[edge]
        text = b"".join(spellings).decode(errors="surrogateescape")
        words = split_words(text)
        words["is_allowed"] = span_sums(~allowed.covers(text), words["start"], words["end"]) == 0
        token_ends = np.cumsum(list(map(len, spellings)))
        words["start"], words["end"] = to_tokens(byte_offsets(text), token_ends, words["start"], words["end"])
        words["document"] = corpus.documents_at(positions[words["start"]])
        words["is_in_answer"] = is_in_answer[words["start"]]
        if len(words["key"]):
            yield Block(positions, np.rec.fromarrays([*words.values()], formats=None, names=[*words]))


def all_words(blocks: Iterable[Block]) -> Any:
    """Joins the words of some blocks, and numbers their sentences through."""
    words = np.concatenate([block.words for block in blocks]).view(np.recarray)
    words.sentence = (
        (np.diff(words.sentence, prepend=0) != 0) | (np.diff(words.document, prepend=words.document[0]) > 0)
    ).cumsum()
    return words


def previous(values: np.ndarray) -> np.ndarray:
    """Returns for each value the one before it, and zero for the first."""
    return np.concatenate([np.zeros_like(values[:1]), values[:-1]])


def following(values: np.ndarray) -> np.ndarray:
    return previous(values[::-1])[::-1]


def group_totals(values: np.ndarray, groups: Rows) -> np.ndarray:
    """Returns for each value the sum of those in its group."""
    return np.bincount(groups, values)[groups]


def sums_before(values: np.ndarray, opens_group: Mask) -> np.ndarray:
    """Returns for each value the sum of those before it in its group. The first value must open a group."""
    before = values.cumsum() - values
    return before - before[opens_group][opens_group.cumsum() - 1]


def to_tokens(offsets: np.ndarray, token_ends: np.ndarray, starts: Any, ends: Any) -> tuple[Rows, Rows]:
    """Turns starts and ends in characters into those of the tokens that spell them. The other two count bytes."""
    return token_ends.searchsorted(offsets[starts], "right"), token_ends.searchsorted(offsets[ends]) + 1


def byte_offsets(text: str) -> np.ndarray:
    """Returns where each character starts in UTF-8, and then the text's length. An escaped surrogate is one byte."""
    sizes = np.take([1, 2, 3, 1, 3, 4], np.digitize(code_points(text), [0x80, 0x800, 0xD800, 0xE000, 0x10000]))
    return np.append(0, sizes.cumsum())
