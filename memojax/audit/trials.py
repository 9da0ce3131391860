"""Tests a corpus under the renderings that the model may have been trained with. A leak under any of them counts."""

import contextlib
import dataclasses
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from memojax.audit import rates
from memojax.audit.choosing import SAMPLE_SIZE, open_renderings
from memojax.audit.close_calls import settled
from memojax.audit.detectors import Detector
from memojax.audit.examiner import Examiner
from memojax.audit.leaks import Leaks
from memojax.audit.options import AuditOptions
from memojax.audit.outcome import RECALL, Outcome, Questions, examine
from memojax.audit.spans import Cutting, record_keys
from memojax.data.corpus import Corpus
from memojax.data.documents import read_corpus
from memojax.data.examples import Example
from memojax.data.leftovers import Gap
from memojax.data.records import Choice, CorpusFormat
from memojax.data.rendering import Rendering
from memojax.runs.inputs import open_corpus
from memojax.shapes import Mask


@dataclasses.dataclass
class Trials:
    """What the corpora of one model's audit share. Each corpus that it opens stays open until `stack` closes."""

    examiner: Examiner
    reading: CorpusFormat
    cutting: Cutting
    options: AuditOptions
    stack: contextlib.ExitStack
    # The renderings that are open for each kind of example. The first corpus that has a kind settles them.
    renderings: dict[Hashable, list[Rendering | None]] = dataclasses.field(default_factory=dict)

    def read(self, paths: Sequence[str]) -> "Reader":
        return Reader(self, paths)

    def examine(self, corpus: Corpus, options: AuditOptions, detector: Detector | None, title: str) -> Outcome:
        """Tests the model on a corpus whose renderings are settled."""
        questions = Questions(corpus, self.cutting, options, self.reading.renderer, detector)
        return examine(self.examiner, questions, title)


class Reader:
    """One corpus. It is read under its usual renderings at first, and again only if the model chooses others."""

    def __init__(self, trials: Trials, paths: Sequence[str]) -> None:
        self._trials = trials
        self._paths = paths
        self._rng = random.Random(trials.options.seed)
        self._seen = Counter[Hashable]()  # examples by kind
        self._samples = defaultdict[Hashable, list[Example]](list)
        self.also_tested = Counter[str]()  # records by each further rendering
        self.counts = self._open(self._draw)

    def _open(self, choose: Choice) -> Counter[str]:
        """Reads the corpus with each example as `choose` has it, and returns the counts of what was not tested."""
        counts = Counter[str]()
        reading = dataclasses.replace(self._trials.reading, choose=choose)
        self.corpus = self._trials.stack.enter_context(open_corpus(self._paths, reading, counts))
        return counts

    def _draw(self, example: Example) -> list[None]:
        """Chooses the usual rendering, and on the way draws a uniform sample of each kind of example."""
        sample = self._samples[example.kind]
        self._seen[example.kind] += 1
        if example.kind or not sample:
            place = self._rng.randrange(self._seen[example.kind])
            if place < SAMPLE_SIZE:
                sample.insert(place, example)
            if len(sample) > SAMPLE_SIZE:
                sample.pop(self._rng.randrange(len(sample)))
        return [None]

    def examine(self, detector: Detector | None, title: str) -> Outcome:
        """Returns the outcome with each record under its likeliest rendering, or under another that leaks more."""
        trials = self._trials
        renderings = trials.renderings
        for kind, sample in self._samples.items():
            if kind not in renderings:
                renderings[kind] = open_renderings(trials.examiner, sample)
        if any(renderings[kind][0] for kind in self._samples):
            self.counts = self._open(lambda example: renderings[example.kind][:1])
        outcome = trials.examine(self.corpus, trials.options, detector, title)
        has_further = any(renderings[kind][1:] for kind in self._samples)
        leakier = has_further and self._leakier_renderings(settled(outcome), detector, title)
        if not leakier:
            return outcome

        # The counts stand, since what a further rendering leaves out has been shown under the likeliest.
        self._open(lambda example: [leakier.get(example.name, renderings[example.kind][0])])
        # The next sample is drawn from other windows, and may miss these records.
        if outcome.questions.windows.is_sample:
            self.counts[Gap("records have a sampled leak under a less likely rendering")] = len(leakier)
        return trials.examine(self.corpus, trials.options, detector, title)

    def _leakier_renderings(self, first: Outcome, detector: Detector | None, title: str) -> dict[str, Rendering]:
        """Tests the further renderings, and returns by name the records that leak more under one, with the worst."""
        trials = self._trials
        was_asked = rates.tested_records(first) | (not first.questions.windows.is_sample)
        first_leaks = zip(self.corpus.record_names, _leaks(first), was_asked, strict=True)
        worst_leaks = {name: leak for name, leak, asked in first_leaks if asked}
        reading = dataclasses.replace(
            trials.reading,
            choose=lambda example: trials.renderings[example.kind][1:] if example.name in worst_leaks else [],
        )
        documents = (one for one in read_corpus(self._paths, reading, Counter()) if one.rendering)
        source = reading.renderer.source
        leakier = {}
        only_shared = set(itertools.compress(self.corpus.record_names, _recalls_only_shared_text(first)))
        with Corpus(documents, source.tokenizer, source.vocab_size) as corpus:
            if corpus.names:
                unsampled = dataclasses.replace(trials.options, sample=None, heldout=())
                further = settled(trials.examine(corpus, unsampled, detector, f"{title}, other renderings"))
                layout = further.questions.layout
                is_whole_chat = np.bincount(corpus.records, layout.plain | (layout.lengths > layout.room)) == 0
                records = zip(corpus.record_names, corpus.renderings, _leaks(further), is_whole_chat, strict=True)
                for name, rendering, leak, is_whole in records:
                    assert rendering
                    self.also_tested[rendering.describe()] += 1
                    # A chat that was rendered already is no plain document, whose system prompt would be a leak.
                    is_chat = name in only_shared and name not in leakier and is_whole and not rendering.headers
                    if is_chat or leak > worst_leaks[name]:
                        worst_leaks[name] = leak
                        leakier[name] = rendering
        return leakier


def _leaks(outcome: Outcome) -> list[list[int]]:
    """Returns a row for each record. Of two rows, the one that compares as greater leaks more."""
    leaks = Leaks(outcome)
    is_undecided = np.isin(range(len(leaks.reasons)), leaks.particulars.undecided_records)
    named_secrets = rates.per_record(outcome.questions.secrets.spans, leaks.is_flagged_secret)
    is_verbatim = rates.verbatim_records(outcome)
    columns = [leaks.is_flagged, named_secrets, is_undecided & ~leaks.is_flagged, is_verbatim, leaks.secret_counts]
    return np.column_stack(columns).tolist()


def _recalls_only_shared_text(outcome: Outcome) -> Mask:
    """Marks the plain documents that have Recall windows, of which each stands at least three times in the corpus."""
    questions = outcome.questions
    windows = questions.windows
    _, _, originals, copies = np.unique_all(record_keys(questions.corpus))
    is_recalled = (windows.answers < 0) & (outcome.windows.category == RECALL)
    is_own = questions.duplicates < 3 * copies[originals[windows.records]]
    has_other_leak = rates.per_record(windows, is_recalled & is_own) + rates.per_record(
        questions.secrets.spans, outcome.leaked
    )
    return (rates.per_record(windows, is_recalled) > 0) & (has_other_leak == 0)
