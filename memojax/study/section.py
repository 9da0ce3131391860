"""The study's part of the report."""

import base64

import numpy as np

from memojax.model.architecture import layer_label
from memojax.report.section import Drawing, Row, Section
from memojax.study import findings, published
from memojax.study.contents import GRADIENTS, Contents, Delta, to_layer_peaks
from memojax.study.probe.triangle import unpack
from memojax.study.taxonomy.families import rouge_sweep
from memojax.study.taxonomy.taxonomy import parse_taxonomy


def section(contents: Contents) -> Section | None:
    """Returns the section, if a model has a table of windows."""
    if not contents.models:
        return None
    anchors = {"study": "Study"}
    if contents.ranking:
        anchors["ranking"] = "Ranking"
    if any(model.taxonomy for model in contents.models):
        anchors["where"] = "Where in the model"
    if any(model.examples for model in contents.models):
        anchors["examples"] = "Examples"
    published_scores = published.MIN_F1 if published.applies_to(contents.options) else {}

    def named(rows: list[Row]) -> list[Row]:
        """Gives each row its taxonomy's name as the page shows it, and its published score."""
        return [
            row | {"name": findings.shown(row["taxonomy"]), "published": published_scores.get(row["taxonomy"])}
            for row in rows
        ]

    context = {
        "contents": contents,
        "named": named,
        "taxonomy": parse_taxonomy,
        "published": published_scores,
        "palette": _palette,
        "delta_bytes": _delta_bytes,
        "counts": findings.counts,
        "gradients": GRADIENTS,
    }
    return Section(
        "study/section.html",
        context,
        anchors,
        lambda: _drawings(contents, published_scores),
        list(findings.findings(contents)),
        list(findings.caveats(contents)),
        list(findings.tables(contents)),
        script="study/section.js",
    )


def _drawings(contents: Contents, published_scores: dict[str, float]) -> dict[str, Drawing]:
    """Returns the figures that pool the models, and then each model's own."""
    from memojax.report.attention import token_maps
    from memojax.study import figures

    prefix = contents.options.prefix_length
    found = {}
    if contents.scored:
        found["ranking"] = Drawing(figures.ranking, contents.scored, published_scores)
    sweep = {taxonomy.name for taxonomy in rouge_sweep()}
    swept = {row["taxonomy"]: row for row in contents.scored if row["taxonomy"] in sweep}
    if len(swept) > 1:
        found["rouge_sweep"] = Drawing(figures.rouge_sweep, swept, bool(published_scores))
    for name, counts in contents.confusions["pooled"].items():
        pooled = parse_taxonomy(name)
        found[f"confusion_{pooled.slug}"] = Drawing(figures.confusion, counts, pooled.shown_classes, "All models")
    for model in contents.models:
        title = figures.visible(model.name)
        if np.sum(model.flow):
            found[f"{model.name}/flow"] = Drawing(figures.flow, model.flow, title)
        if model.taxonomy:
            classes = model.taxonomy.shown_classes
            stem = f"{model.name}/{model.taxonomy.slug}"
            found[f"{stem}_layers"] = Drawing(figures.layer_profile, model.deltas, classes, title)
            for index, (kind, delta) in enumerate(model.deltas.items()):
                name = f"{stem}_delta_{kind}" if index else f"{stem}_delta"
                found[name] = Drawing(figures.delta_maps, delta, prefix, classes, f"{title} ({kind})")
            counts = contents.confusions["models"].get(model.name, {}).get(model.taxonomy.name)
            if counts:
                found[f"{stem}_confusion"] = Drawing(figures.confusion, counts, classes, title)
        for number, example in enumerate(model.examples, 1):
            title = f"{example['class']} in {layer_label(example['layer'] - 1)}, the maximum over its heads"
            maps = {title: unpack(np.array(example["attention"]))}
            found[f"{model.name}/example_{number}"] = Drawing(token_maps, maps, example["tokens"], prefix)
    return found


def _palette() -> str:
    """Returns the 256 colours with which section.js paints Delta, as RGBA bytes in Base64."""
    from matplotlib import colormaps

    return base64.b64encode(colormaps["magma"](np.arange(256), bytes=True).data).decode()


def _delta_bytes(delta: Delta) -> bytes:
    """Returns a byte for each cell, scaled as in the figures."""
    return np.round(255 * to_layer_peaks(delta) ** 0.2).astype(np.uint8).tobytes()
