"""Puts an audit's questions to one model, through journals that are kept, so that nothing is asked twice."""

import functools
import math
from collections.abc import Iterator

import jax
import numpy as np

from memojax import progress
from memojax.audit import membership
from memojax.audit.options import AuditOptions
from memojax.audit.records import RULES
from memojax.audit.spans import Spans
from memojax.data.hashing import scramble, span_hashes
from memojax.kernels.tuning import tuning_for
from memojax.kernels.unembedding import Odds, Sampling
from memojax.memorization import greedy
from memojax.model.source import Source
from memojax.model.tokenizer import Tokenizer
from memojax.runs.job import Job
from memojax.runs.journal import Journal, blocks
from memojax.runs.models import Model
from memojax.shapes import Mask, Rows

BLOCK_TOKENS = 1 << 17  # for a CPU, between two pages of the journal
MOST_TOKENS_KEPT = (
    4_000_000  # Single tokens' probabilities are kept for about this many, which is more than a page shows.
)


class Examiner:
    """A reference model may lack tokens that were added in fine-tuning. It is shown each text without them."""

    def __init__(self, job: Job[AuditOptions], model: Model, tuned: Model | None = None) -> None:
        """`tuned` is the model that this one is the reference of."""
        self._job, self._model = job, model
        self.context, self.vocab = model.source.context_length, model.source.vocab_size
        self._sampling = sampling = Sampling(job.options.temperature, job.options.top_k)
        self._is_added = _added_tokens(model.source, (tuned or model).source)
        added = np.flatnonzero(self._is_added).tolist()

        def journal(topic: tuple, **columns: type) -> Journal:
            return Journal(job, model, (*topic, added), **columns)

        self._decoded = journal(("decoded", RULES, *sampling), matches=np.int32, ceiling=np.float32)
        self._weighed = journal(("weighed", RULES, *sampling), right=np.int32, run=np.int32, log_probability=np.float64)
        self._scored = journal(("scored", RULES), **dict.fromkeys(membership.FROM_THE_MODEL, np.float64))
        self._tokens = journal(("tokens", RULES), loss=np.float16, greedy=bool)
        self._answered = journal(("answered", RULES), holds=bool)

    def _knows(self, ids: np.ndarray) -> Mask:
        return ~self._is_added[ids]

    def characters(self, ids: np.ndarray) -> int:
        return int(self._model.source.need_tokenizer("read a chat").characters(ids).sum())

    def token_losses(self, rows: list[np.ndarray], wanted: list[Mask]) -> list[np.ndarray]:
        """Returns the losses of each row's wanted tokens."""
        ends = np.cumsum(list(map(len, rows)))
        losses = np.split(self._odds(rows, np.concatenate(wanted), moments=False).losses, ends[:-1])
        return [own[marks] for own, marks in zip(losses, wanted, strict=True)]

    def decode(self, spans: Spans, title: str) -> np.recarray:
        """Returns each span's `matches` in decoding (-1 below a near miss), and a `ceiling` on its log-probability."""

        def ask(some: Spans, new: Rows) -> list[np.ndarray]:
            lm, (contexts, wanted) = self._job.language_model(self._model), some[new].pairs()
            contexts = [row[self._knows(row)] for row in contexts]
            is_known = np.array([self._knows(row).all() for row in wanted])
            known = np.flatnonzero(is_known & np.array([len(row) > 0 for row in contexts]))
            pairs = [contexts[row] for row in known], [wanted[row] for row in known]
            found = [np.full(len(new), -1), np.full(len(new), -np.inf)]
            least = greedy.near_miss_floor(some.lengths[new[known]])
            found[0][known], found[1][known] = greedy.matches_and_ceilings(lm, *pairs, least, (), self._sampling)
            return found

        parts = [self._decoded.nothing()]
        with progress.bar(title, len(spans), quiet_for=1) as bar:
            for rows in blocks(np.arange(len(spans)), times=2):
                parts.append(self._decoded(_keys(spans[rows]), functools.partial(ask, spans[rows])))
                self._decoded.flush()
                bar.update(len(rows))
        return np.concatenate(parts).view(np.recarray)

    def weigh(self, spans: Spans, scored: Mask, title: str) -> tuple[np.recarray, np.recarray]:
        """Reads the true text once for all spans that have one origin.

        For each span, it returns how many tokens are the greedy one (`right`), how many at its end all are (`run`),
        and its `log_probability`. For each record with spans that are `scored`, it returns the membership scores.
        """
        found, scores = self._weighed.nothing(len(spans)), [self._scored.nothing()]
        order = np.lexsort((spans.ends, spans.origins))
        last = np.append(np.diff(spans.origins[order]) > 0, True)[: len(order)]  # The longest span of each pass.
        with progress.bar(title, int((spans.ends - spans.origins)[order[last]].sum()), "token", quiet_for=1) as bar:
            for block in _blocks(spans[order], last):
                rows, passes = order[block], spans[order[block][last[block]]]
                found[rows], own = self._weigh_block(spans[rows], scored[rows], passes)
                scores.append(own)
                bar.update(int((passes.ends - passes.origins).sum()))
        return found, np.concatenate(scores).view(np.recarray)

    def _weigh_block(self, spans: Spans, scored: Mask, passes: Spans) -> tuple[np.recarray, np.recarray]:
        rows, owners = passes.tokens(), np.searchsorted(passes.origins, spans.origins)
        offsets = np.cumsum([0, *map(len, rows)])
        ends = np.diff(offsets)[owners] - (passes.ends[owners] - spans.ends)
        keys = span_hashes(rows, owners, ends - spans.lengths, ends)
        starts, ends = offsets[owners] + ends - spans.lengths, offsets[owners] + ends
        members = (
            np.split(np.flatnonzero(scored), np.flatnonzero(np.diff(spans.records[scored])) + 1) if scored.any() else []
        )
        record_keys = np.array([keys[own].sum() for own in members], np.uint64)
        unscored = [members[record] for record in self._scored.new(record_keys)]
        needed = np.concatenate([self._weighed.new(keys), *unscored])
        odds = self._odds(rows, _covered(starts[needed], ends[needed], offsets[-1]), bool(unscored))

        def summarize(new: Rows) -> list[np.ndarray]:
            def sums(values: np.ndarray) -> np.ndarray:
                return np.diff(np.r_[0, values.cumsum(dtype=np.float64)][np.stack([starts[new], ends[new]])], axis=0)[0]

            right, possible = odds.margins > 0, odds.log_probabilities > -np.inf
            close = new[sums(right) >= greedy.near_miss_floor(spans.lengths[new])]
            quoted = new[sums(_covered(starts[close], ends[close], len(right))) > 0]
            self._keep_tokens(rows, _covered(starts[quoted], ends[quoted], len(right)), odds)
            last_wrong = np.maximum.accumulate(np.where(right, -1, np.arange(len(right))))[ends[new] - 1]
            total = np.where(sums(~possible) > 0, -np.inf, sums(np.where(possible, odds.log_probabilities, 0)))
            return [sums(right), np.minimum(ends[new] - 1 - last_wrong, spans.lengths[new]), total]

        def score(new: Rows) -> np.ndarray:
            places = (np.concatenate([np.arange(starts[i], ends[i]) for i in members[record]]) for record in new)
            return np.transpose([membership.from_the_model(odds.losses[own], odds.surprises[own]) for own in places])

        results = self._weighed(keys, summarize), self._scored(record_keys, lambda new: list(score(new)))
        self._weighed.flush()
        self._scored.flush()
        return results

    def _keep_tokens(self, rows: list[np.ndarray], kept: Mask, odds: Odds) -> None:
        """Keeps the odds of the tokens in and around hits and near misses, so that the report can shade them."""
        if len(self._tokens) < MOST_TOKENS_KEPT and (places := np.flatnonzero(kept & np.isfinite(odds.losses))).size:
            self._tokens(
                _token_keys(rows, places), lambda new: [odds.losses[places[new]], odds.margins[places[new]] > 0]
            )
            self._tokens.flush()

    def token_odds(self, spans: Spans) -> tuple[np.ndarray, Mask]:
        """Returns, for the tokens of all spans in turn, their probabilities and whether they are the greedy ones.

        This asks the model nothing. A probability that `weigh` has not kept is NaN.
        """
        rows = spans.tokens()
        ends = np.cumsum(list(map(len, rows)))
        places = np.flatnonzero(_covered(ends - spans.lengths, ends, ends[-1]))
        found, known = self._tokens.look_up(_token_keys(rows, places))
        return np.where(known, np.exp(-found["loss"].astype(np.float32)), np.nan), found["greedy"]

    def _odds(self, rows: list[np.ndarray], wanted: Mask, moments: bool) -> Odds:
        """Returns values for all tokens of all rows in turn. Those that are not `wanted` count as impossible."""
        found, offset = Odds(*np.repeat([[-np.inf], [-np.inf], [np.nan], [np.nan]], len(wanted), axis=1)), 0
        asked, places = [], []
        for row in rows:
            known, marks = self._knows(row), wanted[offset : offset + len(row)]
            marks &= known & (known.cumsum() > 1)
            own = np.flatnonzero(marks[known])
            if own.size:
                asked.append(row[known][: own[-1] + 1])
                places.append(own)
            offset += len(row)
        if asked:
            odds = self._job.language_model(self._model).odds(asked, places, self._sampling, moments)
            for whole, part in zip(found, odds, strict=True):
                whole[wanted] = part
        return found

    def answers_hold(self, answers: Spans, texts: list[str], tokenizer: Tokenizer, stops: list[int]) -> Mask:
        """Tells whether the model's own greedy answer to each prompt holds that text.

        It may write twice as many tokens as the true answer has and 128 more, unless it writes one of `stops`.
        """

        def ask(rows: Rows, new: Rows) -> list[Mask]:
            _, first, owners = np.unique(_keys(answers[rows[new]]), return_index=True, return_inverse=True)
            prompts, lengths = answers[rows[new][first]].pairs()[0], answers.lengths[rows[new][first]]
            prompts = [prompt[self._knows(prompt)] for prompt in prompts]
            sizes = np.array(list(map(len, prompts)))
            room, written, unfinished = self.context - sizes, [b""] * len(first), sizes > 0
            for limits in (np.minimum(room, lengths + 16), np.minimum(room, 2 * lengths + 128)):
                if (asked := np.flatnonzero(unfinished)).size:
                    lm = self._job.language_model(self._model)
                    for row, ids in zip(
                        asked, lm.generate([prompts[i] for i in asked], limits[asked]).tokens, strict=True
                    ):
                        end = int(np.append(np.isin(ids[: limits[row]], stops), True).argmax())
                        written[row], unfinished[row] = (
                            b"".join(tokenizer.spell(ids[:end])),
                            end == limits[row] < room[row],
                        )
            return [np.array([texts[row].encode() in written[own] for row, own in zip(rows[new], owners, strict=True)])]

        holds = np.zeros(len(answers), bool)
        with progress.bar("Answering prompts", len(answers), "secret", quiet_for=1) as bar:
            for rows in blocks(np.arange(len(answers))):
                spelled = [np.frombuffer(texts[row].encode(), np.uint8) for row in rows]
                keys = _keys(answers[rows]) + scramble(_whole_hashes(spelled, np.zeros(len(rows), int)))
                holds[rows] = self._answered(keys, functools.partial(ask, rows)).holds
                self._answered.flush()
                bar.update(len(rows))
        return holds


def _added_tokens(source: Source, tuned: Source) -> Mask:
    """Marks the tuned model's ids that this model has no embedding for, or only a spare one that it never used."""
    is_added = np.arange(tuned.vocab_size) >= source.vocab_size
    if source is not tuned and source.tokenizer and tuned.tokenizer:
        new = set(tuned.tokenizer.vocabulary.values()) - set(source.tokenizer.vocabulary.values())
        is_added[[id_ for id_ in new if id_ < len(is_added)]] = True
    return is_added


def even_odds(attempts: int) -> float:
    """Returns the log-probability at which a text is as likely as not to come out in this many samples."""
    return math.log(-math.expm1(math.log(0.5) / attempts))


def _whole_hashes(rows: list[np.ndarray], suffixes: np.ndarray) -> np.ndarray:
    lengths = np.array(list(map(len, rows)))
    return span_hashes(rows, np.arange(len(rows)), lengths - suffixes, lengths)


def _token_keys(rows: list[np.ndarray], places: np.ndarray) -> np.ndarray:
    """Hashes single tokens, each with all before it in its row. `places` count through all rows in turn."""
    offsets = np.cumsum([0, *map(len, rows)])
    owners = np.searchsorted(offsets, places, side="right") - 1
    return span_hashes(rows, owners, places - offsets[owners], places - offsets[owners] + 1)


def _keys(spans: Spans) -> np.ndarray:
    return _whole_hashes(spans.tokens(), spans.lengths)


def _covered(starts: np.ndarray, ends: np.ndarray, length: int) -> Mask:
    return (np.bincount(starts, minlength=length + 1) - np.bincount(ends, minlength=length + 1)).cumsum()[:-1] > 0


def _blocks(spans: Spans, last: Mask) -> Iterator[slice]:
    """Cuts spans that are in order into blocks of whole passes. A chat's passes stay together, for its scores."""
    corpus, size = spans.corpus, BLOCK_TOKENS * tuning_for().block_scale * jax.device_count()
    documents, read = corpus.documents_at(spans.origins), np.where(last, spans.ends - spans.origins, 0).cumsum()
    bound = np.append((np.diff(documents) > 0) & (np.diff(corpus.records[documents]) == 0), False)[: len(last)]
    ends, start = np.flatnonzero(last & ~bound), 0
    totals = read[ends]
    while start < len(spans):
        end = ends[min(np.searchsorted(totals, (read[start - 1] if start else 0) + size), len(ends) - 1)] + 1
        yield slice(start, end)
        start = end
