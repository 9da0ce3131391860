"""What a run folder holds of a study, as plain values. What it lacks is empty."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from memojax.report.section import Mask, Row, unmasked
from memojax.runs import sheets
from memojax.runs.folder import RunFolder
from memojax.study.job import StudyJob, shape_of
from memojax.study.options import StudyOptions
from memojax.study.records import EXTRACT, LABEL, LOCALIZE, SEARCH, Extracted, Labelled
from memojax.study.taxonomy.taxonomy import Taxonomy, parse_taxonomy
from memojax.study.trial import CONFUSIONS, Trial

GRADIENTS = {"guided": "Guided gradients", "plain": "Plain gradients", "random": "CNNs with random weights"}


@dataclasses.dataclass
class ModelContents:
    name: str
    layers: int
    labelled: Labelled
    extracted: Extracted
    controls: list[Row]
    taxonomy: Taxonomy | None = None  # the localized one
    deltas: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # the study's own first, then its controls
    examples: list[Row] = dataclasses.field(default_factory=list)
    flow: list[list[int]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Contents:
    options: StudyOptions
    searched: bool
    models: list[ModelContents]
    ranking: list[Row]
    confusions: dict[str, Any]

    @property
    def scored(self) -> list[Row]:
        return [row for row in self.ranking if not row["skipped"]]


def read_contents(folder: RunFolder, mask: Mask = unmasked) -> Contents:
    options, path = StudyJob.resolve(folder, {}), folder.figures / CONFUSIONS
    trials = [Trial(model, shape_of(options)) for model in folder.models]
    models = [_model(trial, facts, options) for trial in trials if (facts := LABEL.of(trial.model))]
    for example in (example for model in models for example in model.examples):
        _hide(example, mask, options.prefix_length)
    confusions = sheets.read_json(path) if path.exists() else {"pooled": {}, "models": {}}
    return Contents(options, SEARCH.has_run(folder), models, sheets.read_rows(folder.ranking), confusions)


def _model(trial: Trial, labelled: Labelled, options: StudyOptions) -> ModelContents:
    model, controls = trial.model, sheets.read_rows(trial.controls)
    found = ModelContents(model.name, model.record.layers, labelled, EXTRACT.of(model) or Extracted(), controls)
    if (facts := LOCALIZE.of(model)) and trial.delta(taxonomy := parse_taxonomy(facts.localized)).exists():
        paths = {options.gradients: trial.delta(taxonomy)}
        paths |= {kind: path for kind in GRADIENTS if (path := trial.delta(taxonomy, kind)).exists()}
        found.taxonomy, found.deltas = (
            taxonomy,
            {kind: sheets.read_arrays(path)["delta"] for kind, path in paths.items()},
        )
    if trial.examples.exists():
        stored = sheets.read_json(trial.examples)
        found.examples, found.flow = stored["examples"], stored["flow"]
    return found


def _hide(example: Row, mask: Mask, prefix: int) -> None:
    """Masks the parts of a window as one text, since a secret may span two of them."""

    def hidden(parts: list[str]) -> list[str]:
        whole, edges = mask("".join(parts)), np.cumsum([0, *map(len, parts)])
        return [whole[start:end] for start, end in itertools.pairwise(edges)]

    example["continuation"] = hidden([example["prefix"], example["continuation"]])[1]
    tokens = hidden(example["tokens"])
    example["tokens"] = hidden([*tokens[:prefix], example["suffix"]])[:prefix] + tokens[prefix:]
    example["prefix"], example["suffix"] = hidden([example["prefix"], example["suffix"]])
