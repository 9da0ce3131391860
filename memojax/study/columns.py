"""Columns that are computed only when asked for: the model's losses, and nodes written in Python."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from memojax import progress
from memojax.data import cells
from memojax.data.hashing import window_hashes
from memojax.data.table import LOSSES, Samples, token_lists
from memojax.errors import UserError
from memojax.runs.job import Given
from memojax.runs.journal import Journal, blocks
from memojax.runs.models import Model
from memojax.shapes import Mask, Rows
from memojax.study import inputs, tables
from memojax.study.job import StudyJob
from memojax.study.taxonomy.nodes import LABEL, RESERVED, split_outside_brackets
from memojax.study.taxonomy.taxonomy import Taxonomy

PythonNodes = Mapping[str, Callable[[pa.Table], Any]]


def _values(samples: Samples, name: str) -> np.ndarray:
    """Returns a carried column as floats, which are all NaN if the table lacks it."""
    return cells.as_floats(samples.column(name)) if name in samples.carried else np.full(len(samples), np.nan)


def add_losses(job: StudyJob, model: Model, wanted: Mask | bool = True) -> None:
    """Stores the model's mean loss on the prefix and on the suffix, for the `wanted` rows that lack them."""
    samples = job.table(model)
    losses = np.array([_values(samples, name) for name in LOSSES])
    known = np.isfinite(losses)
    rows = np.flatnonzero(wanted & ~known.all(0))
    if not rows.size:
        return

    def ask(new: Rows) -> list[np.ndarray]:
        each = job.language_model(model, job.shape).token_losses(windows[new], job.policy(model))
        return [part.mean(1) for part in np.hsplit(each, [job.shape.prefix - 1])]

    journal = Journal(job, model, ("losses", *job.policy(model)), prefix=np.float32, suffix=np.float32)
    with progress.bar("Losses", len(rows)) as bar:
        for part in blocks(rows):
            windows = samples.tokens[part]
            found = journal(window_hashes(windows), ask)
            losses[:, part] = np.where(known[:, part], losses[:, part], (found.prefix, found.suffix))
            bar.update(len(part))
    for name, values in zip(LOSSES, losses, strict=True):
        samples.carried[name] = pa.chunked_array([pa.array(values, from_pandas=True)])
    tables.save(job, model)
    journal.forget()


def _label_the_rest(job: StudyJob, model: Model) -> Mask:
    """Has the model label the rows without a label. Returns the rows that are memorized, or are said to be."""
    columns = job.table(model).columns
    tables.label(job, model, np.isnan(columns["memorized"]))
    return (columns["memorized"] == 1) | (columns["claimed_memorized"] == 1)


def prepare(job: StudyJob, model: Model, taxonomies: list[Taxonomy]) -> None:
    """Gives the table all that choosing these taxonomies' windows will ask of it."""
    if inputs.named_columns(taxonomies) & set(LOSSES):
        add_losses(job, model, _label_the_rest(job, model))
    if job.options.match_on:
        _label_the_rest(job, model)
    inputs.require_columns(job.table(model), taxonomies)


def ready(samples: Samples, taxonomies: Iterable[Taxonomy], nodes: PythonNodes) -> list[Taxonomy]:
    """Returns the taxonomies that need no column that is still to be computed, and refuses an unknown column."""
    later = {*LOSSES, *nodes}
    for name in inputs.named_columns(taxonomies) - later:
        samples.column(name)
    return [taxonomy for taxonomy in taxonomies if not inputs.named_columns([taxonomy]) & later]


def with_node_columns(given: Given, nodes: PythonNodes) -> Given:
    """Returns the options with each node that is written in Python spelled as `Column[name]`.

    Such a node is kept as a column of its name, so the run folder needs no code.
    """
    for name in nodes:
        if not re.fullmatch(LABEL, name) or name.lower() in RESERVED or name in (*cells.READ, *LOSSES, "category"):
            raise UserError(f"a node's name must be a word of its own, of letters, digits and _; not {name!r:.60}")

    def spell_class(one: str) -> str:
        names = split_outside_brackets(one, "-or-")
        return "-or-".join(f"Column[{name.strip()}]" if name.strip() in nodes else name for name in names)

    def spell(taxonomy: str) -> str:
        return ",".join(map(spell_class, split_outside_brackets(taxonomy, ",")))

    taxonomies = given.get("taxonomies") or [f"Non-Memo, {', '.join(nodes)}, Others"]
    changed = {**given, "taxonomies": tuple(map(spell, taxonomies))}
    if "localize" in given:
        changed["localize"] = spell(given["localize"])
    return changed


def add_nodes(job: StudyJob, model: Model, nodes: PythonNodes) -> None:
    """Stores a column for each node that is written in Python. Its function gets the memorized rows, with losses."""
    samples = job.table(model)
    memorized = _label_the_rest(job, model)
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
            tables.save(job, model)
        elif (abs(_values(samples, name) - values) > 0).any():
            raise UserError(f"the table already has a column {name} with other values; give the node another name")
