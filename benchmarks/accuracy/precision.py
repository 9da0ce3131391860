"""Measures on a CPU what a GPU's narrow arithmetic does to labels and scores.

python -m benchmarks.accuracy.precision TABLE
"""

import argparse
import dataclasses
import tempfile
from collections.abc import Iterator

import jax
import numpy as np

import memojax
from memojax.data.table import token_rows
from memojax.shapes import PAPER
from memojax.study import training
from memojax.study.probe import grid, metrics
from memojax.study.probe.tuning import Kernels, cnn_tuning
from memojax.study.replicate import Selections
from memojax.study.store import Store
from memojax.study.taxonomy.taxonomy import parse_taxonomy

TRAIN, EVAL, EPOCHS = 280, 130, 3
_EVERY = 4  # Margins are compared on every fourth window.


def _to_tf32(array: jax.Array) -> jax.Array:
    return jax.lax.reduce_precision(array, exponent_bits=8, mantissa_bits=10)


_operand = jax.custom_vjp(_to_tf32)
_operand.defvjp(lambda array: (_to_tf32(array), None), lambda _, gradient: (gradient,))
# The gradient of a product's result is an operand of the two products on the way back.
_result = jax.custom_vjp(lambda array: array)
_result.defvjp(lambda array: (array, None), lambda _, gradient: (_to_tf32(gradient),))


def as_tf32(exact: Kernels) -> Kernels:
    """Rounds the operands of every convolution and product, forward and back, as tensor cores do."""
    return exact._replace(
        block=lambda maps, kernel, *rest: _result(exact.block(_operand(maps), _operand(kernel), *rest)),
        product=lambda weights, inputs: _result(exact.product(_operand(weights), _operand(inputs))),
    )


def compare_labels(study: memojax.Run, model: str) -> Iterator[str]:
    samples, (wide, narrow) = study.samples(), (memojax.load_model(model, name) for name in ("float32", "mixed"))
    windows, expected = token_rows(samples["tokens"], PAPER.length), np.array(samples["memorized"])
    differing = (narrow.memorized(windows) != expected).sum()
    yield f"Of {len(windows)} labels, {expected.sum()} of them memorized, {differing} differ in mixed precision."
    contexts, suffixes = wide.policy.pairs(windows[::_EVERY])
    true, rough = (
        lm.score(contexts, suffixes, suppress_tokens=wide.policy.suppress_tokens).margins for lm in (wide, narrow)
    )
    moved = np.abs(true - rough)[np.isfinite(true)]
    median, high, most = np.quantile(moved, [0.5, 0.999, 1])
    yield f"{moved.size} margins move by {median:.4f} at the median, {high:.3f} at 99.9%, and {most:.3f} at most."
    flipped = np.abs(rough)[(true > 0) != (rough > 0)]
    yield f"{flipped.size} change sign, and the farthest of them then lies {flipped.max(initial=0):.3f} from zero."
    margins = narrow.score(*wide.policy.pairs(windows[expected]), suppress_tokens=wide.policy.suppress_tokens).margins
    close = np.abs(margins.min(1)) <= narrow.tolerance.limit
    yield f"{close.sum()} of {close.size} memorized windows are close calls, within {narrow.tolerance.limit:.2f}."


def compare_scores(study: memojax.Run, layers: int, seeds: int) -> Iterator[str]:
    """A seed draws the first weights, the order of batches and dropout. The windows stay the same."""
    root, taxonomy = study.path / study.models[0], parse_taxonomy(study.selection()["taxonomy"][0].as_py())
    store, selections = Store(root / "attention", layers), Selections(root / "selection.parquet")
    task, labels = training.task(taxonomy, 0, selections, store), selections.side(taxonomy, "eval").labels
    exact = grid.Settings(layers, EPOCHS, 0, "both", cnn_tuning().kernels(), per_device=1, data_bytes=1 << 30)

    def min_f1(kernels: Kernels, seed: int) -> float:
        epochs: list[grid.Trained] = []
        settings = dataclasses.replace(exact, kernels=kernels, seed=seed)
        grid.train_grid([task], store.read, settings, lambda _: epochs[-1], lambda _, trained: epochs.append(trained))
        return metrics.scores(metrics.tally(epochs[-1].log_probabilities, labels))["min_f1"]

    for name, kernels in {"float32": exact.kernels, "TF32": as_tf32(exact.kernels)}.items():
        yield f"The minimum F1 in {name}, by seed: {', '.join(f'{min_f1(kernels, seed):.4f}' for seed in range(seeds))}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="A table of windows, as `memojax run --samples` takes it.")
    parser.add_argument("--model", default="EleutherAI/pythia-70m-deduped")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", help="Keep the float32 run in this folder, or go on with the one that is there.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        where = {"model": given.model, "samples": given.table, "out": given.out or work, "precision": "float32"}
        memojax.run(memojax.Config(losses=False, **where), "label")
        study = memojax.run(memojax.Config(train_per_class=TRAIN, eval_per_class=EVAL, **where), "extract")
        layers = memojax.load_model(given.model).architecture.layers
        for lines in (compare_labels(study, given.model), compare_scores(study, layers, given.seeds)):
            for line in lines:
                print(line, flush=True)


if __name__ == "__main__":
    main()
