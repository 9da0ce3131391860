"""Which figures a run has, each as its file's name, the function that draws it, and that function's arguments."""

import numpy as np

from memojax.heads.survey import ranked
from memojax.report import head_figures, study_figures
from memojax.report.contents import Contents, ModelContents, grouped
from memojax.report.style import visible
from memojax.study.probe.triangle import unpack
from memojax.study.taxonomy.families import rouge_sweep
from memojax.study.taxonomy.taxonomy import parse_taxonomy

Drawings = dict[str, tuple]
_CURVES_SHOWN = 6


def drawings(contents: Contents) -> Drawings:
    found: Drawings = {}
    if contents.scored:
        found["ranking"] = (study_figures.ranking, contents.scored)
    sweep = {taxonomy.name for taxonomy in rouge_sweep()}
    if len(swept := [row for row in contents.scored if row["taxonomy"] in sweep]) > 1:
        found["rouge_sweep"] = (study_figures.rouge_sweep, swept)
    for name, counts in contents.confusions["pooled"].items():
        taxonomy = parse_taxonomy(name)
        found[f"confusion_{taxonomy.slug}"] = (study_figures.confusion, counts, taxonomy.shown_classes, "All models")
    for model in contents.models:
        own = _study(model, contents.confusions["models"].get(model.name, {})) | _heads(model)
        if "audit" in model.entry:
            own["audit"] = (study_figures.by_duplicates, model.entry["audit"]["by_duplicates"], visible(model.name))
        found |= {f"{model.name}/{name}": drawing for name, drawing in own.items()}
    return found | _across(contents)


def _study(model: ModelContents, confusions: dict[str, list]) -> Drawings:
    found: Drawings = {}
    title = visible(model.name)
    if taxonomy := model.taxonomy:
        classes, slug = taxonomy.shown_classes, taxonomy.slug
        found[f"{slug}_layers"] = (study_figures.layer_profile, model.deltas, classes, title)
        for index, (kind, delta) in enumerate(model.deltas.items()):
            name = f"{slug}_delta_{kind}" if index else f"{slug}_delta"
            found[name] = (study_figures.delta_maps, delta, classes, f"{title} ({kind})")
        if taxonomy.name in confusions:
            found[f"{slug}_confusion"] = (study_figures.confusion, confusions[taxonomy.name], classes, title)
    if np.sum(model.flow):
        found["flow"] = (study_figures.flow, model.flow, title)
    for number, example in enumerate(model.examples, 1):
        maps = {
            f"{example['class']}: layer {example['layer']}, maximum over heads": unpack(np.array(example["attention"]))
        }
        found[f"example_{number}"] = (study_figures.token_maps, maps, example["tokens"])
    for name, rows in grouped(model.ablation, "taxonomy").items():
        found[f"{parse_taxonomy(name).slug}_ablation"] = (head_figures.knockouts, rows, title)
    return found


def _heads(model: ModelContents) -> Drawings:
    if model.heads is None:
        return {}
    heads, title = model.heads.to_pylist(), visible(model.name)
    best = [heads[row] for row in ranked(model.heads, "matching")]
    found: Drawings = {
        "heads_matching": (head_figures.matching_map, heads, title),
        "heads_pattern": (head_figures.pattern, model.pattern, f"{best[0]['label']} of {title}"),
    }
    if fitted := [head for head in best if head["cmr_distance"] is not None]:
        found["heads_curves"] = (head_figures.lag_curves, fitted[:_CURVES_SHOWN], title)
        found["heads_distance"] = (head_figures.distances, fitted, title)
    if model.icl:
        found["heads_icl"] = (head_figures.in_context, model.icl, title)
    return found


def _across(contents: Contents) -> Drawings:
    if not contents.by_depth:
        return {}
    found: Drawings = {"heads_crps": (head_figures.crps,), "heads_depth": (head_figures.depth, contents.by_depth)}
    found["heads_humans"] = (head_figures.beside_humans, [row for row in contents.followed if row["final"]])
    for run, rows in grouped(contents.by_depth, "run").items():
        if len(grouped(rows, "step")) > 1:
            found[f"{run}/heads_training"] = (head_figures.training, rows)
    over_time = grouped([row for row in contents.followed if not row["final"]], "group").values()
    if series := [row for rows in over_time if len(rows) > 1 for row in rows]:
        found["heads_followed"] = (head_figures.followed, series)
    return found
