import dataclasses
import threading

import jax
import numpy as np
import pytest

from memojax import UserError
from memojax.study.probe import grid, metrics, steps
from memojax.study.probe.checkpoints import load_checkpoint, save_checkpoint
from memojax.study.probe.tuning import CPU, GPU
from tests import literal

LABELS = np.arange(120) % 3
SETTINGS = grid.Settings(
    layers=2, epochs=2, seed=0, pooling="both", kernels=CPU.kernels(), per_device=1, data_bytes=1 << 30
)


def planted():
    """Maps in which each class has a stripe at its own distance from the diagonal."""
    attention = literal.random_attention(len(LABELS), layers=2, heads=1)
    for label in range(3):
        attention[label == LABELS, 1] += np.eye(64, k=-5 - 15 * label)
    return literal.pooled_cells(attention)


CELLS = planted()


def task(name, start=0, train=40, labels=LABELS):
    rows = np.arange(start, start + train)
    return grid.Task(name, 3, rows, labels[rows], np.arange(90, 120))


def train(tasks, cells=CELLS, restore=None, **changes):
    saved = {}

    def read(rows, out):
        out[:] = cells[rows]

    def save(task, trained):
        saved[task.name, len(trained.log_probabilities)] = trained

    grid.train_grid(tasks, read, dataclasses.replace(SETTINGS, **changes), restore, save)
    return saved


def assert_same(one, other, tolerance=0):
    for first, second in zip(
        *(jax.tree.leaves((t.state.cnns, t.log_probabilities)) for t in (one, other)), strict=True
    ):
        np.testing.assert_allclose(first, second, atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def alone():
    return train([task("a")])


def test_the_grid_equals_a_plain_loop_over_batches(alone):
    state, step = steps.initial_state("both", 2, 3, seed=0), jax.jit(steps.step, static_argnums=4)
    for epoch in range(2):
        order = grid.batch_order(task("a"), 0, epoch)
        assert sorted(order) == list(range(40))
        for index, start in enumerate(range(0, 40, 16), 3 * epoch):
            rows = np.pad(order[start : start + 16], (0, max(0, start - 24)), constant_values=-1)
            key = jax.random.fold_in(jax.random.key(0), index)
            state = step(state, CELLS[rows], np.where(rows < 0, steps.PADDING, LABELS[rows]), key, CPU.kernels())
    outputs = jax.nn.log_softmax(
        jax.jit(steps.ensemble.logits, static_argnums=3)(state.cnns, CELLS[90:], None, CPU.kernels())
    )
    np.testing.assert_allclose(alone["a", 2].log_probabilities[1], outputs, atol=1e-4)


def test_it_learns_real_labels_and_not_shuffled_ones():
    def last_epoch(labels):
        trained = train([task("a", train=90, labels=labels)], epochs=6)["a", 6]
        return metrics.scores(metrics.tally(trained.log_probabilities, labels[90:]))["min_f1_last_epoch"]

    assert last_epoch(LABELS) > 0.9
    assert last_epoch(np.random.default_rng(0).permutation(LABELS)) < 0.4


def test_a_result_depends_neither_on_the_other_taxonomies_nor_on_the_waves(alone, compiled):
    together = train([task("b", 10), task("a"), task("c", 20)], per_device=2)
    assert compiled().count("on_device") == 2  # one to train and one to evaluate, for a full wave and a short one
    assert set(together) == {(name, epoch) for name in "abc" for epoch in (1, 2)}
    assert_same(together["a", 2], alone["a", 2], 1e-5)


def test_a_partition_is_trained_once_and_its_twin_gets_the_classes_in_its_own_order(alone):
    renumbered = np.array([1, 2, 0])
    twin = task("twin", labels=renumbered[LABELS])
    other = task("other", labels=np.minimum(LABELS, 1))
    found = train([task("a"), twin, other])
    assert list(found) == [("a", 1), ("twin", 2), ("a", 2), ("other", 1), ("other", 2)]
    assert_same(found["a", 2], alone["a", 2])
    copied = found["twin", 2]
    assert (copied.log_probabilities[..., renumbered] == alone["a", 2].log_probabilities).all()
    logits = jax.jit(steps.ensemble.logits, static_argnums=3)(copied.state.cnns, CELLS[90:], None, CPU.kernels())
    np.testing.assert_allclose(jax.nn.log_softmax(logits), copied.log_probabilities[-1], atol=1e-4)


def test_models_with_about_as_many_windows_share_programs():
    sizes = [grid._feed_capacity([[task("a")._replace(train_rows=np.arange(n))]], 10**6) for n in (58_000, 63_000)]
    assert sizes == [65_536] * 2


def test_lanes_change_no_bit_and_compile_nothing_more(compiled):
    tasks = [task("b", 10), task("a"), task("c", 20)]
    in_turn = train(tasks)
    compiled()
    side_by_side = train(tasks, lanes=2)
    assert not compiled()
    assert in_turn.keys() == side_by_side.keys()
    for key, trained in in_turn.items():
        assert_same(side_by_side[key], trained)


@pytest.mark.parametrize("convolution", GPU.convolutions)
def test_the_gpu_path_gives_the_same(convolution, alone, request):
    if convolution != "direct":  # Its gradient is a plain loop, which needs the optimizer.
        request.getfixturevalue("unoptimized")
    tasks = [
        task("a", train=16)._replace(eval_rows=np.arange(3)),
        task("b", 10, train=16)._replace(eval_rows=np.arange(3)),
    ]
    # A GPU's patches round to TF32's digits even on a CPU, and test_patches.py bounds that.
    kernels = CPU.kernels(convolution)._replace(batched=True) if convolution == "patches" else GPU.kernels(convolution)
    direct, spectral = (
        train(tasks, kernels=kernels, saves_in_background=True, per_device=2, epochs=1),
        train(tasks, epochs=1),
    )
    for key, trained in direct.items():
        np.testing.assert_allclose(trained.log_probabilities, spectral[key].log_probabilities, atol=1e-4)


def test_training_does_not_wait_for_a_slow_disk_and_the_latest_epochs_are_saved():
    saved, started, free = [], threading.Event(), threading.Event()

    def save(task, epoch):
        started.set()
        assert free.wait(30)
        saved.append((task.name, epoch))

    with grid._BackgroundSaver(save) as saver:
        for name, epoch in [("a", 1), ("a", 2), ("a", 3), ("b", 1), ("b", 2)]:
            saver.save(task(name), epoch)
            assert started.wait(30)
        free.set()
    assert saved == [("a", 1), ("a", 3), ("b", 2)]


def test_an_error_in_the_background_stops_the_training():
    def save(*_):
        raise UserError("the disk is full")

    with grid._BackgroundSaver(save) as saver, pytest.raises(UserError, match="full"):
        saver.save(task("a"), 1)
        saver.submit(int).result()
        saver.save(task("a"), 2)


def test_streaming_equals_resident_data(alone, monkeypatch):
    monkeypatch.setattr(grid, "CALL_STEPS", 1)
    assert grid._feed_capacity([[task("a")]], fitting=0) == 16
    assert_same(train([task("a")], data_bytes=1)["a", 2], alone["a", 2], 1e-5)


def test_going_on_from_a_checkpoint_changes_nothing(alone, tmp_path):
    save_checkpoint(tmp_path / "one", alone["a", 1], finished=False)
    like = steps.initial_state("both", 2, 3, seed=9)
    resumed = train([task("a")._replace(epochs_done=1)], restore=lambda _: load_checkpoint(tmp_path / "one", like))
    assert list(resumed) == [("a", 2)]
    assert_same(resumed["a", 2], alone["a", 2])


def test_a_truncated_checkpoint_is_named(alone, tmp_path):
    save_checkpoint(tmp_path / "one", alone["a", 2], finished=True)
    largest = max((path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    with pytest.raises(UserError, match="one is damaged"):
        load_checkpoint(tmp_path / "one", alone["a", 2].state)


def test_a_loss_that_is_not_finite_gives_no_score():
    cells = CELLS.copy()
    cells[3, :, :, 100] = np.nan
    with pytest.raises(UserError, match="not finite after epoch 1"):
        train([task("a")], cells)


def test_default_epochs():
    assert [grid.default_epochs(windows) for windows in (12_000, 1067, 1056, 300)] == [3, 3, 4, 11]
