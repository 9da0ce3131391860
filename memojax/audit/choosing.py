"""Lets a model say how it was trained: of an example's candidate renderings, it knows the true one best."""

import dataclasses
import random
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from memojax.audit.examiner import Examiner
from memojax.data.answers import shared_headers
from memojax.data.examples import MISSING, PLAIN, Dialogue, Document, Example, Text
from memojax.data.rendering import HEADERS, SAVED, Rendering
from memojax.errors import UserError
from memojax.shapes import Mask

ROUNDS = (8, 32)  # All candidates are scored on this many examples, and those that are left on this many.
_LONGEST = 1024  # Only the first answer of a chat is scored past this many tokens.
# A model is sure of wrong tokens in a format that it knows well, and that must not count against the format.
_WORST_LOSS = 4.0
_LEAST_LOSS = 0.01  # Below this, a loss is as good as none.
_STANDARD_ERRORS, _FEWEST = 3, 4  # Fewer examples than the second figure show nothing.
_CLEAR, _DECISIVE = 1.1, 2  # ratios of a candidate's loss to the best one's
_MARKED = 0.05  # nats for each character, which in a short answer is about one token that the model misses


@dataclasses.dataclass
class _Sample:
    examples: list[Example] = dataclasses.field(default_factory=list)
    seen: int = 0


class Sampler:
    """Draws a uniform sample of each kind of example while a corpus is read under its usual renderings."""

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self.samples: dict[Hashable, _Sample] = {}

    def __call__(self, example: Example) -> Sequence[None]:
        sample = self.samples.setdefault(example.kind, _Sample())
        sample.seen += 1
        if example.kind is None and sample.examples:
            return [None]
        place = self._rng.randrange(sample.seen)
        if place < ROUNDS[-1]:
            sample.examples.insert(place, example)
            if len(sample.examples) > ROUNDS[-1]:
                sample.examples.pop(self._rng.randrange(len(sample.examples)))
        return [None]


class _Candidate(NamedTuple):
    rendering: Rendering
    documents: list[list[Document]]  # of each example that has been drawn so far

    @property
    def is_whole(self) -> bool:
        return all(MISSING not in documents[0].untested for documents in self.documents)


def open_renderings(examiner: Examiner, examples: list[Example]) -> list[Rendering | None]:
    """Returns the renderings that examples of this kind must be tested under. The first is the likeliest."""
    dialogues = [example for example in examples if isinstance(example, Dialogue)]
    if not dialogues:
        return _text_renderings([example for example in examples if isinstance(example, Text)])
    candidates = _distinct_candidates(dialogues[: ROUNDS[0]], examiner.vocab)
    usual = candidates[0].rendering
    # Only a clear lead rules out the usual rendering, and the one that the model is served with.
    served = [one.rendering for one in candidates if one.rendering.template == SAVED][:1]
    favoured = {usual, *served}
    losses = np.empty((len(candidates), 0))
    for size in ROUNDS:
        done = losses.shape[1]
        if len(candidates) > 1 and done < len(dialogues):
            for rendering, documents in candidates:
                more = dialogues[len(documents) : size]
                documents += [_rendered(one, rendering, examiner.vocab) or one.documents() for one in more]
            losses = np.hstack([losses, _losses(examiner, candidates, slice(done, size))])
            kept = _still_open(candidates, losses, favoured, is_last=size >= min(ROUNDS[-1], len(dialogues)))
            candidates, losses = [candidates[row] for row in kept], losses[kept]
    renderings = [one.rendering for one in candidates]
    if dialogues[0].kind.has_untrained:  # TRL ignores such a mark. The ids are the same, so no loss could tell.
        renderings.append(renderings[0]._replace(ignores_weights=True))
    return [None if one == usual else one for one in renderings]


def _text_renderings(texts: list[Text]) -> list[Rendering | None]:
    """Nothing tells a rendered chat from a document that quotes one, so a text with headers is tested as both."""
    if texts[0].kind == HEADERS:
        return [None, Rendering(HEADERS)]
    headers = shared_headers([text.as_text() for text in texts]) if texts[0].kind == PLAIN else ()
    return [None, Rendering(HEADERS, headers=headers)] if headers else [None]


def _distinct_candidates(examples: list[Dialogue], vocab: int) -> list[_Candidate]:
    """Leaves out a rendering that refuses most examples, and one that gives the same ids as an earlier one."""
    distinct: dict[bytes, _Candidate] = {}
    for rendering in examples[0].candidates():
        documents = [_rendered(example, rendering, vocab) for example in examples]
        if 2 * sum(map(bool, documents)) >= len(examples):
            documents = [own or example.documents() for own, example in zip(documents, examples, strict=True)]
            ids = b"".join(np.asarray(one.content).tobytes() for own in documents for one in own)
            distinct.setdefault(ids, _Candidate(rendering, documents))
    usual = [example.documents() for example in examples]
    return list(distinct.values()) or [_Candidate(usual[0][0].rendering or Rendering(SAVED), usual)]


def _rendered(example: Dialogue, rendering: Rendering, vocab: int) -> list[Document]:
    """Returns nothing if the rendering refuses the example, or has a token that the model lacks."""
    try:
        documents = example.rendered(rendering)
    except UserError:
        return []
    return documents if all(np.max(np.asarray(one.content), initial=0) < vocab for one in documents) else []


def _losses(examiner: Examiner, candidates: list[_Candidate], examples: slice) -> np.ndarray:
    """Returns each candidate's loss on each example's answers, for each of their characters.

    The loss counts the markup that opens an answer, which tells formats apart, and not the token that ends it.
    """
    rows, wanted, characters = [], [], []
    for candidate in candidates:
        for document, *_ in candidate.documents[examples]:
            ids, most = np.asarray(document.content), examiner.context
            answers = [
                one for n, one in enumerate(document.answers) if one.start < (min(most, _LONGEST) if n else most)
            ]
            marks = np.zeros(len(ids), bool)
            for answer in answers:
                marks[answer.turn_start : min(answer.end, answer.start + _LONGEST, most)] = True
            rows.append(ids)
            wanted.append(marks)
            characters.append(
                sum(examiner.characters(ids[one.start : one.end][marks[one.start : one.end]]) for one in answers)
            )
    totals = [np.minimum(own, _WORST_LOSS).sum() for own in examiner.token_losses(rows, wanted)]
    # A rendering without an answer has shown nothing of what the model knows.
    per_character = np.where(characters, totals / np.maximum(characters, 1), _WORST_LOSS)
    return per_character.reshape(len(candidates), -1)


def _still_open(candidates: list[_Candidate], losses: np.ndarray, favoured: set[Rendering], is_last: bool) -> list[int]:
    """Returns the numbers of the candidates that must be kept, the likeliest first.

    A candidate that only ties with the likeliest gets another round, but no test of its own: the model does not tell
    the two apart. One that is markedly better on any example is kept, since a corpus may have mixed renderings.
    """
    means = losses.mean(1) + _LEAST_LOSS
    best = int(means.argmin())
    ratios, is_worse = means / means[best], _is_worse(losses, losses[best])
    likeliest = next(row for row, ratio in enumerate(ratios) if ratio <= (_CLEAR if is_worse[row] else _DECISIVE))

    deserving = {row for row, one in enumerate(candidates) if one.rendering in favoured or not is_last}
    if is_worse[likeliest]:
        deserving.add(best)
    whole = [row for row in np.argsort(means) if candidates[row].is_whole]
    if likeliest not in whole:
        deserving.update(whole[:1])

    kept = [likeliest]
    for row in np.argsort(means, kind="stable").tolist():
        # If only one of two renderings shows all text, their losses may differ for that reason alone.
        allowed = _CLEAR if (row in whole) == (best in whole) else _DECISIVE
        is_undecided = row in deserving and (not is_worse[row] or ratios[row] < allowed)
        is_markedly_better = (losses[kept].min(0) > _DECISIVE * losses[row] + _MARKED).any()
        if row != likeliest and (is_undecided or is_markedly_better):
            kept.append(row)
    return [likeliest, *sorted(kept[1:])]


def _is_worse(losses: np.ndarray, best: np.ndarray) -> Mask:
    """Tells for each candidate whether its losses exceed the best ones, example by example, by more than chance."""
    if len(best) < _FEWEST:
        return np.zeros(len(losses), bool)
    excess = np.log(losses + _LEAST_LOSS) - np.log(best + _LEAST_LOSS)
    return excess.mean(1) > _STANDARD_ERRORS * excess.std(1, ddof=1) / np.sqrt(len(best))
