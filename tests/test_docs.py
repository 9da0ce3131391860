"""The manual's commands and programs, run on a small random model that stands in for every model they name."""

import gzip
import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import memojax
from memojax import cli
from memojax.config import OPTIONS
from memojax.data import hub
from memojax.runs.job import Job
from memojax.study.taxonomy import families
from tests import manual, tiny
from tests.conftest import SMALL
from tests.test_cmr import free_recall

GUIDES = ("paper", "report", "heads", "audit", "own-taxonomy", "usage")
STATUSES = {"Pass": 0, "Fail": 1, "Incomplete": 3}
PAGES = [*manual.ROOT.glob("*.md"), *manual.ROOT.glob("docs/*.md")]


@pytest.fixture
def stand_ins(model, lm, table, tmp_path, monkeypatch, no_figures):
    """The files that the manual names, and small sizes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    rows = pq.read_table(table).append_column("source", pa.array(["a", "b"] * 120))
    rows = rows.append_column("is_licence", pa.array(np.arange(240) % 4 < 2))
    losses = {"prefix_loss": np.arange(240) % 4 * 1.0, "suffix_loss": np.arange(240) % 4 * 0.07}
    pq.write_table(pa.table({name: rows[name] for name in rows.column_names} | losses), "windows.parquet")
    folder = shutil.copytree(model, "runs/planted/model")
    (Path(folder) / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    shutil.copytree(folder, "my-model")
    shutil.copytree(manual.ROOT / "configs", "configs")
    texts = lm.tokenizer.decode(tiny.mixed_windows(lm, 36)[0].reshape(3, -1))
    for name in ("documents", "runs/planted/corpus", "runs/planted/heldout"):
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"text": text, "body": text}) for text in texts))
    for name in ("desk", "again"):
        shutil.copytree(folder, f"runs/{name}/trainer/checkpoint-1")
    turns = [
        [{"role": "user", "content": text[64:96]}, {"role": "assistant", "content": text[96:128]}] for text in texts
    ]
    for name in ("chats", "runs/desk/train", "runs/desk/heldout"):
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"messages": messages}) for messages in turns))
    Path("pairs.jsonl").write_text("\n".join(json.dumps({"ticket": text[:9], "fix": text[9:20]}) for text in texts))
    pa.csv.write_csv(pa.Table.from_pylist(free_recall("bca", "abdc", "cdb")), "recall.csv")
    Path("secrets.txt").write_text(texts[0][100:110])
    Path("texts").mkdir()
    Path("texts/a.txt.gz").write_bytes(gzip.compress(texts[0].encode()))

    def download(repository, filename, revision):
        if not (model / filename).exists():
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        return str(model / filename)

    def small(cls, folder, given, resolve=Job.resolve.__func__):
        sizes = {"train_per_class": 4, "eval_per_class": 4, "epochs": SMALL["epochs"], "draws": 2, "icl_draws": 1}
        few = {name: min(2, given[name]) for name in given.keys() & {"repeats", "prompts"}}
        models = {"model": given["model"][:2]} if "model" in given else {}
        return resolve(cls, folder, given | sizes | few | models | {"code_detector": "builtin"})

    def first_two(family):
        return lambda *arguments: [families.parse_taxonomy("Non-Memo, Guess, Others"), family(*arguments)[0]]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "_stream", lambda *_: iter([rows]))
    monkeypatch.setattr(Job, "resolve", classmethod(small))
    for name in ("paper", "rouge_sweep"):
        monkeypatch.setattr(families, name, first_two(getattr(families, name)))
    # Another test computes the table.
    monkeypatch.setattr(memojax.cmr, "compute_table", lambda seed: memojax.cmr.shipped_table())


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in GUIDES)])
def test_the_commands_and_programs_run(stand_ins, page, capsys):
    commands = [words[1:] for words in manual.commands(page) if words[0] == "memojax"]
    assert commands
    for words in commands:
        status, printed = cli.main(words), capsys.readouterr()
        # The stand-in is never trained again, so under a limit only its verdict says what the status must be.
        has_limit = any(word.startswith("--fail_above") for word in words)
        verdict = json.loads(printed.out)["verdict"] if has_limit and "--json" in words else printed.out
        expected = STATUSES[verdict.partition(":")[0]] if has_limit else 0
        assert printed.out and status == expected, (words, printed.err[-500:])
    exec("\n".join(manual.blocks(page, "python")), {})


def test_every_option_and_verb_is_in_the_manual():
    text = (manual.ROOT / "docs" / "usage.md").read_text()
    assert [name for name in (*OPTIONS, *cli.VERBS) if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
