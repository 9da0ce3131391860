"""From the finished checkpoints to predictions.parquet and the rankings."""

import functools
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memojax.data.overlap import overlap_groups, shared_runs
from memojax.runs import sheets
from memojax.shapes import Windows
from memojax.study.job import StudyJob
from memojax.study.probe import intervals, metrics
from memojax.study.probe.cnn import variants
from memojax.study.taxonomy.taxonomy import Taxonomy
from memojax.study.training import restore
from memojax.study.trial import CONFUSIONS, Side, Trial

_COLUMNS = ("taxonomy", "classes", *metrics.SCORES, "skipped", *intervals.COLUMNS, "repeats", "min_f1_seed_sd")


class _Results:
    """One model's results with one seed, each read at most once."""

    def __init__(self, job: StudyJob, trial: Trial) -> None:
        self._job, self.trial, self.name = job, trial, trial.model.name
        self._selections = trial.selections()
        self.trained = [taxonomy for taxonomy in job.taxonomies if taxonomy in self._selections]
        self._side = functools.cache(lambda taxonomy: self._selections.side(taxonomy, "eval"))
        self._store = functools.cache(trial.store)
        self._log_probabilities: dict[Taxonomy, np.ndarray] = {}

    def load(self) -> None:
        for taxonomy in self.trained:
            if taxonomy not in self._log_probabilities:
                self._log_probabilities[taxonomy] = restore(self._job, self.trial, taxonomy).log_probabilities

    def evaluated(self, taxonomy: Taxonomy) -> intervals.Evaluated:
        return intervals.Evaluated(self._log_probabilities[taxonomy], self._side(taxonomy).labels)

    def windows(self, taxonomy: Taxonomy) -> Windows:
        return self._store().windows[self._store().rows(self._side(taxonomy).ids)]

    def write_predictions(self, path: Path) -> None:
        names = [variant.name for variant in variants(self._job.options.pooling)]
        tables = (prediction_table(t, names, self._side(t), self._log_probabilities[t]) for t in self.trained)
        first = next(tables)
        with pq.ParquetWriter(path, first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


Pool = list[list[_Results]]  # [repeat][model]


def prediction_table(taxonomy: Taxonomy, names: list[str], side: Side, log_probabilities: np.ndarray) -> pa.Table:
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


def score(job: StudyJob) -> None:
    everyone = [[_Results(job, trial) for trial in job.trials(repeat)] for repeat in range(job.options.repeats)]
    alone = {model.name: [[repeat[index]] for repeat in everyone] for index, model in enumerate(job.models)}

    def derive(path: Path, pool: Pool, writer: Callable[[Path], object]) -> None:
        source = [job.options.taxonomies, [[results.name for results in repeat] for repeat in pool]]
        job.folder.derive(path, source, writer, functools.partial(_load, pool))

    for results in itertools.chain(*everyone):
        if trained := [taxonomy.name for taxonomy in results.trained]:
            job.folder.derive(results.trial.predictions, trained, results.write_predictions, results.load)
    for one in everyone[0]:
        derive(one.trial.ranking, alone[one.name], functools.partial(_write_ranking, job, alone[one.name]))
    derive(job.folder.ranking, everyone, functools.partial(_write_ranking, job, everyone))

    def write_confusions(path: Path) -> None:
        models = {name: _confusions(job, pool) for name, pool in alone.items()}
        sheets.write_json({"pooled": _confusions(job, everyone), "models": models}, path)

    derive(job.folder.figures / CONFUSIONS, everyone, write_confusions)


def _load(pool: Pool) -> None:
    for results in itertools.chain(*pool):
        results.load()


def _filled(pool: Pool, taxonomy: Taxonomy) -> Pool:
    """Returns the repeats in which every model filled the taxonomy, or none unless the first is among them."""
    filled = [repeat for repeat in pool if all(taxonomy in results.trained for results in repeat)]
    return filled if filled[:1] == pool[:1] else []


def _tally(pooled: Iterable[_Results], taxonomy: Taxonomy) -> metrics.Tally:
    return metrics.pool([metrics.tally(*results.evaluated(taxonomy)) for results in pooled])


def _confusions(job: StudyJob, pool: Pool) -> dict[str, list]:
    filled = {taxonomy: repeats for taxonomy in job.taxonomies if (repeats := _filled(pool, taxonomy))}
    return {t.name: _tally(itertools.chain(*repeats), t).confusion.sum(0).tolist() for t, repeats in filled.items()}


def _row(job: StudyJob, pool: Pool, taxonomy: Taxonomy) -> dict[str, Any]:
    row = {"taxonomy": taxonomy.name, "classes": len(taxonomy.classes)}
    if not (repeats := _filled(pool, taxonomy)):
        lacking = next(results for results in pool[0] if taxonomy not in results.trained)
        return row | {
            "skipped": lacking.trial.skipped[taxonomy.name] + (f" ({lacking.name})" if len(pool[0]) > 1 else "")
        }
    pooled = list(itertools.chain(*repeats))
    groups = overlap_groups(shared_runs(np.concatenate([results.windows(taxonomy) for results in pooled]), job.shape))
    poolings = [variant.pooling for variant in variants(job.options.pooling)]
    row |= intervals.scores_with_intervals([results.evaluated(taxonomy) for results in pooled], groups, poolings)
    by_seed = [metrics.scores(_tally(repeat, taxonomy))["min_f1"] for repeat in repeats]
    return row | {"repeats": len(repeats), "min_f1_seed_sd": np.std(by_seed, ddof=1) if len(repeats) > 1 else None}


def _write_ranking(job: StudyJob, pool: Pool, path: Path) -> None:
    """Orders the taxonomies by their number of classes, and then from the best down."""
    rows = [_row(job, pool, taxonomy) for taxonomy in job.taxonomies]
    sheets.write_csv(sorted(rows, key=lambda row: (row["classes"], -row.get("min_f1", -1))), path, _COLUMNS)
