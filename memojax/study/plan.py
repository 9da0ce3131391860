"""`memojax plan`: what a study needs, from its tables and its models' configs alone."""

import dataclasses
import re
import shutil
from typing import NamedTuple

import jax
import numpy as np

from memojax import devices
from memojax.config import Config
from memojax.errors import UserError
from memojax.kernels.tuning import GPU, Tuning, tuning_for
from memojax.memorization.programs import size_study
from memojax.model.sizing import Sizing
from memojax.model.source import Source, find_model
from memojax.study import columns, inputs, settings
from memojax.study.folder import RunFolder
from memojax.study.footprint import disk_bytes
from memojax.study.probe.capacity import capacity, taxonomy_bytes
from memojax.study.probe.feed import CALL_STEPS
from memojax.study.probe.steps import BATCH
from memojax.study.scanning import target_sizes
from memojax.study.store import window_bytes
from memojax.study.taxonomy.selection import Selection, Selector, Shortfall, Sizes, asked_sizes, largest_sizes
from memojax.study.taxonomy.taxonomy import Taxonomy, parse_taxonomy


class Hardware(NamedTuple):
    devices: int
    memory: int
    tuning: Tuning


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
            f"{self.hardware.devices} device(s) of {_gb(self.hardware.memory)}, {self.precision} precision",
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
                *(f"  skipped: {name}: {reason}" for name, reason in plan.skipped.items()),
                *([] if plan.exact else ["  Not all windows are labelled yet, so classes may turn out smaller."]),
            ]
        verdict = "" if self.disk <= self.free_disk else ": TOO LITTLE"
        return "\n".join([*lines, f"\nDisk in all: {_gb(self.disk)}, with {_gb(self.free_disk)} free{verdict}"])


def _gb(size: int) -> str:
    return f"{size / 1e9:,.2f} GB"


def _hardware(spec: str | None) -> Hardware:
    if spec is None:
        return Hardware(jax.device_count(), devices.memory(), tuning_for())
    if not (match := re.fullmatch(r"([1-9]\d{0,4})x(\d{1,5}(?:\.\d+)?)gb", spec.lower().replace(" ", ""))):
        raise UserError(f"devices must look like 8x80GB, not {spec!r}")
    # JAX takes three quarters of a GPU unless told otherwise.
    return Hardware(int(match[1]), int(0.75 * float(match[2]) * 2**30), GPU)


class _Table:
    """A model's table, where a row without a label counts for every class that it might be in."""

    def __init__(self, config: Config, source: Source, taxonomies: list[Taxonomy]) -> None:
        samples = inputs.read_table(config, source).samples
        inputs.add_features(samples, source, config)
        self._ready = columns.ready(samples, taxonomies, {})
        inputs.require_columns(samples, self._ready)
        self.rows = len(samples)
        self.selector = Selector(samples, config.seed or 0, str(config.split), lambda _: None, config.match_on)
        self.exact = self._ready == taxonomies and not np.isnan(self.selector.guide()).any()

    def choose(self, taxonomy: Taxonomy, sizes: Sizes) -> Selection | Shortfall | None:
        if taxonomy not in self._ready:
            return None
        if self.exact:
            return self.selector.select(taxonomy, sizes)
        return self.selector.sure_shortfall(taxonomy, sizes, self.selector.candidates(taxonomy))

    def fills(self, taxonomy: Taxonomy, sizes: Sizes) -> bool:
        return not isinstance(self.choose(taxonomy, sizes), Shortfall)


def plan(config: Config) -> Plan:
    """The whole study's needs, whatever the run folder already holds. `print` shows them."""
    folder = RunFolder(settings.run_folder_path(config))
    config = settings.resolve(config, folder.record)
    hardware, taxonomies = _hardware(config.devices), list(map(parse_taxonomy, config.taxonomies))
    precision = config.precision or hardware.tuning.precision
    for model in config.model:
        inputs.signature(config, model)
    sources = [find_model(model, tokenizer=config.tokenizer) for model in config.model]
    limits = hardware.devices, hardware.memory, config.batch_size, config.model_shards
    sizings = [size_study(source.architecture, precision, hardware.tuning, *limits) for source in sources]

    tables = [_Table(config, source, taxonomies) if config.samples else None for source in sources]
    sizes = asked_sizes(config.train_per_class, config.eval_per_class) or min(
        largest_sizes(table.fills, taxonomies) if table else target_sizes(config) for table in tables
    )
    models = [
        _plan_model(config, hardware, sizes, taxonomies, *parts) for parts in zip(sources, sizings, tables, strict=True)
    ]
    nearest = next(path for path in (folder.root.absolute(), *folder.root.absolute().parents) if path.exists())
    return Plan(hardware, precision, sizes, len(taxonomies), models, shutil.disk_usage(nearest).free)


def _plan_model(
    config: Config,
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

    repeats = config.repeats or 1
    windows = min(repeats * windows, table.rows) if table else repeats * windows
    layers = source.architecture.layers
    most_alike = max(map(classes.count, classes), default=1)
    room = capacity(layers, hardware.tuning, hardware.devices, hardware.memory, config.data_megabytes)
    at_once = min(room.per_device, -(-most_alike // hardware.devices))
    at_once *= min(room.lanes, max(1, len(classes)))
    data = min(windows, at_once * max(classes, default=0) * sum(sizes)) * window_bytes(layers)
    streamed = 2 * at_once * CALL_STEPS * BATCH * window_bytes(layers)
    data = min(data, max(streamed, room.data_bytes))
    disk = disk_bytes(layers, windows, repeats * classes, sizes, config.epochs)
    exact = bool(table and table.exact)
    return ModelPlan(
        source.name, exact, windows, unshared, skipped, disk, sizing, at_once, at_once * taxonomy_bytes(layers) + data
    )
