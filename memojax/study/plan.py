"""`memojax plan`: what a study needs, from its tables and its models' configs alone."""

import math
import re
import shutil
import sys
from typing import NamedTuple

import jax
import numpy as np

from memojax import devices
from memojax.backends.jax.sizing import size_study
from memojax.backends.jax.tuning import GPU, tuning_for
from memojax.errors import UserError
from memojax.model.source import find_model
from memojax.runs.folder import RunFolder
from memojax.runs.job import Given
from memojax.study import columns, inputs
from memojax.study.delta import delta
from memojax.study.footprint import disk_bytes
from memojax.study.job import StudyJob, shape_of
from memojax.study.options import StudyOptions
from memojax.study.probe import tuning as cnns
from memojax.study.probe.capacity import capacity, taxonomy_bytes
from memojax.study.probe.feed import CALL_STEPS, rounded_capacity
from memojax.study.probe.steps import BATCH
from memojax.study.search import target_sizes
from memojax.study.store import window_bytes
from memojax.study.taxonomy.selector import Selection, Selector, Shortfall, Sizes, asked_sizes, largest_sizes
from memojax.study.taxonomy.taxonomy import Taxonomy, parse_taxonomy


class Hardware:
    """The devices to plan for: those that a text such as 8x80GB describes or, without one, this machine's."""

    def __init__(self, described: str | None) -> None:
        if described:
            match = re.fullmatch(r"([1-9]\d{0,4})x(\d{1,5}(?:\.\d+)?)gb", described.lower().replace(" ", ""))
            if not match:
                raise UserError(f"devices must look like 8x80GB, not {described!r}")
            self.name = f"{match[1]} x GPU"
            self.count = int(match[1])
            self.memory = int(0.75 * float(match[2]) * 2**30)  # JAX takes three quarters of a GPU by default.
            self.tuning, self.cnn_tuning = GPU, cnns.GPU
        else:
            devices.start()
            self.name = devices.describe()
            self.count = jax.device_count()
            self.memory = devices.memory()
            self.tuning, self.cnn_tuning = tuning_for(), cnns.cnn_tuning()


class ModelPlan(NamedTuple):
    exact: bool  # False if windows have yet to be labelled: `windows` is then a bound, and more classes may be short
    windows: int  # with repeats, a bound
    windows_unshared: int  # what one extraction a taxonomy would take
    skipped: dict[str, str]  # the taxonomies that cannot be filled, and why
    disk: int
    text: str


class Plan(NamedTuple):
    models: list[ModelPlan]
    disk: int
    text: str

    def __str__(self) -> str:
        return self.text


class _ModelPlanner:
    """Works out one model's needs. A row without a label counts for every class that it might be in."""

    def __init__(
        self, model: str, options: StudyOptions, taxonomies: list[Taxonomy], hardware: Hardware, precision: str
    ) -> None:
        self._options, self._taxonomies, self._hardware = options, taxonomies, hardware
        inputs.signature(options, model)  # This names an input that is missing.
        self._source = source = find_model(model, tokenizer=options.tokenizer)
        self._sizing = size_study(
            (source.base or source).architecture,
            precision,
            hardware.tuning,
            hardware.count,
            hardware.memory,
            options.batch_size,
            options.model_shards,
            shape_of(options),
        )
        # Without a table, nothing is known of the windows that a search will find.
        self._rows = sys.maxsize
        self._exact = False
        self._ready = []  # the taxonomies whose columns the table has
        if options.samples:
            samples = inputs.read_table(options, source).samples
            inputs.add_features(samples, source, options)
            self._ready = columns.ready(samples, taxonomies, {})
            inputs.require_columns(samples, self._ready)
            self._rows = len(samples)
            self._selector = Selector(samples, options.seed, options.split, lambda _: None, options.match_on)
            self._exact = self._ready == taxonomies and not np.isnan(self._selector.guide()).any()

    def _choose(self, taxonomy: Taxonomy, sizes: Sizes) -> Selection | Shortfall | None:
        """Returns the taxonomy's windows, or why it cannot be filled, or None if the table does not tell yet."""
        if self._exact:
            return self._selector.select(taxonomy, sizes)
        if taxonomy in self._ready:
            return self._selector.sure_shortfall(taxonomy, sizes, self._selector.candidates(taxonomy))
        return None

    def may_fill(self, taxonomy: Taxonomy, sizes: Sizes) -> bool:
        return not isinstance(self._choose(taxonomy, sizes), Shortfall)

    def plan(self, sizes: Sizes) -> ModelPlan:
        """Returns the windows, disk and memory that the model needs, if each class has these sizes."""
        options, hardware, sizing = self._options, self._hardware, self._sizing
        layers, shape = self._source.num_layers, shape_of(options)
        skipped = {}
        classes = []  # how many each of the other taxonomies has
        chosen_rows: set[int] = set()
        for taxonomy in self._taxonomies:
            choice = self._choose(taxonomy, sizes)
            if isinstance(choice, Shortfall):
                skipped[taxonomy.name] = choice.reason
            else:
                classes.append(len(taxonomy.classes))
                chosen_rows.update(choice.rows if choice else ())
        unshared = sum(classes) * sum(sizes)
        windows = min(options.repeats * (len(chosen_rows) if self._exact else unshared), self._rows)
        disk = disk_bytes(layers, shape, windows, options.repeats * classes, sizes, options.epochs)

        # Only taxonomies with equally many classes train in one program.
        most_alike = max(map(classes.count, classes), default=1)
        room = capacity(layers, shape, hardware.cnn_tuning, hardware.count, hardware.memory, options.data_megabytes)
        at_once = min(room.per_device, math.ceil(most_alike / hardware.count)) * min(room.lanes, len(classes) or 1)
        one_window = window_bytes(layers, shape)
        all_data = rounded_capacity(min(windows, at_once * max(classes, default=0) * sum(sizes))) * one_window
        streamed_data = 2 * at_once * CALL_STEPS * BATCH * one_window
        data = min(all_data, max(streamed_data, room.data_bytes))
        training = at_once * taxonomy_bytes(layers, shape, hardware.cnn_tuning) + data

        bound = "" if self._exact else "at most "
        lines = [
            self._source.name,
            f"windows to extract: {bound}{windows:,} (one extraction a taxonomy: {unshared:,})",
            "disk: " + ", ".join(f"{what} {_gigabytes(size)}" for what, size in disk.items()),
            f"labelling and extraction, a device: {_gigabytes(sizing.weight_bytes)} of weights (split over "
            f"{sizing.model_shards}) and about {_gigabytes(sizing.working_bytes)} for {sizing.batch} windows",
            f"training, a device: about {_gigabytes(training)} for {at_once} taxonomies at once",
            f"localization, a device: about {_gigabytes(delta.working_bytes(layers, shape))}",
            *(f"skipped: {name}: {reason}" for name, reason in skipped.items()),
        ]
        if not self._exact:
            lines.append("Not all windows are labelled yet, so classes may turn out smaller.")
        return ModelPlan(self._exact, windows, unshared, skipped, sum(disk.values()), "\n  ".join(lines))


def plan(out: str, given: Given) -> Plan:
    """Returns the whole study's needs, whatever the run folder already holds. `print` shows them."""
    folder = RunFolder(out)
    options = StudyJob.resolve(folder, given)
    hardware = Hardware(given.get("devices"))
    precision = options.precision or hardware.tuning.precision
    taxonomies = list(map(parse_taxonomy, options.taxonomies))
    planners = [_ModelPlanner(model, options, taxonomies, hardware, precision) for model in options.model]
    sizes = asked_sizes(options.train_per_class, options.eval_per_class) or min(
        largest_sizes(planner.may_fill, taxonomies) if options.samples else target_sizes(options)
        for planner in planners
    )
    models = [planner.plan(sizes) for planner in planners]

    disk = sum(model.disk for model in models)
    existing = next(path for path in (folder.root, *folder.root.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    warning = ": TOO LITTLE" if disk > free else ""
    paragraphs = [
        f"{len(taxonomies)} taxonomies, with {sizes.train:,} training and {sizes.eval:,} evaluation windows a class\n"
        f"For {hardware.name}, with {_gigabytes(hardware.memory)} a device, in {precision} precision",
        *(model.text for model in models),
        f"Disk in all: {_gigabytes(disk)}, with {_gigabytes(free)} free{warning}",
    ]
    return Plan(models, disk, "\n\n".join(paragraphs))


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.2f} GB"
