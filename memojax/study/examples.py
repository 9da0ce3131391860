"""examples.json: the windows that the report shows, and how the older classes flow into Guess and Recall."""

import functools
from typing import Any

import numpy as np
import pyarrow.compute as pc

from memojax.data.table import KNOWN
from memojax.errors import UserError
from memojax.runs import csv_io
from memojax.runs.models import Model
from memojax.study import answers
from memojax.study.job import StudyJob
from memojax.study.records import LABEL
from memojax.study.replicate import Replicate
from memojax.study.taxonomy.nodes import RECONSTRUCT, recite
from memojax.study.taxonomy.taxonomy import GUESS_RECALL, Taxonomy
from memojax.study.training import restore

_OF_EACH_CLASS = 2
_MISCLASSIFIED = 3
# Prashanth and others' three classes, as "Guess or Recall?" writes them.
_OLDER = Taxonomy((recite(5), RECONSTRUCT))


def write_examples(job: StudyJob, replicate: Replicate, taxonomy: Taxonomy) -> None:
    """Writes examples.json, unless it was made for this taxonomy and this table."""
    contents = functools.cache(
        lambda: {"examples": _examples(job, replicate, taxonomy), "flow": _flow(replicate.model)}
    )
    source = taxonomy.name, LABEL.of(replicate.model)
    job.folder.derive(replicate.examples, source, lambda path: csv_io.write_json(contents(), path), contents)


def _flow(model: Model) -> list[list[int]]:
    """Counts the memorized windows of Recite, Reconstruct and Recollect that are Guess, and those that are Recall."""
    table = csv_io.read_table(model.table, list(KNOWN), pc.field("memorized"))
    columns = {name: np.array(table[name].cast("float64")) for name in KNOWN}
    older = _OLDER.classify(columns)
    newer = GUESS_RECALL.classify(columns)
    return [[int(np.sum((older == old) & (newer == new))) for new in (1, 2)] for old in (1, 2, 3)]


def _examples(job: StudyJob, replicate: Replicate, taxonomy: Taxonomy) -> list[dict[str, Any]]:
    """Describes each class's first evaluation windows, not its clearest, and then the most confident mistakes."""
    labelled = LABEL.of(replicate.model)
    if labelled and labelled.input.kind == answers.KIND:  # Any word of a chat, or of the model's reply, may be private.
        return []
    ids, labels = replicate.selections().side(taxonomy, "eval")
    store = replicate.store()
    classes = taxonomy.shown_classes
    probabilities = np.exp(restore(job, replicate, taxonomy).log_probabilities[-1]).mean(0)
    predicted = probabilities.argmax(1)
    confidence = probabilities.max(1)
    peak_layers = csv_io.read_arrays(replicate.delta(taxonomy))["delta"].mean((2, 3)).argmax(1).tolist()
    try:
        tokenizer = replicate.model.source.tokenizer
    except UserError:  # A run folder may have travelled without its model. The report then shows ids.
        tokenizer = None

    def decode(tokens: np.ndarray) -> str:
        return tokenizer.decode([tokens])[0] if tokenizer else " ".join(map(str, tokens))

    def describe(kind: str, row: np.intp) -> dict[str, Any]:
        stored = store.rows([ids[row]])
        prefix, suffix = np.split(store.windows[stored[0]], [job.shape.prefix])
        continuation = store.greedy_suffixes[stored[0]]
        layer = peak_layers[labels[row]]
        return {
            "kind": kind,
            "sequence_id": ids[row],
            "class": classes[labels[row]],
            "predicted": classes[predicted[row]],
            "probability": float(confidence[row]),
            "prefix": decode(prefix),
            "suffix": decode(suffix),
            "continuation": decode(continuation),
            "tokens": list(map(decode, np.r_[prefix, continuation][:, None])),
            "layer": layer + 1,
            "attention": store.read(stored)[0, 0, layer].astype(float).round(4).tolist(),
        }

    firsts = [row for label in range(len(classes)) for row in np.flatnonzero(labels == label)[:_OF_EACH_CLASS]]
    mistakes = sorted(np.flatnonzero(predicted != labels), key=lambda row: -confidence[row])[:_MISCLASSIFIED]
    return [describe("example", row) for row in firsts] + [describe("misclassified", row) for row in mistakes]
