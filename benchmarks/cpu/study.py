"""The 54-taxonomy study, beside the fastest PyTorch and beside the authors' design: python -m benchmarks.cpu.study

We run all of it. Each baseline runs one taxonomy of three classes and one of four, and is scaled by the windows.
"""

import tempfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import memojax
from benchmarks import harness
from benchmarks.cpu.extract import require_same_attention
from benchmarks.peers import baselines, peer
from benchmarks.workloads import sources
from memojax.backends.jax.windows import StudyModel
from memojax.data.table import token_lists
from memojax.shapes import PAPER
from memojax.study.probe import metrics
from memojax.study.probe.cnn import Cnn, variants
from memojax.study.probe.steps import BATCH

TRAIN, EVAL, EPOCHS = 96, 48, 3
_MEMORIZED, _OTHER = 2048, 256
_TIMED = ("Non-Memo, Guess, Others", "Non-Memo, Recite[5], Reconstruct, Others")


def _write_table(lm: StudyModel, path: Path) -> np.ndarray:
    """Like the paper's table, it comes with labels and features. They are drawn so that every class fills."""
    windows, rng = sources.natural_windows(lm.tokenizer, _MEMORIZED + _OTHER), np.random.default_rng(0)
    windows[:_MEMORIZED, PAPER.prefix :] = lm.greedy(windows[:_MEMORIZED, : PAPER.prefix])
    count = len(windows)
    columns = {
        "tokens": token_lists(windows),
        "memorized": np.r_[np.ones(_MEMORIZED, bool), lm.memorized(windows[_MEMORIZED:])],
        "sequence_duplicates": rng.choice([1, 10, 100, 10_000], count, p=[0.33, 0.17, 0.17, 0.33]),
        "is_incrementing": np.zeros(count, bool),
        "is_repeating": rng.random(count) < 0.4,
        "rouge_l": 1.0 * (rng.random(count) < 0.2),
        "rouge_3": np.zeros(count),
        "is_code": rng.random(count) < 0.5,
    }
    pq.write_table(pa.table(columns), path)
    return windows


def _authors_job(model: Any, windows: np.ndarray, labels: np.ndarray, is_train: np.ndarray, file: Path) -> np.ndarray:
    """One taxonomy: decode, extract per head, then eight CNNs in turn. Gives the confusion matrix."""
    shown = windows.copy()
    shown[labels == 0, PAPER.prefix :] = baselines.generate(model, windows[labels == 0], batch=256)
    baselines.extract(model, shown, file, batch=16)
    classes, rng = labels.max() + 1, np.random.default_rng(0)
    confusion = np.zeros((classes, classes), int)
    with h5py.File(file) as stored:

        def load(rows: np.ndarray, pooling: str) -> torch.Tensor:
            heads = torch.from_numpy(np.stack([maps[row] for row in rows])).to(baselines.DEVICE).float()
            return baselines.pool_heads(heads, pooling).contiguous(memory_format=torch.channels_last)

        maps = stored["attention"]
        for variant in variants():
            net = baselines.network(Cnn(variant, maps.shape[1], classes, seed=0))
            optimizer = baselines.adamw(net.to(memory_format=torch.channels_last))  # type: ignore[call-overload]
            for _ in range(EPOCHS):
                for rows in rng.permutation(np.flatnonzero(is_train)).reshape(-1, BATCH):
                    baselines.train_step(
                        net.train(), optimizer, load(rows, variant.pooling), baselines.tensor(labels[rows])
                    )
                for rows in np.flatnonzero(~is_train).reshape(-1, BATCH):
                    with torch.no_grad():
                        predicted = net.eval()(load(rows, variant.pooling)).argmax(1).cpu().numpy()
                    np.add.at(confusion, (labels[rows], predicted), 1)
    return confusion


def _peers_training(pooled: torch.Tensor, labels: np.ndarray, is_train: np.ndarray) -> np.ndarray:
    """Trains one taxonomy's CNNs together, on pooled attention that is in memory. Gives the confusion matrix."""
    classes, rng, layout = labels.max() + 1, np.random.default_rng(0), torch.channels_last
    net = peer.Ensemble([Cnn(variant, pooled.shape[2], classes, seed=0) for variant in variants()])
    optimizer = baselines.adamw(net.to(memory_format=layout))  # type: ignore[call-overload]
    confusion = np.zeros((classes, classes), int)

    def load(rows: np.ndarray) -> list[torch.Tensor]:
        return [pooled[rows, index].to(torch.float32, memory_format=layout) for index in (0, 1)]

    for _ in range(EPOCHS):
        for rows in rng.permutation(np.flatnonzero(is_train)).reshape(-1, BATCH):
            net.train().step(optimizer, load(rows), baselines.tensor(labels[rows]))
        for rows in np.flatnonzero(~is_train).reshape(-1, BATCH):
            with torch.no_grad():
                np.add.at(confusion, (labels[rows], net.eval()(load(rows)).argmax(2).cpu().numpy()), 1)
    return confusion


def measure(model: str) -> list[harness.Result]:
    lm, theirs = memojax.load_model(model, "float32"), peer.models(model, "eager")
    with tempfile.TemporaryDirectory() as work:
        table, file = Path(work, "windows.parquet"), Path(work, "attention.h5")
        windows = _write_table(lm, table)
        sizes = {"train_per_class": TRAIN, "eval_per_class": EVAL, "epochs": EPOCHS}
        options: dict[str, Any] = {
            "model": model,
            "samples": table,
            "taxonomies": "paper",
            "code_detector": "column",
            **sizes,
        }
        (plan,) = memojax.plan(memojax.Config(out=work, **options)).models
        studies: list[memojax.Run] = []

        def ours() -> None:
            config = memojax.Config(out=tempfile.mkdtemp(dir=work), precision="float32", **options)
            studies.append(memojax.run(config, "train"))

        def chosen(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            rows = [row for row in studies[0].selection().to_pylist() if row["taxonomy"] == name]
            columns = [(r["sequence_id"], name.split(", ").index(r["class"]), r["side"] == "train") for r in rows]
            ids, labels, is_train = np.array(columns).T
            return ids, labels, is_train == 1

        def baseline() -> list[np.ndarray]:
            return [
                _authors_job(theirs["default products"], windows[ids], labels, sides, file)
                for ids, labels, sides in map(chosen, _TIMED)
            ]

        def check(_: None, confusions: list[np.ndarray]) -> None:
            with h5py.File(file) as stored:
                heads = stored["attention"][:]
            pooled = np.stack([heads.max(2), heads.mean(2, dtype=np.float32)], axis=1)
            require_same_attention(studies[0].attention(None, chosen(_TIMED[-1])[0]), pooled)
            require_same_scores(confusions)

        def require_same_scores(confusions: list[np.ndarray]) -> None:
            scores = {row["taxonomy"]: row["mean_recall"] for row in studies[0].ranking.to_pylist()}
            theirs = [metrics.per_class(confusion)[1].mean() for confusion in confusions]
            np.testing.assert_allclose([scores[name] for name in _TIMED], theirs, atol=0.05)

        timed_share = 7 * (TRAIN + EVAL) / plan.windows_unshared
        name, note = f"Study, {model.rpartition('/')[2]}", f"{54 - len(plan.skipped)} taxonomies"
        authors = harness.compare(
            f"{name}, the authors' design", ours, baseline, check, note, (1, timed_share), repeats=1
        )

        # The peer extracts each window once, as we do. Only its training is scaled.
        ids, saved = np.unique(studies[0].selection()["sequence_id"]), Path(work, "attention.npy")
        fastest = harness.fastest(theirs.values(), lambda one: peer.extract(one, windows[:32], 16, saved))

        def extract() -> None:
            shown, others = windows[ids], ids >= _MEMORIZED
            shown[others, PAPER.prefix :] = baselines.generate(fastest, shown[others], batch=256)
            peer.extract(fastest, shown, 16, saved)

        def train() -> None:
            pooled, tasks = baselines.tensor(np.load(saved)), map(chosen, _TIMED)
            require_same_scores([_peers_training(pooled[np.searchsorted(ids, own)], *rest) for own, *rest in tasks])

        seconds, mine = harness.seconds(extract) + harness.seconds(train) / timed_share, authors.memojax_seconds
        return [harness.Result(name, mine, seconds, seconds / mine, authors.compile_seconds, note), authors]


if __name__ == "__main__":
    harness.main(lambda: measure(harness.MODEL.value))
