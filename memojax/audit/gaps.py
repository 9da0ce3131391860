"""What an audit could not test, or has reason to doubt. A `Gap` among these keeps the audit from passing."""

import dataclasses

import numpy as np

from memojax.audit.detectors import Detector
from memojax.audit.outcome import Outcome
from memojax.audit.spans import record_keys
from memojax.data.documents import with_names
from memojax.data.leftovers import Gap
from memojax.memorization.guess import is_guessable
from memojax.runs.inputs import PassedOver
from memojax.shapes import Mask

_TAILS = (4, 6, 8, 12, 16, 24, 32)  # Each length of tail, in tokens, costs a pass over the corpus.


def count_untested(outcome: Outcome, detector: Detector | None, counts: PassedOver) -> None:
    """Adds what the test of a corpus left out to the counts of what was passed over while it was read."""
    questions = outcome.questions
    corpus, layout, cutting = questions.corpus, questions.layout, questions.cutting
    too_long = Gap(
        f"records longer than the model's context of {cutting.context:,} tokens, of which only the start was tested"
    )
    untested = {
        too_long: corpus.answers.document[~layout.fits()],
        "records of fewer than two tokens, not tested": np.flatnonzero(layout.lengths < 2),
    }
    if cutting.stride > cutting.suffix:
        between = Gap("documents have text between their windows, since --stride is over --suffix_length")
        untested[between] = np.flatnonzero(layout.plain & (layout.lengths > cutting.prefix + 2 * cutting.suffix))
    for what, documents in untested.items():
        names = list(dict.fromkeys(corpus.names[document] for document in documents))
        if names:
            counts[with_names(what, names, len(names))] = len(names)
    if detector and not questions.tokenizer:
        counts[Gap("records not searched for secrets, since the model has no tokenizer")] = len(corpus.ids)
    elif detector:
        lacking = set(detector.listed).difference(questions.secrets.texts)
        counts["secrets in --secrets, not found in what was searched, and so not tested"] = len(lacking)


def nearly_known_records(outcome: Outcome, is_flagged: Mask) -> int:
    """Counts the distinct records that are not flagged, though the model knows most of an answer by heart.

    That is how a memorized record looks under a wrong rendering: the model misses the start of its answer, and then
    writes the rest. The rest must be the record's own, and no Guess. No rendering is in doubt if the user named it.
    """
    questions = outcome.questions
    if questions.options.template:
        return 0
    answers = questions.answers
    rows = is_mostly_known(outcome) & ~is_flagged[answers.records]
    tail_lengths = np.take(_TAILS, np.digitize(_completed(outcome)[rows], _TAILS) - 1)
    tails = dataclasses.replace(answers[rows], splits=answers.ends[rows] - tail_lengths)
    _, originals, copies = np.unique(record_keys(questions.corpus), return_inverse=True, return_counts=True)
    records = originals[tails.records]  # A record's copies have the same number.
    is_own = tails.copies_in(questions.corpus) <= copies[records]
    is_recalled = ~is_guessable(*tails.pairs(), questions.tokenizer)
    return len(set(records[is_own & is_recalled]))


def is_mostly_known(outcome: Outcome) -> Mask:
    """Marks the answers of which the model writes at least the last half, but not the start."""
    completed = _completed(outcome)
    return (completed >= _TAILS[0]) & (2 * completed >= outcome.questions.answers.lengths) & ~outcome.answers.verbatim


def _completed(outcome: Outcome) -> np.ndarray:
    """Counts the tokens at each answer's end that are all the greedy ones."""
    return np.round(outcome.answers.extraction_strength * outcome.questions.answers.lengths)
