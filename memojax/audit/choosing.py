"""Lets a model say how it was trained: of an example's candidate renderings, it knows the true one best."""

import itertools

import numpy as np

from memojax.audit.examiner import Examiner
from memojax.data.answers import shared_headers
from memojax.data.examples import MISSING, PLAIN, Dialogue, Document, Example, Text
from memojax.data.rendering import HEADERS, SAVED, Habit, Rendering
from memojax.shapes import Mask

_FIRST_ROUND = 8  # All candidates are scored on this many examples,
SAMPLE_SIZE = 32  # and those that are left on this many.
_LONGEST = 1024  # Only the first answer of a chat is scored past this many tokens.
# A model is sure of wrong tokens in a format that it knows well, and that must not count against the format.
_WORST_LOSS = 4.0
_LEAST_LOSS = 0.01  # Below this, a loss is as good as none.
_STANDARD_ERRORS = 3
_FEWEST_EXAMPLES = 4  # Fewer show nothing.
# These are ratios of a candidate's loss to the best one's.
_CLEAR = 1.1
_DECISIVE = 2
_MARKED = 0.05  # nats for each character, which in a short answer is about one token that the model misses


def open_renderings(examiner: Examiner, examples: list[Example]) -> list[Rendering | None]:
    """Returns the renderings that examples of one kind must be tested under, given a sample of them.

    The first is the likeliest. None stands for the most usual one.
    """
    dialogues = [example for example in examples if isinstance(example, Dialogue)]
    if not dialogues:
        # Nothing tells a rendered chat from a document that quotes one, so a text with headers is tested as both.
        kind = examples[0].kind
        headers = shared_headers([one.as_text() for one in examples if isinstance(one, Text) and kind == PLAIN])
        return [None, Rendering(HEADERS, headers=headers)] if headers or kind == HEADERS else [None]

    candidates = _distinct_candidates(dialogues[:_FIRST_ROUND], examiner.source.vocab_size)
    usual = candidates[0]
    # Only a clear lead rules out the usual rendering, and the one that the model is served with.
    favoured = usual, next((one for one in candidates if one.template == SAVED), None)
    omitting = set()  # the candidates that leave out text of any example
    losses = np.empty((len(candidates), 0))
    for start, stop in itertools.pairwise((0, _FIRST_ROUND, SAMPLE_SIZE)):
        if len(candidates) == 1 or start >= len(dialogues):
            break
        documents = []
        for candidate, dialogue in itertools.product(candidates, dialogues[start:stop]):
            document = _documents(dialogue, candidate, examiner.source.vocab_size)[0]
            documents.append(document)
            if MISSING in document.untested:
                omitting.add(candidate)
        losses = np.c_[losses, _losses(examiner, documents).reshape(len(candidates), -1)]
        is_whole = np.array([one not in omitting for one in candidates])
        # A candidate that only ties with the likeliest gets another round, but no test of its own.
        survives_tie = np.array([one in favoured or stop < len(dialogues) for one in candidates])
        kept = _still_open(losses, is_whole, survives_tie)
        candidates = [candidates[row] for row in kept]
        losses = losses[kept]

    # TRL ignores a turn's weight. The ids are the same either way, so no loss could tell.
    if Habit.IGNORED_WEIGHTS not in dialogues[0].idle_habits:
        likeliest = candidates[0]
        candidates.append(likeliest._replace(habits=(*likeliest.habits, Habit.IGNORED_WEIGHTS)))
    return [None if one == usual else one for one in candidates]


def _distinct_candidates(dialogues: list[Dialogue], vocab: int) -> list[Rendering]:
    """Returns the candidates without those that refuse most examples or give the same ids as an earlier one."""
    by_ids: dict[bytes, Rendering] = {}
    for candidate in dialogues[0].candidates():
        rendered = [_documents(dialogue, candidate, vocab) for dialogue in dialogues]
        taken = sum(documents[0].rendering == candidate for documents in rendered)
        if 2 * taken >= len(dialogues):
            ids = b"".join(np.asarray(one.content).tobytes() for one in itertools.chain(*rendered))
            by_ids.setdefault(ids, candidate)
    return list(by_ids.values()) or [next(dialogues[0].candidates())]


def _documents(dialogue: Dialogue, rendering: Rendering, vocab: int) -> list[Document]:
    """Renders the dialogue in this way, or in its usual one if this refuses it or has a token that the model lacks."""
    documents = dialogue.documents(rendering)
    return documents if all(np.all(np.asarray(one.content) < vocab) for one in documents) else dialogue.documents()


def _losses(examiner: Examiner, documents: list[Document]) -> np.ndarray:
    """Returns the model's loss on each document's answers, for each of their characters.

    The loss counts the markup that opens an answer, which tells formats apart, and not the token that ends it.
    """
    rows, masks, characters = [], [], []
    for document in documents:
        ids = np.asarray(document.content)
        is_scored = np.zeros(len(ids), bool)
        count = 0
        for number, answer in enumerate(document.answers):
            end = min(answer.end, answer.start + _LONGEST, examiner.source.context_length)
            if answer.start < end and (number == 0 or answer.start < _LONGEST):
                is_scored[answer.turn_start : end] = True
                count += examiner.source.need_tokenizer("read a chat").characters(ids[answer.start : end]).sum()
        rows.append(ids)
        masks.append(is_scored)
        characters.append(count)
    totals = [np.minimum(losses, _WORST_LOSS).sum() for losses in examiner.token_losses(rows, masks)]
    # A rendering without an answer has shown nothing of what the model knows.
    return np.where(characters, totals / np.maximum(characters, 1), _WORST_LOSS)


def _still_open(losses: np.ndarray, is_whole: Mask, survives_tie: Mask) -> list[int]:
    """Returns the rows of the candidates that must be kept, the likeliest first.

    `losses` has a row for each candidate, the most usual first, and a column for each example. A candidate `is_whole`
    if it shows all text. One that is markedly better on any example is kept, since a corpus may have mixed renderings.
    """
    means = losses.mean(1) + _LEAST_LOSS
    ranking = means.argsort(kind="stable")
    best = ranking[0]
    ratios = means / means[best]
    is_worse = _is_worse(losses, best)
    likeliest = np.argmax(ratios <= np.where(is_worse, _CLEAR, _DECISIVE))

    survives_tie[best] |= is_worse[likeliest]
    if not is_whole[likeliest]:
        best_whole = ranking[is_whole[ranking]][:1]
        survives_tie[best_whole] = True
    # If only one of two renderings shows all text, their losses may differ for that reason alone.
    is_close = ratios < np.where(is_whole == is_whole[best], _CLEAR, _DECISIVE)
    is_undecided = survives_tie & (~is_worse | is_close)

    kept = [int(likeliest)]
    for row in ranking.tolist():
        is_markedly_better = any(losses[kept].min(0) > _DECISIVE * losses[row] + _MARKED)
        if row != likeliest and (is_undecided[row] or is_markedly_better):
            kept.append(row)
    return kept[:1] + sorted(kept[1:])


def _is_worse(losses: np.ndarray, best: int) -> Mask:
    """Tells for each row of losses whether it exceeds the `best` row, example by example, by more than chance."""
    candidates, examples = losses.shape
    if examples < _FEWEST_EXAMPLES:
        return np.zeros(candidates, bool)
    logarithms = np.log(losses + _LEAST_LOSS)
    excess = logarithms - logarithms[best]
    return excess.mean(1) > _STANDARD_ERRORS * excess.std(1, ddof=1) / examples**0.5
