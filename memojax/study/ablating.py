"""`memojax ablate`: knocks out layers or heads under the localized taxonomy's evaluation windows."""

import functools
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from memojax import progress
from memojax.ablation import knockouts as ablation
from memojax.ablation.knockouts import Heads, Outcome
from memojax.errors import UserError
from memojax.heads.survey import head_label, ranked, top_count
from memojax.shapes import Windows
from memojax.study import sheets
from memojax.study.job import Job, Model
from memojax.study.localizing import localized_taxonomy
from memojax.study.results import read_arrays
from memojax.study.selections import Selections
from memojax.study.surveying import head_table
from memojax.study.taxonomy.split import overlap_groups, shared_runs
from memojax.study.taxonomy.taxonomy import GUESS_RECALL, Taxonomy, parse_taxonomy

INTACT = "intact"
_RANKED_BY = {"induction": "matching", "cmr": "cmr_distance"}


def ablate(job: Job, models: list[Model]) -> None:
    for model in models:
        if not model.paths.selection.exists():
            raise UserError(f"{model.paths.root} has no windows chosen yet; `memojax run` comes first")
        model.require_unchanged()
    for model in models:
        selections = Selections(model.paths.selection)
        taxonomy = localized_taxonomy(job, model, selections)
        targets = {name: heads for asked in job.option("heads") for name, heads in _targets(job, model, asked).items()}
        plans = {INTACT: [np.zeros_like(next(iter(targets.values())))]}
        for name, heads in targets.items():
            rng = np.random.default_rng([job.option("seed"), zlib.crc32(heads.data)])
            plans[name] = [heads, *(ablation.draw_nearby(heads, rng) for _ in range(job.option("draws")))]
        _measure(job, model, taxonomy, selections, plans)
        _tabulate(job, model)
    job.unload()


def _targets(job: Job, model: Model, asked: str) -> dict[str, Heads]:
    shape = model.entry["layers"], model.entry["architecture"]["heads"]
    layers, numbers = np.indices(shape)[0], np.arange(np.prod(shape)).reshape(shape)
    if (kind := asked.strip().lower()) == "layers":
        return {f"layer {layer + 1}": layers == layer for layer in range(shape[0])}
    if kind in _RANKED_BY:
        top = ranked(head_table(job, model), _RANKED_BY[kind])[: job.config.top_heads or top_count(numbers.size)]
        if not top.size:
            raise UserError(f"every head of {model.id} has a flat lag curve, so none can be called CMR-like")
        return {f"{kind} top {len(top)}" if job.config.top_heads else kind: np.isin(numbers, top)}
    heads = ablation.parse_heads(asked, shape)
    return {_labels(heads): heads}


def _labels(heads: Heads) -> str:
    return " ".join(head_label(*place) for place in np.argwhere(heads))


def _windows(job: Job, model: Model, taxonomy: Taxonomy, selections: Selections) -> tuple[list, Windows, np.ndarray]:
    """Each class's first evaluation windows, which are a uniform sample of them."""
    side, store = selections.side(taxonomy, "eval"), model.store()
    firsts = [
        np.flatnonzero(side.labels == index)[: job.option("ablate_windows")] for index in range(len(taxonomy.classes))
    ]
    ids = [side.ids[row] for row in np.concatenate(firsts)]
    return ids, store.windows[store.rows(ids)], side.labels[np.concatenate(firsts)]


def _measure(job: Job, model: Model, taxonomy: Taxonomy, selections: Selections, plans: dict[str, list[Heads]]) -> None:
    if not (plans := {name: plan for name, plan in plans.items() if not model.paths.knockout(taxonomy, name).exists()}):
        return
    ids, windows, classes = _windows(job, model, taxonomy, selections)
    shared = {
        "taxonomy": taxonomy.name,
        "sequence_id": ids,
        "classes": classes,
        "groups": overlap_groups(shared_runs(windows)),
    }
    lm = job.language_model(model)
    job.freeze("ablate")
    job.save()
    with progress.bar("Knocking out", sum(map(len, plans.values())) * len(windows)) as bar:
        for name, plan in plans.items():
            measures = []
            for heads in plan:
                measures.append(ablation.measure(lm, windows, heads))
                bar.update(len(windows))
            arrays: dict[str, Any] = shared | {"target": name, "heads": plan, "measures": measures}
            job.folder.write(model.paths.knockout(taxonomy, name), functools.partial(np.savez_compressed, **arrays))


def _tabulate(job: Job, model: Model) -> None:
    """Of every target that the folder has."""

    def write(path: Path) -> None:
        sheets.write_csv(rows, path, ("taxonomy", "target", "category", *ablation.MEASURES))

    stored = list(map(read_arrays, model.paths.knockouts()))
    stored.sort(
        key=lambda one: (
            str(one["taxonomy"]),
            str(one["target"]).startswith("layer "),
            one["heads"][0].any(),
            one["heads"][0].argmax(),
        )
    )
    rows, contrasts = [], {}
    for one in stored:
        taxonomy, target = parse_taxonomy(str(one["taxonomy"])), str(one["target"])
        outcome = Outcome(one["measures"], one["classes"], one["groups"])
        for category, row in zip(taxonomy.shown_classes, ablation.summarize(outcome), strict=True):
            place = {"taxonomy": taxonomy.name, "target": target, "category": category}
            rows.append(place | row | {"heads_knocked_out": _labels(one["heads"][0])})
        if taxonomy == GUESS_RECALL and target != INTACT:
            contrasts[target] = ablation.contrast(outcome, 1, 2)
    job.folder.derive(model.paths.ablation, rows, write)
    names = dict.fromkeys(row["taxonomy"] for row in rows)
    agreement = {name: found for name in names if (found := _agreement(model, parse_taxonomy(name), rows))}
    if model.entry.get("ablation") != (facts := {"guess_less_recall": contrasts, "delta_agreement": agreement}):
        model.entry["ablation"] = facts
        job.save()


def _agreement(model: Model, taxonomy: Taxonomy, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """For each class, between its Delta and its suffix loss without each layer."""
    layered = [row for row in rows if row["taxonomy"] == taxonomy.name and row["target"].startswith("layer ")]
    if not model.paths.delta(taxonomy).exists() or len(layered) < model.entry["layers"] * len(taxonomy.classes):
        return {}
    profiles = read_arrays(model.paths.delta(taxonomy))["delta"].mean((2, 3))
    losses = np.reshape([row["suffix_loss"] for row in layered], (-1, len(profiles))).T
    return dict(zip(taxonomy.shown_classes, map(ablation.agreement, profiles, losses), strict=True))
