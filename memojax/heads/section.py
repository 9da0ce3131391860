"""The head analysis's part of the report."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from memojax.heads import across
from memojax.heads.cmr.fitting import CMR_LIKE, FIT_LAGS
from memojax.heads.records import HEADS, ICL, ICL_TABLE, PATTERN, TABLE, InContext, Surveyed
from memojax.heads.survey import ranked, shown_curves, top_count
from memojax.report.listing import Column, Listing
from memojax.report.section import Drawing, Row, Section, counted, grouped, left_out
from memojax.runs import sheets
from memojax.runs.folder import RunFolder

_CURVES_SHOWN = 6
_COLUMNS = (
    Column("Head", "choice", "head"),
    Column("Matching", "matching", ".3f"),
    Column("Copying", "copying", ".3f"),
    Column("CMR distance", "cmr_distance", ".3f"),
    Column("Gaussian distance", "gaussian_distance", ".3f"),
    Column("\u03b2 enc", "beta_enc", ".2f"),
    Column("\u03b2 rec", "beta_rec", ".2f"),
    Column("\u03b3 FT", "gamma_ft", ".2f"),
    Column("Inverse temperature", "inverse_temperature", ".2f"),
)


class _Model(NamedTuple):
    name: str
    id: str
    facts: Surveyed
    heads: pa.Table
    pattern: np.ndarray
    icl_facts: InContext | None
    icl: list[Row]


def section(folder: RunFolder) -> Section | None:
    models = []
    for model in folder.models:
        if (facts := HEADS.of(model)) and (model.root / TABLE).exists() and (model.root / PATTERN).exists():
            stored = sheets.read_csv(model.root / TABLE), sheets.read_arrays(model.root / PATTERN)["pattern"]
            models.append(
                _Model(model.name, model.id, facts, *stored, ICL.of(model), sheets.read_rows(model.root / ICL_TABLE))
            )
    if not models:
        return None
    runs = across.training_runs([across.Snapshot(m.id, m.name, m.heads, m.facts.prompt_loss) for m in models])
    by_depth, followed = across.by_depth(runs), across.followed(runs)
    last = [model for model in models if any(run[-1].name == model.name for run in runs)]
    return Section(
        "heads/section.html",
        {"models": last, "lags": FIT_LAGS, "cmr_like": CMR_LIKE},
        {"heads": "Heads"},
        lambda: {name: one for model in models for name, one in _drawings(model).items()} | _across(by_depth, followed),
        [*map(_heads, last), *(text for model in models for text in _in_context(model))],
        sheets={"heads_by_depth": by_depth, "heads_followed": followed},
        listings={model.name: _listing(model, number) for number, model in enumerate(last)},
        script="heads/section.js",
    )


def _best(model: _Model) -> list[Row]:
    """Returns all heads, from the highest matching score down."""
    heads = model.heads.take(np.argsort(-np.array(model.heads["matching"]), kind="stable"))
    return [row | {"shown": shown} for row, shown in zip(heads.to_pylist(), shown_curves(heads), strict=True)]


def _listing(model: _Model, number: int) -> Listing:
    def rows() -> Iterator[Row]:
        for row in _best(model):
            yield row | {"choice": (row["label"], row["cmr_distance"], *(one and tuple(one) for one in row["shown"]))}

    return Listing(f"heads-{number}", "heads", _COLUMNS, rows, len(model.heads), f"{model.name}/{TABLE}")


def _drawings(model: _Model) -> dict[str, Drawing]:
    from memojax.heads import figures

    best, title = _best(model), figures.visible(model.name)
    found = {
        "matching": Drawing(figures.matching_map, model.heads.to_pylist(), title),
        "pattern": Drawing(figures.pattern, model.pattern, f"{best[0]['label']} of {title}"),
    }
    if fitted := [head for head in best if head["cmr_distance"] is not None]:
        found["curves"] = Drawing(figures.lag_curves, fitted[:_CURVES_SHOWN], title)
        found["distance"] = Drawing(figures.distances, fitted, title)
    if model.icl:
        found["icl"] = Drawing(figures.in_context, model.icl, title)
    return {f"{model.name}/heads_{name}": drawing for name, drawing in found.items()}


def _across(by_depth: list[Row], followed: list[Row]) -> dict[str, Drawing]:
    from memojax.heads import figures

    final = [row for row in followed if row["final"]]
    found = {
        "heads_depth": Drawing(figures.depth, by_depth, caption="The share of CMR-like heads in each layer."),
        "heads_humans": Drawing(
            figures.beside_humans,
            final,
            caption="The heads' fitted parameters, beside those that studies of people report.",
        ),
        "heads_crps": Drawing(
            figures.crps, caption="The chance that CMR recalls the word at each lag next, for six settings."
        ),
    }
    for run, rows in grouped(by_depth, "run").items():
        if len(grouped(rows, "step")) > 1:
            found[f"{run}/heads_training"] = Drawing(figures.training, rows)
    over_time = grouped([row for row in followed if not row["final"]], "group").values()
    if series := [row for rows in over_time if len(rows) > 1 for row in rows]:
        found["heads_followed"] = Drawing(
            figures.followed, series, caption="The last checkpoint's heads over training."
        )
    return found


def _heads(model: _Model) -> str:
    heads, facts = model.heads.to_pylist(), model.facts
    fitted = [head for head in heads if head["cmr_distance"] is not None]
    top = [heads[row] for row in ranked(model.heads, "matching")[: top_count(len(heads))]]
    alike = sum(head["cmr_distance"] < CMR_LIKE for head in fitted)
    sentences = [
        f"{alike} of the {len(heads)} heads of {model.name} are CMR-like, with a distance under {CMR_LIKE}.",
        f"{top[0]['label']} has the highest matching score, which is {top[0]['matching']:.3f}.",
    ]
    if top := [head for head in top if head["cmr_distance"] is not None]:
        ours, gaussian = (np.mean([head[f"{kind}_distance"] for head in top]) for kind in ("cmr", "gaussian"))
        sentences += [
            f"On the {counted(len(top), 'head')} with the highest scores, CMR's mean distance is {ours:.3f} "
            f"and a Gaussian's is {gaussian:.3f}."
        ]
    if len(fitted) < len(heads):
        sentences += [f"Heads with a flat lag curve, and so no fit: {len(heads) - len(fitted)}."]
    if facts.prompts > 1:
        sentences += [
            f"Two of the {facts.prompts} prompts share on average {facts.cmr_top_overlap:.0%} of their top tenth "
            f"by distance, and {facts.matching_top_overlap:.0%} by matching score."
        ]
    return " ".join([*sentences, f"The prompt is {facts.prompt_rule}."])


def _in_context(model: _Model) -> Iterator[str]:
    if model.icl and (facts := model.icl_facts):
        intact, ablated, random = (f"{row['mean']:+.2f} (SEM {row['sem']:.2f})" for row in model.icl[:3])
        chance = model.icl[2]["p_vs_cmr"]
        test = "The last two do not differ." if chance is None else f"For the last two, the paired p is {chance:.2g}."
        yield (
            f"On {model.icl[0]['documents']:,} documents, the in-context score of {model.name} (lower is better) is "
            f"{intact} intact, {ablated} without its {facts.heads} most CMR-like heads, and {random} without as "
            f"many random ones, over {len(model.icl) - 3} draws. {test}{left_out(facts.counts)}"
        )
