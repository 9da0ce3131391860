import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from memojax.data.table import Samples
from memojax.shapes import PAPER
from memojax.study.taxonomy.families import paper
from memojax.study.taxonomy.selector import Selection, Selector, Shortfall, Sizes, asked_sizes, largest_sizes
from memojax.study.taxonomy.split import EVAL, TRAIN
from memojax.study.taxonomy.taxonomy import GUESS_RECALL, parse_taxonomy
from tests import literal


def random_tokens(rng, *shape):
    return rng.integers(0, 50_000, shape)


def passages(rng, count, windows_each, stride=8):
    """Windows that overlap their neighbours in the same passage."""
    text = random_tokens(rng, count, 64 + stride * (windows_each - 1))
    return sliding_window_view(text, 64, axis=1)[:, ::stride].reshape(-1, 64).copy()


def make_samples(tokens, category, labelled=True, seed=0):
    rng, count = np.random.default_rng(seed), len(tokens)
    columns = {name: np.zeros(count) for name in ("rouge_l", "rouge_3", "is_incrementing")}
    columns |= {"is_repeating": 1.0 * (category == 1), "is_code": 1.0 * rng.integers(0, 2, count)}
    columns["sequence_duplicates"] = np.round(10 ** rng.uniform(0, 4, count))
    samples = Samples(pa.array(np.arange(count)), tokens, PAPER, columns)
    if labelled:
        samples.record_verdicts(np.arange(count), category > 0)
    return samples


def select(samples, sizes, seed=0, split="disjoint", taxonomy=GUESS_RECALL):
    return Selector(samples, seed, split, label=None).select(taxonomy, sizes)


def assert_sound(selection, tokens, category, sizes):
    assert isinstance(selection, Selection), selection
    assert (category[selection.rows] == selection.classes).all()
    assert np.bincount(2 * selection.classes + selection.sides).tolist() == list(sizes) * 3
    assert len(np.unique(tokens[selection.rows], axis=0)) == len(selection.rows)
    train, evaluation = (literal.runs(tokens[selection.rows[selection.sides == side]]) for side in (TRAIN, EVAL))
    assert not train & evaluation


@given(st.integers(0, 10_000), st.sampled_from([1, 3, 10, 30]), st.sampled_from([8, 32]))
def test_selections_are_balanced_and_disjoint(seed, windows_each, stride):
    rng = np.random.default_rng(seed)
    tokens = passages(rng, 210 // windows_each, windows_each, stride)
    category = rng.permutation(210) % 3
    tokens, category = np.vstack([tokens, tokens[:50]]), np.r_[category, category[:50]]
    assert_sound(select(make_samples(tokens, category), Sizes(30, 15), seed), tokens, category, (30, 15))


def test_recite_and_recollect_alone_get_the_same_windows():
    samples = make_samples(passages(np.random.default_rng(0), 100, 6), np.arange(600) % 3)
    recite, recollect = (
        select(samples, Sizes(30, 15), taxonomy=parse_taxonomy(f"Non-Memo, {node}[50], Others"))
        for node in ("Recite", "Recollect")
    )
    assert (recite.rows == recollect.rows).all() and (recite.sides == recollect.sides).all()
    classes = parse_taxonomy("Non-Memo, Recollect[50], Others").classify(samples.columns)
    assert (classes[recollect.rows] == recollect.classes).all()


def test_one_long_chain_is_cut_with_little_loss():
    tokens, category = passages(np.random.default_rng(0), 1, 600), np.arange(600) % 3
    assert_sound(select(make_samples(tokens, category), Sizes(128, 64)), tokens, category, (128, 64))


def test_classes_fill_when_nine_in_ten_windows_share_one_run():
    rng = np.random.default_rng(0)
    tokens, category = random_tokens(rng, 3000, 64), np.arange(3000) % 3
    tokens[300:, 10:42] = tokens[300, 10:42]
    assert_sound(select(make_samples(tokens, category), Sizes(180, 90)), tokens, category, (180, 90))


def test_a_class_that_is_all_one_run_is_short_unless_split_by_rows():
    tokens, category = random_tokens(np.random.default_rng(0), 300, 64), np.arange(300) % 3
    tokens[category == 2, 32:] = 7
    samples = make_samples(tokens, category)
    assert select(samples, Sizes(20, 10)) == Shortfall(
        "class Recall is too small: it has 20 windows once overlaps between sides are dropped, and needs 30"
    )
    assert len(select(samples, Sizes(20, 10), split="rows").rows) == 90


def test_the_choice_depends_on_the_seed_and_not_on_the_order_of_rows():
    rng = np.random.default_rng(0)
    tokens, category, order = passages(rng, 100, 6), np.arange(600) % 3, rng.permutation(600)
    first, other_seed = (select(make_samples(tokens, category), Sizes(20, 10), seed) for seed in (0, 1))
    shuffled = select(make_samples(tokens[order], category[order]), Sizes(20, 10))
    assert (order[shuffled.rows] == first.rows).all()
    assert len(set(first.rows) & set(other_seed.rows)) < 45


def test_every_window_is_as_likely_to_be_chosen():
    rng = np.random.default_rng(0)
    tokens, category = np.vstack([passages(rng, 50, 6), random_tokens(rng, 300, 64)]), np.arange(600) % 3
    chosen = np.concatenate([select(make_samples(tokens, category), Sizes(40, 20), seed).rows for seed in range(40)])
    assert (chosen < 300).mean() == pytest.approx(0.5, abs=0.02)


def test_only_needed_rows_are_labelled_and_the_choice_is_the_same():
    rng = np.random.default_rng(0)
    tokens, category = passages(rng, 2000, 3), rng.choice(3, 6000, p=[0.7, 0.05, 0.25])
    samples = make_samples(tokens, category, labelled=False)
    lazy = Selector(samples, 0, "disjoint", lambda rows: samples.record_verdicts(rows, category[rows] > 0))
    np.testing.assert_array_equal(
        lazy.select(GUESS_RECALL, Sizes(60, 30)), select(make_samples(tokens, category), Sizes(60, 30))
    )
    assert samples.columns["verified"].sum() < 1500


def test_the_54_taxonomies_share_their_windows():
    rng = np.random.default_rng(0)
    samples = make_samples(random_tokens(rng, 6000, 64), np.arange(6000) % 3)
    rows = np.concatenate([select(samples, Sizes(40, 20), taxonomy=taxonomy).rows for taxonomy in paper((5, 50, 1000))])
    assert len(rows) > 6 * len(set(rows))


def test_sizes():
    assert [asked_sizes(*asked) for asked in ((None, None), (10, None), (None, 7), (3, 9))] == [
        None,
        (10, 5),
        (14, 7),
        (3, 9),
    ]
    room = {"a": 30, "b": 100, "c": 301, "d": 9000}
    assert largest_sizes(lambda name, sizes: sum(sizes) <= room[name], list(room)) == (200, 100)
    assert largest_sizes(lambda name, sizes: sum(sizes) <= room[name], ["d"]) == (4000, 2000)
