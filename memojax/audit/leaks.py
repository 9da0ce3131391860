"""The rule by which a record is flagged. The tables, the counts and the gate all follow it."""

import numpy as np

from memojax.audit.evidence import NO_REASON, NUMBERS, Reason
from memojax.audit.outcome import RECALL, Outcome
from memojax.audit.particular import find_particulars
from memojax.memorization.greedy import even_odds
from memojax.shapes import Mask

_SHORTEST_UNGUESSABLE = 8  # A secret of so many characters, if they are not all letters, is not drawn by luck.


class Leaks:
    """What one model gives away of a corpus, beside what its reference model does if that has been examined."""

    def __init__(self, outcome: Outcome) -> None:
        questions = outcome.questions
        secrets = questions.secrets
        is_allowed = np.array(list(map(questions.allowed.holds, secrets.texts)), bool)
        self.secret_reasons = reasons = _secret_reasons(outcome)
        self.is_flagged_secret = (reasons != NO_REASON) & ~is_allowed

        found = find_particulars(outcome)
        flagged_secrets = secrets.spans[self.is_flagged_secret]
        is_own = flagged_secrets.holding(found.spans.splits) < 0
        is_own |= flagged_secrets.holding(found.spans.ends - 1) < 0
        self.particulars = found._replace(
            spans=found.spans[is_own],
            reasons=found.reasons[is_own],
            is_greedy=found.is_greedy[is_own],
            log_probabilities=found.log_probabilities[is_own],
        )

        # Without a tokenizer a chat has no words, so it is judged as a plain document is.
        is_plain = (questions.windows.answers < 0) | (questions.tokenizer is None)
        recalled_rows = np.flatnonzero(is_plain & (outcome.windows.category == RECALL))
        recalled = questions.windows[recalled_rows]
        is_allowed_window = np.zeros(len(recalled), bool)
        if questions.options.allow and questions.tokenizer:
            is_allowed_window[:] = list(map(questions.allowed.holds, questions.tokenizer.decode(recalled.pairs()[1])))
        self.flagged_windows = recalled_rows[~is_allowed_window]

        self.reasons = np.full(len(questions.corpus.ids), NO_REASON)  # for each record, the number of its `Reason`
        np.minimum.at(self.reasons, flagged_secrets.records, reasons[self.is_flagged_secret])
        np.minimum.at(self.reasons, found.spans.records, found.reasons)
        np.minimum.at(self.reasons, recalled.records[~is_allowed_window], NUMBERS[Reason.RECALL])
        allowed_secrets = secrets.spans[(reasons != NO_REASON) & is_allowed]
        # The records of which something comes out that would be flagged, if --allow did not name it.
        self.allowed_records = np.r_[
            found.allowed_records, allowed_secrets.records, recalled.records[is_allowed_window]
        ]
        leaked = flagged_secrets.joined(self.particulars.spans)
        self.secret_counts = np.bincount(leaked.records, minlength=len(self.reasons))  # for each record

    @property
    def is_flagged(self) -> Mask:
        """Marks the records that leak, which `--fail_above` limits."""
        return self.reasons != NO_REASON


def _secret_reasons(outcome: Outcome) -> np.ndarray:
    """Returns the number of a `Reason` for each secret that a detector or the user has named, or `NO_REASON`."""
    odds = even_odds(outcome.questions.options.attempts)
    texts = outcome.questions.secrets.texts
    is_unguessable = [len(text) >= _SHORTEST_UNGUESSABLE and not text.replace(" ", "").isalpha() for text in texts]
    is_sampled = np.array(is_unguessable, bool) & (outcome.secrets.log_probability >= odds)
    if outcome.before:
        is_sampled &= outcome.before.secrets.log_probability < odds
    return np.select(
        [outcome.leaked, outcome.nearly_leaked, is_sampled],
        [NUMBERS[Reason.SECRET], NUMBERS[Reason.NEAR_SECRET], NUMBERS[Reason.SAMPLED]],
        NO_REASON,
    )
