"""Columns that are computed only when asked for: the model's losses, and nodes written in Python."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from memojax import progress
from memojax.config import Config
from memojax.data import cells
from memojax.data.table import LOSSES, Samples, token_lists
from memojax.errors import UserError
from memojax.memorization.model import StudyModel
from memojax.memorization.windows import token_losses
from memojax.shapes import PREFIX, Mask, Windows
from memojax.study import inputs, tables
from memojax.study.job import Job, Model
from memojax.study.journal import Journal, blocks, labeller
from memojax.study.taxonomy.nodes import LABEL, RESERVED, split_outside_brackets
from memojax.study.taxonomy.taxonomy import Taxonomy

PythonNodes = Mapping[str, Callable[[pa.Table], Any]]


def _both_losses(lm: StudyModel, windows: Windows, prefix: int = PREFIX) -> np.ndarray:
    """Returns the mean losses of prefix and suffix, as two float32 in each 64 bits."""
    losses = token_losses(lm, lm.policy, windows)
    return np.stack([losses[:, : prefix - 1].mean(1), losses[:, prefix - 1 :].mean(1)], axis=1).view(np.uint64)[:, 0]


def add_losses(job: Job, model: Model, wanted: Mask | bool = True) -> None:
    samples = tables.load_samples(model)
    losses = np.full((len(LOSSES), len(samples)), np.nan)
    for index, name in enumerate(LOSSES):
        if name in samples.carried:
            losses[index] = cells.as_floats(samples.column(name))
    if (rows := np.flatnonzero(wanted & ~np.isfinite(losses).all(0))).size:
        journal = Journal(job, model, "-losses", _both_losses, np.uint64)
        with progress.bar("Losses", len(rows)) as bar:
            for part in blocks(rows):
                computed = journal(samples.tokens[part]).view(np.float32).reshape(-1, 2).T
                losses[:, part] = np.where(np.isfinite(losses[:, part]), losses[:, part], computed)
                bar.update(len(part))
        for name, values in zip(LOSSES, losses, strict=True):
            samples.carried[name] = pa.chunked_array([pa.array(values, from_pandas=True)])
        tables.save_samples(job, model)
        journal.forget()


def _label_the_rest(job: Job, model: Model) -> Mask:
    """Gives the rows that are memorized, or are said to be."""
    samples = tables.load_samples(model)
    if (rows := np.flatnonzero(np.isnan(samples.columns["memorized"]))).size:
        with progress.bar("Labelling", len(rows)) as bar:
            tables.label_rows(labeller(job, model), samples, rows, bar.update)
        tables.save_samples(job, model)
    return (samples.columns["memorized"] == 1) | (samples.columns["claimed_memorized"] == 1)


def prepare(job: Job, model: Model, taxonomies: list[Taxonomy]) -> None:
    """Gives the table all that choosing these taxonomies' windows will ask of it."""
    if inputs.named_columns(taxonomies) & set(LOSSES):
        add_losses(job, model, _label_the_rest(job, model))
    if job.config.match_on:
        _label_the_rest(job, model)
    inputs.require_columns(tables.load_samples(model), taxonomies)


def ready(samples: Samples, taxonomies: Iterable[Taxonomy], nodes: PythonNodes) -> list[Taxonomy]:
    """Those that need no column that is still to be computed."""
    later = {*LOSSES, *nodes}
    for name in inputs.named_columns(taxonomies) - later:
        samples.column(name)
    return [taxonomy for taxonomy in taxonomies if not inputs.named_columns([taxonomy]) & later]


def with_node_columns(config: Config, nodes: PythonNodes) -> Config:
    """A node written in Python is kept as a column of its name, so the run folder needs no code."""
    for name in nodes:
        if not re.fullmatch(LABEL, name) or name.lower() in RESERVED or name in (*cells.READ, *LOSSES, "category"):
            raise UserError(f"a node's name must be a word of its own, of letters, digits and _; not {name!r:.60}")

    def spelled(taxonomy: str) -> str:
        parts = (split_outside_brackets(part, "-or-") for part in split_outside_brackets(taxonomy, ","))
        return ",".join(
            "-or-".join(f"Column[{n.strip()}]" if n.strip() in nodes else n for n in part) for part in parts
        )

    names = config.taxonomies or [f"Non-Memo, {', '.join(nodes)}, Others"]
    return config.replaced(taxonomies=list(map(spelled, names)), localize=config.localize and spelled(config.localize))


def add_nodes(job: Job, model: Model, nodes: PythonNodes) -> None:
    """Each function gets the memorized rows, with their losses."""
    samples, memorized = tables.load_samples(model), _label_the_rest(job, model)
    add_losses(job, model, memorized)
    rows = np.flatnonzero(memorized)
    table = pa.table({"tokens": token_lists(samples.tokens[rows]), **samples.arrow(rows)})
    for name, function in nodes.items():
        try:
            holds = np.asarray(function(table))
        except KeyError as error:
            raise UserError(f"the node {name} asks for a column that the table lacks: {error}") from error
        if holds.shape != rows.shape or holds.dtype != bool:
            raise UserError(
                f"the node {name} must give true or false for each of the {len(rows):,} rows, with no blank"
            )
        values = np.full(len(samples), np.nan)
        values[rows] = holds
        if name not in samples.carried:
            samples.carried[name] = pa.chunked_array([pa.array(values, from_pandas=True).cast(pa.bool_())])
            tables.save_samples(job, model)
        elif (abs(cells.as_floats(samples.column(name)) - values) > 0).any():
            raise UserError(f"the table already has a column {name} with other values; give the node another name")
