"""The second stage: chooses each taxonomy's windows, has them extracted, and replaces those whose label was wrong."""

import collections
import functools
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from memojax import progress
from memojax.data.table import Samples
from memojax.errors import UserError
from memojax.runs.models import Model
from memojax.shapes import Rows
from memojax.study import columns, inputs, tables
from memojax.study.extraction import Extractor
from memojax.study.footprint import disk_bytes
from memojax.study.job import StudyJob
from memojax.study.labelling import Labeller
from memojax.study.records import EXTRACT, Extracted
from memojax.study.replicate import Replicate, Selections
from memojax.study.taxonomy.selector import SIDES, SMALLEST_SIZES, Selection, Selector, Sizes, largest_sizes
from memojax.study.taxonomy.taxonomy import Taxonomy


def _selector(job: StudyJob, samples: Samples, label: Callable[[Rows], None], repeat: int = 0) -> Selector:
    return Selector(samples, job.seed(repeat), job.options.split, label, job.options.match_on)


def refuse_hopeless(job: StudyJob, model: Model, samples: Samples, nodes: columns.PythonNodes) -> None:
    """Refuses a table if it is sure, before any model is loaded, that no taxonomy can be filled from it."""
    ready = columns.ready(samples, job.taxonomies, nodes)
    inputs.require_columns(samples, ready)
    selector = _selector(job, samples, label=lambda _: None)
    if ready != job.taxonomies:
        return
    reasons = {}
    for taxonomy in ready:
        shortfall = selector.sure_shortfall(taxonomy, job.sizes or SMALLEST_SIZES, selector.candidates(taxonomy))
        if not shortfall:
            return
        reasons[taxonomy.name] = shortfall.reason
    raise _none_filled(model, reasons)


def _none_filled(model: Model, reasons: dict[str, str]) -> UserError:
    """Returns the error that says why the first of the taxonomies could not be filled."""
    name = next(iter(reasons))
    others_too = "no taxonomy can be filled; " if len(reasons) > 1 else ""
    return UserError(
        f'{model.name}: {others_too}in "{name}", {reasons[name]}; '
        "lower --train_per_class and --eval_per_class, or bring more windows"
    )


class _Chooser:
    """Chooses windows for those of one model's taxonomies that are neither selected nor skipped yet."""

    def __init__(self, job: StudyJob, replicate: Replicate, stored: Selections, pending: list[Taxonomy]) -> None:
        self._job = job
        self._replicate = replicate
        self._model = replicate.model
        self._stored = stored
        self._pending = pending
        self._samples = job.table(self._model)
        columns.prepare(job, self._model, pending)
        self._labeller = Labeller(job, self._model)
        self._bar: tqdm | None = None
        self._selector = _selector(job, self._samples, self._label, replicate.repeat)
        self._extractor = Extractor(job, replicate, self._selector.guide)

    def _label(self, rows: Rows) -> None:
        """Has the model label the rows that a selector asks about. Only then does a progress bar appear."""
        if self._bar is None:
            self._bar = progress.bar("Labelling", None)
        self._labeller.label(self._samples, rows, self._bar.update)

    def largest_sizes(self) -> Sizes:
        """Returns the largest class sizes that every seed can fill."""
        repeats = range(1, self._job.options.repeats)
        selectors = [self._selector, *(_selector(self._job, self._samples, self._label, one) for one in repeats)]

        def fills(taxonomy: Taxonomy, sizes: Sizes) -> bool:
            return all(isinstance(selector.select(taxonomy, sizes), Selection) for selector in selectors)

        return largest_sizes(fills, self._pending)

    def choose(self, sizes: Sizes) -> int:
        """Selects windows by their labels, and returns the bytes that they and their training will take on disk."""
        self._selections: dict[Taxonomy, Selection] = {}
        self._reasons: dict[str, str] = {}  # why each of the other pending taxonomies cannot be filled
        for taxonomy in self._pending:
            self._select(taxonomy, sizes, set())
        self._labeller.journal.flush()
        if self._bar is not None:
            self._bar.close()
            self._bar = None
        self.require_one_filled()
        windows = len(self._extractor.missing(self._rows()))
        classes = [len(taxonomy.classes) for taxonomy in self._selections]
        job = self._job
        return sum(
            disk_bytes(self._model.record.layers, job.shape, windows, classes, sizes, job.options.epochs).values()
        )

    def _select(self, taxonomy: Taxonomy, sizes: Sizes, excluded: set[int]) -> None:
        choice = self._selector.select(taxonomy, sizes, excluded)
        if isinstance(choice, Selection):
            self._selections[taxonomy] = choice
        else:
            self._selections.pop(taxonomy, None)
            self._reasons[taxonomy.name] = choice.reason

    def _rows(self) -> Rows:
        """Returns all rows that the store must hold, with those of earlier selections."""
        earlier = self._samples.rows_of(self._stored.ids())
        return np.unique(np.concatenate([earlier, *(selection.rows for selection in self._selections.values())]))

    def extract(self, sizes: Sizes) -> bool:
        """Extracts the chosen windows, replaces those whose label proves wrong, and tells if half the taxonomies fill.

        A taxonomy bars only the refuted windows that it met itself, so its choice does not depend on the others.
        """
        excluded: dict[Taxonomy, set[int]] = collections.defaultdict(set)
        is_settled = False
        while not is_settled:
            refuted = self._extractor.ensure(self._rows())
            is_settled = True
            for taxonomy, selection in list(self._selections.items()):
                met = refuted.intersection(selection.rows.tolist())
                if met:
                    excluded[taxonomy] |= met
                    self._select(taxonomy, sizes, excluded[taxonomy])
                    is_settled = False
        return len(self._selections) >= len(self._reasons)

    def require_one_filled(self) -> None:
        """Refuses a study that has no taxonomy to train under its first seed."""
        if not (self._selections or self._stored.ids() or self._replicate.repeat):
            raise _none_filled(self._model, self._reasons)

    def commit(self, sizes: Sizes) -> None:
        """Stores the selections, together with the table and the verdicts that extraction has added to it."""
        job = self._job
        rows, memorized = self._extractor.verdicts()
        self._samples.record_verdicts(rows, memorized)
        inputs.add_features(self._samples, self._model.source, job.options)
        facts = EXTRACT.of(self._model) or Extracted()
        facts.skipped_in(self._replicate.repeat).update(self._reasons)
        facts.extracted = len(rows)
        facts.replaced = len(self._extractor.refuted())
        chosen = {"train_per_class": sizes.train, "eval_per_class": sizes.eval}
        job.remember(
            *vars(job.options), **chosen
        )  # Later jobs inherit the options only now that they have proved good.
        job.freeze(EXTRACT, self._model, facts, **chosen)
        added = [
            pa.table(
                {
                    "taxonomy": pa.repeat(taxonomy.name, len(selection.rows)),
                    "class": pa.array(taxonomy.classes).take(selection.classes),
                    "side": pa.array(SIDES).take(selection.sides),
                    "sequence_id": self._samples.ids.take(selection.rows),
                }
            )
            for taxonomy, selection in self._selections.items()
        ]
        table = pa.concat_tables([self._stored.table, *added], promote_options="default")
        files = {self._replicate.selection: functools.partial(pq.write_table, table)} if added else {}
        tables.save(job, self._model, beside=files)
        del job.tables[self._model]


def select_and_extract(job: StudyJob, repeat: int) -> None:
    """Selects the windows that one seed lacks, with the same class sizes for all models, and stores their attention."""
    choosers = []
    for replicate in job.replicates(repeat):
        stored = replicate.selections()
        pending = [one for one in job.taxonomies if one not in stored and one.name not in replicate.skipped]
        if pending or (replicate.store().find(stored.ids()) < 0).any():  # The user may have deleted a damaged part.
            choosers.append(_Chooser(job, replicate, stored, pending))
    if not choosers:
        return
    sizes = job.sizes or min(chooser.largest_sizes() for chooser in choosers)
    while True:
        job.folder.require_space(sum(chooser.choose(sizes) for chooser in choosers))
        are_half_filled = [chooser.extract(sizes) for chooser in choosers]
        if job.sizes or sizes <= SMALLEST_SIZES or all(are_half_filled):
            break
        # Sizes that we chose to use all the data leave nothing to replace a refuted window with.
        fewer = sizes.eval - max(1, sizes.eval // 50)
        sizes = Sizes(2 * fewer, fewer)
    for chooser in choosers:
        chooser.require_one_filled()
    for chooser in choosers:
        chooser.commit(sizes)
