"""Tells how well attention and each control tell two classes of a finished study apart, whatever its other classes do.

python examples/two_classes.py --run=runs/randomized/plain --taxonomy="Non-Memo, Recite[32], Others" --classes=1,2

It prints the AUC, which is the chance that a window of the first class gets higher odds for that class than a window of
the second does. Chance is 0.5. The intervals assume that windows share no text, as in examples/randomized.py.

Beside the CNNs and the controls that the study has for the taxonomy, it fits two classifiers to the prefix alone. They
see only true text, and nothing of the model's own continuation.
"""

import collections

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from absl import app, flags
from scipy import stats

import memojax
from memojax.shapes import Shape
from memojax.study.probe import baselines, linear
from memojax.study.store import Store

RUN = flags.DEFINE_string("run", None, "The run folder of a study.")
TAXONOMY = flags.DEFINE_string("taxonomy", "Non-Memo, Guess, Others", "A taxonomy's name, as ranking.csv spells it.")
CLASSES = flags.DEFINE_list("classes", "1,2", "The places of the two classes in that name, counted from 0.")


def auc(first: np.ndarray, second: np.ndarray, axis: int = -1) -> np.ndarray:
    wins = stats.mannwhitneyu(first, second, axis=axis, method="asymptotic").statistic
    return wins / first.shape[axis] / second.shape[axis]


def described(first: np.ndarray, second: np.ndarray) -> str:
    """Returns the AUC of two classes' log-odds, with its 95% interval."""
    found = stats.bootstrap((first, second), auc, n_resamples=1000, method="percentile", rng=np.random.default_rng(0))
    return "{:.3f} ({:.3f} to {:.3f})".format(float(auc(first, second)), *found.confidence_interval)


def from_predictions(predictions: pa.Table, taxonomy: str, places: list[int]) -> str:
    """A window's log-odds are the mean over the variants of the last epoch."""
    rows = predictions.filter(pc.field("taxonomy") == taxonomy)
    rows = rows.filter(pc.field("epoch") == pc.max(rows["epoch"]))
    logs = np.log(np.array(rows["probabilities"].to_pylist()).clip(1e-30))
    odds = rows.append_column("odds", [logs[:, places[0]] - logs[:, places[1]]])
    windows = odds.group_by(["sequence_id", "label"], use_threads=False).aggregate([("odds", "mean")])
    names = [taxonomy.split(", ")[place] for place in places]
    return described(*(np.array(windows.filter(pc.field("label") == name)["odds_mean"]) for name in names))


def from_prefixes(study: memojax.Run, repeats: int, taxonomy: str, places: list[int]) -> dict[str, list[str]]:
    """Fits the probe to the prefix's attention, and the control `tokens` to the prefix's tokens, with each seed."""
    some_id = study.selection()["sequence_id"][:1]
    _, _, layers, _, length = study.attention(some_id).shape
    suffix = study.greedy_suffixes(some_id).shape[1]
    prefix = length - suffix
    store = Store(study.path / study.models[0] / "attention", layers, Shape(prefix, suffix))
    # Within a layer, the features go by pooling, and then by prefix or suffix.
    features = linear.attention_features(store).reshape(len(store), layers, 2, 2, -1)[:, :, :, 0]
    names = [taxonomy.split(", ")[place] for place in places]
    lines = collections.defaultdict(list)
    for repeat in range(repeats):
        chosen = study.selection(repeat=repeat)
        chosen = chosen.filter((pc.field("taxonomy") == taxonomy) & pc.field("class").isin(names))
        chosen = chosen.sort_by([("side", "descending")])  # The training side comes first.
        labels = np.array(pc.index_in(chosen["class"], pa.array(names)))
        train, evaluation = np.split(labels, [chosen["side"].to_pylist().count("train")])
        rows = store.rows(chosen["sequence_id"].to_pylist())
        tokens = baselines.token_features(store.windows[rows, :prefix], prefix // 2)
        predictions = {
            "probe of the prefix": linear.predict(features[rows], train),
            "tokens of the prefix": baselines.from_features(tokens, train),
        }
        for name, log_probabilities in predictions.items():
            odds = log_probabilities[0, 0] @ [1, -1]
            lines[name].append(described(odds[evaluation == 0], odds[evaluation == 1]))
    return lines


def print_aucs(study: memojax.Run, taxonomy: str, places: list[int]) -> None:
    ranked = study.ranking.filter((pc.field("taxonomy") == taxonomy) & pc.field("skipped").is_null())
    if not ranked:
        raise SystemExit(f'{study.path} has no results for "{taxonomy}".')
    repeats = ranked["repeats"][0].as_py()
    seeds = {"CNNs": [study.predictions(repeat=repeat) for repeat in range(repeats)]}
    for row in study.controls().filter(pc.field("taxonomy") == taxonomy).to_pylist():
        if row["control"] != "attention":
            done = range(row.get("repeats") or 1)
            seeds[row["control"]] = [study.predictions(repeat=repeat, control=row["control"]) for repeat in done]
    lines = {name: [from_predictions(one, taxonomy, places) for one in tables] for name, tables in seeds.items()}
    print(
        f'The AUC of classes {places[0]} and {places[1]} of "{taxonomy}" in {study.path}, with a column for each seed:'
    )
    for name, cells in (lines | from_prefixes(study, repeats, taxonomy, places)).items():
        print(f"{name:29}" + "   ".join(cells))


def main(_: list[str]) -> None:
    print_aucs(memojax.open_run(str(RUN.value)), TAXONOMY.value, list(map(int, CLASSES.value)))


if __name__ == "__main__":
    flags.mark_flag_as_required("run")
    app.run(main)
