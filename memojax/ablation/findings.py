"""Puts the knock-outs' results into sentences.

A target is what was knocked out. It has a row of ablation.csv for each class, and the first class is not memorized.
"""

from collections.abc import Iterator

from memojax.ablation.knockouts import Contrast
from memojax.ablation.records import INTACT, Ablated
from memojax.model.architecture import layer_label
from memojax.report.section import Row, grouped, listed

_MOST_NAMED = 3
# A sweep knocks out one part after another. Its targets' names start with one of these words.
_SWEEPS = {
    "restored": "We put back the weights of {reference} in one block of {model} at a time, which is a layer's "
    "attention or its MLP.",
    "layer": "We zeroed the attention of one layer of {model} at a time.",
    "MLP": "We zeroed the MLP of one layer of {model} at a time.",
    "head": "We zeroed {count} heads of {model} one at a time, which are those of the layers whose attention matters "
    "most.",
}
_LAYER_PARTS = {
    "layer": "attention",
    "MLP": "MLP",
    "restored layer": "attention restored",
    "restored MLP": "MLP restored",
}


def shown(target: str) -> str:
    """Returns a target's name in the report, which counts layers from 0 where ablation.csv counts them from 1."""
    kind, _, number = target.rpartition(" ")
    if kind in _LAYER_PARTS:
        return f"{layer_label(int(number) - 1)} {_LAYER_PARTS[kind]}"
    return target.removeprefix("head ")


def findings(model: str, rows: list[Row], facts: Ablated) -> Iterator[str]:
    """Yields a paragraph for each sweep and each set of heads, and then one on Delta."""
    taxonomy = rows[0]["taxonomy"]
    targets = grouped(rows, "target")
    intact = targets.pop(INTACT)
    for kind, opening in _SWEEPS.items():
        sweep = [targets.pop(name) for name in list(targets) if name.startswith(f"{kind} ")]
        if sweep:
            what = opening.format(model=model, count=len(sweep), reference=sweep[0][0].get("reference_model"))
            _, *by_class = zip(intact, *sweep, strict=True)
            yield " ".join([what, _most_harmful(sweep, intact), *(_worst_loss(*one) for one in by_class)])
    for name, (other_text, *memorized) in targets.items():
        text = " ".join([_naming(model, other_text), *map(_verdict, memorized)])
        if [row["category"] for row in memorized] == ["Guess", "Recall"]:
            text += _which_suffers_more(facts.guess_less_recall.get(name))
        yield text
    correlations = [
        f"{one.spearman:+.2f} (p = {one.p:.2g}) for {name}" if one else f"not defined for {name}"
        for name, one in facts.delta_agreement.get(taxonomy, {}).items()
    ]
    if correlations:
        yield (
            "If Delta showed which layers the model needs, it would be high where a knock-out does most harm. Over the "
            f"layers of {model}, the rank correlation between the two is {listed(correlations)}."
        )


def _most_harmful(sweep: list[list[Row]], intact: list[Row]) -> str:
    """Names the targets of a sweep that remove most memorized texts, and what each costs on other text."""

    def removed(target: list[Row]) -> list[int]:
        pairs = zip(intact[1:], target[1:], strict=True)
        return [round((before["still_memorized"] - row["still_memorized"]) * row["windows"]) for before, row in pairs]

    def cost(target: list[Row]) -> float:
        return target[0]["suffix_loss"] - intact[0]["suffix_loss"]

    sample = listed([f"{row['windows']} {row['category']}" for row in intact[1:]])
    harmful = [target for target in sweep if sum(removed(target)) > 0]
    if not harmful:
        return f"None of them removes any of a sample of {sample} texts."
    each = [
        f"{one[0]['name']} removes {listed(list(map(str, removed(one))))} at a cost of {cost(one):+.2f}"
        for one in sorted(harmful, key=lambda target: (-sum(removed(target)), cost(target)))[:_MOST_NAMED]
    ]
    return (
        f"Of a sample of {sample} texts, {'; '.join(each)}. The cost is the change in the loss on text that is not "
        f"memorized, which is {intact[0]['suffix_loss']:.2f} nats a token in the intact model."
    )


def _worst_loss(intact: Row, *rows: Row) -> str:
    """Names the target of a sweep that raises one class's loss most, and counts those that leave no more of it."""
    worst = max(rows, key=lambda row: row["suffix_loss"])
    as_bad = sum(row["still_memorized"] <= worst["still_memorized"] for row in rows) - 1
    return (
        f"For {intact['category']}, {worst['name']} raises the loss most, from {intact['suffix_loss']:.2f} to "
        f"{worst['suffix_loss']:.2f}, and leaves {worst['still_memorized']:.0%} memorized"
    ) + (f", but {as_bad} of the other {len(rows) - 1} leave no more." if as_bad else ".")


def _naming(model: str, row: Row) -> str:
    """Says which heads a target is, and by which score they were chosen if the user did not list them."""
    heads = listed(row["heads_knocked_out"].split())
    if row["target"] == row["heads_knocked_out"]:
        return f"We knocked out {heads} in {model}."
    kind = "CMR-like" if row["target"].startswith("cmr") else "induction"
    return f"We knocked out the {kind} heads of {model}: {heads}."


def _verdict(row: Row) -> str:
    """Says whether a class needs the target's heads more than random ones.

    A difference counts only if its interval leaves out zero and no random draw goes as far as the target.
    """
    kept = row["still_memorized"]
    low, high = (row.get(f"still_memorized_excess_{end}") or 0 for end in ("low", "high"))
    if high < 0 and kept < row["still_memorized_random_min"]:
        verdict = "needs them more than it needs other heads"
    elif low > 0 and kept > row["still_memorized_random_max"]:
        verdict = "needs them less than it needs other heads"
    else:
        verdict = "is not shown to need them more than other heads"
    return (
        f"{row['category']} {verdict}: without them {kept:.0%} of it stays memorized, against "
        f"{row['still_memorized_random']:.0%} without as many random ones."
    )


def _which_suffers_more(gap: Contrast | None) -> str:
    """Compares Guess with Recall, if their contrast has an interval."""
    if not gap or gap.low is None or gap.high is None:
        return ""
    if gap.low <= 0 <= gap.high:
        return " Neither class is shown to suffer more than the other."
    loser = "Guess" if gap.high < 0 else "Recall"
    low, high = sorted(round(100 * abs(end)) for end in (gap.low, gap.high))
    return (
        f" Measured against the random heads, {loser} loses {100 * abs(gap.difference):.0f} percentage points more "
        f"than the other class (95% interval {low} to {high})."
    )
