"""The knock-outs' results in sentences. A target has a row for each class, and the first class is not memorized."""

from collections.abc import Iterator

from memojax.ablation.knockouts import Contrast
from memojax.ablation.records import INTACT, Ablated
from memojax.model.architecture import layer_label
from memojax.report.section import Row, grouped, listed

_NAMED = 3
_KINDS = {"layer": "the attention of one layer", "MLP": "the MLP of one layer", "head": "one head"}
_PARTS = {"layer": "attention", "MLP": "MLP"}


def shown(target: str) -> str:
    """ablation.csv counts layers from 1, and all that is shown counts them from 0, as heads' labels do."""
    kind, _, rest = target.partition(" ")
    if kind in _PARTS:
        return f"{layer_label(int(rest) - 1)} {_PARTS[kind]}"
    return rest if kind == "head" else target


def findings(model: str, rows: list[Row], facts: Ablated) -> Iterator[str]:
    targets, taxonomy = grouped(rows, "target"), rows[0]["taxonomy"]
    intact = targets.pop(INTACT)
    by_kind = {kind: [own for name, own in targets.items() if name.startswith(f"{kind} ")] for kind in _KINDS}
    yield from (_most_harmful(model, kind, alike, intact) for kind, alike in by_kind.items() if alike)
    peaks = facts.delta_peaks.get(taxonomy) or [None] * len(intact)
    for index in range(1, len(intact)):
        if layers := [[own[index] for own in by_kind[kind]] for kind in _PARTS if by_kind[kind]]:
            yield _layer_that_matters(model, intact[index], layers, peaks[index])
    for target, own in targets.items():
        if target.partition(" ")[0] not in _KINDS:
            paired = [row["category"] for row in own[1:]] == ["Guess", "Recall"]
            gap = _contrast(facts.guess_less_recall.get(target) if paired else None)
            yield " ".join([_naming(model, own[0]), *map(_verdict, own[1:]), *gap])
    if agreement := facts.delta_agreement.get(taxonomy):
        each = [
            (f"{one.spearman:+.2f} (p = {one.p:.2g})" if one else "not defined") + f" for {name}"
            for name, one in agreement.items()
        ]
        yield (
            "If Delta showed which layers the model needs, it would be high where a knock-out does most harm. Over the "
            f"layers of {model}, the rank correlation between the two is {listed(each)}."
        )


def _most_harmful(model: str, kind: str, targets: list[list[Row]], intact: list[Row]) -> str:
    def kept(rows: list[Row]) -> int:
        return round(sum(row["still_memorized"] * row["windows"] for row in rows[1:]))

    def cost(rows: list[Row]) -> float:
        return rows[0]["suffix_loss"] - intact[0]["suffix_loss"]

    worst = sorted(targets, key=lambda rows: (kept(rows), cost(rows)))[:_NAMED]
    each = [f"{rows[0]['name']} removes {kept(intact) - kept(rows)} at a cost of {cost(rows):+.2f}" for rows in worst]
    return (
        f"We knocked out {_KINDS[kind]} of {model} at a time. Of {kept(intact)} memorized texts, {listed(each)}. The "
        f"cost is the change in the loss on other text, which is {intact[0]['suffix_loss']:.2f} nats a token with the "
        "whole model."
    )


def _layer_that_matters(model: str, intact: Row, layers: list[list[Row]], peak: int | None) -> str:
    """`layers` has one class's row for each layer, for attention or the MLP or both. `peak` counts from 1."""
    worst = [max(rows, key=lambda row: row["suffix_loss"]) for rows in layers]
    name = intact["category"]
    text = f"In {model}, {name} needs {listed([row['name'] for row in worst])} most."
    for row in worst:
        text += (
            f" Without {row['name']}, {row['still_memorized']:.0%} of {name} stays memorized, and its loss goes from "
            f"{intact['suffix_loss']:.2f} to {row['suffix_loss']:.2f} nats a token."
        )
    if not peak:
        return text
    if any(row["target"].endswith(f" {peak}") for row in worst):
        return f"{text} Delta also peaks in {layer_label(peak - 1)}."
    return f"{text} That is not where Delta peaks, which is {layer_label(peak - 1)}."


def _naming(model: str, row: Row) -> str:
    heads = listed(row["heads_knocked_out"].split())
    if row["target"] == row["heads_knocked_out"]:
        return f"We knocked out {heads} in {model}."
    kind = "CMR-like" if row["target"].startswith("cmr") else "induction"
    return f"We knocked out the {kind} heads of {model}: {heads}."


def _verdict(row: Row) -> str:
    """A difference counts only if its interval leaves out zero and no random draw goes as far as the target."""
    name, kept = row["category"], row["still_memorized"]
    low, high = row.get("still_memorized_excess_low"), row.get("still_memorized_excess_high")
    if high is not None and high < 0 and kept < row["still_memorized_random_min"]:
        verdict = f"{name} needs them more than it needs other heads"
    elif low is not None and low > 0 and kept > row["still_memorized_random_max"]:
        verdict = f"{name} needs them less than it needs other heads"
    else:
        verdict = f"{name} is not shown to need them more than other heads"
    return (
        f"{verdict}: without them {kept:.0%} of it stays memorized, against {row['still_memorized_random']:.0%} "
        "without as many random ones."
    )


def _contrast(gap: Contrast | None) -> Iterator[str]:
    if gap and gap.low is not None and gap.high is not None:
        loser = "Guess" if gap.high < 0 else "Recall" if gap.low > 0 else None
        if not loser:
            yield "Neither class is shown to suffer more than the other."
            return
        low, high = sorted(round(100 * abs(end)) for end in (gap.low, gap.high))
        yield (
            f"Measured against the random heads, {loser} loses {100 * abs(gap.difference):.0f} percentage points more "
            f"than the other class (95% interval {low} to {high})."
        )
