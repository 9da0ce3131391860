"""report.html: one file, which loads nothing."""

import base64
import json
from collections.abc import Callable
from typing import Any

import jinja2
import matplotlib
import numpy as np

from memojax.heads.survey import ranked
from memojax.report import findings, published
from memojax.report.contents import Contents, grouped
from memojax.report.study_figures import to_layer_peaks
from memojax.study.taxonomy.selection import PAPER_SIZES
from memojax.study.taxonomy.taxonomy import parse_taxonomy

SIGNATURE = '<meta name="generator" content="memojax">'
_HEADS_SHOWN = 15


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _delta_bytes(delta: np.ndarray) -> str:
    """A byte a cell, as the figures scale it."""
    return _base64(np.round(255 * to_layer_peaks(delta) ** (1 / 5)).astype(np.uint8).tobytes())


def _protocols(contents: Contents) -> list[tuple[str, Any, Any]]:
    """Rows of: what, this run, the published tables."""
    frozen = {name: value for stage in contents.record["frozen"].values() for name, value in stage.items()}
    config = contents.record["config"]
    counted = "As the table gives them" if config.get("samples") and not config.get("corpus") else "This run's corpus"
    return [
        (
            "Models",
            ", ".join(one.name for one in contents.models if "rows" in one.entry),
            "Pythia 2.8B, 6.9B and 12B (deduped, v0)",
        ),
        (
            "Windows",
            ", ".join(config.get("samples") or config.get("corpus") or ["This Python installation"]),
            "The Pile",
        ),
        ("Duplicate counts", counted, "The whole Pile"),
        (
            "Training and evaluation windows a class",
            f"{frozen['train_per_class']:,} and {frozen['eval_per_class']:,}",
            "{:,} and {:,}".format(*PAPER_SIZES),
        ),
        ("Split", frozen["split"], "rows: overlapping windows can be on both sides"),
        ("Balanced on", frozen.get("match_on") or "nothing", "nothing"),
        ("Epochs", frozen["epochs"], 3),
        ("Pooling of heads", frozen["pooling"], "mean, in the released code"),
        ("Code detector", frozen["code_detector"], "fasttext"),
        ("Seeds", config.get("repeats", 1), 1),
    ]


def render(contents: Contents, picture: Callable[[str], bytes | None]) -> str:
    """`picture` gives the PNG of a figure in the gallery, or None if the run has no such figure."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("memojax.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "base64": _base64,
        "delta_bytes": _delta_bytes,
        "grouped": grouped,
        "taxonomy": parse_taxonomy,
    }
    environment.filters |= {name: getattr(findings, name) for name in ("shown", "percent", "rate", "counts")}
    environment.filters["top_heads"] = lambda heads: heads.take(ranked(heads, "matching")[:_HEADS_SHOWN]).to_pylist()
    record = contents.record
    # The report's own seconds would make it differ each time that it is written.
    made = {name: record.get(name) for name in ("format_version", "config", "frozen", "libraries", "devices")}
    made["seconds"] = {stage: taken for stage, taken in record["seconds"].items() if stage != "report"}
    return environment.get_template("page.html").render(
        contents=contents,
        signature=SIGNATURE,
        findings=list(findings.findings(contents)),
        caveats=list(findings.caveats(contents)),
        published=published.MIN_F1,
        protocols=_protocols(contents) if any(row["taxonomy"] in published.MIN_F1 for row in contents.scored) else [],
        picture=picture,
        palette=_base64(matplotlib.colormaps["magma"](np.arange(256), bytes=True).tobytes()),
        made=json.dumps(made, indent=1, ensure_ascii=False).encode(errors="replace").decode(),
    )
