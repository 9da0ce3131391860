"""Tells how well attention and each control tell two classes of a finished study apart, whatever its other classes do.

python examples/two_classes.py --run=runs/randomized/plain --taxonomy="Non-Memo, Recite[32], Others" --classes=1,2

It prints the AUC, which is the chance that a window of the first class gets higher odds for that class than a window of
the second does. Chance is 0.5. The intervals assume that windows share no text, as in examples/randomized.py.

CNNs may miss what attention holds, so the script also fits a probe: a logistic regression on a few means of each map.
The probe of the prefix leaves out the model's own continuation, and so sees attention on true text alone.
"""

import collections

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from absl import app, flags
from scipy import sparse, stats

import memojax
from memojax.study.probe.baselines import from_features, token_features

RUN = flags.DEFINE_string("run", None, "The run folder of a study.")
TAXONOMY = flags.DEFINE_string("taxonomy", "Non-Memo, Guess, Others", "A taxonomy's name, as ranking.csv spells it.")
CLASSES = flags.DEFINE_list("classes", "1,2", "The places of the two classes in that name, counted from 0.")

DISTANCES = (0, 1, 2, 3, 5, 9, 17, 33)  # from query to key. The probe averages attention between each and the next.
SCALE = 0.2  # The probe's features get this deviation, which sets how strongly its weights are held back.


def auc(first: np.ndarray, second: np.ndarray, axis: int = -1) -> np.ndarray:
    return (
        stats.mannwhitneyu(first, second, axis=axis, method="asymptotic").statistic
        / first.shape[axis]
        / second.shape[axis]
    )


def described(first: np.ndarray, second: np.ndarray) -> str:
    """Returns the AUC of two classes' log-odds, with its 95% interval."""
    found = stats.bootstrap((first, second), auc, n_resamples=2000, method="percentile", rng=np.random.default_rng(0))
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


def summaries(maps: np.ndarray, queries: range) -> np.ndarray:
    """Returns, for each map, these queries' mean attention in each band of distances, and the mean of their peaks."""
    rows, bands = (
        maps[..., queries, :].astype(np.float32),
        np.digitize(np.c_[queries] - np.arange(maps.shape[-1]), DISTANCES),
    )
    means = [rows[..., bands == band].mean(-1) for band in np.unique(bands[bands > 0])]
    features = np.stack([*means, rows.max(-1).mean(-1)], -1).reshape(len(maps), -1)
    return SCALE * (features - features.mean(0)) / (features.std(0) + 1e-9)


def from_probes(study: memojax.Run, repeat: int, taxonomy: str, places: list[int]) -> dict[str, str]:
    names, samples = [taxonomy.split(", ")[place] for place in places], study.samples()
    rows = study.selection(repeat=repeat).filter((pc.field("taxonomy") == taxonomy) & pc.field("class").isin(names))
    rows = rows.sort_by([("side", "descending")])  # The training side comes first.
    taught, tested = np.split(
        np.array(pc.index_in(rows["class"], pa.array(names))), [rows["side"].to_pylist().count("train")]
    )
    maps, tokens = (
        study.attention(rows["sequence_id"]),
        samples["tokens"].take(pc.index_in(rows["sequence_id"], samples["sequence_id"])),
    )
    prefix = maps.shape[-1] - study.greedy_suffixes(rows["sequence_id"][:1]).shape[1]
    early, late = summaries(maps, range(prefix)), summaries(maps, range(prefix, maps.shape[-1]))
    features = {
        "probe of all attention": np.hstack([early, late]),
        "probe of the prefix's": early,
        "the prefix's tokens": token_features(np.array(tokens.to_pylist())[:, :prefix], prefix // 2),
    }
    odds = {name: from_features(sparse.csr_array(one), taught)[0, 0] @ [1, -1] for name, one in features.items()}
    return {name: described(one[tested == 0], one[tested == 1]) for name, one in odds.items()}


def main(_: list[str]) -> None:
    study, taxonomy, places = memojax.open_run(str(RUN.value)), TAXONOMY.value, list(map(int, CLASSES.value))
    if not (ranked := study.ranking.filter((pc.field("taxonomy") == taxonomy) & pc.field("skipped").is_null())):
        raise SystemExit(f'{study.path} has no results for "{taxonomy}".')
    lines = collections.defaultdict(list)
    for repeat in range(ranked["repeats"][0].as_py()):
        lines["CNNs"].append(from_predictions(study.predictions(repeat=repeat), taxonomy, places))
        for name, found in from_probes(study, repeat, taxonomy, places).items():
            lines[name].append(found)
    for name in (
        study.controls()
        .filter((pc.field("taxonomy") == taxonomy) & (pc.field("control") != "attention"))["control"]
        .to_pylist()
    ):
        lines[f"control: {name}"].append(from_predictions(study.predictions(control=name), taxonomy, places))
    print("The AUC, with a column for each seed:")
    for name, cells in lines.items():
        print(f"{name:29}" + "   ".join(cells))


if __name__ == "__main__":
    flags.mark_flag_as_required("run")
    app.run(main)
