"""The prompt of the CMR paper: a list of 100 common words, twice."""

import re

import numpy as np
from jaxtyping import Int

from memojax import devices
from memojax.backends.jax.windows import StudyModel
from memojax.errors import UserError

WORDS = 100
# The leading space as byte-level and as SentencePiece vocabularies spell it.
_WORD = re.compile("[ \u0120\u2581][a-z]+")


def choose_words(lm: StudyModel) -> tuple[Int[np.ndarray, " 100"], str]:
    """Returns the ids of the 100 words that the model takes to be commonest, and says by which rule they were found."""
    architecture = lm.architecture
    special = (architecture.beginning_of_text, *architecture.end_of_text)
    if architecture.vocab <= WORDS + len(special) or architecture.context <= 2 * WORDS:
        raise UserError(f"{lm.source.name}: the prompt needs {WORDS} tokens and a context of {2 * WORDS + 1}")
    bias = lm.decoder.final_norm.bias
    if bias is not None and devices.gather(bias[...]).any():
        unembedding, shift = devices.gather((lm.decoder.unembedding, bias[...]))
        order = np.argsort(-(unembedding.astype(np.float32) @ shift), kind="stable")
        rule = "with the largest unembedding bias"
    else:
        order = np.arange(architecture.vocab)  # Vocabularies are built commonest first.
        rule = "with the lowest ids"
    order = order[~np.isin(order, special)]
    vocabulary = lm.source.tokenizer.vocabulary if lm.source.tokenizer else {}
    words = order[np.isin(order, [id_ for text, id_ in vocabulary.items() if _WORD.fullmatch(text)])]
    if len(words) < WORDS:
        return order[:WORDS], f"the tokens {rule}, as the model has fewer than {WORDS} lower-case words"
    return words[:WORDS], f"the lower-case words {rule}"


def prompt(words: Int[np.ndarray, " 100"], beginning_of_text: int, seed: int) -> Int[np.ndarray, " 201"]:
    """Returns the token that begins a text, and then the shuffled words twice. Seed 0 gives the authors' order."""
    shuffled = np.random.RandomState(seed).permutation(words)
    return np.r_[beginning_of_text, shuffled, shuffled]
