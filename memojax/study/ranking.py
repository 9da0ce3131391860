"""From the finished checkpoints and the linear probe to predictions.parquet and the rankings."""

import functools
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memojax.data.overlap import overlap_groups, shared_runs
from memojax.runs import csv_io
from memojax.runs.folder import Writer
from memojax.runs.models import Model
from memojax.study.job import StudyJob
from memojax.study.probe import intervals, linear, metrics
from memojax.study.probe.cnn import variants
from memojax.study.replicate import CONFUSIONS, Replicate, Side
from memojax.study.taxonomy.taxonomy import Taxonomy
from memojax.study.training import restore

_COLUMNS = ("taxonomy", "classes", *metrics.SCORES, "skipped", *intervals.COLUMNS, "repeats", "min_f1_seed_sd")

FeaturesOf = Callable[[Model], linear.Features]  # the probe's features, for every row of a model's store


class _Results:
    """One model's results with one seed, each read at most once."""

    def __init__(self, job: StudyJob, replicate: Replicate, features_of: FeaturesOf) -> None:
        self._job = job
        self._features_of = features_of
        self.replicate = replicate
        self._selections = selections = replicate.selections()
        self.trained = [taxonomy for taxonomy in job.taxonomies if taxonomy in selections]
        self.side = functools.cache(functools.partial(selections.side, side="eval"))
        self.store = functools.cache(replicate.store)
        self.probed = functools.cache(self._probe)
        self.evaluated: dict[Taxonomy, intervals.Evaluated] = {}

    def _probe(self, taxonomy: Taxonomy) -> intervals.Evaluated:
        """Fits the linear probe to the CNNs' training windows, and has it predict their evaluation windows."""
        train = self._selections.side(taxonomy, "train")
        evaluation = self.side(taxonomy)
        features = self._features_of(self.replicate.model)[self.store().rows(train.ids + evaluation.ids)]
        return intervals.Evaluated(linear.predict(features, train.labels), evaluation.labels)

    def load(self) -> None:
        """Fills `evaluated` from the checkpoints, which all processes must read together."""
        for taxonomy in self.trained:
            if taxonomy not in self.evaluated:
                log_probabilities = restore(self._job, self.replicate, taxonomy).log_probabilities
                self.evaluated[taxonomy] = intervals.Evaluated(log_probabilities, self.side(taxonomy).labels)

    def write_predictions(self, path: Path) -> None:
        """Writes one taxonomy at a time, since all of them together may not fit in memory."""
        names = [variant.name for variant in variants(self._job.options.pooling)]
        tables = (
            prediction_table(taxonomy, names, self.side(taxonomy), evaluated.log_probabilities)
            for taxonomy, evaluated in self.evaluated.items()
        )
        first = next(tables)
        with pq.ParquetWriter(path, first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def prediction_table(taxonomy: Taxonomy, names: list[str], side: Side, log_probabilities: np.ndarray) -> pa.Table:
    """Returns a row for each epoch, each of the CNNs with these `names`, and each window of the side."""
    epoch, variant, window = np.indices(log_probabilities.shape[:3]).reshape(3, -1)
    classes = pa.array(taxonomy.classes)
    offsets = np.arange(len(epoch) + 1, dtype=np.int32) * len(classes)
    return pa.table(
        {
            "taxonomy": pa.repeat(taxonomy.name, len(epoch)),
            "variant": pa.array(names).take(variant),
            "epoch": epoch + 1,
            "sequence_id": pa.array(side.ids).take(window),
            "label": classes.take(side.labels[window]),
            "predicted": classes.take(log_probabilities.argmax(-1).ravel()),
            "probabilities": pa.ListArray.from_arrays(offsets, np.exp(log_probabilities).ravel()),
        }
    )


class _Pool(NamedTuple):
    """The results that one ranking pools."""

    job: StudyJob
    repeats: list[list[_Results]]  # for each seed, those of each model

    def derive(self, path: Path, writer: Writer) -> None:
        """Writes the file, unless it was made for these taxonomies, seeds and models."""
        names = [[results.replicate.model.name for results in repeat] for repeat in self.repeats]
        self.job.folder.derive(path, [self.job.options.taxonomies, names], writer, self._load)

    def _load(self) -> None:
        for results in itertools.chain(*self.repeats):
            results.load()

    def _filled(self, taxonomy: Taxonomy) -> list[list[_Results]]:
        """Returns the repeats in which every model filled the taxonomy, or none unless the first is among them."""
        filled = [repeat for repeat in self.repeats if all(taxonomy in results.trained for results in repeat)]
        return filled if self.repeats[0] in filled else []

    def confusions(self) -> dict[str, list]:
        """Returns the confusion matrix of each taxonomy that was filled."""
        return {
            taxonomy.name: _tally(itertools.chain(*self._filled(taxonomy)), taxonomy).confusion.sum(0).tolist()
            for taxonomy in filter(self._filled, self.job.taxonomies)
        }

    def write_ranking(self, path: Path) -> None:
        """Orders the taxonomies by their number of classes, and then from the best down."""
        rows = list(map(self._row, self.job.taxonomies))
        rows.sort(key=lambda row: (row["classes"], -row.get("min_f1", -1)))
        csv_io.write_csv(rows, path, _COLUMNS)

    def _row(self, taxonomy: Taxonomy) -> dict[str, Any]:
        """Returns the taxonomy's scores and their intervals, or the reason why it was skipped."""
        row = {"taxonomy": taxonomy.name, "classes": len(taxonomy.classes)}
        for results in self.repeats[0]:
            if taxonomy not in results.trained:
                where = f" ({results.replicate.model.name})" if len(self.repeats[0]) > 1 else ""
                return row | {"skipped": results.replicate.skipped[taxonomy.name] + where}
        repeats = self._filled(taxonomy)
        pooled = list(itertools.chain(*repeats))
        windows = [one.store().windows[one.store().rows(one.side(taxonomy).ids)] for one in pooled]
        groups = overlap_groups(shared_runs(np.concatenate(windows), self.job.shape))
        poolings = [variant.pooling for variant in variants(self.job.options.pooling)]
        probed = [one.probed(taxonomy) for one in pooled]
        row |= intervals.scores_with_intervals([one.evaluated[taxonomy] for one in pooled], groups, poolings, probed)
        by_seed = [metrics.scores(_tally(repeat, taxonomy))["min_f1"] for repeat in repeats]
        seed_sd = np.std(by_seed, ddof=1) if len(repeats) > 1 else None
        return row | {"repeats": len(repeats), "min_f1_seed_sd": seed_sd}


def _tally(pooled: Iterable[_Results], taxonomy: Taxonomy) -> metrics.Tally:
    return metrics.tally(*intervals.joined(results.evaluated[taxonomy] for results in pooled))


def score(job: StudyJob, features_of: FeaturesOf) -> None:
    """Writes the predictions, each model's ranking, the pooled ranking, and the confusion matrices of all these."""
    repeats = [
        [_Results(job, replicate, features_of) for replicate in job.replicates(repeat)]
        for repeat in range(job.options.repeats)
    ]
    by_model = {}
    for seeds in zip(*repeats, strict=True):
        for results in seeds:
            if results.trained:
                names = [taxonomy.name for taxonomy in results.trained]
                job.folder.derive(results.replicate.predictions, names, results.write_predictions, results.load)
        replicate = seeds[0].replicate
        by_model[replicate.model.name] = alone = _Pool(job, [[results] for results in seeds])
        alone.derive(replicate.ranking, alone.write_ranking)
    everyone = _Pool(job, repeats)
    everyone.derive(job.folder.ranking, everyone.write_ranking)

    def write_confusions(path: Path) -> None:
        models = {name: pool.confusions() for name, pool in by_model.items()}
        csv_io.write_json({"pooled": everyone.confusions(), "models": models}, path)

    everyone.derive(job.folder.figures / CONFUSIONS, write_confusions)
