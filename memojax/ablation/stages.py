"""`memojax ablate`: zeroes or restores layers, MLPs or heads under some cases, and writes ablation.csv."""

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
from memojax.ablation.knockouts import Conditions, Heads, KnockoutResults
from memojax.ablation.options import RANKED_BY, RESTORE, AblateOptions
from memojax.ablation.records import ABLATE, INTACT, Ablated, table_path
from memojax.backends.jax.restoring import has_same_layers, restored
from memojax.errors import UserError
from memojax.model.architecture import head_label
from memojax.model.source import Source, find_model
from memojax.runs import csv_io
from memojax.runs.job import Job
from memojax.runs.models import Model

# Given a model, a column of heads.csv and perhaps a count, it returns the numbers of the heads that rank highest.
TopHeads = Callable[[Model, str, int | None], np.ndarray]

_LAYERS_LOOKED_INTO = 3  # for --heads=each
_CASES_AT_ONCE = 64  # for a CPU, between two updates of the progress bar


class AblationJob(Job[AblateOptions]):
    kind = AblateOptions
    stages = (ABLATE,)


def ablate(job: AblationJob, model: Model, cases: Cases, asked: Sequence[str], top_heads: TopHeads) -> None:
    """Measures the cases under each knock-out that is `asked` for and not stored yet, and writes the table."""
    kinds = [kind.strip().lower() for kind in asked]
    layers = model.record.layers
    head_numbers = np.arange(layers * model.record.architecture["heads"]).reshape(layers, -1)
    no_heads = head_numbers < 0
    targets: dict[str, Heads] = {}
    parts = {}
    is_asked = RESTORE in kinds or job.given.get("reference_model", "none").lower() != "none"
    reference = _reference(job, model, is_asked) if is_asked or "heads" not in job.given else None
    for layer, part in itertools.product(range(layers), ("layer", "MLP")) if reference else ():
        parts[f"restored {part} {layer + 1}"] = Conditions([no_heads], restored=(layer, part == "MLP"))
    for kind in kinds:
        if kind == "mlps":
            parts |= {f"MLP {layer + 1}": Conditions([no_heads], layer) for layer in range(layers)}
        elif kind in ("layers", "each"):  # The layers' harm says which of them to look into.
            targets |= {f"layer {layer + 1}": np.isin(head_numbers, head_numbers[layer]) for layer in range(layers)}
        elif kind in RANKED_BY:
            top = top_heads(model, RANKED_BY[kind], job.options.top_heads)
            targets[f"{kind} top {len(top)}" if job.options.top_heads else kind] = np.isin(head_numbers, top)
        elif kind != RESTORE:
            heads = knockouts.parse_heads(kind, head_numbers.shape)
            targets[_labels(heads)] = heads
    plans = {name: _with_draws(job, heads) for name, heads in targets.items()}
    _measure(job, model, cases, {INTACT: Conditions([no_heads])} | plans | parts, reference)
    if "each" in kinds:
        stored = (csv_io.read_arrays(_path(model, cases, f"layer {layer + 1}")) for layer in range(layers))
        token_accuracy = [arrays["measures"][0, cases.labels > 0, 1].mean() for arrays in stored]
        most_harmful = np.argsort(token_accuracy)[:_LAYERS_LOOKED_INTO]
        singles = (head_numbers == number for number in head_numbers[most_harmful].flat)
        _measure(job, model, cases, {f"head {_labels(heads)}": Conditions([heads]) for heads in singles})
    _tabulate(job, model, cases)


def _reference(job: AblationJob, model: Model, is_asked: bool) -> Source | None:
    """Returns the model whose weights can be put back. If there is none, that is an error only if it `is_asked` for."""
    named = job.options.reference_model or ""
    if named.lower() != "none":
        reference = find_model(named) if named else model.source.base
        if reference and has_same_layers(model.source, reference):
            return reference
    if is_asked:
        raise UserError(
            f"restoring needs --reference_model, the full model that {model.name} was fine-tuned from, with its layers"
        )
    return None


def _with_draws(job: AblationJob, heads: Heads) -> Conditions:
    """Returns the plan to knock out these heads and then, for comparison, as many others that are drawn at random."""
    rng = np.random.default_rng([job.options.seed, zlib.crc32(heads.data)])
    return Conditions([heads, *(knockouts.draw_nearby(heads, rng) for _ in range(job.options.draws))])


def _path(model: Model, cases: Cases, target: str) -> Path:
    """Returns the file of one target's measures. A long list of heads is named by its hash."""
    name = target.replace(" ", "-") if len(target) < 60 else hashlib.sha256(target.encode()).hexdigest()[:16]
    return model.root / "ablation" / cases.slug / f"{name}.npz"


def _labels(heads: Heads) -> str:
    """Names the marked heads, as in "L3H1 L3H6"."""
    return " ".join(head_label(*place) for place in np.argwhere(heads))


def _measure(
    job: AblationJob, model: Model, cases: Cases, plans: dict[str, Conditions], reference: Source | None = None
) -> None:
    """Runs the model under each plan whose file is missing or is of another reference, and commits that file."""
    digest = reference.digest if reference else ""

    def is_stored(name: str) -> bool:
        path = _path(model, cases, name)
        return path.exists() and (not plans[name].restored or csv_io.read_arrays(path)["reference_sha256"] == digest)

    plans = {name: plan for name, plan in plans.items() if not is_stored(name)}
    if not plans:
        return
    shared = {"taxonomy": cases.name, "sequence_id": cases.ids, "classes": cases.labels, "groups": cases.groups}
    lm = job.language_model(model)
    count = len(cases.ids)
    at_once = _CASES_AT_ONCE * lm.runner.tuning.block_scale * lm.runner.replicas
    with progress.bar("Knocking out", count * sum(len(plan.heads) for plan in plans.values())) as bar:
        for name, plan in plans.items():
            changed = restored(lm, reference, *plan.restored) if reference and plan.restored else lm
            parts = []
            for rows in np.array_split(np.arange(count), -(-count // at_once)):
                parts.append(knockouts.measure(changed, cases, rows, plan))
                bar.update(len(plan.heads) * len(rows))
            arrays: dict[str, Any] = shared | {"target": name, "heads": plan.heads, "measures": np.hstack(parts)}
            if reference and plan.restored:
                arrays |= {"reference_model": reference.name, "reference_sha256": digest}
            del changed  # Its copies of some weights make room for the next.
            job.freeze(ABLATE)
            job.folder.commit({_path(model, cases, name): functools.partial(np.savez_compressed, **arrays)})


def _order(stored: dict[str, np.ndarray]) -> tuple:
    """Sorts stored knock-outs: the intact model, sets of heads, the layers, the MLPs, and the restored parts."""
    kind, _, number = str(stored["target"]).rpartition(" ")
    heads = stored["heads"][0]
    place = int(number) if kind.endswith(("layer", "MLP")) else 0
    return kind.startswith("restored"), kind == "MLP", place, kind.endswith("MLP"), heads.any(), heads.argmax()


def _other_rows(model: Model, name: str) -> list[dict[str, Any]]:
    """Returns the rows of ablation.csv that are about other cases than those with this name."""
    return [row for row in csv_io.read_rows(table_path(model)) if row["taxonomy"] != name]


def _tabulate(job: AblationJob, model: Model, cases: Cases) -> None:
    """Writes the rows of every target that the folder has for these cases, and keeps those of any other cases."""
    paths = sorted(_path(model, cases, INTACT).parent.glob("*.npz"))
    facts = ABLATE.of(model) or Ablated()
    rows = []
    for one in sorted(map(csv_io.read_arrays, paths), key=_order):
        target = str(one["target"])
        outcome = KnockoutResults(one["measures"], cases.labels, one["groups"])
        changed = {"heads_knocked_out": _labels(one["heads"][0])}
        if "reference_model" in one:
            changed["reference_model"] = str(one["reference_model"])
        for category, row in zip(cases.classes, knockouts.summarize(outcome), strict=True):
            rows.append({"taxonomy": cases.name, "target": target, "category": category, **row, **changed})
        if cases.classes[1:] == ("Guess", "Recall") and len(one["heads"]) > 1:
            facts.guess_less_recall[target] = knockouts.contrast(outcome, 1, 2)
    if cases.delta is not None:
        losses = [row["suffix_loss"] for row in rows if row["target"].startswith("layer ")]
        if len(losses) == cases.delta.size:
            agreements = map(knockouts.agreement, cases.delta, np.reshape(losses, cases.delta.T.shape).T)
            facts.delta_agreement[cases.name] = dict(zip(cases.classes, agreements, strict=True))
    job.freeze(ABLATE, model, facts)
    rows = sorted(_other_rows(model, cases.name) + rows, key=lambda row: row["taxonomy"])
    columns = "taxonomy", "target", "category", *knockouts.MEASURES
    job.folder.derive(table_path(model), rows, lambda path: csv_io.write_csv(rows, path, columns))


def set_aside(name: str, model: Model) -> None:
    """Takes the knock-outs of cases that have changed out of the results. Their files stay, under a new name."""
    folder = model.root / "ablation" / name

    def move() -> None:
        if not folder.exists():
            return
        rows = _other_rows(model, name)
        if rows:
            csv_io.write_csv(rows, table_path(model))
        else:
            table_path(model).unlink(missing_ok=True)
        places = (model.root / f"ablation-earlier-{number}" for number in itertools.count(1))
        folder.rename(next(path for path in places if not path.exists()))

    devices.on_leader(move)
