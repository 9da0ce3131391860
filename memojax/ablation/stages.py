"""`memojax ablate`: knocks out layers, MLPs or heads under some cases, and writes ablation.csv."""

import functools
import hashlib
import itertools
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from memojax import devices, progress
from memojax.ablation import knockouts
from memojax.ablation.cases import Cases
from memojax.ablation.knockouts import Heads, Outcome, Plan
from memojax.ablation.options import RANKED_BY, AblateOptions
from memojax.ablation.records import ABLATE, INTACT, Ablated, table_path
from memojax.model.architecture import head_label
from memojax.runs import sheets
from memojax.runs.job import Job
from memojax.runs.models import Model

# Given a model, a column of heads.csv and perhaps a count, it returns the numbers of the heads that rank highest.
TopHeads = Callable[[Model, str, int | None], np.ndarray]


EACH, MLPS, _LAYERS_LOOKED_INTO = "each", "mlps", 3
_CASES_AT_ONCE = 64  # for a CPU, between two updates of the progress bar


class AblationJob(Job[AblateOptions]):
    kind = AblateOptions
    stages = (ABLATE,)


def ablate(job: AblationJob, model: Model, cases: Cases, asked: Sequence[str], top_heads: TopHeads) -> None:
    each = EACH in (kinds := [one.strip().lower() for one in asked])
    kinds = [kind if kind != EACH else "layers" for kind in kinds]  # Their harm says which layers to look into.
    targets = {name: heads for kind in kinds for name, heads in _targets(job, model, kind, top_heads).items()}
    nothing = np.zeros((model.record.layers, model.record.architecture["heads"]), bool)
    plans = {INTACT: Plan([nothing])}
    for name, heads in targets.items():
        rng = np.random.default_rng([job.options.seed, zlib.crc32(heads.data)])
        plans[name] = Plan([heads, *(knockouts.draw_nearby(heads, rng) for _ in range(job.options.draws))])
    if MLPS in kinds:
        plans |= {f"MLP {layer + 1}": Plan([nothing], layer) for layer in range(len(nothing))}
    _measure(job, model, cases, plans)
    if each:
        stored = [sheets.read_arrays(_path(model, cases, f"layer {layer + 1}")) for layer in range(len(nothing))]
        accuracy = [one["measures"][0, cases.labels > 0, 1].mean() for one in stored]
        numbers = np.arange(nothing.size).reshape(nothing.shape)
        singles = [numbers == number for number in numbers[np.argsort(accuracy)[:_LAYERS_LOOKED_INTO]].flat]
        _measure(job, model, cases, {f"head {_labels(heads)}": Plan([heads]) for heads in singles})
    _tabulate(job, model, cases)


def _path(model: Model, cases: Cases, target: str) -> Path:
    name = target.replace(" ", "-") if len(target) < 60 else hashlib.sha256(target.encode()).hexdigest()[:16]
    return model.root / "ablation" / cases.slug / f"{name}.npz"


def _targets(job: AblationJob, model: Model, kind: str, top_heads: TopHeads) -> dict[str, Heads]:
    shape = model.record.layers, model.record.architecture["heads"]
    layers, numbers = np.indices(shape)[0], np.arange(np.prod(shape)).reshape(shape)
    if kind == MLPS:
        return {}
    if kind == "layers":
        return {f"layer {layer + 1}": layers == layer for layer in range(shape[0])}
    if kind in RANKED_BY:
        top = top_heads(model, RANKED_BY[kind], job.options.top_heads)
        return {f"{kind} top {len(top)}" if job.options.top_heads else kind: np.isin(numbers, top)}
    heads = knockouts.parse_heads(kind, shape)
    return {_labels(heads): heads}


def _labels(heads: Heads) -> str:
    return " ".join(head_label(*place) for place in np.argwhere(heads))


def _measure(job: AblationJob, model: Model, cases: Cases, plans: dict[str, Plan]) -> None:
    if not (plans := {name: plan for name, plan in plans.items() if not _path(model, cases, name).exists()}):
        return
    shared = {"taxonomy": cases.name, "sequence_id": cases.ids, "classes": cases.labels, "groups": cases.groups}
    lm = job.language_model(model)
    at_once = _CASES_AT_ONCE * lm.runner.tuning.block_scale * lm.runner.replicas
    with progress.bar("Knocking out", sum(len(plan.heads) for plan in plans.values()) * len(cases.ids)) as bar:
        for name, plan in plans.items():
            parts = []
            for rows in np.array_split(np.arange(len(cases.ids)), -(-len(cases.ids) // at_once)):
                parts.append(knockouts.measure(lm, cases, rows, plan))
                bar.update(len(plan.heads) * len(rows))
            arrays: dict[str, Any] = shared | {"target": name, "heads": plan.heads, "measures": np.hstack(parts)}
            job.commit(ABLATE, files={_path(model, cases, name): functools.partial(np.savez_compressed, **arrays)})


def _order(target: str, heads: Heads) -> tuple:
    mlp = int(target.removeprefix("MLP ")) if target.startswith("MLP ") else 0
    return mlp, target.startswith("layer "), heads.any(), heads.argmax()


def _tabulate(job: AblationJob, model: Model, cases: Cases) -> None:
    """Writes the rows of every target that the folder has for these cases, and keeps those of any other cases."""
    stored = list(map(sheets.read_arrays, sorted(_path(model, cases, INTACT).parent.glob("*.npz"))))
    stored.sort(key=lambda one: _order(str(one["target"]), one["heads"][0]))
    facts, rows = ABLATE.of(model) or Ablated(), []
    for one in stored:
        target, outcome = str(one["target"]), Outcome(one["measures"], one["classes"], one["groups"])
        for category, row in zip(cases.classes, knockouts.summarize(outcome), strict=True):
            place = {"taxonomy": cases.name, "target": target, "category": category}
            rows.append(place | row | {"heads_knocked_out": _labels(one["heads"][0])})
        if cases.classes[1:] == ("Guess", "Recall") and len(one["heads"]) > 1:
            facts.guess_less_recall[target] = knockouts.contrast(outcome, 1, 2)
    losses = [row["suffix_loss"] for row in rows if row["target"].startswith("layer ")]
    if cases.delta is not None and len(losses) == cases.delta.size:
        found = map(knockouts.agreement, cases.delta, np.reshape(losses, cases.delta.T.shape).T)
        facts.delta_agreement[cases.name] = dict(zip(cases.classes, found, strict=True))
    if cases.delta is not None:
        facts.delta_peaks[cases.name] = [int(one.argmax()) + 1 if one.any() else None for one in cases.delta]
    job.freeze(ABLATE, model, facts)
    others = [row for row in sheets.read_rows(table_path(model)) if row["taxonomy"] != cases.name]
    rows, columns = sorted(others + rows, key=lambda row: row["taxonomy"]), ("taxonomy", "target", "category")
    job.folder.derive(
        table_path(model), rows, functools.partial(sheets.write_csv, rows, columns=(*columns, *knockouts.MEASURES))
    )


def set_aside(job: Job, model: Model, name: str) -> None:
    """Takes the knock-outs of cases that have changed out of the results. Their files stay, under a new name."""
    folder = model.root / "ablation" / name
    if not folder.exists():
        return
    rows = [row for row in sheets.read_rows(table_path(model)) if row["taxonomy"] != name]
    places = (model.root / f"ablation-earlier-{number}" for number in itertools.count(1))
    place = next(path for path in places if not path.exists())

    def move() -> None:
        if rows:
            sheets.write_csv(rows, table_path(model))
        else:
            table_path(model).unlink(missing_ok=True)
        folder.rename(place)

    devices.on_leader(move)
