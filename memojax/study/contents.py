"""Reads what a run folder holds of a study, as plain values for the report. What it lacks is empty."""

import dataclasses
import io

import numpy as np
from jaxtyping import Float

from memojax.report.section import MaskText, Row, unmasked
from memojax.runs import csv_io
from memojax.runs.folder import RunFolder
from memojax.study.job import StudyJob, shape_of
from memojax.study.options import StudyOptions
from memojax.study.records import EXTRACT, LABEL, LOCALIZE, SEARCH, Extracted, Labelled
from memojax.study.replicate import CONFUSIONS, Replicate
from memojax.study.taxonomy.taxonomy import Taxonomy, parse_taxonomy

GRADIENTS = {"guided": "Guided gradients", "plain": "Plain gradients", "random": "CNNs with random weights"}

Delta = Float[np.ndarray, "class layer query key"]


@dataclasses.dataclass
class ModelContents:
    name: str
    layers: int
    labelled: Labelled
    extracted: Extracted
    controls: list[Row]
    taxonomy: Taxonomy | None  # the localized one
    deltas: dict[str, Delta]  # by the kind of gradients: the study's own first, then its controls
    examples: list[Row]
    flow: list[list[int]]  # how the classes of the older taxonomy divide into Guess and Recall


@dataclasses.dataclass
class Contents:
    options: StudyOptions
    searched: bool
    models: list[ModelContents]
    ranking: list[Row]
    confusions: dict  # each taxonomy's matrix, `pooled` and for each of the `models`

    @property
    def scored(self) -> list[Row]:
        """The rows of the ranking whose taxonomies could be filled."""
        return [row for row in self.ranking if not row["skipped"]]


def read_contents(folder: RunFolder, mask: MaskText = unmasked) -> Contents:
    """Reads the study of each model that has a table. `mask` hides the secrets in the example windows."""
    options = StudyJob.resolve(folder, {})
    models = []
    for model in folder.models:
        labelled = LABEL.of(model)
        if not labelled:
            continue
        replicate = Replicate(model, shape_of(options))
        shown = csv_io.read_json(replicate.examples) if replicate.examples.exists() else {"examples": [], "flow": []}
        for example in shown["examples"]:
            _hide_secrets(example, mask, options.prefix_length)
        extracted = EXTRACT.of(model) or Extracted()
        taxonomy, deltas = _read_deltas(replicate, options.gradients)
        controls = csv_io.read_rows(replicate.controls)
        layers = model.record.layers
        models.append(ModelContents(model.name, layers, labelled, extracted, controls, taxonomy, deltas, **shown))
    path = folder.figures / CONFUSIONS
    confusions = csv_io.read_json(path) if path.exists() else {"pooled": {}, "models": {}}
    return Contents(options, SEARCH.has_run(folder), models, csv_io.read_rows(folder.ranking), confusions)


def _read_deltas(replicate: Replicate, gradients: str) -> tuple[Taxonomy | None, dict[str, Delta]]:
    """Returns the taxonomy that was localized last, with its Delta under the study's `gradients` and each control."""
    facts = LOCALIZE.of(replicate.model)
    taxonomy = parse_taxonomy(facts.localized) if facts else None
    if not taxonomy or not replicate.delta(taxonomy).exists():
        return None, {}
    paths = {gradients: replicate.delta(taxonomy)}
    paths |= {kind: replicate.delta(taxonomy, kind) for kind in GRADIENTS if replicate.delta(taxonomy, kind).exists()}
    return taxonomy, {kind: csv_io.read_arrays(path)["delta"] for kind, path in paths.items()}


def to_layer_peaks(delta: Delta) -> Delta:
    """Divides each layer by its maximum over all classes, as the figures and the page show it."""
    peaks = delta.max((0, 2, 3), keepdims=True)
    return delta / np.where(peaks, peaks, 1)


def _hide_secrets(example: Row, mask: MaskText, prefix: int) -> None:
    """Masks an example's texts and tokens in place. A secret may run on into the true suffix or into the model's."""

    def hidden(*parts: str) -> list[str]:
        """Masks the parts as one text, since a secret may span two of them. Masking keeps a text's length."""
        whole = io.StringIO(mask("".join(parts)))
        return [whole.read(len(part)) for part in parts]

    _, example["continuation"] = hidden(example["prefix"], example["continuation"])
    tokens = hidden(*example["tokens"])
    example["tokens"] = hidden(*tokens[:prefix], example["suffix"])[:-1] + tokens[prefix:]
    example["prefix"], example["suffix"] = hidden(example["prefix"], example["suffix"])
