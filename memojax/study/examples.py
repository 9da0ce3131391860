"""examples.json: the windows that the report shows, and how the older classes flow into Guess and Recall."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memojax.data.table import KNOWN
from memojax.errors import UserError, reading
from memojax.model.tokenizer import Tokenizer
from memojax.runs import sheets
from memojax.runs.models import Model
from memojax.study.job import StudyJob
from memojax.study.records import LABEL
from memojax.study.taxonomy.nodes import RECONSTRUCT, recite
from memojax.study.taxonomy.taxonomy import GUESS_RECALL, Taxonomy
from memojax.study.training import restore
from memojax.study.trial import Trial

_OF_EACH_CLASS, _MISCLASSIFIED = 2, 3
# Prashanth and others' three classes, as "Guess or Recall?" writes them.
_OLDER = Taxonomy((recite(5), RECONSTRUCT))


def write_examples(job: StudyJob, trial: Trial, taxonomy: Taxonomy) -> None:
    found: dict[str, list] = {}

    def load() -> None:
        found.update(examples=_examples(job, trial, taxonomy), flow=_flow(trial.model))

    job.folder.derive(
        trial.examples, [taxonomy.name, LABEL.of(trial.model)], functools.partial(sheets.write_json, found), load
    )


def _flow(model: Model) -> list[list[int]]:
    """Counts the memorized windows of Recite, Reconstruct and Recollect that are Guess, and those that are Recall."""
    with reading(model.table):
        table = pq.read_table(model.table, columns=list(KNOWN), filters=[("memorized", "=", True)])
    columns = {name: np.array(table[name].cast(pa.float64())) for name in KNOWN}
    older, newer = _OLDER.classify(columns), GUESS_RECALL.classify(columns)
    known = (older > 0) & (newer > 0)
    return np.bincount((2 * older + newer - 3)[known], minlength=6).reshape(3, 2).tolist()


def _tokenizer(model: Model) -> Tokenizer | None:
    """A run folder may have travelled without its model. The report then shows ids."""
    try:
        return model.source.tokenizer
    except UserError:
        return None


def _examples(job: StudyJob, trial: Trial, taxonomy: Taxonomy) -> list[dict[str, Any]]:
    """Describes each class's first evaluation windows, not its clearest, and then the most confident mistakes."""
    side, store = trial.selections().side(taxonomy, "eval"), trial.store()
    shares = np.exp(restore(job, trial, taxonomy).log_probabilities[-1]).mean(0)
    classes, predicted = taxonomy.shown_classes, shares.argmax(1)
    peaks = sheets.read_arrays(trial.delta(taxonomy))["delta"].mean((2, 3)).argmax(1)
    chosen = [
        ("example", row)
        for index in range(len(classes))
        for row in np.flatnonzero(side.labels == index)[:_OF_EACH_CLASS]
    ]
    wrong = np.flatnonzero(predicted != side.labels)
    chosen += [
        ("misclassified", row) for row in wrong[np.argsort(-shares[wrong].max(1), kind="stable")][:_MISCLASSIFIED]
    ]
    tokenizer, prefix = _tokenizer(trial.model), job.shape.prefix

    def decode(rows: Any) -> list[str]:
        return tokenizer.decode(rows) if tokenizer else [" ".join(map(str, row)) for row in rows]

    examples = []
    for kind, row in chosen:
        stored, layer = store.rows([side.ids[row]]), int(peaks[side.labels[row]])
        window, greedy = store.windows[stored[0]], store.greedy_suffixes[stored[0]]
        examples.append(
            {
                "kind": kind,
                "sequence_id": side.ids[row],
                "class": classes[side.labels[row]],
                "predicted": classes[predicted[row]],
                "probability": float(shares[row].max()),
                **dict(
                    zip(
                        ("prefix", "suffix", "continuation"),
                        decode([window[:prefix], window[prefix:], greedy]),
                        strict=True,
                    )
                ),
                "tokens": decode(np.r_[window[:prefix], greedy][:, None]),
                "layer": layer + 1,
                "attention": store.read(stored)[0, 0, layer].astype(np.float64).round(4).tolist(),
            }
        )
    return examples
