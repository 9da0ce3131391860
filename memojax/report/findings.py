"""The results in sentences, for the closing summary and the top of the report."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from memojax.heads.cmr.fitting import CMR_LIKE
from memojax.heads.survey import ranked, top_count
from memojax.report.contents import Contents, ModelContents, Row, grouped
from memojax.study.probe.intervals import BY_POOLING, lead_is_real
from memojax.study.taxonomy.taxonomy import GUESS_RECALL, parse_taxonomy

_SCAN = (
    "Duplicate counts are over the scanned corpus, not the model's training data. The scan tried the likeliest windows "
    "first, so its counts are not rates of memorization."
)
_QUICKSTART = (
    "The corpus was this Python installation. The classes come from different kinds of file, so this run shows the "
    "method and proves nothing about the model."
)
_OLD_RULES = (
    "The audit of {} was made by the rules of memojax 0.2, which miss real leaks. Do not rely on it: "
    "run `memojax scan` on this folder again."
)
_FEW_GROUPS = 10


def shown(taxonomy: str) -> str:
    return ", ".join(parse_taxonomy(taxonomy).shown_classes)


def score(row: Row, name: str = "min_f1") -> str:
    low, high = row.get(f"{name}_low"), row.get(f"{name}_high")
    return f"{row[name]:.3f}" + ("" if low is None else f" ({low:.3f} to {high:.3f})")


def percent(share: float) -> str:
    """Never 0% for something, nor 100% for less than all."""
    return (
        "over 99.9%"
        if 0.999 < share < 1
        else f"{np.format_float_positional(100 * share, 3, fractional=False, trim='-')}%"
    )


def rate(one: dict[str, Any]) -> str:
    return percent(one["share"]) + (
        "" if one["low"] is None else f" (95% interval {percent(one['low'])} to {percent(one['high'])})"
    )


def counts(entry: dict[str, Any]) -> dict[str, int]:
    """What was done to a model's input."""
    rows = entry["rows"]
    found = {
        **entry["input"]["counts"],
        "labelled or checked by the model": rows["verified"],
        "of the table's labels corrected": rows["corrected"],
        "rows without a duplicate count, in no class that needs one": rows["without_duplicate_count"],
        "extracted": entry.get("extracted"),
        "chosen windows failed the check and were replaced": entry.get("replaced"),
    }
    return {what: count for what, count in found.items() if count}


def findings(contents: Contents) -> Iterator[str]:
    for rows in grouped(contents.scored, "classes").values():
        yield _leader(rows)
    if contents.scored and all(contents.scored[0].get(name) is not None for name in BY_POOLING):
        row = contents.scored[0]
        most, mean = (score(row, name) for name in BY_POOLING)
        yield f'On "{shown(row["taxonomy"])}", max pooling scores {most} and mean pooling {mean}.'
    last = {row["run"] for row in contents.by_depth}
    for model in contents.models:
        yield from (*_audit(model), *_delta(model), *_controls(model), *_ablation(model))
        yield from (*(_heads(model) if model.name in last else ()), *_in_context(model))


def caveats(contents: Contents) -> Iterator[str]:
    for first, second in itertools.combinations(contents.models, 2):
        if first.entry["weights_sha256"] == second.entry["weights_sha256"]:
            yield f"{first.name} and {second.name} have equal weights."
    if thin := sum((row.get("groups") or _FEW_GROUPS) < _FEW_GROUPS for row in contents.scored):
        yield (
            f"In {thin} of the taxonomies, a class's evaluation windows overlap so much, or are so few, that they "
            f"count as under {_FEW_GROUPS} independent ones. Their intervals are wide and rough, or missing."
        )
    asked = contents.record["config"].get("repeats", 1)
    if short := sum((row.get("repeats") or asked) < asked for row in contents.scored):
        yield f"{short} of the taxonomies could not be filled with every seed; see `repeats` in ranking.csv."
    if "scan" in contents.record["frozen"]:
        yield _SCAN
    elif contents.record["config"].get("corpus"):
        yield "Duplicate counts are over the corpus that was given."
    if any(model.entry.get("input", {}).get("kind") == "installation" for model in contents.models):
        yield _QUICKSTART


def _leader(rows: list[Row]) -> str:
    best, classes = rows[0], rows[0]["classes"]
    result = f"a minimum F1 of {score(best)}, where chance is {1 / classes:.3f}."
    if len(rows) == 1:
        return f'"{shown(best["taxonomy"])}" has {result}'
    verdict = {
        None: "That may be noise: the intervals leave out selection and training, and it takes --repeats to tell.",
        False: f"Over {best.get('repeats')} seeds, that is within noise.",
        True: f"Over {best.get('repeats')} seeds, that lead is real.",
    }[lead_is_real(best, rows[1])]
    return (
        f'Of {len(rows)} taxonomies with {classes} classes, "{shown(best["taxonomy"])}" scores highest, with {result} '
        f'It leads "{shown(rows[1]["taxonomy"])}" by {best["min_f1"] - rows[1]["min_f1"]:.3f}. {verdict}'
    )


def _delta(model: ModelContents) -> Iterator[str]:
    if model.taxonomy:
        profiles = next(iter(model.deltas.values())).mean((2, 3))
        peaks = zip(model.taxonomy.shown_classes, profiles, strict=True)
        places = [
            f"{name} at layer {layers.argmax() + 1}" if layers.any() else f"{name} nowhere" for name, layers in peaks
        ]
        text = f"Delta in {model.name} ({profiles.shape[1]} layers) peaks for {', '.join(places)}."
        if "random" in model.deltas:
            layers = ", ".join(str(layer + 1) for layer in model.deltas["random"].mean((2, 3)).argmax(1))
            text += f" From CNNs with random weights, it peaks at layers {layers}."
        yield text


def _controls(model: ModelContents) -> Iterator[str]:
    for taxonomy, rows in grouped(model.controls, "taxonomy").items():
        scores = "; ".join(f"{row['control']} {score(row)}" for row in rows)
        yield f'Minimum F1 of the controls for "{shown(taxonomy)}" in {model.name}: {scores}.'
        shuffled = next(row for row in rows if row["control"] == "shuffled labels")
        if shuffled.get("leak") is None:
            yield "Those shuffled labels were scored as memojax 0.2 did, in a way that cannot show a leak."
        elif shuffled["leak"]:
            yield (
                f"The shuffled-label control fails. Its mean recall of {score(shuffled, 'mean_recall')} is above "
                "chance, so the evaluation windows or their labels reach training, and the scores are too high."
            )


def _ablation(model: ModelContents) -> Iterator[str]:
    facts = model.entry.get("ablation", {"guess_less_recall": {}, "delta_agreement": {}})
    for taxonomy, rows in grouped(model.ablation, "taxonomy").items():
        for target, classes in grouped(rows, "target").items():
            if target == "intact" or target.startswith("layer "):
                continue
            kept = " and ".join(
                f"{row['still_memorized']:.0%} of {row['category']} (random heads: {row['still_memorized_random']:.0%})"
                for row in classes[1:]
            )
            gap = facts["guess_less_recall"].get(target) if taxonomy == GUESS_RECALL.name else None
            yield f"Without the {target} heads of {model.name}, {kept} stay memorized.{_contrast(gap)}"
        if agreement := facts["delta_agreement"].get(taxonomy):
            parts = ", ".join(
                f"{name} {one['spearman']:+.2f} (p = {one['p']:.2g})" if one else f"{name} not defined"
                for name, one in agreement.items()
            )
            yield (
                f"Rank correlation over the layers of {model.name}, between Delta and the loss without that layer's "
                f"attention: {parts}."
            )


def _contrast(gap: dict[str, Any] | None) -> str:
    if not gap or gap["low"] is None:
        return ""
    loser = "Guess" if gap["high"] < 0 else "Recall" if gap["low"] > 0 else None
    return (
        f" Against the random heads, Guess less Recall is {gap['difference']:+.2f} ({gap['low']:+.2f} to "
        f"{gap['high']:+.2f}): {f'{loser} fares worse' if loser else 'no difference is shown'}."
    )


def _heads(model: ModelContents) -> Iterator[str]:
    assert model.heads is not None
    heads, facts = model.heads.to_pylist(), model.entry["heads"]
    fitted = [head for head in heads if head["cmr_distance"] is not None]
    top = [heads[row] for row in ranked(model.heads, "matching")[: top_count(len(heads))]]
    alike = sum(head["cmr_distance"] < CMR_LIKE for head in fitted)
    sentences = [
        f"{alike} of the {len(heads)} heads of {model.name} are CMR-like (distance under {CMR_LIKE}).",
        f"The highest matching score is {top[0]['matching']:.3f}, of {top[0]['label']}.",
    ]
    if top := [head for head in top if head["cmr_distance"] is not None]:
        ours, gaussian = (np.mean([head[f"{kind}_distance"] for head in top]) for kind in ("cmr", "gaussian"))
        sentences += [f"On the top {len(top)}, CMR's mean distance is {ours:.3f} and a Gaussian's {gaussian:.3f}."]
    if len(fitted) < len(heads):
        sentences += [f"Heads with a flat lag curve, and so no fit: {len(heads) - len(fitted)}."]
    if facts["prompts"] > 1:
        sentences += [
            f"Two of the {facts['prompts']} prompts share on average {facts['cmr_top_overlap']:.0%} of their top tenth "
            f"by distance, and {facts['matching_top_overlap']:.0%} by matching score."
        ]
    yield " ".join([*sentences, f"The prompt is {facts['prompt_rule']}."])


def _in_context(model: ModelContents) -> Iterator[str]:
    if model.icl:
        intact, ablated, random = (f"{row['mean']:+.2f} (SEM {row['sem']:.2f})" for row in model.icl[:3])
        chance, facts = model.icl[2]["p_vs_cmr"], model.entry["icl"]
        test = "The last two do not differ." if chance is None else f"For the last two, the paired p is {chance:.2g}."
        yield (
            f"On {model.icl[0]['documents']:,} documents, the in-context score of {model.name} (lower is better) is "
            f"{intact} intact, {ablated} without its {facts['heads']} most CMR-like heads, and {random} without as "
            f"many random ones, over {len(model.icl) - 3} draws. {test}{_left_out(facts['counts'])}"
        )


def _left_out(what: dict[str, int]) -> str:
    return "".join(f" {count:,} {reason}." for reason, count in what.items() if count)


def _split(rates: dict[str, Any]) -> str:
    return f"{rate(rates['memorized'])}: Recall {rate(rates['Recall'])} and Guess {rate(rates['Guess'])}"


def _audit(model: ModelContents) -> Iterator[str]:
    if not (audit := model.entry.get("audit")):
        return
    rates, shape = audit["rates"], audit["shape"]
    if "rules" not in audit:
        yield _OLD_RULES.format(model.name)
    tested = f"a uniform sample of {audit['tested']:,} of the" if audit["tested"] < audit["windows"] else "all"
    yield (
        f"Of {tested} {audit['windows']:,} windows, {model.name} has memorized {rates['memorized']['count']:,}, or "
        f"{_split(rates)}. They make {audit['passages']:,} passages. {rates['near misses']['count']:,} more are near "
        f"misses, with at least {shape['near']} of {shape['suffix']} tokens right."
    )
    if "reference_model" in audit:
        changes = ", ".join(f"{rates[name]['count']:,} {name}" for name in rates if name.endswith(" memorized"))
        yield f"Against {audit['reference_model']}, windows are: {changes}."
    if heldout := audit.get("heldout"):
        leaks = {"of them have a suffix that also stands in the corpus": heldout["also_in_corpus"]}
        yield (
            f"Of {heldout['tested']:,} held-out windows it reproduces {_split(heldout['rates'])}."
            + _left_out(leaks | heldout["counts"])
        )
    untested = (
        f"Not tested: {percent(1 - audit['tokens_tested'] / audit['tokens'])} of the corpus's {audit['tokens']:,} "
        f"tokens are in no tested suffix. That includes the first {shape['prefix']} tokens of each document. "
        f"{audit['short_documents']:,} of its {audit['documents']:,} documents ({audit['short_tokens']:,} tokens) are "
        f"shorter than a window of {shape['prefix'] + shape['suffix']}, and "
    )
    untested += "the model was given their first half." if "rules" in audit else "they were not tested at all."
    yield (
        f"{untested}{_left_out(audit['counts'])} Only verbatim greedy continuations were tried, every "
        f"{shape['stride']} tokens."
    )
