"""From the finished checkpoints to predictions.parquet and the rankings."""

import csv
import functools
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memojax.probe import metrics
from memojax.probe.cnn import variants
from memojax.study.job import Job, Model
from memojax.study.selections import Selections, Side
from memojax.study.training import restore
from memojax.taxonomy.taxonomy import Taxonomy

RANKING_COLUMNS = {"taxonomy": pa.string(), "classes": pa.int64()}
RANKING_COLUMNS |= dict.fromkeys(metrics.SCORES, pa.float64()) | {"skipped": pa.string()}


class Scores:
    """One model's results, each read at most once."""

    def __init__(self, job: Job, model: Model) -> None:
        self._job, self.model = job, model
        self._selections = Selections(model.paths.selection)
        self.trained = [taxonomy for taxonomy in job.taxonomies if taxonomy in self._selections]
        self._log_probabilities: dict[Taxonomy, np.ndarray] = {}

    def load(self, *taxonomies: Taxonomy) -> None:
        """Those named, or else all."""
        for taxonomy in taxonomies or self.trained:
            if taxonomy not in self._log_probabilities:
                self._log_probabilities[taxonomy] = restore(self._job, self.model, taxonomy).log_probabilities

    def tally(self, taxonomy: Taxonomy) -> metrics.Tally:
        return metrics.tally(self._log_probabilities[taxonomy], self._selections.side(taxonomy, "eval").labels)

    def write_predictions(self, path: Path) -> None:
        names = [variant.name for variant in variants(self._job.option("pooling"))]
        tables = (
            _predictions(taxonomy, names, self._selections.side(taxonomy, "eval"), self._log_probabilities[taxonomy])
            for taxonomy in self.trained
        )
        first = next(tables)
        with pq.ParquetWriter(path, first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def _predictions(taxonomy: Taxonomy, names: list[str], side: Side, log_probabilities: np.ndarray) -> pa.Table:
    epoch, variant, window = np.indices(log_probabilities.shape[:3]).reshape(3, -1)
    classes, probabilities = pa.array(taxonomy.classes), np.exp(log_probabilities).ravel()
    offsets = np.arange(len(epoch) + 1, dtype=np.int32) * len(classes)
    return pa.table(
        {
            "taxonomy": pa.repeat(taxonomy.name, len(epoch)),
            "variant": pa.array(names).take(variant),
            "epoch": epoch + 1,
            "sequence_id": pa.array(side.ids).take(window),
            "label": classes.take(side.labels[window]),
            "predicted": classes.take(log_probabilities.argmax(-1).ravel()),
            "probabilities": pa.ListArray.from_arrays(offsets, probabilities),
        }
    )


def score(job: Job) -> None:
    names = list(job.config.taxonomies)
    everyone = [Scores(job, model) for model in job.models]

    def rank(path: Path, pooled: list[Scores]) -> None:
        writer = functools.partial(_write_ranking, job.taxonomies, pooled)
        source = [names, [scores.model.name for scores in pooled]]
        job.folder.derive(path, source, writer, lambda: list(map(Scores.load, pooled)))

    for scores in everyone:
        trained = [taxonomy.name for taxonomy in scores.trained]
        job.folder.derive(scores.model.paths.predictions, trained, scores.write_predictions, scores.load)
        rank(scores.model.paths.ranking, [scores])
    rank(job.folder.ranking, everyone)


def _write_ranking(taxonomies: list[Taxonomy], pooled: list[Scores], path: Path) -> None:
    """A taxonomy is scored only if every model filled it. Best first among those with as many classes."""
    rows: list[dict[str, Any]] = []
    for taxonomy in taxonomies:
        row: dict[str, Any] = {"taxonomy": taxonomy.name, "classes": len(taxonomy.classes)}
        if lacking := [scores.model for scores in pooled if taxonomy not in scores.trained]:
            row["skipped"] = lacking[0].entry["skipped"][taxonomy.name] + (
                f" ({lacking[0].name})" if len(pooled) > 1 else ""
            )
        else:
            row |= metrics.scores(metrics.pool([scores.tally(taxonomy) for scores in pooled]))
        rows.append(row)
    rows.sort(key=lambda row: (row["classes"], -row.get("min_f1", -1)))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(RANKING_COLUMNS), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
