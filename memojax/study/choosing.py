"""The second stage: chooses each taxonomy's windows, has them extracted, and replaces those whose label was wrong."""

import functools
from collections.abc import Callable

import numpy as np
import pyarrow.parquet as pq
from tqdm import tqdm

from memojax import progress
from memojax.data.table import Samples
from memojax.errors import UserError
from memojax.shapes import Rows
from memojax.study import columns, inputs, tables
from memojax.study.extraction import Extractor
from memojax.study.footprint import disk_bytes
from memojax.study.job import Job, Model
from memojax.study.journal import labeller
from memojax.study.selections import Selections
from memojax.study.taxonomy.selection import (
    SMALLEST_SIZES,
    Selection,
    Selector,
    Shortfall,
    Sizes,
    asked_sizes,
    largest_sizes,
)
from memojax.study.taxonomy.taxonomy import Taxonomy

Choices = dict[Taxonomy, Selection | Shortfall]


def _selector(job: Job, samples: Samples, label: Callable[[Rows], None]) -> Selector:
    return Selector(samples, job.option("seed"), job.option("split"), label, job.config.match_on)


def _fills(selector: Selector, taxonomy: Taxonomy, sizes: Sizes) -> bool:
    return isinstance(selector.select(taxonomy, sizes), Selection)


def refuse_hopeless(job: Job, model: Model, samples: Samples, nodes: columns.PythonNodes) -> None:
    """Before a table is stored or a model loaded: can any taxonomy be filled at all?"""
    ready = columns.ready(samples, job.taxonomies, nodes)
    inputs.require_columns(samples, ready)
    selector = _selector(job, samples, label=lambda _: None)
    if len(ready) < len(job.taxonomies):
        return
    sizes = asked_sizes(job.config.train_per_class, job.config.eval_per_class) or SMALLEST_SIZES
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

    def __init__(self, job: Job, model: Model, stored: Selections, taxonomies: list[Taxonomy]) -> None:
        self._job, self.model, self.stored, self.taxonomies = job, model, stored, taxonomies
        self.samples = tables.load_samples(model)
        columns.prepare(job, model, taxonomies)
        self._labeller = labeller(job, model)
        self._bar: tqdm | None = None
        self.selector = _selector(job, self.samples, self._label)
        self.extractor = Extractor(job, model, self.selector.guide)
        self.choices: Choices = {}

    def _label(self, rows: Rows) -> None:
        if self._bar is None:
            self._bar = progress.bar("Labelling", None)
        tables.label_rows(self._labeller, self.samples, rows, self._bar.update)

    def largest_sizes(self) -> Sizes:
        """That every repeat can fill."""
        selectors = [self.selector, *(_selector(job, self.samples, self._label) for job in self._job.repeats()[1:])]
        return largest_sizes(lambda *asked: all(_fills(selector, *asked) for selector in selectors), self.taxonomies)

    def choose(self, sizes: Sizes) -> None:
        self.choices = {taxonomy: self.selector.select(taxonomy, sizes) for taxonomy in self.taxonomies}
        self._labeller.flush()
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
        if not self.stored.ids() and not self._job.repeat:
            _require_one_filled(self.model, self.choices)


def select_and_extract(job: Job) -> None:
    choosers = []
    for model in job.models:
        stored = Selections(model.paths.selection)
        pending = [t for t in job.taxonomies if t not in stored and t.name not in model.skipped]
        if pending or (model.store().find(stored.ids()) < 0).any():
            choosers.append(_Chooser(job, model, stored, pending))
    if not choosers:
        return

    asked = asked_sizes(job.config.train_per_class, job.config.eval_per_class)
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
    job.freeze("extract")
    job.remember_study()
    for chooser in choosers:
        _store(job, chooser)


def _bytes_to_write(job: Job, chooser: _Chooser, sizes: Sizes) -> int:
    windows = len(chooser.extractor.missing(chooser.rows()))
    classes = [len(taxonomy.classes) for taxonomy in chooser.selections]
    return sum(disk_bytes(chooser.model.entry["layers"], windows, classes, sizes, job.config.epochs).values())


def _store(job: Job, chooser: _Chooser) -> None:
    model = chooser.model
    skipped = {
        taxonomy.name: choice.reason for taxonomy, choice in chooser.choices.items() if isinstance(choice, Shortfall)
    }
    model.skip(skipped)
    rows, memorized = chooser.extractor.verdicts()
    model.entry["extracted"] = len(rows)
    model.entry["replaced"] = len(chooser.extractor.ensure(rows))
    chooser.samples.record_verdicts(rows, memorized)
    inputs.add_features(chooser.samples, model.source, job.config)
    tables.save_samples(job, model)
    if chooser.selections:  # Last, since it marks the stage as done.
        table = chooser.stored.extended(chooser.samples, chooser.selections)
        job.folder.write(model.paths.selection, functools.partial(pq.write_table, table))
    model.samples = None
