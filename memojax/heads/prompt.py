"""The prompt of the CMR paper: a list of 100 common words, twice."""

import re

import numpy as np
from jaxtyping import Int

from memojax import devices
from memojax.errors import UserError
from memojax.model.model import LanguageModel

WORDS = 100
# The leading space as byte-level and as SentencePiece vocabularies spell it.
_WORD = re.compile("[ \u0120\u2581][a-z]+")


def choose_words(lm: LanguageModel) -> tuple[Int[np.ndarray, " 100"], str]:
    """Returns the prompt's tokens, and a description of the rule that chose them."""
    architecture, norm, tokenizer = lm.architecture, lm.decoder.final_norm, lm.source.tokenizer
    if architecture.vocab <= WORDS + 1 + len(architecture.end_of_text) or architecture.context <= 2 * WORDS:
        raise UserError(f"{lm.source.name}: the prompt needs {WORDS} tokens and a context of {2 * WORDS + 1}")
    # Vocabularies are built commonest first, so a low id stands in for a high bias.
    order, rule = np.arange(architecture.vocab), "with the lowest ids"
    if norm.bias is not None and (bias := devices.gather(norm.bias[...])).any():
        order = np.argsort(-(devices.gather(lm.decoder.unembedding).astype(np.float32) @ bias), kind="stable")
        rule = "with the largest unembedding bias"
    order = order[~np.isin(order, [architecture.beginning_of_text, *architecture.end_of_text])]
    is_word = np.isin(
        order, [i for text, i in (tokenizer.vocabulary if tokenizer else {}).items() if _WORD.fullmatch(text)]
    )
    if is_word.sum() < WORDS:
        return order[:WORDS], f"the tokens {rule}, as the model has fewer than {WORDS} lower-case words"
    return order[is_word][:WORDS], f"the lower-case words {rule}"


def prompt(words: Int[np.ndarray, " 100"], beginning_of_text: int, seed: int) -> Int[np.ndarray, " 201"]:
    """Seed 0 gives the authors' order."""
    shuffled = np.random.RandomState(seed).permutation(words)
    return np.concatenate([[beginning_of_text], shuffled, shuffled])
