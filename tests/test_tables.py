import contextlib
import csv
import gzip
import io
import json
import lzma
import sys

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memojax import UserError
from memojax.data import files, read
from memojax.data.table import TableStamp, read_stored_samples, token_lists, write_samples
from memojax.model.source import find_model
from memojax.shapes import PAPER
from memojax.study.inputs import read_table
from tests import tiny
from tests.conftest import study_options

TOKENS = tiny.random_windows(3)
ROWS = [
    {
        "sequence_id": 7 + i,
        "tokens": TOKENS[i].tolist(),
        "memorized": i == 1,
        "rouge_l": 0.25 * i,
        "sequence_duplicates": 1000 + i,
    }
    for i in range(3)
]


@pytest.fixture(scope="module")
def load(model):
    source = find_model(str(model))
    return lambda *paths, **options: read_table(study_options(samples=paths, **options), source)


def as_csv(rows, delimiter=",", cell=str, heading=str):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [list(map(heading, rows[0])), *(list(map(cell, r.values())) for r in rows)]
    )
    return text.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(path, content):
    if isinstance(content, list):
        pq.write_table(pa.Table.from_pylist(content), path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


FORMS = {
    "plain.parquet": ROWS,
    "plain.jsonl": as_jsonl(ROWS),
    "plain.csv": as_csv(ROWS),
    "bom.jsonl": "\ufeff" + as_jsonl(ROWS).replace("\n", "\r\n\r\n"),
    "bom.CSV": "\ufeff" + as_csv(ROWS),
    "packed.csv.gz": gzip.compress(as_csv(ROWS).encode()),
    "packed.jsonl.gz": gzip.compress(as_jsonl(ROWS).encode()),
    "packed.jsonl.zst": pa.compress(as_jsonl(ROWS).encode(), "zstd", asbytes=True),
    "packed.csv.xz": lzma.compress(as_csv(ROWS).encode()),
    "array.json": json.dumps(ROWS, indent=1),
    "tabs.tsv": as_csv(ROWS, "\t"),
    "excel.csv": "sep=;\r\nMy windows;;\r\n;;\r\n"
    + as_csv(ROWS, ";", lambda v: str(v).upper().replace(".", ","))
    + ";;;;\r\n",
    "headings.csv": as_csv(ROWS, heading=lambda name: f" {name.replace('_', ' ').title()} "),
    "numpy.csv": as_csv(ROWS, cell=lambda v: str(np.array(v))),
    "numpy_repr.csv": as_csv(ROWS, cell=lambda v: repr(np.array(v, np.int32)) if isinstance(v, list) else v),
    "index.csv": as_csv([{"": i} | row for i, row in enumerate(ROWS)]),
    "floats.csv": as_csv(ROWS, cell=lambda v: float(v) if type(v) is int and v < 10 else v),
    "input_ids.jsonl": as_jsonl(ROWS).replace('"tokens"', '"input_ids"'),
    "numbers.jsonl": as_jsonl(ROWS).replace("true", "1").replace("false", '"no"'),
    "score.parquet": [
        {k: v for k, v in row.items() if k != "memorized"} | {"memorization_score": 1 - (not row["memorized"]) / 32}
        for row in ROWS
    ],
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_table_reads_the_same(load, tmp_path, name):
    samples = load(write(tmp_path / name, FORMS[name])).samples
    assert samples.ids.to_pylist() == [7, 8, 9]
    assert (samples.tokens == TOKENS).all()
    assert samples.columns["memorized"].tolist() == [0, 1, 0]
    assert samples.columns["rouge_l"].tolist() == [0, 0.25, 0.5]
    assert samples.columns["sequence_duplicates"].tolist() == [1000, 1001, 1002]


def test_ids_that_pandas_keeps_as_a_range(load, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK", 2)
    frame = pa.Table.from_pylist(ROWS).drop_columns("sequence_id").to_pandas()
    frame.set_axis(range(7, 13, 2)).rename_axis("sequence_id").to_parquet(tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet").samples.ids.to_pylist() == [7, 9, 11]


def test_arrays_of_tokens(load, tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(TOKENS.astype(">i2")))
    np.pad(TOKENS, ((0, 0), (0, 2049 - 64)), constant_values=9).astype("<u2").tofile(tmp_path / "document.bin")
    for name in ("a.npy", "document.bin"):
        samples = load(tmp_path / name).samples
        assert (samples.tokens == TOKENS).all()
        assert samples.ids.to_pylist() == [0, 1, 2]
    assert (load(tmp_path / "document.bin", max_rows=2).samples.tokens == TOKENS[:2]).all()


def test_a_pickled_array_is_not_loaded(load, tmp_path):
    np.save(tmp_path / "a.npy", TOKENS.astype(object))
    with pytest.raises(UserError, match="cannot read"):
        load(tmp_path / "a.npy")


def test_text_keeps_its_whitespace_and_each_length_has_a_counted_outcome(load, lm, tmp_path):
    exact = ' two\r\nlines, "quoted"\t'.ljust(64)
    found = load(write(tmp_path / "t.csv", as_csv([{"text": text} for text in ("short", exact, "x" * 99)])))
    assert lm.tokenizer.decode(found.samples.tokens) == [exact, "x" * 64]
    assert found.samples.ids.to_pylist() == [1, 2]
    assert found.counts == {"texts cut to their first 64 tokens": 1, "texts of fewer than 64 tokens, left out": 1}


def test_a_folder_or_a_glob_of_shards_is_one_table(load, tmp_path):
    write(tmp_path / "README.md", "About the data.")
    write(tmp_path / "part-0.parquet", ROWS[:2])
    pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS[2:]), tmp_path / "part-1.arrow")
    for spec in (tmp_path, tmp_path / "part-*"):
        assert (load(spec).samples.tokens == TOKENS).all()


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_text_field_names_the_column(load, lm, tmp_path, name):
    rows = [{"text": "n" * 64, "tokens": [1] * 64, "Body": text} for text in lm.tokenizer.decode(TOKENS)]
    path = write(tmp_path / name, {"a.csv": as_csv, "a.jsonl": as_jsonl, "a.parquet": list}[name](rows))
    assert (load(path, text_field="body").samples.tokens == TOKENS).all()
    with pytest.raises(UserError, match="has no `prose` column"):
        load(path, text_field="prose")


def test_only_the_opening_of_a_long_text_is_tokenized(load, lm, tmp_path, monkeypatch):
    text, sizes, encode = "a long text " * 9000, [], type(lm.tokenizer).encode
    expected = lm.tokenizer.encode(text)[:64]
    monkeypatch.setattr(read, "_OPENING", 10)
    monkeypatch.setattr(type(lm.tokenizer), "encode", lambda self, x: sizes.append(len(str(x))) or encode(self, x))
    assert (load(write(tmp_path / "a.parquet", [{"text": text}])).samples.tokens == expected).all()
    assert max(sizes) < 1000


def test_ids_that_only_look_like_numbers_stay_text(load, tmp_path):
    rows = [row | {"sequence_id": id_} for row, id_ in zip(ROWS, ("007", "7", "8"), strict=True)]
    assert load(write(tmp_path / "t.csv", as_csv(rows))).samples.ids.to_pylist() == ["007", "7", "8"]


def test_tables_are_joined_on_their_ids(load, tmp_path):
    found = load(write(tmp_path / "a.parquet", ROWS[:2]), write(tmp_path / "b.csv", as_csv(ROWS[1:])))
    assert (found.samples.tokens == TOKENS).all()
    assert found.counts == {"rows that repeat another's id and tokens, left out": 1}


def test_the_users_columns_survive_even_under_our_names(load, tmp_path):
    rows = [row | {"Topic": [i, "x"][i % 2], "category": "law", "is_code": True} for i, row in enumerate(ROWS)]
    samples = load(write(tmp_path / "t.jsonl", as_jsonl(rows))).samples
    write_samples(tmp_path / "out.parquet", samples, np.array([0, 1, -1]), TableStamp("", "", "", None))
    stored = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert (stored["Topic"], stored["input_category"], stored["input_is_code"]) == (
        ["0", "x", "2"],
        ["law"] * 3,
        [True] * 3,
    )
    assert (stored["category"], stored["is_code"]) == (["Non-Memo", "Guess", None], [None] * 3)
    assert read_stored_samples(tmp_path / "out.parquet", tiny.VOCAB, PAPER).digest() == samples.digest()


def test_the_column_detector_reads_is_code_or_nl_scores_and_never_falls_back(load, tmp_path):
    scores = pa.table({"tokens": token_lists(TOKENS), "nl_scores": pa.array([0.45, 0.46, 0.1], pa.float32())})
    pq.write_table(scores, tmp_path / "scores.parquet")
    assert load(tmp_path / "scores.parquet", code_detector="column").samples.columns["is_code"].tolist() == [1, 0, 1]
    flagged = write(tmp_path / "flags.parquet", [row | {"is_code": row["memorized"]} for row in ROWS])
    assert load(flagged, code_detector="column").samples.columns["is_code"].tolist() == [0, 1, 0]
    with pytest.raises(UserError, match="needs an `is_code` or `nl_scores` column"):
        load(write(tmp_path / "none.parquet", ROWS), code_detector="column")


def second_row(**changes):
    return [ROWS[0], ROWS[1] | changes]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", [{"words": "x"}], "no `tokens` or `text` column .it has words"),
        ("a.csv", "words\nx\n", "no `tokens` or `text` column"),
        ("a.parquet", second_row(tokens=[1] * 63), "row 2: the window has 63 tokens"),
        ("a.parquet", second_row(tokens=None), "row 2: the window has 0 tokens"),
        ("a.jsonl", as_jsonl(second_row(tokens=[1] * 65)), "row 2: the window has 65 tokens"),
        ("a.jsonl", as_jsonl(second_row(tokens=[65_537] * 64)), "row 2: the id of token 1 is out of"),
        ("a.jsonl", as_jsonl(second_row(tokens=[-1] * 64)), "row 2: the id of token 1 is out of"),
        ("a.jsonl", as_jsonl(second_row(tokens=[1.5] * 64)), "row 2: item 1 of `tokens` is not"),
        ("a.jsonl", as_jsonl(second_row(tokens=[None] + [1] * 63)), "row 2: item 1 of `tokens` is not"),
        ("a.csv", as_csv(second_row(tokens="[1 2 ... 63 64]")), "row 2: `tokens` is not a whole list"),
        ("a.csv", as_csv(second_row(memorized="maybe")), "row 2: `memorized` must be true or false"),
        ("a.csv", as_csv(second_row(rouge_l=50)), "row 2: `rouge_l` must be a number from"),
        ("a.csv", as_csv(second_row(sequence_duplicates="1.000")), "row 2: `sequence_duplicates` must be a count"),
        ("a.csv", as_csv(second_row(sequence_id=7)), "row 2: an earlier row has the same `sequence_id`"),
        ("a.csv", as_csv(second_row(sequence_id="")), "row 2: `sequence_id` is empty"),
        ("a.csv", "tokens\n[1, 2]\n", "row 1: 2 cells under 1 headings"),
        ("a.csv", "tokens,input_ids\n1,2\n", "two columns that mean `tokens`"),
        ("a.csv", "text\nshort\n", "every text is shorter than a window"),
        ("a.csv", "tokens\n", "has no rows"),
        ("a.csv", as_csv(ROWS).encode() + b"\x81\x8d", "not text in UTF-8"),
        ("a.jsonl", as_jsonl(ROWS)[:-9], "line 3: not JSON Lines"),
        ("a.csv.gz", gzip.compress(as_csv(ROWS).encode())[:-30], "cannot read"),
        ("a.parquet", "not parquet", "cannot read"),
        ("a.bin", b"\0" * 100, "not whole rows of 2,049"),
        ("a.bin", np.full(2049, 7, "<u4").tobytes(), "not whole rows of 2,049 uint16"),
        ("a.jsonl", as_jsonl([{"text": "a" * 64}, {"text": ["b"] * 64}]), "record 2: `text` must hold text"),
        ("a.xlsx", "", "unknown kind of table"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_bad_table_is_refused_with_its_cause(load, tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        load(write(tmp_path / name, content))


@settings(max_examples=300)
@given(st.sampled_from(list(FORMS)), st.floats(0, 1), st.integers(0, 9), st.binary(max_size=4))
def test_any_damage_to_a_file_gives_windows_or_a_message(load, tmp_path_factory, name, place, lost, added):
    path = write(tmp_path_factory.getbasetemp() / name, FORMS[name])
    whole, start = path.read_bytes(), int(place * path.stat().st_size)
    with contextlib.suppress(UserError):
        tokens = load(write(path, whole[:start] + added + whole[start + lost :])).samples.tokens
        assert tokens.shape[1] == 64
        assert tokens.max() < tiny.VOCAB


CELLS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("a"), inner),
    max_leaves=3,
)


@settings(max_examples=300)
@given(st.sampled_from([*ROWS[0], "text", "category", "is_code", "own"]), CELLS, st.booleans(), st.booleans())
def test_any_cell_is_read_or_refused_and_spares_its_neighbours(load, tmp_path_factory, column, cell, all_rows, as_text):
    rows = [row | {column: cell} if all_rows or row is ROWS[1] else row | {column: row.get(column)} for row in ROWS]
    path = tmp_path_factory.getbasetemp() / ("cells.csv" if as_text else "cells.jsonl")
    with contextlib.suppress(UserError):
        samples = load(write(path, (as_csv if as_text else as_jsonl)(rows))).samples
        assert (samples.tokens == TOKENS).all()
        write_samples(path.with_suffix(".parquet"), samples, np.zeros(3, int), TableStamp("", "", "", None))


def test_a_line_past_the_limit_is_refused(load, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LONGEST_LINE", 200)
    with pytest.raises(UserError, match="a line of more than 200 characters"):
        load(write(tmp_path / "a.jsonl", as_jsonl(ROWS)))


@pytest.mark.parametrize("name", ["plain.parquet", "plain.csv"])
def test_a_table_past_the_limit_is_refused(load, tmp_path, monkeypatch, name):
    monkeypatch.setattr(read, "MOST_ROWS", 2)
    with pytest.raises(UserError, match="more than 2 rows; --max_rows"):
        load(write(tmp_path / name, FORMS[name]))
    assert len(load(tmp_path / name, max_rows=2).samples) == 2


def test_an_array_past_the_limit_is_refused_unread(load, tmp_path, monkeypatch):
    monkeypatch.setattr(read, "_convert", lambda *_: pytest.fail("rows were read"))
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, (read.MOST_ROWS + 1, 64))  # a sparse file
    with pytest.raises(UserError, match="more than 20,000,000 rows"):
        load(tmp_path / "a.npy")


def test_stamps_of_another_model_and_another_tokenizer(study, tmp_path):
    stamped = study_options(samples=study.path / "tiny" / "samples.parquet")
    same = read_table(stamped, find_model(study.record["models"]["tiny"]["id"]))
    assert (same.samples.columns["memorized"] == 1).sum() == study.samples()["memorized"].to_pylist().count(True)
    other = tiny.write_model(tmp_path, seed=1)
    assert np.isnan(read_table(stamped, find_model(str(other))).samples.columns["memorized"]).all()
    tiny.write_tokenizer(other, reverse=True)
    with pytest.raises(UserError, match="ids of the tokenizer of"):
        read_table(stamped, find_model(str(other)))


def test_only_a_compressed_file_needs_xopen(load, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xopen", None)
    for name in ("plain.parquet", "plain.jsonl", "plain.csv"):
        assert (load(write(tmp_path / name, FORMS[name])).samples.tokens == TOKENS).all()
    with pytest.raises(UserError, match="xopen"):
        load(write(tmp_path / "packed.csv.gz", FORMS["packed.csv.gz"]))


def test_a_repeated_heading_is_kept_apart_unless_its_column_is_read(load, tmp_path):
    header, *rows = as_csv(ROWS).splitlines()
    content = "\n".join([f"{header},note,note,,", *(f"{row},a,b,c,d" for row in rows)])
    carried = load(write(tmp_path / "a.csv", content)).samples.carried
    first_row = {name: column[0].as_py() for name, column in carried.items()}
    assert first_row == {"note": "a", "note_7": "b", "column_8": "c", "column_9": "d"}
    with pytest.raises(UserError, match="two columns named `memorized`"):
        load(write(tmp_path / "a.csv", content.replace("note", "memorized")))
