"""The protocol of a language model. It is all that the audit and the definitions of memorization know of one."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int

from memojax.model.source import Source

Texts = Sequence[Int[np.ndarray, " token"]]  # rows of token ids, of any lengths
Counts = Int[np.ndarray, " row"]
Written = Int[np.ndarray, "row step"]  # generated tokens, with `NO_TOKEN` after the end of each row
NO_TOKEN = -1


class Sampling(NamedTuple):
    """How a user draws tokens from the model."""

    temperature: float = 1
    top_k: int | None = None


class TokenScores(NamedTuple):
    """What the model makes of some true tokens, each given all the tokens before it."""

    margins: Float[Any, "*token"]  # The token's logit less the best other one. It is positive for the greedy token.
    log_probabilities: Float[Any, "*token"] = None  # under the sampling that was asked for; -inf outside the top k
    losses: Float[Any, "*token"] = None  # the negative log-probabilities at temperature 1, over the whole vocabulary
    logprob_zscores: Float[Any, "*token"] = None  # as in Min-K%++; they mean nothing unless they were asked for


class Comparison(NamedTuple):
    """How greedy decoding compares with true continuations."""

    errors: Counts  # The tokens that differ. A backend may stop counting once there are too many.
    log_probability_bounds: Float[np.ndarray, " row"]  # No continuation is likelier. A backend that cannot tell says 0.


class LanguageModel(Protocol):
    source: Source  # has the tokenizer, the fingerprint, and the sizes of the context and the vocabulary

    def score_tokens(self, texts: Texts, positions: Texts, sampling: Sampling, zscores: bool = False) -> TokenScores:
        """Scores the tokens at each text's `positions`, which rise and start at 1 or later. The results are flat."""

    def score_roughly(
        self, texts: Texts, positions: Texts, sampling: Sampling, zscores: bool = False
    ) -> tuple[TokenScores, float]:
        """Scores as `score_tokens` does, in 16 bits if that is quicker. It also says how far a margin may be off."""
        return self.score_tokens(texts, positions, sampling, zscores), 0

    def generate_greedily(self, contexts: Texts, steps: Counts, stop_ids: Sequence[int] = ()) -> Written:
        """Writes each context's number of greedy tokens. A row ends early before the first of the `stop_ids`."""

    def compare_greedily(
        self, contexts: Texts, continuations: Texts, max_errors: Counts, sampling: Sampling
    ) -> Comparison:
        """Decodes greedily from each context, and counts the tokens that differ from its true continuation."""
