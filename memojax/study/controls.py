"""`--controls`: what the localized taxonomy scores without attention or without labels."""

import functools
from typing import Any

import numpy as np

from memojax.data.overlap import overlap_groups, shared_runs
from memojax.runs import sheets
from memojax.study import training
from memojax.study.job import StudyJob
from memojax.study.localization import localized_taxonomy
from memojax.study.probe import baselines, grid
from memojax.study.probe.feed import Reader
from memojax.study.probe.intervals import COLUMNS, Evaluated, scores_with_intervals
from memojax.study.probe.metrics import SCORES
from memojax.study.store import Store
from memojax.study.taxonomy.taxonomy import Taxonomy
from memojax.study.trial import Selections, Side, Trial

SOURCE, SHUFFLED = "source", "shuffled labels"


def score_controls(job: StudyJob, trial: Trial) -> None:
    taxonomy, rows = localized_taxonomy(job, trial), sheets.read_rows(trial.controls)
    if taxonomy.name not in [row["taxonomy"] for row in rows]:
        rows += _controls(job, trial, taxonomy, trial.selections())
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


def _controls(job: StudyJob, trial: Trial, taxonomy: Taxonomy, selections: Selections) -> list[dict[str, Any]]:
    store, sides = trial.store(), [selections.side(taxonomy, side) for side in ("train", "eval")]
    task, labels = training.task(taxonomy, 0, selections, store), sides[1].labels
    seen = np.hstack([store.windows[:, : job.shape.prefix], store.greedy_suffixes])

    def repetition(rows: np.ndarray, out: np.ndarray) -> None:
        out[:] = baselines.repetition_cells(seen[rows])

    shuffled = selections.relabelled(taxonomy, _random_labels(store, sides, job.options.seed))
    results = {
        "attention": Evaluated(training.restore(job, trial, taxonomy).log_probabilities, labels),
        SHUFFLED: Evaluated(
            _train(job, training.task(taxonomy, 0, shuffled, store), store.read, store.layers),
            shuffled.side(taxonomy, "eval").labels,
        ),
        "repetition pattern": Evaluated(_train(job, task, repetition, 1), labels),
    }
    samples = job.table(trial.model)
    if column := next((name for name in samples.carried if name.strip().lower() == SOURCE), None):
        cells = samples.column(column).take(samples.rows_of([*sides[0].ids, *sides[1].ids])).to_pylist()
        train, evaluation = np.split(np.unique(list(map(repr, cells)), return_inverse=True)[1], [len(sides[0].ids)])
        results[SOURCE] = Evaluated(baselines.from_value(train, task.train_labels, evaluation), labels)
    del job.tables[trial.model]
    groups = overlap_groups(shared_runs(store.windows[task.eval_rows], job.shape))
    rows: dict[str, dict[str, Any]] = {name: {"taxonomy": taxonomy.name, "control": name} for name in results}
    found = {name: rows[name] | scores_with_intervals([one], groups) for name, one in results.items()}
    found[SHUFFLED]["leak"] = int(found[SHUFFLED].get("mean_recall_low", 0) > 1 / len(taxonomy.classes))
    return list(found.values())
