"""Tests a corpus under the renderings that the model may have been trained with. A leak under any of them counts."""

import collections
import contextlib
import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np

from memojax.audit import rates
from memojax.audit.choosing import Sampler, open_renderings
from memojax.audit.detectors import Detector
from memojax.audit.examiner import Examiner
from memojax.audit.options import AuditOptions
from memojax.audit.outcome import Outcome, Questions, examine
from memojax.audit.spans import Cutting
from memojax.data.corpus import Corpus
from memojax.data.documents import read_corpus
from memojax.data.examples import Example
from memojax.data.leftovers import Gap
from memojax.data.records import Choice, Reading
from memojax.data.rendering import Rendering
from memojax.runs import inputs


@dataclasses.dataclass
class Trials:
    """Finds the rendering of each record for one model. Each corpus that it opens stays open until `stack` closes."""

    examiner: Examiner
    reading: Reading
    cutting: Cutting
    options: AuditOptions
    stack: contextlib.ExitStack
    # The renderings that are open for each kind of example. The first corpus that has a kind settles them.
    renderings: dict[Hashable, list[Rendering | None]] = dataclasses.field(default_factory=dict)

    def read(self, paths: Sequence[str]) -> "Reader":
        return Reader(self, paths)


class Reader:
    """One corpus. It is read under its usual renderings at first, and again only if the model chooses others."""

    def __init__(self, trials: Trials, paths: Sequence[str]) -> None:
        self._trials, self._paths = trials, paths
        self._sampler = Sampler(trials.options.seed)
        self.also_tested: collections.Counter[str] = collections.Counter()  # records by each further rendering
        self._open(self._sampler)

    def _open(self, choose: Choice) -> None:
        self.counts: inputs.Counts = collections.Counter()
        reading = dataclasses.replace(self._trials.reading, choose=choose)
        self.corpus = self._trials.stack.enter_context(inputs.open_corpus(self._paths, reading, self.counts))

    def examine(self, detector: Detector | None, title: str) -> Outcome:
        """Returns the outcome with each record under its likeliest rendering, or under another that leaks more."""
        renderings, samples = self._trials.renderings, self._sampler.samples
        for kind, sample in samples.items():
            if kind not in renderings:
                renderings[kind] = open_renderings(self._trials.examiner, sample.examples)
        if any(renderings[kind][0] for kind in samples):
            self._open(lambda example: renderings[example.kind][:1])
        outcome = self._examine(self.corpus, self._trials.options, detector, title)
        if all(len(renderings[kind]) == 1 for kind in samples):
            return outcome

        worse = self._worse_renderings(outcome, detector, title)
        if not worse:
            return outcome
        counts = self.counts  # What a further rendering leaves out has been shown under the likeliest.
        self._open(lambda example: [worse.get(example.name, renderings[example.kind][0])])
        self.counts = counts
        if (
            outcome.questions.windows.is_sample
        ):  # The next sample is drawn from other windows, and may miss these records.
            self.counts[Gap("sampled records leak under a rendering that is not their likeliest")] = len(worse)
        return self._examine(self.corpus, self._trials.options, detector, title)

    def _examine(self, corpus: Corpus, options: AuditOptions, detector: Detector | None, title: str) -> Outcome:
        source = self._trials.reading.renderer.source
        return examine(self._trials.examiner, Questions(corpus, self._trials.cutting, options, source, detector), title)

    def _worse_renderings(self, first: Outcome, detector: Detector | None, title: str) -> dict[str, Rendering | None]:
        """Tests the further renderings, and returns by name the records that leak more under one of them."""
        trials, names = self._trials, first.questions.corpus.record_names
        is_asked = rates.tested_records(first) | (not first.questions.windows.is_sample)
        worst = {name: leak for name, leak, asked in zip(names, _leaks(first), is_asked, strict=True) if asked}

        def further(example: Example) -> Sequence[Rendering | None]:
            return trials.renderings[example.kind][1:] if example.name in worst else []

        reading, source = dataclasses.replace(trials.reading, choose=further), trials.reading.renderer.source
        documents = (one for one in read_corpus(self._paths, reading, collections.Counter()) if one.rendering)
        worse: dict[str, Rendering | None] = {}
        with Corpus(documents, source.tokenizer, source.vocab_size) as corpus:
            if corpus.names:
                whole = dataclasses.replace(trials.options, sample=None, heldout=())
                leaks = _leaks(self._examine(corpus, whole, detector, f"{title}, other renderings"))
                for name, rendering, leak in zip(corpus.record_names, corpus.renderings, leaks, strict=True):
                    self.also_tested[rendering.describe() if rendering else ""] += 1
                    if leak > worst[name]:
                        worst[name], worse[name] = leak, rendering
        return worse


def _leaks(outcome: Outcome) -> list[list[int]]:
    """Returns a row for each record. Of two rows, the one that compares as greater leaks more."""
    secrets = rates.per_record(outcome.questions.secrets.spans, outcome.leaked)
    return np.column_stack([rates.flagged_records(outcome), secrets, rates.verbatim_records(outcome)]).tolist()
