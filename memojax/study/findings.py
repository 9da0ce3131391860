"""The study's results in sentences, for the closing summary and the top of the report."""

from collections.abc import Iterator

from memojax.model.architecture import layer_label
from memojax.report.section import Row, grouped, listed
from memojax.study.contents import Contents, ModelContents
from memojax.study.controls import ATTENTION, LOSS, REPETITION, SHUFFLED, SOURCE, TOKENS
from memojax.study.probe.intervals import BY_POOLING, lead_is_real
from memojax.study.taxonomy.taxonomy import parse_taxonomy

_SCAN = (
    "Copies were counted in the corpus that was searched, and not in the model's training data. The search tried "
    "the likeliest windows first, so its counts are not rates of memorization."
)
_QUICKSTART = (
    "The corpus was this Python installation. The classes come from different kinds of file, so this run shows the "
    "method and proves nothing about the model."
)
_SEEN_BY = {
    TOKENS: "the tokens alone",
    SOURCE: "the `source` column alone",
    REPETITION: "which tokens are equal",
    LOSS: "the model's loss alone",
}
_FEW_GROUPS = 10
_BEST_SHOWN = 5
_NEAR_PEAK = 0.1  # Training on another device has moved a layer's Delta by this share.


def shown(taxonomy: str) -> str:
    return ", ".join(parse_taxonomy(taxonomy).shown_classes)


def score(row: Row, name: str = "min_f1") -> str:
    low, high = row.get(f"{name}_low"), row.get(f"{name}_high")
    return f"{row[name]:.3f}" + ("" if low is None else f" ({low:.3f} to {high:.3f})")


def counts(model: ModelContents) -> dict[str, int]:
    """Returns what was done to a model's input, and how often."""
    rows = model.labelled.rows
    found = {
        **model.labelled.input.counts,
        "labelled or checked by the model": rows.verified,
        "of the table's labels corrected": rows.corrected,
        "rows without a duplicate count, in no class that needs one": rows.without_duplicate_count,
        "extracted": model.extracted.extracted,
        "chosen windows failed the check and were replaced": model.extracted.replaced,
    }
    return {what: count for what, count in found.items() if count}


def tables(contents: Contents) -> Iterator[str]:
    for model in contents.models:
        rows = model.labelled.rows
        parts = f"{rows.non_memo:,} Non-Memo, {rows.guess:,} Guess, {rows.recall:,} Recall"
        if unlabelled := rows.all - rows.non_memo - rows.guess - rows.recall:
            parts += f", {unlabelled:,} not needed and not labelled"
        details = [f"  {count:>11,} {what}" for what, count in counts(model).items()]
        yield "\n".join([f"{model.name}: {rows.all:,} windows ({parts})", *details])
    if any(model.extracted.extracted for model in contents.models):
        yield "\n".join(_ranking(contents))


def _ranking(contents: Contents) -> Iterator[str]:
    options, models = contents.options, len(contents.models)
    heading = f"{options.train_per_class:,} training and {options.eval_per_class:,} evaluation windows a class"
    heading += f", {options.split} split, seed {options.seed}"
    if not contents.ranking:
        yield heading
        return
    yield f"{heading}, {options.epochs} epochs" + (f", pooled over {models} models" if models > 1 else "")
    yield "  minimum F1: all epochs  last epoch  chance"
    for classes, rows in grouped(contents.scored, "classes").items():
        for row in rows[:_BEST_SHOWN]:
            yield f"{row['min_f1']:24.3f}{row['min_f1_last_epoch']:12.3f}{1 / classes:8.3f}  {shown(row['taxonomy'])}"
        if len(rows) > _BEST_SHOWN:
            yield f"{'':46}and {len(rows) - _BEST_SHOWN} more with {classes} classes"
    if skipped := len(contents.ranking) - len(contents.scored):
        yield f"  {skipped} of {len(contents.ranking)} taxonomies were skipped; ranking.csv gives each one's reason"


def findings(contents: Contents) -> Iterator[str]:
    for model in contents.models:
        yield from _matched_by_controls(model)
    for rows in grouped(contents.scored, "classes").values():
        yield _leader(rows)
    if contents.scored and all(contents.scored[0].get(name) is not None for name in BY_POOLING):
        row = contents.scored[0]
        most, mean = (score(row, name) for name in BY_POOLING)
        yield (
            f'On "{shown(row["taxonomy"])}", the CNNs that see the maximum over a layer\'s heads score {most}, and '
            f"those that see the mean score {mean}."
        )
    for model in contents.models:
        yield from (*_delta(model), *_controls(model))
    if contents.options.repeats > 1 and any(model.controls for model in contents.models):
        yield "The controls, and the scores of attention that they are compared with, are those of the first seed."


def caveats(contents: Contents) -> Iterator[str]:
    if thin := sum((row.get("groups") or _FEW_GROUPS) < _FEW_GROUPS for row in contents.scored):
        yield (
            f"In {thin} of the taxonomies, a class's evaluation windows overlap so much, or are so few, that they "
            f"count as under {_FEW_GROUPS} independent ones. Their intervals are wide and rough, or missing."
        )
    asked = contents.options.repeats
    if short := sum((row.get("repeats") or asked) < asked for row in contents.scored):
        yield f"{short} of the taxonomies could not be filled with every seed; see `repeats` in ranking.csv."
    if contents.searched:
        yield _SCAN
    elif contents.options.corpus:
        yield "Copies were counted in the corpus that was given."
    if any(model.labelled.input.kind == "installation" for model in contents.models):
        yield _QUICKSTART


def _leader(rows: list[Row]) -> str:
    best, classes = rows[0], rows[0]["classes"]
    result = f"a minimum F1 of {score(best)}, where chance is {1 / classes:.3f}."
    if len(rows) == 1:
        return f'On "{shown(best["taxonomy"])}", the CNNs reach {result}'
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
            f"for {name} " + (f"in {layer_label(layers.argmax())}" if layers.any() else "nowhere")
            for name, layers in peaks
        ]
        text = f"The layers of {model.name} are L0 to {layer_label(model.layers - 1)}. Delta peaks {listed(places)}."
        for name, layers in zip(model.taxonomy.shown_classes, profiles, strict=True):
            if len(near := (layers > (1 - _NEAR_PEAK) * layers.max()).nonzero()[0]) > 1:
                labels = listed(list(map(layer_label, near)))
                text += f" For {name}, {labels} lie within {_NEAR_PEAK:.0%} of the peak, so any of them may be it."
        if "random" in model.deltas:
            layers = listed(list(map(layer_label, model.deltas["random"].mean((2, 3)).argmax(1))))
            text += f" From CNNs that were never trained, it peaks in {layers}."
        yield text


def _matched_by_controls(model: ModelContents) -> Iterator[str]:
    """A control does as well as attention if it beats chance and reaches the interval of attention's better score."""

    def best(row: Row, end: str = "") -> float:
        return max(row.get(name + end) or row[name] for name in ("min_f1", "min_f1_last_epoch"))

    for taxonomy, rows in grouped(model.controls, "taxonomy").items():
        by_name = {row["control"]: row for row in rows}
        attention, chance = by_name[ATTENTION], 1 / len(parse_taxonomy(taxonomy).classes)
        scores = {name: best(by_name[name]) for name in _SEEN_BY if name in by_name}
        as_good = [name for name, one in scores.items() if one >= best(attention, "_low") and one > chance]
        if each := listed([f"{scores[name]:.3f} from {_SEEN_BY[name]}" for name in as_good]):
            yield (
                f'In {model.name}, the classes of "{shown(taxonomy)}" can be told apart as well without attention. '
                f"The minimum F1 is {each}, against {best(attention):.3f} from attention. So attention's score is no "
                "evidence that the classes are different mechanisms."
            )


def _controls(model: ModelContents) -> Iterator[str]:
    for taxonomy, rows in grouped(model.controls, "taxonomy").items():
        scores = "; ".join(f"{row['control']} {score(row)}" for row in rows)
        yield f'For "{shown(taxonomy)}" in {model.name}, attention and its controls score as follows: {scores}.'
        if not (shuffled := next((row for row in rows if row["control"] == SHUFFLED), None)):
            continue
        if shuffled.get("leak") is None:
            yield "Those shuffled labels were scored as memojax 0.2 did, in a way that cannot show a leak."
        elif shuffled["leak"]:
            yield (
                f"The shuffled-label control fails. Its mean recall of {score(shuffled, 'mean_recall')} is above "
                "chance, so the evaluation windows or their labels reach training, and the scores are too high."
            )
