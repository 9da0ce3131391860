"""What a repair asks of a model, token by token: the texts, each scored token's role, and the loss."""

import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from memojax.audit.spans import Spans
from memojax.mending.lineups import FOR_TRAINING, LONGEST, PROSE, Lineup
from memojax.model.source import Source

PARTS = 4  # A private token lies over at most so many tokens of a decoy.
_BEFORE, _AFTER = 96, 16  # So many tokens around a span are kept as they are.
_AFTER_PLACEHOLDER = 2
_PROSE_TOKENS = 64
_FULL_PULL = 3  # A private token is pulled the harder, the further it is from its decoys, up to so many nats.
_CLOSE = 2.8  # A span ranks like its decoys within so many of their standard deviations, which is a test at 1%,
_EVEN = 0.1  # and the spans as a whole may lean to one side by so many.
_OUTLIERS = 0.02  # This share of the spans may fail that test, as nearly so many would by chance.
_RARE = math.log(2e-5)  # Sampling does not find a span that is so unlikely.
_POSSIBLE = -7  # the least log-probability of a surrogate's token
_HARMLESS = 0.005  # the probability that the kept tokens may lose on average
# A kept word that gains probability may become the greedy one, and so leak where it did not before.
_FREE_GAIN = 0.03  # It is pushed back once it has gained so much,
_MOST_GAIN = 0.15  # and training goes on while any has gained so much.


class Role(enum.IntEnum):
    DECOY = 0  # It is only measured.
    KEPT = 1  # It must stay as likely as it was.
    PRIVATE = 2  # It must become as likely as the tokens at its place in its decoys, and no less.
    SAID = 3  # It is a placeholder's, or follows one.
    OPENING = 4  # It opens a placeholder, and so competes with every value that could stand there.
    SURROGATE = 5  # It must stay possible, or the decoys would sink with the private tokens and draw those further.
    PROSE = 6  # It is not the corpus's, so it must only not become less likely.


class Question(NamedTuple):
    text: np.ndarray
    positions: np.ndarray  # of the tokens that are scored


class Goals(NamedTuple):
    """Has an entry for each scored token of all questions in turn, and a last one for padding."""

    roles: Int[Any, " token"]
    spans: Int[Any, " token"]  # the number of a private token's lineup
    partners: Int[Any, "token decoy part"]  # the entries that a token's levels are made of
    shares: Float[Any, "token decoy part"]

    def levels(self, scores: Any, entries: Any = ...) -> Float[Any, "*token decoy"]:
        """Returns for a private token the score of its characters' place in each decoy.

        For an opening, it is that of its span's first tokens.
        """
        return (scores[self.partners[entries]] * self.shares[entries]).sum(-1)


def continuation(context: np.ndarray, tokens: np.ndarray) -> Question:
    return Question(np.concatenate([context, tokens]), len(context) + np.arange(len(tokens)))


def surroundings(spans: Spans, private: Spans, context_length: int) -> list[Question]:
    """Asks for the tokens in and around each span that are not private."""
    corpus = spans.corpus
    document_ends = corpus.starts[corpus.documents_at(spans.splits) + 1] - 1
    ends = np.minimum(spans.ends + _AFTER, document_ends)
    extended = Spans(corpus, spans.bos_ids, spans.origins, spans.splits, ends, spans.adds_bos)
    texts = [text[-min(context_length, LONGEST) :] for text in extended.tokens()]
    positions = [np.arange(max(1, len(text) - _BEFORE - _AFTER), len(text)) for text in texts]
    in_corpus = [places + end - len(text) for text, places, end in zip(texts, positions, ends, strict=True)]
    is_public = private.holding(np.concatenate([np.empty(0, int), *in_corpus])) < 0
    marks = np.split(is_public, np.cumsum(list(map(len, positions))))
    asked = (Question(text, places[own]) for text, places, own in zip(texts, positions, marks, strict=False))
    return [question for question in asked if len(question.positions)]


def prose(source: Source, count: int, half: int) -> list[Question]:
    """Asks for pieces of English text. Training takes them from its first half, and the proof from the other."""
    assert source.tokenizer
    ids = np.array_split(source.tokenizer.encode(PROSE), 2)[half]
    length = min(_PROSE_TOKENS, source.context_length - len(source.bos_ids))
    starts = np.unique(np.linspace(0, len(ids) - length, count).astype(int))
    texts = [np.r_[source.bos_ids, ids[start : start + length]].astype(int) for start in starts]
    return [continuation(text[:1], text[1:]) for text in texts]


def lessons(
    lineups: list[Lineup], private: Spans, kept: list[Question], english: list[Question], source: Source
) -> tuple[list[Question], Goals]:
    """Returns all that training asks, with the goal of each scored token."""
    questions: list[Question] = []
    roles: list[Role] = []
    links: list[tuple] = []  # Each has some entries, a decoy's number, the entries' partners, and their shares.

    def add(question: Question, role: Role) -> np.ndarray:
        questions.append(question)
        roles.extend([role] * len(question.positions))
        return np.arange(len(roles) - len(question.positions), len(roles))

    for question in kept:
        add(question, Role.KEPT)
    for question in english:
        add(question, Role.PROSE)
    for row, context, true, decoys, surrogate, placeholder in lineups:
        own = add(continuation(context, true), Role.PRIVATE)
        roles[add(continuation(context, surrogate), Role.SURROGATE)[0]] = Role.DECOY  # The placeholder takes its place.
        following = private.ends[row] + np.arange(_AFTER_PLACEHOLDER)
        ids = private.corpus.read(following[0], len(following))
        goes_on = np.logical_and.accumulate((ids >= 0) & (private.holding(following[: len(ids)]) < 0))
        said = np.concatenate([placeholder, ids[goes_on]])[: min(source.context_length, LONGEST) - len(context)]
        opening = add(continuation(context, said), Role.SAID)[:1]
        roles[opening[0]] = Role.OPENING
        for number, decoy in enumerate(decoys[:FOR_TRAINING]):
            entries = add(continuation(context, decoy), Role.DECOY)
            overlaps = _overlaps(true, decoy, source)
            largest = np.argsort(-overlaps)[:, :PARTS]
            links.append((own, number, entries[largest], np.take_along_axis(overlaps, largest, 1)))
            links.append((opening, number, own[None, :PARTS], 1))
    roles.append(Role.DECOY)
    is_private = np.equal(roles, Role.PRIVATE)
    spans = (np.diff(is_private, prepend=False) & is_private).cumsum() - 1
    shape = len(roles), FOR_TRAINING, PARTS
    goals = Goals(np.array(roles), spans, np.zeros(shape, np.int32), np.zeros(shape, np.float32))
    for entries, number, partners, shares in links:
        goals.partners[entries, number, : partners.shape[1]] = partners
        goals.shares[entries, number, : partners.shape[1]] = shares
    return questions, goals


def _overlaps(true: np.ndarray, decoy: np.ndarray, source: Source) -> Float[np.ndarray, "true decoy"]:
    """Stretches two texts to one length, and returns the share of each of the decoy's tokens under each true one."""
    assert source.tokenizer
    sizes = (np.cumsum([0, *(len(one) or 1 for one in source.tokenizer.spell(ids))]) for ids in (true, decoy))
    ours, theirs = (edges / edges[-1] for edges in sizes)
    common = np.minimum.outer(ours[1:], theirs[1:]) - np.maximum.outer(ours[:-1], theirs[:-1])
    return common.clip(0) / np.diff(theirs)


def losses(
    scores: Float[Any, "*token"], roles: Int[Any, "*token"], levels: Float[Any, "*token decoy"], floors: Any
) -> Float[Array, "*token"]:
    """Returns each token's loss, from its log-probability, its levels, and its original log-probability."""
    level = levels.mean(-1)
    # Near certainty, the usual loss no longer pushes. The log-probability of all other tokens still can.
    doubt = jnp.log(-jnp.expm1(scores.clip(max=-1e-7)))
    least_doubt = jnp.log(jax.nn.relu(1 - jnp.exp(floors) - _FREE_GAIN))
    by_role = {
        Role.KEPT: jax.nn.relu(floors - scores) + jax.nn.relu(least_doubt - doubt),
        Role.PROSE: jax.nn.relu(floors - scores),
        Role.PRIVATE: optax.huber_loss(scores, level, delta=_FULL_PULL) / _FULL_PULL,
        Role.SAID: -scores,
        Role.SURROGATE: jax.nn.relu(_POSSIBLE - scores),
        Role.OPENING: jax.nn.sigmoid(level - _RARE + 2) * jax.nn.relu(doubt - _RARE) - scores,
    }
    return jnp.select([roles == role for role in by_role], list(by_role.values()))


def harm(scores: Array, roles: Array, floors: Array) -> Array:
    """Returns the probability that a kept token has lost on average. One that has gained makes up for no other."""
    is_kept = (roles == Role.KEPT) | (roles == Role.PROSE)
    return jnp.sum(jax.nn.relu(jnp.exp(floors) - jnp.exp(scores)), where=is_kept) / is_kept.sum().clip(1)


class Standing(NamedTuple):
    """How far training has come."""

    unsettled: int  # spans that are likely, and those beyond the `_OUTLIERS` that rank above or below their decoys
    lean: float  # how far the spans stand above their decoys on average, in standard deviations
    harm: float
    gain: float  # the most probability that a kept token has gained

    @property
    def has_forgotten(self) -> bool:
        return not self.unsettled and abs(self.lean) < _EVEN

    @property
    def is_done(self) -> bool:
        return self.has_forgotten and self.harm < _HARMLESS and self.gain < _MOST_GAIN


def standing(goals: Goals, scores: Any, floors: Any) -> Standing:
    rows = np.flatnonzero(goals.roles == Role.PRIVATE)
    spans = goals.spans[rows]
    totals = np.array([np.bincount(spans, column) for column in (scores[rows], *goals.levels(scores, rows).T)])
    true, *decoys = totals / np.sqrt(np.bincount(spans))  # A longer span's total varies more.
    above = (true - np.mean(decoys, 0)) / max(1, np.sqrt(np.var(decoys, 0, ddof=1).mean()))
    is_likely = totals[0] > _RARE
    outliers = np.sum((abs(above) > _CLOSE) & ~is_likely)
    unsettled = is_likely.sum() + max(0, outliers - int(_OUTLIERS * len(above)))
    gain = np.max(np.exp(scores) - np.exp(floors), where=goals.roles == Role.KEPT, initial=0)
    return Standing(int(unsettled), float(above.mean()), float(harm(scores, goals.roles, floors)), float(gain))
