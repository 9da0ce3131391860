"""What the localized taxonomy scores without attention or without labels. The slower controls need `--controls`."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from memojax.data.overlap import overlap_groups, shared_runs
from memojax.errors import reading
from memojax.memorization.windows import token_losses
from memojax.runs import sheets
from memojax.shapes import Rows, Windows
from memojax.study import training
from memojax.study.job import StudyJob
from memojax.study.localization import localized_taxonomy
from memojax.study.probe import baselines, grid
from memojax.study.probe.cnn import variants
from memojax.study.probe.feed import Reader
from memojax.study.probe.intervals import COLUMNS, Evaluated, scores_with_intervals
from memojax.study.probe.metrics import SCORES
from memojax.study.ranking import prediction_table
from memojax.study.store import Store
from memojax.study.taxonomy.taxonomy import Taxonomy
from memojax.study.trial import Selections, Side, Trial

ATTENTION, TOKENS, SOURCE = "attention", "tokens", "source"
SHUFFLED, REPETITION, LOSS = "shuffled labels", "repetition pattern", "loss"


class _Case(NamedTuple):
    taxonomy: Taxonomy
    selections: Selections
    sides: list[Side]  # for training, and for evaluation
    store: Store

    @property
    def ids(self) -> list:
        return [*self.sides[0].ids, *self.sides[1].ids]

    def seen(self, rows: Rows) -> Windows:
        """Returns the tokens that the attention of these rows of the store was taken on."""
        return np.hstack([self.store.windows[rows, : self.store.shape.prefix], self.store.greedy_suffixes[rows]])


def score_controls(job: StudyJob, trial: Trial) -> None:
    taxonomy, rows = localized_taxonomy(job, trial), sheets.read_rows(trial.controls)
    scored = {row["control"] for row in rows if row["taxonomy"] == taxonomy.name}
    due = {ATTENTION: _cheap} | ({SHUFFLED: _slow} if job.options.controls else {})
    if not (groups := [group for name, group in due.items() if name not in scored]):
        return
    selections, store = trial.selections(), trial.store()
    case = _Case(taxonomy, selections, [selections.side(taxonomy, side) for side in ("train", "eval")], store)
    overlaps = overlap_groups(shared_runs(store.windows[store.rows(case.sides[1].ids)], job.shape))
    for name, result in (item for group in groups for item in group(job, trial, case).items()):
        row = scores_with_intervals([result], overlaps)
        if name == SHUFFLED:
            row["leak"] = int(row.get("mean_recall_low", 0) > 1 / len(taxonomy.classes))
        rows.append(row | {"taxonomy": taxonomy.name, "control": name})
        cnns = name in (ATTENTION, REPETITION, SHUFFLED)
        names = [variant.name for variant in variants(job.options.pooling)] if cnns else [name]
        table = prediction_table(taxonomy, names, Side(case.sides[1].ids, result.labels), result.log_probabilities)
        path = trial.control_predictions(name) / f"{taxonomy.slug}.parquet"
        job.folder.write(path, functools.partial(pq.write_table, table, compression="zstd"))
    columns = ("taxonomy", "control", *SCORES, *COLUMNS)
    job.folder.write(trial.controls, functools.partial(sheets.write_csv, rows, columns=columns))


def _train(job: StudyJob, task: grid.Task, read: Reader, layers: int) -> np.ndarray:
    results: list[grid.Trained] = []
    grid.train_grid(
        [task], read, training.grid_settings(job, layers), lambda _: results[-1], lambda _, one: results.append(one)
    )
    return results[-1].log_probabilities


def _random_labels(store: Store, sides: list[Side], seed: int) -> dict[Any, int]:
    """Deals the labels to the windows at random, before training and scoring see either.

    An evaluation window that shares text with a training window gets that window's label. So the CNNs can beat chance
    on these labels exactly when they know something of the evaluation side, which is a leak.
    """
    rng, windows = np.random.default_rng(seed), store.windows[store.rows([*sides[0].ids, *sides[1].ids])]
    train, evaluation = (rng.permutation(side.labels) for side in sides)
    runs = shared_runs(windows, store.shape)
    shared = runs[len(train) :] @ runs[: len(train)].T
    evaluation = np.where(shared.sum(1) > 0, train[shared.argmax(1)], evaluation)
    return dict(zip([*sides[0].ids, *sides[1].ids], np.r_[train, evaluation].tolist(), strict=True))


def _cheap(job: StudyJob, trial: Trial, case: _Case) -> dict[str, Evaluated]:
    taught, features = (
        case.sides[0].labels,
        baselines.token_features(case.seen(case.store.rows(case.ids)), job.shape.prefix),
    )
    found = {
        ATTENTION: training.restore(job, trial, case.taxonomy).log_probabilities,
        TOKENS: baselines.from_features(features, taught),
    }
    with reading(trial.model.table):
        if named := [name for name in pq.read_schema(trial.model.table).names if name.strip().lower() == SOURCE]:
            table = pq.read_table(trial.model.table, columns=["sequence_id", named[0]])
            cells = table[named[0]].take(pc.index_in(case.ids, table["sequence_id"].combine_chunks())).to_pylist()
            values = np.unique(list(map(repr, cells)), return_inverse=True)[1]
            found[SOURCE] = baselines.from_value(values[: len(taught)], taught, values[len(taught) :])
    return {name: Evaluated(one, case.sides[1].labels) for name, one in found.items()}


def _slow(job: StudyJob, trial: Trial, case: _Case) -> dict[str, Evaluated]:
    taxonomy, selections, (taught, tested), store = case
    seen, policy = case.seen(store.rows(case.ids)), job.policy(trial.model)
    losses = token_losses(job.language_model(trial.model, job.shape), policy, seen)
    job.unload()  # The CNNs need its memory.

    def repetition(rows: Rows, out: np.ndarray) -> None:
        out[:] = baselines.repetition_cells(case.seen(rows))

    shuffled = selections.relabelled(taxonomy, _random_labels(store, case.sides, job.options.seed))
    tasks = [training.task(taxonomy, 0, one, store) for one in (shuffled, selections)]
    by_loss = baselines.from_features(baselines.loss_features(losses, job.shape.suffix), taught.labels)
    return {
        LOSS: Evaluated(by_loss, tested.labels),
        REPETITION: Evaluated(_train(job, tasks[1], repetition, 1), tested.labels),
        SHUFFLED: Evaluated(_train(job, tasks[0], store.read, store.layers), shuffled.side(taxonomy, "eval").labels),
    }
