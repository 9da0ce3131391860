"""What the localized taxonomy scores without attention, or without labels. The slower controls need `--controls`."""

import collections
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from memojax.data.overlap import overlap_groups, shared_runs
from memojax.errors import reading
from memojax.runs import csv_io
from memojax.study import training
from memojax.study.job import StudyJob
from memojax.study.localization import localized_taxonomy
from memojax.study.probe import baselines, cnn, feed, grid, intervals, linear, metrics
from memojax.study.ranking import FeaturesOf, prediction_table
from memojax.study.replicate import Replicate, Side
from memojax.study.store import Store
from memojax.study.taxonomy.taxonomy import Taxonomy

ATTENTION = "attention"  # as the CNNs classify it
PROBE = "probe"
TOKENS = "tokens"
TOGETHER = "tokens and attention"
SOURCE = "source"
LOSS = "loss"
REPETITION = "repetition pattern"
SHUFFLED = "shuffled labels"
SHUFFLED_PROBE = "probe with shuffled labels"


def score_controls(job: StudyJob, seeds: Sequence[Replicate], features_of: FeaturesOf) -> None:
    """Puts the localized taxonomy's controls into one model's controls.csv, pooled over its seeds."""
    first = seeds[0]
    taxonomy = localized_taxonomy(job, first)
    seeds = [replicate for replicate in seeds if taxonomy in replicate.selections()]
    rows = {(row["taxonomy"], row["control"]): row for row in csv_io.read_rows(first.controls)}
    stored = rows.get((taxonomy.name, SHUFFLED if job.options.controls else ATTENTION))
    if stored and stored.get("repeats") in (len(seeds), None):  # memojax 0.3 ran only the first, and that stands.
        return
    store = first.store()
    variant_names = [variant.name for variant in cnn.variants(job.options.pooling)]
    evaluated = collections.defaultdict(list)
    ids = []
    for replicate in seeds:
        ids += replicate.selections().side(taxonomy, "eval").ids
        for name, side, log_probabilities in _predict(job, replicate, store, taxonomy, features_of(first.model)):
            evaluated[name].append(intervals.Evaluated(log_probabilities, side.labels))
            classifiers = variant_names if name in (ATTENTION, REPETITION, SHUFFLED) else [name]
            table = prediction_table(taxonomy, classifiers, side, log_probabilities)
            path = replicate.control_predictions(name) / f"{taxonomy.slug}.parquet"
            job.folder.write(path, partial(pq.write_table, table, compression="zstd"))
    groups = overlap_groups(shared_runs(store.windows[store.rows(ids)], job.shape))
    for name, parts in evaluated.items():
        row = intervals.scores_with_intervals(parts, groups)
        if name in (SHUFFLED, SHUFFLED_PROBE):
            row["leak"] = int(row["mean_recall_low"] > 1 / len(taxonomy.classes))
        if name == TOGETHER:
            row |= intervals.gain(parts, evaluated[TOKENS], groups)
        rows[taxonomy.name, name] = row | {"taxonomy": taxonomy.name, "control": name, "repeats": len(seeds)}
    columns = ("taxonomy", "control", *metrics.SCORES, *intervals.COLUMNS)
    job.folder.write(first.controls, partial(csv_io.write_csv, list(rows.values()), columns=columns))


def _predict(
    job: StudyJob, replicate: Replicate, store: Store, taxonomy: Taxonomy, features_by_row: linear.Features
) -> Iterator[tuple[str, Side, np.ndarray]]:
    """Runs the controls with one seed. It yields each one's name, evaluation side and predictions."""
    selections = replicate.selections()
    train = selections.side(taxonomy, "train")
    evaluation = selections.side(taxonomy, "eval")
    ids = train.ids + evaluation.ids
    # Attention was taken on each prefix followed by the model's own continuation, so the controls see that too.
    seen_by_row = np.hstack([store.windows[:, : job.shape.prefix], store.greedy_suffixes])
    seen = seen_by_row[store.rows(ids)]
    features = features_by_row[store.rows(ids)]
    yield ATTENTION, evaluation, training.restore(job, replicate, taxonomy).log_probabilities
    yield PROBE, evaluation, linear.predict(features, train.labels)
    tokens = baselines.token_features(seen, job.shape.prefix)
    yield TOKENS, evaluation, baselines.from_features(tokens, train.labels)
    together = baselines.with_logits(tokens, linear.held_out_logits(features, train.labels))
    yield TOGETHER, evaluation, baselines.from_features(together, train.labels)
    sources = _sources(replicate.model.table, ids)
    if sources is not None:
        yield SOURCE, evaluation, baselines.from_value(sources, train.labels)
    if not job.options.controls:
        return
    losses = job.language_model(replicate.model, job.shape).token_losses(seen, job.policy(replicate.model))
    job.unload()  # The CNNs need its memory.
    yield LOSS, evaluation, baselines.from_features(baselines.loss_features(losses, job.shape.suffix), train.labels)

    def read_repetitions(rows: np.ndarray, out: np.ndarray) -> None:
        out[:] = baselines.repetition_cells(seen_by_row[rows])

    task = training.task(taxonomy, 0, selections, store)
    yield REPETITION, evaluation, _train_cnns(job, replicate, task, read_repetitions, layers=1)

    shuffled = selections.relabelled(taxonomy, _random_labels(store, [train, evaluation], job.seed(replicate.repeat)))
    evaluation = shuffled.side(taxonomy, "eval")
    task = training.task(taxonomy, 0, shuffled, store)
    yield SHUFFLED, evaluation, _train_cnns(job, replicate, task, store.read, store.layers)
    yield SHUFFLED_PROBE, evaluation, linear.predict(features, shuffled.side(taxonomy, "train").labels)


def _sources(path: Path, ids: list) -> np.ndarray | None:
    """Returns a number for the source of each of these windows, or None if the table has no such column."""
    with reading(path):
        names = pq.read_schema(path).names
    for name in names:
        if name.strip().lower() == SOURCE:
            table = csv_io.read_table(path, ["sequence_id", name])
            cells = table[name].take(pc.index_in(ids, table["sequence_id"].combine_chunks())).to_pylist()
            return np.unique(list(map(repr, cells)), return_inverse=True)[1]
    return None


def _train_cnns(
    job: StudyJob, replicate: Replicate, task: grid.Task, read: feed.AttentionReader, layers: int
) -> np.ndarray:
    """Trains CNNs that are not stored, and returns their log-probabilities."""
    epochs: list[grid.Trained] = []
    settings = training.grid_settings(job, layers, replicate.repeat)
    grid.train_grid([task], read, settings, lambda _: epochs[-1], lambda _, trained: epochs.append(trained))
    return epochs[-1].log_probabilities


def _random_labels(store: Store, sides: list[Side], seed: int) -> dict:
    """Deals the labels to the windows at random, before training and scoring see either. It returns them by id.

    An evaluation window that shares text with a training window gets that window's label. So a classifier can beat
    chance on these labels exactly when it knows something of the evaluation side, which is a leak.
    """
    rng = np.random.default_rng(seed)
    train, evaluation = (rng.permutation(side.labels) for side in sides)
    ids = sides[0].ids + sides[1].ids
    runs = shared_runs(store.windows[store.rows(ids)], store.shape)
    shared = runs[len(train) :] @ runs[: len(train)].T
    evaluation = np.where(shared.sum(1) > 0, train[shared.argmax(1)], evaluation)
    return dict(zip(ids, np.append(train, evaluation).tolist(), strict=True))
