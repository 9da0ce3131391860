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
_SWEEPS = {"layer": "the attention of one layer", "MLP": "the MLP of one layer", "head": "one head"}
_LAYER_PARTS = {"layer": "attention", "MLP": "MLP"}


def shown(target: str) -> str:
    """Returns a target's name in the report, which counts layers from 0 where ablation.csv counts them from 1."""
    kind, _, number = target.partition(" ")
    if kind in _LAYER_PARTS:
        return f"{layer_label(int(number) - 1)} {_LAYER_PARTS[kind]}"
    return target.removeprefix("head ")


def findings(model: str, rows: list[Row], facts: Ablated) -> Iterator[str]:
    """Yields a paragraph for each sweep, each memorized class and each set of heads, and then one on Delta."""
    taxonomy = rows[0]["taxonomy"]
    targets = grouped(rows, "target")
    intact = targets.pop(INTACT)
    layer_sweeps = []
    for kind, part in _SWEEPS.items():
        sweep = [targets.pop(name) for name in list(targets) if name.startswith(f"{kind} ")]
        if sweep:
            yield f"We knocked out {part} of {model} at a time. {_most_harmful(sweep, intact)}"
            if kind in _LAYER_PARTS:
                layer_sweeps.append(sweep)
    peaks = dict(enumerate(facts.delta_peaks.get(taxonomy, ())))
    for index in range(1, len(intact)):
        worst = [max((target[index] for target in sweep), key=lambda row: row["suffix_loss"]) for sweep in layer_sweeps]
        if worst:
            yield _layers_that_matter(model, intact[index], worst, peaks.get(index))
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

    def kept(target: list[Row]) -> int:
        return round(sum(row["still_memorized"] * row["windows"] for row in target[1:]))

    def cost(target: list[Row]) -> float:
        return target[0]["suffix_loss"] - intact[0]["suffix_loss"]

    worst = sorted(sweep, key=lambda target: (kept(target), cost(target)))[:_MOST_NAMED]
    each = [f"{one[0]['name']} removes {kept(intact) - kept(one)} at a cost of {cost(one):+.2f}" for one in worst]
    return (
        f"Of {kept(intact)} memorized texts, {listed(each)}. The cost is the change in the loss on other text, which "
        f"is {intact[0]['suffix_loss']:.2f} nats a token with the whole model."
    )


def _layers_that_matter(model: str, intact: Row, worst: list[Row], peak: int | None) -> str:
    """Says what one class loses to the `worst` knock-out of attention and of an MLP, and whether Delta peaks there.

    `peak` is the layer of the class's highest Delta, counted from 1.
    """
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
