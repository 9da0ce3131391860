"""The closing summary, in plain text."""

import itertools
import textwrap
from pathlib import Path
from typing import Any

from memojax.data.table import CATEGORIES
from memojax.report import findings
from memojax.report.contents import Contents, Row
from memojax.study.taxonomy.taxonomy import parse_taxonomy

_BEST_SHOWN = 5


def describe(path: Path, contents: Contents) -> str:
    record = contents.record
    tabled = [
        one for one in contents.models if "rows" in one.entry and ("audit" not in one.entry or "extracted" in one.entry)
    ]
    seconds = ", ".join(f"{stage} {taken:,.0f} s" for stage, taken in record["seconds"].items())
    paragraphs = [
        *(_model(one.name, one.entry) for one in tabled),
        _ranking(contents.ranking, record["frozen"], len(tabled)),
        *(
            textwrap.fill(text, 100, break_on_hyphens=False)
            for text in (*findings.findings(contents), *findings.caveats(contents))
        ),
        f"Results are in {path}"
        + (f" ({seconds})" if seconds else "")
        + ("; open report.html" if "report" in record["seconds"] else ""),
    ]
    return "\n\n".join(filter(None, paragraphs))


def classified(row: Row) -> str:
    """One window of `memojax classify`. Its text is quoted and escaped, so that it is one line and stays text."""
    shares = ", ".join(f"{name} {share:.2f}" for name, share in row["probabilities"].items())
    place = f"{row['model']} {row['sequence_id']!r} token {row['token_offset']} character {row['offset']}"
    verdict = f"memorized ({row['category']})" if row["memorized"] else "not memorized (Non-Memo)"
    return "\t".join(filter(None, [place, verdict, f"CNNs: {shares}", repr(row["suffix"][:60]), row["picture"]]))


def _model(name: str, entry: dict[str, Any]) -> str:
    rows = entry["rows"]
    parts = [f"{rows[category]:,} {category}" for category in CATEGORIES]
    if unlabelled := rows["all"] - sum(rows[category] for category in CATEGORIES):
        parts.append(f"{unlabelled:,} not needed and not labelled")
    details = [f"  {count:>11,} {what}" for what, count in findings.counts(entry).items()]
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
