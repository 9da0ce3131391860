"""The study's results in sentences, for the closing summary and the top of the report."""

from collections.abc import Iterator

from memojax.model.architecture import layer_label
from memojax.report.section import Row, grouped, listed
from memojax.study.contents import Contents, ModelContents
from memojax.study.controls import ATTENTION, LOSS, PROBE, REPETITION, SHUFFLED, SOURCE, TOGETHER, TOKENS
from memojax.study.probe.intervals import BY_POOLING, PROBE_SCORE, lead_is_real
from memojax.study.taxonomy.taxonomy import parse_taxonomy

# What each control classifies from.
_SEEN_BY = {
    TOKENS: "the tokens alone",
    SOURCE: "the `source` column alone",
    REPETITION: "which tokens are equal",
    LOSS: "the model's loss alone",
}
_EPOCHS = {"min_f1": "over all epochs", "min_f1_last_epoch": "in the last epoch"}
_FEW_GROUPS = 10
_BEST_SHOWN = 5
_NEAR_PEAK = 0.1  # Training on another device has moved a layer's Delta by this share.


def shown(taxonomy: str) -> str:
    """Returns a taxonomy's name as the report shows it."""
    return ", ".join(parse_taxonomy(taxonomy).shown_classes)


def _score(row: Row, name: str = "min_f1") -> str:
    """Formats one of a row's scores, with its interval if it has one."""
    low, high = row.get(f"{name}_low"), row.get(f"{name}_high")
    return f"{row[name]:.3f}" if low is None else f"{row[name]:.3f} ({low:.3f} to {high:.3f})"


def _better(row: Row) -> str:
    """Returns the column of the CNNs' better score, which is that over all epochs or that of the last."""
    return max(_EPOCHS, key=row.__getitem__)


def counts(model: ModelContents) -> dict[str, int]:
    """Returns what was done to a model's input, and how often."""
    rows = model.labelled.rows
    found = model.labelled.input.counts | {
        "labelled or checked by the model": rows.verified,
        "of the table's labels corrected": rows.corrected,
        "rows without a duplicate count, in no class that needs one": rows.without_duplicate_count,
        "extracted": model.extracted.extracted,
        "chosen windows failed the check and were replaced": model.extracted.replaced,
    }
    return {what: count for what, count in found.items() if count}


def tables(contents: Contents) -> Iterator[str]:
    """Yields the tables of plain text that open the summary: each model's counts of windows, and the ranking."""
    for model in contents.models:
        rows = model.labelled.rows
        parts = f"{rows.non_memo:,} Non-Memo, {rows.guess:,} Guess, {rows.recall:,} Recall"
        unlabelled = rows.all - rows.non_memo - rows.guess - rows.recall
        if unlabelled:
            parts += f", {unlabelled:,} not needed and not labelled"
        details = "".join(f"\n  {count:>11,} {what}" for what, count in counts(model).items())
        yield f"{model.name}: {rows.all:,} windows ({parts}){details}"
    if any(model.extracted.extracted for model in contents.models):
        yield _ranking(contents)


def _ranking(contents: Contents) -> str:
    """Returns the study's settings, and a line for each of the best taxonomies with each number of classes."""
    options = contents.options
    text = (
        f"{options.train_per_class:,} training and {options.eval_per_class:,} evaluation windows a class, "
        f"{options.split} split, seed {options.seed}"
    )
    if not contents.ranking:
        return text
    text += f", {options.epochs} epochs"
    if len(contents.models) > 1:
        text += f", pooled over {len(contents.models)} models"
    text += "\n  minimum F1: all epochs  last epoch   probe  chance"
    for classes, rows in grouped(contents.scored, "classes").items():
        for row in rows[:_BEST_SHOWN]:
            name = shown(row["taxonomy"])
            probe = f"{row[PROBE_SCORE]:.3f}" if PROBE_SCORE in row else ""
            text += f"\n{row['min_f1']:24.3f}{row['min_f1_last_epoch']:12.3f}{probe:>8}{1 / classes:8.3f}  {name}"
        if len(rows) > _BEST_SHOWN:
            text += f"\n{'':54}and {len(rows) - _BEST_SHOWN} more with {classes} classes"
    skipped = len(contents.ranking) - len(contents.scored)
    if skipped:
        text += f"\n  {skipped} of {len(contents.ranking)} taxonomies were skipped; ranking.csv gives each one's reason"
    return text


def findings(contents: Contents) -> Iterator[str]:
    """Yields the findings. First comes any control that does as well as attention, since it undoes the rest."""
    for model in contents.models:
        yield from _matched_by_controls(model)
        yield from _gains(model)
    yield from map(_best_taxonomy, grouped(contents.scored, "classes").values())
    yield from _disagreements([row for row in contents.scored if PROBE_SCORE in row])
    best = contents.scored[0] if contents.scored else {}
    if None not in map(best.get, BY_POOLING):
        of_maximum, of_mean = (_score(best, name) for name in BY_POOLING)
        yield (
            f'On "{shown(best["taxonomy"])}", the CNNs that see the maximum over a layer\'s heads score {of_maximum}, '
            f"and those that see the mean score {of_mean}, over all epochs."
        )
    for model in contents.models:
        yield from _delta(model)
        yield from _controls(model)
    if contents.options.repeats > 1 and any(not row.get("repeats") for one in contents.models for row in one.controls):
        yield "memojax 0.3 ran controls with the first seed alone, and compared them with that seed's CNNs."


def caveats(contents: Contents) -> Iterator[str]:
    """Yields what the reader should know before trusting the findings."""

    def count_under(column: str, least: int) -> int:
        return sum((row.get(column) or least) < least for row in contents.scored)

    with_few_groups = count_under("groups", _FEW_GROUPS)
    if with_few_groups:
        yield (
            f"In {with_few_groups} of the taxonomies, a class's evaluation windows overlap so much, or are so few, "
            f"that they count as under {_FEW_GROUPS} independent ones. Their intervals are wide and rough."
        )
    with_few_seeds = count_under("repeats", contents.options.repeats)
    if with_few_seeds:
        yield f"{with_few_seeds} of the taxonomies could not be filled with every seed; see `repeats` in ranking.csv."
    if contents.searched:
        yield (
            "Duplicates were counted in the corpus that was searched, and not in the model's training data. The search "
            "tried the likeliest windows first, so its counts are not rates of memorization."
        )
    elif contents.options.corpus and any(model.labelled.input.kind != "answers" for model in contents.models):
        yield "Duplicates were counted in the corpus that was given."
    if any(model.labelled.input.kind == "installation" for model in contents.models):
        yield (
            "The corpus was this Python installation. The classes come from different kinds of file, so this run shows "
            "the method and proves nothing about the model."
        )


def _best_taxonomy(rows: list[Row]) -> str:
    """Names the first of these ranked taxonomies, which have equally many classes, and says if its lead is real."""
    best = rows[0]
    by_epochs = listed([f"{_score(best, name)} {words}" for name, words in _EPOCHS.items()])
    result = f"a minimum F1 of {by_epochs}, where chance is {1 / best['classes']:.3f}."
    if PROBE_SCORE in best:
        result += f" The linear probe reaches {_score(best, PROBE_SCORE)}."
    if len(rows) == 1:
        return f'On "{shown(best["taxonomy"])}", the CNNs reach {result}'
    second = rows[1]
    verdicts = {
        None: "That may be noise: the intervals leave out selection and training, and it takes --repeats to tell.",
        False: f"Over {best.get('repeats')} seeds, that is within noise.",
        True: f"Over {best.get('repeats')} seeds, that lead is real.",
    }
    return (
        f'Of {len(rows)} taxonomies with {best["classes"]} classes, "{shown(best["taxonomy"])}" scores highest, with '
        f'{result} Over all epochs, it leads "{shown(second["taxonomy"])}" by {best["min_f1"] - second["min_f1"]:.3f}. '
    ) + verdicts[lead_is_real(best, second)]


def _disagreements(rows: list[Row]) -> Iterator[str]:
    """Says where the probe's interval lies apart from that of the CNNs' better score, and if it ranks otherwise."""
    higher = [row for row in rows if row["probe_min_f1_low"] > row[f"{_better(row)}_high"]]
    lower = [row for row in rows if row["probe_min_f1_high"] < row[f"{_better(row)}_low"]]
    for found, blind in ((higher, "The CNNs miss"), (lower, "The probe misses")):
        for row in found[:1]:
            more = f" and {len(found) - 1} more" if found[1:] else ""
            yield (
                f'The CNNs and the probe disagree on "{shown(row["taxonomy"])}"{more}. On that one the probe scores '
                f"{_score(row, PROBE_SCORE)}, and the CNNs at best {_score(row, _better(row))}. {blind} something that "
                "attention holds, so the lower score says little about the taxonomy."
            )
    for classes, alike in grouped(rows, "classes").items():
        best = max(alike, key=lambda row: row[PROBE_SCORE])
        if best is not alike[0]:
            yield (
                f'Among the taxonomies with {classes} classes, the probe would put "{shown(best["taxonomy"])}" first, '
                f"with {_score(best, PROBE_SCORE)}. The ranking follows the CNNs."
            )


def _delta(model: ModelContents) -> Iterator[str]:
    """Says in which layer each class's Delta peaks, and names the layers that come near a peak."""
    if not model.taxonomy:
        return
    delta, *_ = model.deltas.values()
    peaks, near_ties = [], ""
    for name, by_layer in zip(model.taxonomy.shown_classes, delta.mean((2, 3)), strict=True):
        peaks.append(f"for {name} in {layer_label(by_layer.argmax())}" if by_layer.any() else f"for {name} nowhere")
        (near,) = (by_layer > (1 - _NEAR_PEAK) * by_layer.max()).nonzero()
        if len(near) > 1:
            labels = listed([*map(layer_label, near)])
            near_ties += f" For {name}, {labels} lie within {_NEAR_PEAK:.0%} of the peak, so any of them may be it."
    last = layer_label(model.layers - 1)
    text = (
        "Only knock-outs reliably found the right layer in our test with a known answer, so run `memojax ablate` to "
        f"localize. Delta shows what the CNNs look at. The layers of {model.name} are L0 to {last}. "
        f"Delta peaks {listed(peaks)}.{near_ties}"
    )
    if "random" in model.deltas:
        labels = listed([*map(layer_label, model.deltas["random"].mean((2, 3)).argmax(1))])
        text += f" From CNNs that were never trained, it peaks in {labels}."
    yield text


def _matched_by_controls(model: ModelContents) -> Iterator[str]:
    """Names the controls that do as well as attention: they beat chance and reach the interval of its best score."""
    for taxonomy, rows in grouped(model.controls, "taxonomy").items():
        by_name = {row["control"]: row for row in rows}
        scores = {name: row[_better(row)] for name, row in by_name.items()}
        best = PROBE if scores.get(PROBE, 0) > scores[ATTENTION] else ATTENTION
        column = _better(by_name[best])
        low = by_name[best].get(f"{column}_low") or scores[best]
        chance = 1 / len(parse_taxonomy(taxonomy).classes)
        as_good = [
            f"{scores[name]:.3f} from {seen}"
            for name, seen in _SEEN_BY.items()
            if scores.get(name, 0) > chance and scores[name] >= low
        ]
        if as_good:
            classifier = "the linear probe" if best == PROBE else f"the CNNs {_EPOCHS[column]}"
            yield (
                f'In {model.name}, the classes of "{shown(taxonomy)}" can be told apart as well without attention. '
                f"The minimum F1 is {listed(as_good)}, against {scores[best]:.3f} from attention at its best, by "
                f"{classifier}. So that score alone is no evidence that the classes are different mechanisms."
            )


def _gains(model: ModelContents) -> Iterator[str]:
    """Says what attention adds to the tokens."""
    for row in grouped(model.controls, "control").get(TOGETHER, ()):
        meaning = "So there is no sign that attention holds more about these classes than the text does."
        if row["gain_low"] > 0:
            meaning = "So attention holds something about these classes that a simple classifier of the text misses."
        yield (
            f'For "{shown(row["taxonomy"])}" in {model.name}, tokens and attention together reach a minimum F1 of '
            f"{row['min_f1']:.3f}. The gain over the tokens alone is {_score(row, 'gain')}. {meaning}"
        )


def _controls(model: ModelContents) -> Iterator[str]:
    """Lists the controls' scores for each taxonomy, and warns if shuffled labels show a leak."""
    for taxonomy, rows in grouped(model.controls, "taxonomy").items():
        scores = "; ".join(f"{row['control']} {_score(row)}" for row in rows)
        yield f'For "{shown(taxonomy)}" in {model.name}, with CNNs scored over all epochs, the controls are: {scores}.'
        for row in rows:
            if row.get("leak"):
                yield (
                    f"The shuffled-label control fails. The mean recall of {_score(row, 'mean_recall')} for "
                    f'"{row["control"]}" is above chance, so the evaluation windows or their labels reach training, '
                    "and the scores are too high."
                )
            elif row["control"] == SHUFFLED and row.get("leak") is None:
                yield "Those shuffled labels were scored as memojax 0.2 did, in a way that cannot show a leak."
