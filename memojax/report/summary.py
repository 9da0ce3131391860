"""The closing summary, in plain text."""

import itertools
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from memojax.samples.table import CATEGORIES
from memojax.taxonomy.taxonomy import parse_taxonomy

_BEST_SHOWN = 5
_SCAN = (
    "Duplicate counts are over the scanned corpus, not the model's training data. The scan tried the likeliest windows "
    "first, so its counts are not rates of memorization."
)
_QUICKSTART = (
    "The corpus was this Python installation. The classes come from different kinds of file, so this run shows the "
    "method and proves nothing about the model."
)


def describe(
    path: Path,
    record: dict[str, Any],
    models: dict[str, dict[str, Any]],
    ranking: list[dict[str, Any]],
    profiles: dict[str, np.ndarray],
) -> str:
    """`profiles` has mean Delta [class, layer] for the models that are localized."""
    kinds = {entry["input"]["kind"] for entry in models.values()}
    caveats = [
        f"{first} and {second} have equal weights."
        for first, second in itertools.combinations(models, 2)
        if models[first]["weights_sha256"] == models[second]["weights_sha256"]
    ]
    if kinds - {"table"}:
        caveats.append(_SCAN)
    elif record["config"].get("corpus"):
        caveats.append("Duplicate counts are over the corpus that was given.")
    if "installation" in kinds:
        caveats.append(_QUICKSTART)
    seconds = ", ".join(f"{stage} {taken:,.0f} s" for stage, taken in record["seconds"].items())
    paragraphs = [
        *(_model(name, entry) for name, entry in models.items()),
        _ranking(ranking, record["frozen"], len(models)),
        *(_profile(name, models[name]["localized"], profile) for name, profile in profiles.items()),
        *(textwrap.fill(caveat, 100) for caveat in caveats),
        f"Results are in {path}" + (f" ({seconds})" if seconds else ""),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _model(name: str, entry: dict[str, Any]) -> str:
    rows = entry["rows"]
    parts = [f"{rows[category]:,} {category}" for category in CATEGORIES]
    if unlabelled := rows["all"] - sum(rows[category] for category in CATEGORIES):
        parts.append(f"{unlabelled:,} not needed and not labelled")
    counts = {
        **entry["input"]["counts"],
        "labelled or checked by the model": rows["verified"],
        "of the table's labels corrected": rows["corrected"],
        "rows without a duplicate count, in no class that needs one": rows["without_duplicate_count"] % rows["all"],
        "extracted": entry.get("extracted"),
        "chosen windows failed the check and were replaced": entry.get("replaced"),
    }
    details = [f"  {count:>11,} {what}" for what, count in counts.items() if count]
    return "\n".join([f"{name}: {rows['all']:,} windows ({', '.join(parts)})", *details])


def _ranking(ranking: list[dict[str, Any]], frozen: dict[str, Any], models: int) -> str:
    if "extract" not in frozen:
        return ""
    sizes = frozen["extract"]
    heading = f"{sizes['train_per_class']:,} training and {sizes['eval_per_class']:,} evaluation windows a class"
    heading += f", {sizes['split']} split, seed {sizes['seed']}"
    if not ranking:
        return heading
    lines = [
        f"{heading}, {frozen['train']['epochs']} epochs" + (f", pooled over {models} models" if models > 1 else "")
    ]
    lines.append("  minimum F1: all epochs  last epoch  chance")
    for classes, alike in itertools.groupby((row for row in ranking if not row["skipped"]), lambda row: row["classes"]):
        rows = list(alike)
        for row in rows[:_BEST_SHOWN]:
            shown = ", ".join(parse_taxonomy(row["taxonomy"]).shown_classes)
            lines.append(f"{row['min_f1']:24.3f}{row['min_f1_last_epoch']:12.3f}{1 / classes:8.3f}  {shown}")
        if len(rows) > _BEST_SHOWN:
            lines.append(f"{'':46}and {len(rows) - _BEST_SHOWN} more with {classes} classes")
    if skipped := [row for row in ranking if row["skipped"]]:
        lines.append(f"  {len(skipped)} of {len(ranking)} taxonomies were skipped; ranking.csv gives each one's reason")
    return "\n".join(lines)


def _profile(name: str, taxonomy: str, profile: np.ndarray) -> str:
    peaks = zip(parse_taxonomy(taxonomy).shown_classes, profile, strict=True)
    places = [
        f"{shown} at layer {layers.argmax() + 1}" if layers.any() else f"{shown} nowhere" for shown, layers in peaks
    ]
    return f"Delta in {name} ({profile.shape[1]} layers) peaks for {', '.join(places)}"
