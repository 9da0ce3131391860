"""The second stage: chooses each taxonomy's windows, has them extracted, and replaces those whose label was wrong."""

import functools
from collections.abc import Callable

import numpy as np
import pyarrow.parquet as pq
from tqdm import tqdm

from memojax import progress
from memojax.data.table import Samples
from memojax.errors import UserError
from memojax.options import declared
from memojax.runs.models import Model
from memojax.shapes import Rows
from memojax.study import columns, inputs, tables
from memojax.study.extraction import Extractor
from memojax.study.footprint import disk_bytes
from memojax.study.job import StudyJob
from memojax.study.labelling import Labeller
from memojax.study.options import StudyOptions
from memojax.study.records import EXTRACT, Extracted
from memojax.study.taxonomy.selector import (
    SMALLEST_SIZES,
    Selection,
    Selector,
    Shortfall,
    Sizes,
    asked_sizes,
    largest_sizes,
)
from memojax.study.taxonomy.taxonomy import Taxonomy
from memojax.study.trial import Selections, Trial

Choices = dict[Taxonomy, Selection | Shortfall]


def _selector(job: StudyJob, samples: Samples, label: Callable[[Rows], None], repeat: int = 0) -> Selector:
    return Selector(samples, job.seed(repeat), job.options.split, label, job.options.match_on)


def _fills(selector: Selector, taxonomy: Taxonomy, sizes: Sizes) -> bool:
    return isinstance(selector.select(taxonomy, sizes), Selection)


def refuse_hopeless(job: StudyJob, model: Model, samples: Samples, nodes: columns.PythonNodes) -> None:
    """Before a table is stored or a model loaded: can any taxonomy be filled at all?"""
    ready = columns.ready(samples, job.taxonomies, nodes)
    inputs.require_columns(samples, ready)
    selector = _selector(job, samples, label=lambda _: None)
    if len(ready) < len(job.taxonomies):
        return
    sizes = asked_sizes(job.options.train_per_class, job.options.eval_per_class) or SMALLEST_SIZES
    shortfalls: Choices = {}
    for taxonomy in job.taxonomies:
        if (shortfall := selector.sure_shortfall(taxonomy, sizes, selector.candidates(taxonomy))) is None:
            return
        shortfalls[taxonomy] = shortfall
    _require_one_filled(model, shortfalls)


def _require_one_filled(model: Model, choices: Choices) -> None:
    reasons = [(taxonomy, choice.reason) for taxonomy, choice in choices.items() if isinstance(choice, Shortfall)]
    if len(reasons) == len(choices):
        lead = "no taxonomy can be filled; in " if len(reasons) > 1 else "in "
        raise UserError(
            f'{model.name}: {lead}"{reasons[0][0].name}", {reasons[0][1]}; '
            "lower --train_per_class and --eval_per_class, or bring more windows"
        )


class _Chooser:
    """One model's taxonomies that are neither selected nor skipped yet."""

    def __init__(self, job: StudyJob, trial: Trial, stored: Selections, taxonomies: list[Taxonomy]) -> None:
        self._job, self.trial, self.stored, self.taxonomies = job, trial, stored, taxonomies
        self.samples = job.table(trial.model)
        columns.prepare(job, trial.model, taxonomies)
        self._labeller = Labeller(job, trial.model)
        self._bar: tqdm | None = None
        self.selector = _selector(job, self.samples, self._label, trial.repeat)
        self.extractor = Extractor(job, trial, self.selector.guide)
        self.choices: Choices = {}

    def _label(self, rows: Rows) -> None:
        if self._bar is None:
            self._bar = progress.bar("Labelling", None)
        self._labeller.label(self.samples, rows, self._bar.update)

    def largest_sizes(self) -> Sizes:
        """Returns the largest class sizes that every seed can fill."""
        others = (_selector(self._job, self.samples, self._label, one) for one in range(1, self._job.options.repeats))
        selectors = [self.selector, *others]
        return largest_sizes(lambda *asked: all(_fills(selector, *asked) for selector in selectors), self.taxonomies)

    def choose(self, sizes: Sizes) -> None:
        self.choices = {taxonomy: self.selector.select(taxonomy, sizes) for taxonomy in self.taxonomies}
        self._labeller.journal.flush()
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    @property
    def selections(self) -> dict[Taxonomy, Selection]:
        return {taxonomy: choice for taxonomy, choice in self.choices.items() if isinstance(choice, Selection)}

    def rows(self) -> Rows:
        """All that the store must hold, old selections included, in case a damaged part was deleted."""
        old = self.samples.rows_of(self.stored.ids())
        return np.unique(np.concatenate([old, *(selection.rows for selection in self.selections.values())]))

    def verify(self, sizes: Sizes) -> None:
        """A taxonomy bars only the refuted windows that it met itself, so its choice does not depend on the others."""
        barred: dict[Taxonomy, set[int]] = {taxonomy: set() for taxonomy in self.taxonomies}
        while True:
            refuted = self.extractor.ensure(self.rows())
            met = {
                t: bad for t, selection in self.selections.items() if (bad := refuted & set(selection.rows.tolist()))
            }
            if not met:
                return
            for taxonomy, rows in met.items():
                barred[taxonomy] |= rows
                self.choices[taxonomy] = self.selector.select(taxonomy, sizes, barred[taxonomy])

    def require_one_filled(self) -> None:
        if not self.stored.ids() and not self.trial.repeat:
            _require_one_filled(self.trial.model, self.choices)


def select_and_extract(job: StudyJob, repeat: int) -> None:
    choosers = []
    for trial in job.trials(repeat):
        stored, skipped = trial.selections(), trial.skipped
        pending = [t for t in job.taxonomies if t not in stored and t.name not in skipped]
        if pending or (trial.store().find(stored.ids()) < 0).any():
            choosers.append(_Chooser(job, trial, stored, pending))
    if not choosers:
        return

    asked = asked_sizes(job.options.train_per_class, job.options.eval_per_class)
    sizes = asked or min(chooser.largest_sizes() for chooser in choosers)
    while True:
        for chooser in choosers:
            chooser.choose(sizes)
            chooser.require_one_filled()
        job.folder.require_space(sum(_bytes_to_write(job, chooser, sizes) for chooser in choosers))
        for chooser in choosers:
            chooser.verify(sizes)
        # Sizes that we chose to use all the data leave nothing to replace a refuted window with.
        if asked or sizes <= SMALLEST_SIZES or all(2 * len(c.selections) >= len(c.taxonomies) for c in choosers):
            break
        fewer = sizes.eval - max(1, sizes.eval // 50)
        sizes = Sizes(2 * fewer, fewer)

    for chooser in choosers:
        chooser.require_one_filled()
    job.set(train_per_class=sizes.train, eval_per_class=sizes.eval)
    # What later jobs inherit is remembered once it has proved good. For the first seed, that is now.
    job.remember(
        *(
            name
            for name in declared(StudyOptions)
            if name not in ("repeats", "controls") and getattr(job.options, name) is not None
        )
    )
    for chooser in choosers:
        _store(job, chooser)


def _bytes_to_write(job: StudyJob, chooser: _Chooser, sizes: Sizes) -> int:
    windows = len(chooser.extractor.missing(chooser.rows()))
    classes = [len(taxonomy.classes) for taxonomy in chooser.selections]
    return sum(
        disk_bytes(chooser.trial.model.record.layers, job.shape, windows, classes, sizes, job.options.epochs).values()
    )


def _store(job: StudyJob, chooser: _Chooser) -> None:
    trial, model = chooser.trial, chooser.trial.model
    facts, (rows, memorized) = EXTRACT.of(model) or Extracted(), chooser.extractor.verdicts()
    short = {taxonomy.name: one.reason for taxonomy, one in chooser.choices.items() if isinstance(one, Shortfall)}
    facts.skipped_in(trial.repeat).update(short)
    facts.extracted, facts.replaced = len(rows), len(chooser.extractor.ensure(rows))
    chooser.samples.record_verdicts(rows, memorized)
    inputs.add_features(chooser.samples, model.source, job.options)
    job.freeze(EXTRACT, model, facts)
    table = chooser.stored.extended(chooser.samples, chooser.selections) if chooser.selections else None
    tables.save(job, model, beside=table and {trial.selection: functools.partial(pq.write_table, table)})
    del job.tables[model]
