"""`memojax plan`: what a study needs, from its tables and its models' configs alone."""

import dataclasses
import re
import shutil
from typing import NamedTuple

import jax
import numpy as np

from memojax import devices
from memojax.errors import UserError
from memojax.kernels.tuning import GPU, Tuning, tuning_for
from memojax.memorization.programs import size_study
from memojax.model.sizing import Sizing
from memojax.model.source import Source, find_model
from memojax.runs.folder import RunFolder
from memojax.runs.job import Given
from memojax.study import columns, inputs
from memojax.study.delta import delta
from memojax.study.footprint import disk_bytes
from memojax.study.job import StudyJob, shape_of
from memojax.study.options import StudyOptions
from memojax.study.probe import tuning as cnns
from memojax.study.probe.capacity import capacity, taxonomy_bytes
from memojax.study.probe.feed import CALL_STEPS
from memojax.study.probe.steps import BATCH
from memojax.study.search import target_sizes
from memojax.study.store import window_bytes
from memojax.study.taxonomy.selector import Selection, Selector, Shortfall, Sizes, asked_sizes, largest_sizes
from memojax.study.taxonomy.taxonomy import Taxonomy, parse_taxonomy


class Hardware(NamedTuple):
    devices: int
    memory: int
    name: str
    tuning: Tuning
    cnn_tuning: cnns.CnnTuning


@dataclasses.dataclass(frozen=True)
class ModelPlan:
    model: str
    exact: bool  # False if windows have yet to be labelled: `windows` is then a bound, and more classes may be short
    windows: int  # with repeats, a bound
    windows_unshared: int  # what one extraction a taxonomy would take
    skipped: dict[str, str]
    disk: dict[str, int]
    sizing: Sizing
    taxonomies_at_once: int
    training_bytes: int
    localization_bytes: int


@dataclasses.dataclass(frozen=True)
class Plan:
    hardware: Hardware
    precision: str
    sizes: Sizes
    taxonomies: int
    models: list[ModelPlan]
    free_disk: int

    @property
    def disk(self) -> int:
        return sum(sum(model.disk.values()) for model in self.models)

    def __str__(self) -> str:
        lines = [
            f"{self.taxonomies} taxonomies, with {self.sizes.train:,} training "
            f"and {self.sizes.eval:,} evaluation windows a class",
            f"For {self.hardware.name}, with {_gb(self.hardware.memory)} a device, in {self.precision} precision",
        ]
        for plan in self.models:
            bound = "" if plan.exact else "at most "
            lines += [
                f"\n{plan.model}",
                f"  windows to extract: {bound}{plan.windows:,} (one extraction a taxonomy: {plan.windows_unshared:,})",
                f"  disk: {', '.join(f'{what} {_gb(size)}' for what, size in plan.disk.items())}",
                f"  labelling and extraction, a device: {_gb(plan.sizing.weight_bytes)} of weights (split over "
                f"{plan.sizing.model_shards}) and about {_gb(plan.sizing.working_bytes)} "
                f"for {plan.sizing.batch} windows",
                f"  training, a device: about {_gb(plan.training_bytes)} "
                f"for {plan.taxonomies_at_once} taxonomies at once",
                f"  localization, a device: about {_gb(plan.localization_bytes)}",
                *(f"  skipped: {name}: {reason}" for name, reason in plan.skipped.items()),
                *([] if plan.exact else ["  Not all windows are labelled yet, so classes may turn out smaller."]),
            ]
        verdict = "" if self.disk <= self.free_disk else ": TOO LITTLE"
        return "\n".join([*lines, f"\nDisk in all: {_gb(self.disk)}, with {_gb(self.free_disk)} free{verdict}"])


def _gb(size: int) -> str:
    return f"{size / 1e9:,.2f} GB"


def _hardware(spec: str | None) -> Hardware:
    if spec is None:
        devices.start()
        return Hardware(jax.device_count(), devices.memory(), devices.describe(), tuning_for(), cnns.cnn_tuning())
    if not (match := re.fullmatch(r"([1-9]\d{0,4})x(\d{1,5}(?:\.\d+)?)gb", spec.lower().replace(" ", ""))):
        raise UserError(f"devices must look like 8x80GB, not {spec!r}")
    # JAX takes three quarters of a GPU unless told otherwise.
    return Hardware(int(match[1]), int(0.75 * float(match[2]) * 2**30), f"{match[1]} x GPU", GPU, cnns.GPU)


class _Table:
    """A model's table, where a row without a label counts for every class that it might be in."""

    def __init__(self, options: StudyOptions, source: Source, taxonomies: list[Taxonomy]) -> None:
        samples = inputs.read_table(options, source).samples
        inputs.add_features(samples, source, options)
        self._ready = columns.ready(samples, taxonomies, {})
        inputs.require_columns(samples, self._ready)
        self.rows = len(samples)
        self.selector = Selector(samples, options.seed, options.split, lambda _: None, options.match_on)
        self.exact = self._ready == taxonomies and not np.isnan(self.selector.guide()).any()

    def choose(self, taxonomy: Taxonomy, sizes: Sizes) -> Selection | Shortfall | None:
        if taxonomy not in self._ready:
            return None
        if self.exact:
            return self.selector.select(taxonomy, sizes)
        return self.selector.sure_shortfall(taxonomy, sizes, self.selector.candidates(taxonomy))

    def fills(self, taxonomy: Taxonomy, sizes: Sizes) -> bool:
        return not isinstance(self.choose(taxonomy, sizes), Shortfall)


def plan(out: str, given: Given) -> Plan:
    """Returns the whole study's needs, whatever the run folder already holds. `print` shows them."""
    folder = RunFolder(out)
    options = StudyJob.resolve(folder, given)
    hardware, taxonomies = _hardware(given.get("devices")), list(map(parse_taxonomy, options.taxonomies))
    precision = options.precision or hardware.tuning.precision
    for model in options.model:
        inputs.signature(options, model)
    sources = [find_model(model, tokenizer=options.tokenizer) for model in options.model]
    limits = hardware.devices, hardware.memory, options.batch_size, options.model_shards, shape_of(options)
    sizings = [size_study(source.architecture, precision, hardware.tuning, *limits) for source in sources]

    tables = [_Table(options, source, taxonomies) if options.samples else None for source in sources]
    sizes = asked_sizes(options.train_per_class, options.eval_per_class) or min(
        largest_sizes(table.fills, taxonomies) if table else target_sizes(options) for table in tables
    )
    models = [
        _plan_model(options, hardware, sizes, taxonomies, *parts)
        for parts in zip(sources, sizings, tables, strict=True)
    ]
    nearest = next(path for path in (folder.root.absolute(), *folder.root.absolute().parents) if path.exists())
    return Plan(hardware, precision, sizes, len(taxonomies), models, shutil.disk_usage(nearest).free)


def _plan_model(
    options: StudyOptions,
    hardware: Hardware,
    sizes: Sizes,
    taxonomies: list[Taxonomy],
    source: Source,
    sizing: Sizing,
    table: _Table | None,
) -> ModelPlan:
    choices = {taxonomy: table.choose(taxonomy, sizes) if table else None for taxonomy in taxonomies}
    skipped = {taxonomy.name: choice.reason for taxonomy, choice in choices.items() if isinstance(choice, Shortfall)}
    classes = [len(taxonomy.classes) for taxonomy in taxonomies if taxonomy.name not in skipped]
    unshared = sum(classes) * sum(sizes)
    if table and table.exact:
        windows = len(
            {row for choice in choices.values() if isinstance(choice, Selection) for row in choice.rows.tolist()}
        )
    else:
        windows = min(unshared, table.rows) if table else unshared

    repeats, shape = options.repeats, shape_of(options)
    windows = min(repeats * windows, table.rows) if table else repeats * windows
    layers = source.num_layers
    most_alike = max(map(classes.count, classes), default=1)
    room = capacity(layers, shape, hardware.cnn_tuning, hardware.devices, hardware.memory, options.data_megabytes)
    at_once = min(room.per_device, -(-most_alike // hardware.devices))
    at_once *= min(room.lanes, max(1, len(classes)))
    data = min(windows, at_once * max(classes, default=0) * sum(sizes)) * window_bytes(layers, shape)
    streamed = 2 * at_once * CALL_STEPS * BATCH * window_bytes(layers, shape)
    data = min(data, max(streamed, room.data_bytes))
    disk = disk_bytes(layers, shape, windows, repeats * classes, sizes, options.epochs)
    exact = bool(table and table.exact)
    return ModelPlan(
        source.name,
        exact,
        windows,
        unshared,
        skipped,
        disk,
        sizing,
        at_once,
        at_once * taxonomy_bytes(layers, shape, hardware.cnn_tuning) + data,
        delta.working_bytes(layers, shape),
    )
