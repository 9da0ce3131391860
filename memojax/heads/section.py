"""The head analysis's part of the report."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from memojax.heads import across
from memojax.heads.across import SurveyedModel
from memojax.heads.cmr.fitting import CMR_LIKE, FIT_LAGS
from memojax.heads.records import HEADS, ICL, ICL_TABLE, PATTERN, TABLE
from memojax.heads.survey import ranked, shown_curves, top_count
from memojax.report.listing import Column, Listing
from memojax.report.section import Drawing, Row, Section, counted, grouped, left_out
from memojax.runs import csv_io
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


def section(folder: RunFolder) -> Section | None:
    """Returns the section, if a model's heads were scored. It lists the heads of each training run's last model."""
    surveyed = []
    for model in folder.models:
        facts = HEADS.of(model)
        if facts and (model.root / TABLE).exists() and (model.root / PATTERN).exists():
            surveyed.append(SurveyedModel(model.name, model, facts, csv_io.read_csv(model.root / TABLE)))
    if not surveyed:
        return None
    runs = across.training_runs(surveyed)
    by_depth = across.by_depth(runs)
    followed = across.followed(runs)
    last = [run[-1] for run in runs]
    listings = {
        one.name: Listing(
            f"heads-{number}", "heads", _COLUMNS, partial(_by_matching, one), len(one.heads), f"{one.name}/{TABLE}"
        )
        for number, one in enumerate(last)
    }
    return Section(
        "heads/section.html",
        {"models": last, "lags": FIT_LAGS, "cmr_like": CMR_LIKE},
        {"heads": "Heads"},
        lambda: _drawings(surveyed, by_depth, followed),
        [*map(_describe_heads, last), *_describe_in_context_scores(surveyed)],
        csv_files={"heads_by_depth": by_depth, "heads_followed": followed},
        listings=listings,
        script="heads/section.js",
    )


def _by_matching(surveyed: SurveyedModel) -> Iterator[Row]:
    """Yields all heads from the highest matching score down. `choice` is what section.js draws of the chosen head."""
    heads = surveyed.heads.take(ranked(surveyed.heads, "matching"))
    for head, shown in zip(heads.to_pylist(), shown_curves(heads), strict=True):
        yield head | {"choice": (head["label"], head["cmr_distance"], *shown)}


def _drawings(surveyed: list[SurveyedModel], by_depth: list[Row], followed: list[Row]) -> dict[str, Drawing]:
    """Returns each model's figures, and then those across models."""
    from memojax.heads import figures

    found = {}
    for one in surveyed:
        heads = list(_by_matching(one))
        title = figures.visible(one.name)
        matching = np.reshape(one.heads["matching"], one.cmr_like().shape)
        found[f"{one.name}/heads_matching"] = Drawing(figures.matching_map, matching, title)
        pattern = csv_io.read_arrays(one.model.root / PATTERN)["pattern"]
        found[f"{one.name}/heads_pattern"] = Drawing(figures.pattern, pattern, f"{heads[0]['label']} of {title}")
        fitted = [head for head in heads if not head["note"]]
        if fitted:
            found[f"{one.name}/heads_curves"] = Drawing(figures.lag_curves, fitted[:_CURVES_SHOWN], title)
            found[f"{one.name}/heads_distance"] = Drawing(figures.distances, fitted, title)
        conditions = csv_io.read_rows(one.model.root / ICL_TABLE)
        if conditions:
            found[f"{one.name}/heads_icl"] = Drawing(figures.in_context, conditions, title)
    found["heads_depth"] = Drawing(figures.depth, by_depth, caption="The share of CMR-like heads in each layer.")
    found["heads_humans"] = Drawing(
        figures.beside_humans,
        [row for row in followed if row["final"]],
        caption="The heads' fitted parameters, beside those that studies of people report.",
    )
    found["heads_crps"] = Drawing(
        figures.crps, caption="The chance that CMR recalls the word at each lag next, for six settings."
    )
    for run, rows in grouped(by_depth, "run").items():
        steps = grouped(rows, "step")
        if len(steps) > 1:
            found[f"{run}/heads_training"] = Drawing(figures.training, steps, run)
    groups = grouped([row for row in followed if not row["final"]], "group")
    series = {name: steps for name, steps in groups.items() if len(steps) > 1}
    if series:
        found["heads_followed"] = Drawing(
            figures.followed, series, caption="The last checkpoint's heads over training."
        )
    return found


def _describe_heads(surveyed: SurveyedModel) -> str:
    """Says how many of a model's heads are CMR-like, and how well CMR fits those that match best."""
    name, _, facts, heads = surveyed
    top = heads.take(ranked(heads, "matching")[: top_count(len(heads))]).to_pylist()
    text = (
        f"{surveyed.cmr_like().sum()} of the {len(heads)} heads of {name} are CMR-like, with a distance under "
        f"{CMR_LIKE}. {top[0]['label']} has the highest matching score, which is {top[0]['matching']:.3f}."
    )
    distances = [(head["cmr_distance"], head["gaussian_distance"]) for head in top if not head["note"]]
    if distances:
        of_cmr, of_gaussian = np.mean(distances, axis=0)
        text += (
            f" On the {counted(len(distances), 'head')} with the highest scores, CMR's mean distance is {of_cmr:.3f} "
            f"and a Gaussian's is {of_gaussian:.3f}."
        )
    flat = heads["cmr_distance"].null_count
    if flat:
        text += f" Heads with a flat lag curve, and so no fit: {flat}."
    if facts.prompts > 1:
        text += (
            f" Two of the {facts.prompts} prompts share on average {facts.cmr_top_overlap:.0%} of their top tenth "
            f"by distance, and {facts.matching_top_overlap:.0%} by matching score."
        )
    return f"{text} The prompt is {facts.prompt_rule}."


def _describe_in_context_scores(surveyed: list[SurveyedModel]) -> Iterator[str]:
    """Says, for each model that has an icl.csv, what losing its CMR-like heads does to in-context learning."""
    for name, model, *_ in surveyed:
        facts = ICL.of(model)
        rows = csv_io.read_rows(model.root / ICL_TABLE)
        if facts and rows:
            intact, ablated, random, *draws = (f"{row['mean']:+.2f} (SEM {row['sem']:.2f})" for row in rows)
            p = rows[2]["p_vs_cmr"]
            test = "The last two do not differ." if p is None else f"For the last two, the paired p is {p:.2g}."
            yield (
                f"On {rows[0]['documents']:,} documents, the in-context score of {name} (lower is better) is "
                f"{intact} intact, {ablated} without its {facts.heads} most CMR-like heads, and {random} without as "
                f"many random ones, over {len(draws)} draws. {test}{left_out(facts.counts)}"
            )
