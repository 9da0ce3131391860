"""The study's part of the report."""

import base64
from typing import Any

import numpy as np

from memojax.model.architecture import layer_label
from memojax.report.section import Drawing, Row, Section
from memojax.study import findings, published
from memojax.study.contents import GRADIENTS, Contents, ModelContents
from memojax.study.probe.triangle import unpack
from memojax.study.taxonomy.families import rouge_sweep
from memojax.study.taxonomy.selector import PAPER_SIZES
from memojax.study.taxonomy.taxonomy import parse_taxonomy


def section(contents: Contents) -> Section | None:
    if not contents.models:
        return None
    anchors = {"study": "Study"} | ({"ranking": "Ranking"} if contents.ranking else {})
    anchors |= {"where": "Where in the model"} if any(model.taxonomy for model in contents.models) else {}
    anchors |= {"examples": "Examples"} if any(model.examples for model in contents.models) else {}
    theirs = published.MIN_F1 if published.applies_to(contents.options) else {}

    def named(rows: list[Row]) -> list[Row]:
        return [
            row | {"name": findings.shown(row["taxonomy"]), "published": theirs.get(row["taxonomy"])} for row in rows
        ]

    context: dict[str, Any] = {"contents": contents, "named": named, "taxonomy": parse_taxonomy, "published": theirs}
    context |= {"protocols": _protocols, "palette": _palette, "delta_bytes": _delta_bytes}
    context |= {"counts": findings.counts, "gradients": GRADIENTS}
    return Section(
        "study/section.html",
        context,
        anchors,
        lambda: _drawings(contents),
        list(findings.findings(contents)),
        list(findings.caveats(contents)),
        list(findings.tables(contents)),
        script="study/section.js",
    )


def _drawings(contents: Contents) -> dict[str, Drawing]:
    from memojax.study import figures

    compared = published.applies_to(contents.options)
    found = {"ranking": Drawing(figures.ranking, contents.scored, compared)} if contents.scored else {}
    sweep = {taxonomy.name for taxonomy in rouge_sweep()}
    if len(swept := [row for row in contents.scored if row["taxonomy"] in sweep]) > 1:
        found["rouge_sweep"] = Drawing(figures.rouge_sweep, swept, compared)
    for name, counts in contents.confusions["pooled"].items():
        taxonomy = parse_taxonomy(name)
        found[f"confusion_{taxonomy.slug}"] = Drawing(figures.confusion, counts, taxonomy.shown_classes, "All models")
    for model in contents.models:
        own = _model_drawings(model, contents.confusions["models"].get(model.name, {}), contents.options.prefix_length)
        found |= {f"{model.name}/{name}": drawing for name, drawing in own.items()}
    return found


def _model_drawings(model: ModelContents, confusions: dict[str, list], prefix: int) -> dict[str, Drawing]:
    from memojax.report.attention import token_maps
    from memojax.study import figures

    title = figures.visible(model.name)
    found = {"flow": Drawing(figures.flow, model.flow, title)} if np.sum(model.flow) else {}
    if taxonomy := model.taxonomy:
        classes, slug = taxonomy.shown_classes, taxonomy.slug
        found[f"{slug}_layers"] = Drawing(figures.layer_profile, model.deltas, classes, title)
        for index, (kind, delta) in enumerate(model.deltas.items()):
            name = f"{slug}_delta_{kind}" if index else f"{slug}_delta"
            found[name] = Drawing(figures.delta_maps, delta, prefix, classes, f"{title} ({kind})")
        if taxonomy.name in confusions:
            found[f"{slug}_confusion"] = Drawing(figures.confusion, confusions[taxonomy.name], classes, title)
    for number, example in enumerate(model.examples, 1):
        title = f"{example['class']} in {layer_label(example['layer'] - 1)}, the maximum over its heads"
        maps = {title: unpack(np.array(example["attention"]))}
        found[f"example_{number}"] = Drawing(token_maps, maps, example["tokens"], prefix)
    return found


def _palette() -> str:
    import matplotlib

    return base64.b64encode(matplotlib.colormaps["magma"](np.arange(256), bytes=True).tobytes()).decode()


def _delta_bytes(delta: np.ndarray) -> bytes:
    """Returns a byte for each cell, scaled as in the figures."""
    from memojax.study.figures import to_layer_peaks

    return np.round(255 * to_layer_peaks(delta) ** (1 / 5)).astype(np.uint8).tobytes()


def _protocols(contents: Contents) -> list[Row]:
    """Each row says what is compared, how this run has it, and how the published tables do."""
    ours = contents.options
    sizes = f"{ours.train_per_class:,} and {ours.eval_per_class:,}", "{:,} and {:,}".format(*PAPER_SIZES)
    counted = "As the table gives them" if ours.samples and not ours.corpus else "This run's corpus"
    rows = [
        ("Models", ", ".join(one.name for one in contents.models), "Pythia 2.8B, 6.9B and 12B (deduped, v0)"),
        ("Windows", ", ".join(ours.samples or ours.corpus or ["This Python installation"]), "The Pile"),
        ("Tokens of prefix and suffix", f"{ours.prefix_length} + {ours.suffix_length}", "32 + 32"),
        ("Duplicate counts", counted, "The whole Pile"),
        ("Training and evaluation windows a class", *sizes),
        ("Split", ours.split, "rows: overlapping windows can be on both sides"),
        ("Balanced on", ours.match_on or "nothing", "nothing"),
        ("Epochs", ours.epochs, 3),
        ("Pooling of heads", ours.pooling, "mean, in the released code"),
        ("Code detector", ours.code_detector, "fasttext"),
        ("Seeds", ours.repeats, 1),
    ]
    return [dict(zip(("what", "ours", "theirs"), map(str, row), strict=True)) for row in rows]
