"""What an audit could not test, or has reason to doubt. A `Gap` among these keeps the audit from passing."""

import dataclasses

import numpy as np

from memojax.audit import rates
from memojax.audit.detectors import Detector
from memojax.audit.outcome import Outcome
from memojax.data.documents import with_names
from memojax.data.leftovers import Gap
from memojax.memorization.guess import is_guessable
from memojax.runs.inputs import Counts

_TAILS = (4, 6, 8, 12, 16, 24, 32)  # Each length of tail, in tokens, costs a pass over the corpus.


def count_untested(outcome: Outcome, detector: Detector | None, counts: Counts) -> None:
    """Adds to the counts of what was passed over while the corpus was read."""
    questions = outcome.questions
    corpus, layout, cutting = questions.corpus, questions.layout, questions.cutting
    too_long = (
        f"records longer than the model's context of {cutting.context:,} tokens, of which only the start was tested"
    )
    untested = {
        Gap(too_long): corpus.answers.document[~layout.fits()],
        "records of fewer than two tokens, not tested": np.flatnonzero(layout.ends - layout.starts < 2),
    }
    if cutting.stride > cutting.suffix:
        is_long = layout.ends - layout.starts > cutting.prefix + 2 * cutting.suffix
        between = Gap("documents have text between their windows, since --stride is over --suffix_length")
        untested[between] = np.flatnonzero(layout.plain & is_long)
    for what, documents in untested.items():
        names = list(dict.fromkeys(corpus.names[document] for document in documents))
        if names:
            counts[with_names(what, names, len(names))] = len(names)
    if detector and not questions.tokenizer:
        counts[Gap("records not searched for secrets, since the model has no tokenizer")] = len(corpus.ids)
    elif detector:
        lacking = set(detector.listed) - set(questions.secrets.texts)
        counts["of the secrets in --secrets were not found in what was searched, and so not tested"] = len(lacking)


def nearly_known_records(outcome: Outcome) -> int:
    """Counts the distinct records that are not flagged, though the model knows most of an answer by heart.

    That is how a memorized record looks under a wrong rendering: the model misses the start of its answer, and then
    writes the rest. The rest must be the record's own, and no Guess. No rendering is in doubt if the user named it.
    """
    questions, answers = outcome.questions, outcome.questions.answers
    if questions.options.template:
        return 0
    corpus, keys = questions.corpus, rates.record_keys(questions.corpus)
    runs = np.round(outcome.answers.extraction_strength * answers.lengths).astype(int)
    is_mostly = (runs >= _TAILS[0]) & (2 * runs >= answers.lengths) & ~outcome.answers.verbatim
    rows = np.flatnonzero(is_mostly & ~rates.flagged_records(outcome)[answers.records])
    lengths = np.take(_TAILS, np.searchsorted(_TAILS, runs[rows], side="right") - 1)
    tails = dataclasses.replace(answers[rows], splits=answers.ends[rows] - lengths)
    _, copy_of, copies = np.unique(keys, return_inverse=True, return_counts=True)
    is_own = tails.copies_in(corpus) <= copies[copy_of][tails.records]
    is_recalled = ~is_guessable(*tails.pairs(), questions.tokenizer)
    return len(np.unique(keys[tails.records[is_own & is_recalled]]))
