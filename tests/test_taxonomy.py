import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memojax import UserError
from memojax.study.taxonomy.families import expand, paper, rouge_sweep
from memojax.study.taxonomy.taxonomy import UNKNOWN, parse_taxonomy
from tests import literal

ALL = paper((5, 50, 1000)) + rouge_sweep()
rows = st.fixed_dictionaries(
    {
        **{flag: st.booleans() for flag in ("memorized", "is_incrementing", "is_repeating", "is_code")},
        "rouge_l": st.integers(0, 32).map(lambda count: count / 32),
        "rouge_3": st.integers(0, 30).map(lambda count: count / 30),
        "sequence_duplicates": st.sampled_from([1, 5, 6, 50, 51, 1000, 1001]),
    }
)


def as_columns(table, dtype=float):
    return {name: np.array([row[name] for row in table], dtype) for name in table[0]}


@given(st.lists(rows, min_size=8, max_size=8), st.sampled_from([np.float32, np.float64]))
def test_every_row_is_in_the_one_class_that_the_literal_rules_give(table, dtype):
    for taxonomy in ALL:
        classes = taxonomy.classify(as_columns(table, dtype))
        assert (classes != UNKNOWN).all()
        assert [taxonomy.classes[index] for index in classes] == [literal.class_of(taxonomy.name, row) for row in table]


def test_the_families_have_the_papers_sizes_and_distinct_file_names():
    assert sorted(len(taxonomy.classes) for taxonomy in paper((5, 50, 1000))) == [3] * 27 + [4] * 27
    assert len(set(rouge_sweep())) == 27
    assert len({taxonomy.slug for taxonomy in ALL}) == len(expand(["paper", "rouge"], (5, 50, 1000))) == 80


def test_names_parse_back():
    assert [parse_taxonomy(taxonomy.name) for taxonomy in ALL] == ALL


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (" non-memo,guess , recall", "Non-Memo, Guess, Others"),
        ("Non-Memo, Guess[0.50-.5], Others", "Non-Memo, Guess, Others"),
        ("Non-Memo, Recite[1000]-OR-Code, Others", "Non-Memo, Recite[1k]-or-Code, Others"),
        ("Non-Memo, Others", "Non-Memo, Others"),
    ],
)
def test_spellings(typed, name):
    assert parse_taxonomy(typed).name == name


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("papers", "unknown taxonomy 'papers'"),
        ("Guess, Others", "unknown taxonomy"),
        ("Non-Memo, Gues, Others", "unknown node 'Gues'"),
        ("Non-Memo, Recite, Others", "unknown node 'Recite'"),
        ("Non-Memo, Guess[2-0.5], Others", "unknown node"),
        ("Non-Memo, Code, Code, Others", "same class twice"),
    ],
)
def test_a_bad_name_is_refused_with_its_cause(name, cause):
    with pytest.raises(UserError, match=cause):
        parse_taxonomy(name)


@given(
    st.lists(
        st.sampled_from(["Guess", "Recite", "Code", "[", "]", "-or-", "-", "0.", "1", "5", "k", ",", " "]), max_size=9
    )
)
def test_any_name_is_refused_or_has_one_spelling(parts):
    with contextlib.suppress(UserError):
        taxonomy = parse_taxonomy(f"Non-Memo, {''.join(parts)}, Others")
        assert parse_taxonomy(taxonomy.name).name == taxonomy.name


def test_a_missing_count_matters_only_where_it_decides():
    known = {"memorized": 1, "is_incrementing": 0, "rouge_l": 0, "rouge_3": 0, "sequence_duplicates": np.nan}
    columns = as_columns([known | {"is_repeating": 1}, known | {"is_repeating": 0}])
    assert parse_taxonomy("Non-Memo, Guess, Recite[5], Others").classify(columns).tolist() == [1, UNKNOWN]
