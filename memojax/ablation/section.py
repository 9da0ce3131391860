"""The knock-outs' part of the report."""

from collections.abc import Iterator
from typing import NamedTuple

from memojax.ablation.knockouts import Contrast
from memojax.ablation.records import ABLATE, INTACT, Ablated, outcome_folders, table_path
from memojax.report.section import Drawing, Row, Section, grouped
from memojax.runs import sheets
from memojax.runs.folder import RunFolder

_NAMED = 3
_KINDS = {"layer": "the attention of one layer", "MLP": "the MLP of one layer", "head": "one head"}


class _Part(NamedTuple):
    """One model's knock-outs under one set of cases."""

    model: str
    figure: str
    classes: list[str]
    rows: list[Row]
    facts: Ablated


def section(folder: RunFolder) -> Section | None:
    parts = []
    for model in folder.models:
        tabulated = grouped(sheets.read_rows(table_path(model)), "taxonomy")
        for one in outcome_folders(model):
            if rows := tabulated.get(str(sheets.read_arrays(one / f"{INTACT}.npz")["taxonomy"])):
                classes, facts = list(grouped(rows, "category")), ABLATE.of(model) or Ablated()
                parts.append(_Part(model.name, f"{model.name}/{one.name}_ablation", classes, rows, facts))

    def drawings() -> dict[str, Drawing]:
        from memojax.ablation import figures

        return {part.figure: Drawing(figures.knockouts, part.rows, part.model) for part in parts}

    findings = [text for part in parts for text in _findings(part)]
    return (
        Section("ablation/section.html", {"ablated": parts}, {"ablation": "Knock-outs"}, drawings, findings)
        if parts
        else None
    )


def _findings(part: _Part) -> Iterator[str]:
    targets = grouped(part.rows, "target")
    by_kind = {kind: {name: rows for name, rows in targets.items() if name.startswith(f"{kind} ")} for kind in _KINDS}
    yield from (_most_harmful(part.model, kind, alike, targets[INTACT]) for kind, alike in by_kind.items() if alike)
    if layers := {
        name: list(by_kind[kind].values()) for name, kind in (("attention", "layer"), ("MLP", "MLP")) if by_kind[kind]
    }:
        yield from (_layer_that_matters(part, index, layers) for index in range(1, len(part.classes)))
    for target, classes in targets.items():
        if target != INTACT and target.partition(" ")[0] not in _KINDS:
            kept = " and ".join(
                f"{row['still_memorized']:.0%} of {row['category']} (random heads: {row['still_memorized_random']:.0%})"
                for row in classes[1:]
            )
            gap = part.facts.guess_less_recall.get(target) if part.classes[1:] == ["Guess", "Recall"] else None
            yield f"Without the {target} heads of {part.model}, {kept} stay memorized.{_contrast(gap)}"
    if agreement := part.facts.delta_agreement.get(part.rows[0]["taxonomy"]):
        each = ", ".join(
            f"{name} {one.spearman:+.2f} (p = {one.p:.2g})" if one else f"{name} not defined"
            for name, one in agreement.items()
        )
        yield (
            f"Over the layers of {part.model}, the rank correlation between Delta and the loss without that layer's "
            f"attention is: {each}."
        )


def _most_harmful(model: str, kind: str, targets: dict[str, list[Row]], intact: list[Row]) -> str:
    """The first class of each target is the text that is not memorized, and the others are the hits."""

    def kept(rows: list[Row]) -> int:
        return round(sum(row["still_memorized"] * row["windows"] for row in rows[1:]))

    def cost(rows: list[Row]) -> float:
        return rows[0]["suffix_loss"] - intact[0]["suffix_loss"]

    worst = sorted(targets.items(), key=lambda item: (kept(item[1]), cost(item[1])))[:_NAMED]
    each = "; ".join(
        f"{name} removes {kept(intact) - kept(rows)} at a cost of {cost(rows):+.2f}" for name, rows in worst
    )
    return (
        f"Of {kept(intact)} memorized texts in {model}, most are removed by knocking out {_KINDS[kind]} as follows: "
        f"{each}. The cost is the change in loss on other text, from {intact[0]['suffix_loss']:.2f} nats a token."
    )


def _layer_that_matters(part: _Part, index: int, layers: dict[str, list[list[Row]]]) -> str:
    """`layers` has, for attention or the MLP, each layer's rows. `index` is the place of a class among them."""
    intact, found = part.rows[index]["suffix_loss"], {}
    for name, rows in layers.items():
        losses = [one[index]["suffix_loss"] for one in rows]
        found[name] = losses.index(max(losses)) + 1, max(losses)
    each = ", and ".join(f"the {name} of layer {layer} (to {loss:.2f})" for name, (layer, loss) in found.items())
    text = (
        f"The loss on {part.classes[index]} in {part.model} is {intact:.2f} nats a token. It rises most without {each}."
    )
    peaks = part.facts.delta_peaks.get(part.rows[0]["taxonomy"])
    if not peaks or not (peak := peaks[index]):
        return text
    if same := " and ".join(f"the {name}" for name, (layer, _) in found.items() if layer == peak):
        return f"{text} Delta peaks in layer {peak}, which is also where losing {same} matters most."
    return f"{text} That is not where Delta peaks, which is layer {peak}."


def _contrast(gap: Contrast | None) -> str:
    if not gap or gap.low is None or gap.high is None:
        return ""
    loser = "Guess" if gap.high < 0 else "Recall" if gap.low > 0 else None
    verdict = f"{loser} suffers more" if loser else "Neither class is shown to suffer more"
    interval = f"{gap.difference:+.2f} ({gap.low:+.2f} to {gap.high:+.2f})"
    return f" {verdict}: against the random heads, the share that Guess keeps less Recall's is {interval}."
