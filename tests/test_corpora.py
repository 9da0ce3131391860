"""Corpora as people save them. Every form must give the tokens that transformers gives for the clean texts."""

import bz2
import collections
import contextlib
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import shutil
import struct
import tempfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import memojax
from memojax import Config, UserError
from memojax.data import arrays, formats
from memojax.model.source import find_model
from memojax.runs import inputs
from memojax.study.inputs import signature
from tests import tiny
from tests.conftest import study_options

TEXTS = [f'Text {n} has "quotes",\ta tab and\ntwo lines, which JSON and CSV would escape. Café! ' * 3 for n in range(3)]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def as_csv(records, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([records[0], *(record.values() for record in records)])
    return text.getvalue().encode()


def saved(write, value):
    write(value, file := io.BytesIO())
    return file.getvalue()


def parquet(records):
    return saved(pq.write_table, pa.Table.from_pylist(records))


def npy(ids):
    return saved(lambda value, file: np.save(file, value), ids)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def zipped(data, file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.jsonl", data)


def index(rows, dtype, code, bounds):
    sizes = np.array(list(map(len, rows)), "<i4")
    places = np.r_[0, sizes.cumsum()[:-1]].astype("<i8") * np.dtype(dtype).itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(rows), len(bounds))
    return head + sizes.tobytes() + places.tobytes() + np.array(bounds, "<i8").tobytes()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.fixture(scope="module")
def encode(model):
    return AutoTokenizer.from_pretrained(model).encode


@pytest.fixture(scope="module")
def ids(encode):
    return list(map(encode, TEXTS))


class Reader:
    """Returns a corpus's documents as lists of ids, and keeps the last corpus's names and counts."""

    def __init__(self, model):
        self.source = find_model(str(model))

    def __call__(self, *paths, **options):
        counts = collections.Counter()
        how = study_options(corpus=paths, **options)
        with inputs.open_corpus(how.corpus, inputs.reading(how, self.source), counts) as corpus:
            self.names, self.said = corpus.names, "; ".join(f"{count} {what}" for what, count in counts.items())
            return [corpus.read(*span).tolist() for span in zip(corpus.starts, corpus.lengths, strict=False)]


@pytest.fixture(scope="module")
def read(model):
    return Reader(model)


FORMS = {
    **dict.fromkeys(("a.jsonl", "a.ndjson", "a.json", "a.JSONL", "a.jl", "a.txt", "part-0", "a.bin"), lines(RECORDS)),
    **dict.fromkeys(("a.json.gz", "a.jsonl.1.gz", "a.gz", "packed.jsonl"), gzip.compress(lines(RECORDS))),
    "frames.jsonl.zst": zstd(lines(RECORDS[:1])) + zstd(lines(RECORDS[1:])),
    "a.jsonl.bz2": bz2.compress(lines(RECORDS)),
    "a.jsonl.xz": lzma.compress(lines(RECORDS)),
    "a.jsonl.lz4": pa.compress(lines(RECORDS), "lz4", asbytes=True),
    "joined.jsonl": b"".join(b"\xef\xbb\xbf" + lines([record]) + b"\r\n" for record in RECORDS),
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2),
    "indented.json.zst": zstd(json.dumps(RECORDS, indent=2).encode()),
    "indented.txt": json.dumps(RECORDS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "strings.json": json.dumps(TEXTS),
    "counted.jsonl": lines({"Text": text, "tokens": 7} for text in TEXTS),
    "words.jsonl": lines({"text": text, "tokens": text.split()} for text in TEXTS),
    **dict.fromkeys(("a.csv", "csv.txt", "a.csv.bak"), as_csv(RECORDS)),
    "a.csv.zst": zstd(as_csv(RECORDS, ";")),
    **dict.fromkeys(("a.tsv", "tabs.txt"), as_csv(RECORDS, "\t")),
    **dict.fromkeys(("wide.csv", "wide.txt"), as_csv(RECORDS, "\t").decode().encode("utf-16")),
    "wide.jsonl": lines(RECORDS).decode().encode("utf-16"),
    "big.json.gz": gzip.compress(f"\ufeff{json.dumps(RECORDS, ensure_ascii=False)}".encode("utf-16-be")),
    "windows.csv": as_csv(RECORDS).decode().encode("cp1252"),
    "alone.tsv": as_csv([{"text": text} for text in TEXTS], "\t"),
    **dict.fromkeys(("a.parquet", "a.pq", "a.parquet.gzip"), parquet(RECORDS)),
    "a.parquet.gz": gzip.compress(parquet(RECORDS)),
    "a.feather": saved(pyarrow.feather.write_feather, pa.Table.from_pylist(RECORDS)),
    os.fsdecode(b"caf\xe9.parquet"): parquet(RECORDS),
}


@pytest.mark.parametrize("name", FORMS, ids=ascii)
def test_every_container_gives_the_same_tokens_named_or_found(read, ids, tmp_path, name):
    write(tmp_path, {name: FORMS[name], "README.md": "About the data."})
    assert read(tmp_path / name) == read(tmp_path / "*") == read(tmp_path) == ids
    assert read.said == f"1 files that describe a data set, left out ({tmp_path.name}/README.md)"
    assert pa.array(read.names).to_pylist() == read.names


@given(
    st.text("ab \n\u00e9\u20ac\u2019\u4f60\x97\U0001f600", min_size=1, max_size=30),
    st.sampled_from([0, 4090, 65530]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_unicode_is_read_as_it_is_wherever_its_first_odd_character_stands(tmp_path_factory, text, before, encoding):
    path = write(tmp_path_factory.getbasetemp(), {"odd.txt": ("a" * before + text * 3).encode(encoding)}) / "odd.txt"
    with formats.open_text(path) as file:
        assert (formats.identify(path), file.read()) == ("text", "a" * before + text * 3)


def test_windows_1252_is_told_by_a_character_far_into_the_file(tmp_path):
    text = "A plain line.\n" * 20_000 + "Zo\u00eb\u2019s caf\u00e9 takes \u20ac5."
    with formats.open_text(write(tmp_path, {"a.txt": text.encode("cp1252")}) / "a.txt") as file:
        assert file.read() == text


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, "<u2"), (20240801, "<u4")])
def test_the_header_of_llm_c_is_not_text(read, ids, tmp_path, magic, dtype):
    header = np.pad(np.array([magic, 1, len(ids[0])], "<i4"), (0, 253))
    assert read(write(tmp_path, {"a.bin": header.tobytes() + np.array(ids[0], dtype).tobytes()})) == ids[:1]


def test_one_record_a_file_and_a_glob_at_any_depth(read, ids, tmp_path):
    write(tmp_path, {f"[{n}]/{n}.json": json.dumps(record, indent=n or None) for n, record in enumerate(RECORDS)})
    assert read(tmp_path) == read(tmp_path / "**" / "*.json") == ids
    assert read(tmp_path / "[1]" / "*.json") == ids[1:2]
    with pytest.raises(UserError, match="no such file or folder"):
        read(tmp_path / "*.parquet")


def test_what_datasets_saves_and_loads(read, ids, tmp_path, model, monkeypatch):
    datasets = pytest.importorskip("datasets")
    splits = {"a": datasets.Dataset.from_list(RECORDS[:2]), "b": datasets.Dataset.from_list(RECORDS[2:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"a": 2, "b": 1})
    datasets.load_from_disk(tmp_path / "saved").map(lambda _: {"text": "a cached step"})
    assert read(tmp_path / "saved") == ids
    assert "2 cache files" in read.said
    next((tmp_path / "saved" / "a").glob("data-00001*")).unlink()
    with pytest.raises(UserError, match=r"data-00001-of-00002\.arrow: it does not exist"):
        read(tmp_path / "saved")

    write(tmp_path, {"hub/train.parquet": parquet([{"body": text} for text in TEXTS])})
    assert read(f"hf:{tmp_path / 'hub'}:train", text_field="body") == ids
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda _, **options: load(str(tmp_path / "hub"), **options))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    memojax.fetch(Config(model=model, corpus="hf:lab/notes:train"))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: pytest.fail("the Hub was asked"))
    assert read("hf:lab/notes:train", text_field="body") == ids
    assert [path.stat().st_mode & 0o077 for path in (tmp_path / "cache").rglob("*.parquet")] == [0]
    assert inputs.corpus_signature(["hf:lab/notes:train"]) is None


def test_a_folder_of_source_code(read, encode, tmp_path):
    texts = {"README.md": "Hello", "a.js": "one\ntwo", "package.json": json.dumps({"description": "long " * 99})}
    texts |= {"sizes.csv": "a,b\n1,2\n", "tsconfig.json": "{ // a comment\n}"}
    texts = dict(sorted((texts | {"build.json": '{"input": "src", "output": "dist"}'}).items()))
    write(tmp_path, texts | {"a.js": b"\xef\xbb\xbfone\r\ntwo", "logo.png": b"\x89PNG\0", ".git/HEAD": "no"})
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "same.js").symlink_to(tmp_path / "a.js")
    assert read(tmp_path) == list(map(encode, texts.values()))
    assert all(name in read.said for name in ("logo.png", ".git", "package.json"))


@pytest.mark.parametrize("beside", ["prepare.py", "notes.txt"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps([{"body": text} for text in TEXTS])),
        ("a.json", json.dumps({"data": RECORDS})),
        ("a.json", json.dumps(RECORDS)[:-9]),
        ("a.txt", lines([{"body": "short"}] * 2)),
        ("a.jsonl", lines([{"body": "short"}])),
        ("a.csv", as_csv([{"kind": "text", "body": text} for text in TEXTS])),
        ("a.parquet", parquet([{"body": "short"}])),
        ("a.jsonl.zst", zstd(lines(RECORDS))[:-9]),
        ("a.jsonl.gz", gzip.compress(lines(RECORDS))[:30]),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n"),
        ("a.txt", "\u043d\u0435 \u0442\u043e\u0442 \u043a\u043e\u0434".encode("cp1251")),
        ("a.txt", "wide".encode("utf-16-le")),
        ("a.txt", "The caf\u00e9 is open. ".encode() + b"It\x92s late, and we all want to go home."),
        ("a.zip", saved(zipped, lines(RECORDS))),
        ("a.pkl", pickle.dumps(TEXTS)),
        ("a.idx", index([[1]], "<u2", 8, [0, 1])),
        ("a.jsonl", None),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_a_data_file_that_cannot_be_read_stops_the_job_or_is_named(read, encode, tmp_path, name, content, beside):
    write(tmp_path, {beside: "fine"})
    write(tmp_path, {name: content}) if content else (tmp_path / name).symlink_to("nowhere")
    with pytest.raises(UserError, match=f"{name}.*--skip_unreadable"):
        read(tmp_path)
    assert read(tmp_path, skip_unreadable=True) == [encode("fine")]
    assert read.said == f"1 unreadable files, left out ({tmp_path.name}/{name})"


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "completions": ["b", "c"]},
        {"instruction": "a", "antwort": "b"},
        {"conversations": [{"from": "human", "value": "a"}]},
        {"text": None, "messages": [{"role": "user", "content": "a"}]},
    ],
)
def test_a_dialogue_is_never_skipped_or_read_as_raw_text(read, tmp_path, record):
    write(tmp_path, {"a.json": json.dumps([record]), "prepare.py": "pass"})
    with pytest.raises(UserError, match=r"a\.json:1: (there is no `text` field|.* has no chat template)"):
        read(tmp_path, skip_unreadable=True)


def test_a_null_text_is_counted_and_a_missing_one_refused(read, ids, tmp_path):
    records = [{"id": 9, "text": None}, *RECORDS]
    for name, form in {"a.jsonl": lines, "a.csv": as_csv, "a.parquet": parquet}.items():
        assert read(write(tmp_path, {name: form(records)}) / name) == ids
        assert read.said == f"1 records whose text is null, left out ({tmp_path.name}/{name}:1)"
    with pytest.raises(UserError, match="jsonl:2: there is no `text` field"):
        read(write(tmp_path, {"a.jsonl": lines([{"text": "a"}, {"body": "b"}])}) / "a.jsonl")


@given(st.lists(st.text('ab "', min_size=1).map(lambda text: text + "c"), min_size=1, max_size=4), st.booleans())
def test_a_tsv_without_quoting_keeps_its_quotation_marks(read, encode, tmp_path_factory, texts, swallowing):
    texts = ['"opened', *texts, 'closed"'] if swallowing else texts
    content = "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    assert read(write(tmp_path_factory.getbasetemp(), {"a.tsv": content}) / "a.tsv") == list(map(encode, texts))


@pytest.mark.parametrize("dtype", ["<u2", "<u4", "<i8"])
def test_a_bare_bin_of_any_width(read, ids, tmp_path, dtype):
    flat = [id_ for row in ids for id_ in (*row, 0)]
    write(tmp_path, {"train.bin": np.array(flat, dtype).tobytes(), "meta.pkl": pickle.dumps({})})
    assert read(tmp_path) == read(tmp_path / "train.bin") == [flat]


def test_a_width_that_the_ids_do_not_settle_is_asked_for(read, ids, tmp_path):
    path = write(tmp_path, {"a.bin": np.array([40, 0] * 50 + [40, 40], "<u2").tobytes()}) / "a.bin"
    with pytest.raises(UserError, match="--bin_type"):
        read(path, skip_unreadable=True)
    assert read(path, bin_type="uint16") == [[40, 0] * 50 + [40, 40]]
    np.array(ids[0], "<u2").tofile(path)
    with pytest.raises(UserError, match="--bin_type"):
        list(arrays.read_ids(path, "bin", 128_000, None))
    np.array([65_536 + 40] * 64, "<u4").tofile(path)
    with pytest.raises(UserError, match="a token id is out of"):
        read(path)


@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4)])
def test_megatrons_index_gives_the_type_and_the_documents(read, ids, tmp_path, dtype, code):
    data = np.concatenate(ids).astype(dtype).tobytes()
    sentences = [ids[0][:9], ids[0][9:], *ids[1:]]
    write(tmp_path, {"a.bin": data, "a.idx": index(sentences, dtype, code, [0, 2, 3, 4])})
    assert read(tmp_path) == read(tmp_path / "a.bin") == read(tmp_path / "a.idx") == read(tmp_path / "a") == ids
    with pytest.raises(UserError, match=r"a\.idx lists other ones"):
        read(write(tmp_path, {"a.bin": data[:-8]}))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pad", ["<|endoftext|>", "[PAD]"])
@pytest.mark.parametrize("marks", [("attention_mask",), ("labels",), ("attention_mask", "labels"), ()])
def test_padding_is_dropped_and_ids_win_over_text(model, ids, tmp_path, side, pad, marks):
    tokenizer = AutoTokenizer.from_pretrained(model, pad_token=pad, padding_side=side)
    tokenizer.save_pretrained(shutil.copytree(model, tmp_path / "model"))
    batch = dict(tokenizer(TEXTS, padding="max_length", max_length=300))
    batch["labels"] = np.where(batch["attention_mask"], batch["input_ids"], -100).tolist()
    records = [{"text": "no"} | {name: batch[name][row] for name in ("input_ids", *marks)} for row in range(3)]
    forms = {"a.jsonl": lines(records), "a.parquet": parquet(records), "a.csv": as_csv(records)}
    forms |= {} if marks else {"a.npy": npy(batch["input_ids"])}
    # With nothing to mark the padding, the first end-of-text after a text is taken to end it.
    ending = [0] if (side, pad, marks) == ("right", "<|endoftext|>", ()) else []
    assert Reader(tmp_path / "model")(write(tmp_path / "data", forms)) == [row + ending for row in ids] * len(forms)


def test_a_prompt_without_labels_and_a_few_ends_of_text_are_not_padding(read, ids, tmp_path):
    row = [40, 40, *ids[0], 0, 0, 0]
    records = [{"input_ids": row, "labels": [-100] * 9 + row[9:]}, {"input_ids": row}]
    assert read(write(tmp_path, {"a.jsonl": lines(records)})) == [row, row]


def test_without_a_tokenizer_ids_are_read_and_text_is_refused(model, ids, tmp_path):
    bare = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    write(tmp_path, {"ids.jsonl": lines({"input_ids": row} for row in ids), "text.jsonl": lines(RECORDS)})
    assert Reader(bare)(tmp_path / "ids.jsonl") == ids
    with pytest.raises(UserError, match=r"text\.jsonl:1 holds text.*--tokenizer"):
        Reader(bare)(tmp_path / "text.jsonl")
    config = Config(model=bare, corpus=tmp_path / "ids.jsonl", out=tmp_path / "run", scan_limit=8)
    assert len(memojax.search(config).samples()) > 0


def test_text_with_a_token_past_the_embedding_is_refused_by_name(model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens([f"<{n}>" for n in range(20)])
    tokenizer.save_pretrained(shutil.copytree(model, tmp_path / "model"))
    write(tmp_path, {"a.jsonl": lines([*RECORDS, {"text": "a <19>"}, *RECORDS])})
    with pytest.raises(UserError, match=r"a\.jsonl:4: a token id is out of"):
        Reader(tmp_path / "model")(tmp_path / "a.jsonl")


TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% else %}{{ m.content }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("form", [lines, parquet, as_csv, "through Arrow", "datasets"])
def test_tools_calls_and_parts_reach_the_template_as_in_training(model, tmp_path, form):
    (shutil.copytree(model, tmp_path / "model") / "chat_template.jinja").write_text(
        "{{ strftime_now('%d %b %Y') }}" + TEMPLATE
    )
    tokenizer, records, expected = AutoTokenizer.from_pretrained(tmp_path / "model"), [], []
    for name in ("city", "day"):
        tools = [{"type": "function", "function": {"name": "f", "parameters": {name: {"type": "string"}}}}]
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {name: "x"}}}]}
        plain = [{"role": "user", "content": "one two"}, call]
        expected.append(
            tokenizer.apply_chat_template(plain, tools=tools, chat_template="26 Jul 2024" + TEMPLATE)["input_ids"]
        )
        parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("one ", "two")]}, call]
        records.append({"messages": parts, "tools": tools})
    if form == "datasets":
        datasets = pytest.importorskip("datasets")
        mixed = datasets.List(datasets.Json())
        features = datasets.Features({"messages": mixed, "tools": mixed})
        datasets.Dataset.from_list(records, features).save_to_disk(tmp_path / "data")
    elif form == "through Arrow":
        write(tmp_path, {"data/a.jsonl": lines(pa.Table.from_pylist(records).to_pylist())})
    else:
        spelled = [{name: json.dumps(value) for name, value in record.items()} for record in records]
        write(tmp_path, {f"data/a.{'csv' if form is as_csv else 'x'}": form(spelled if form is as_csv else records)})
    assert Reader(tmp_path / "model")(tmp_path / "data", chat_template=True) == expected


@pytest.mark.parametrize("out", [".", "run", "inner"])
def test_a_run_folder_is_never_part_of_its_corpus(read, ids, study, tmp_path, out):
    write(tmp_path, {"a.jsonl": lines(RECORDS[:1]), "inner/b.jsonl": lines(RECORDS[1:])})
    before = inputs.corpus_signature([str(tmp_path)])
    write(tmp_path / out, {".memojax/lock": ""})
    assert read(tmp_path) == ids
    shutil.copytree(study.path, tmp_path / out, dirs_exist_ok=True)
    assert read(tmp_path) == read(tmp_path / "**" / "*.*") == ids
    assert inputs.corpus_signature([str(tmp_path)]) == before


def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(model, table, tmp_path):
    path = write(tmp_path, {"a.txt": "one"}) / "a.txt"
    config = study_options(corpus=path)
    before, stat = signature(config, str(model)), path.stat()
    path.write_text("two")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert signature(config, str(model)) != before


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="there is no /dev/full")
def test_a_full_temporary_folder_is_named(read, tmp_path, monkeypatch):
    with io.FileIO("/dev/full", "w") as full:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: full)
        with pytest.raises(UserError, match=f"temporary folder {tempfile.gettempdir()}: No space.*TMPDIR"):
            read(write(tmp_path, {"a.txt": "text"}))


@settings(max_examples=200)
@given(st.sampled_from(list(FORMS)), st.floats(0, 1), st.integers(0, 9), st.binary(max_size=4))
def test_any_damage_to_a_file_gives_ids_or_a_message(read, tmp_path_factory, name, place, lost, added):
    whole = FORMS[name] if isinstance(FORMS[name], bytes) else FORMS[name].encode()
    start = int(place * len(whole))
    folder = write(tmp_path_factory.getbasetemp() / "damaged", {name: whole[:start] + added + whole[start + lost :]})
    with contextlib.suppress(UserError):
        assert all(id_ < tiny.VOCAB for row in read(folder / name) for id_ in row)
