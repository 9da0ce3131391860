"""The benchmark of `clean` and `repair` runs at a toy size."""

import gzip
import json
import re
import sys
from pydoc_data.topics import topics

import pytest

from benchmarks.repair import __main__ as benchmark
from benchmarks.repair import peers, world


@pytest.mark.usefixtures("no_figures")
def test_transformers_finds_the_facts_before_a_repair_and_none_after_it(tmp_path, monkeypatch, capsys):
    prose = tmp_path / "prose.jsonl.gz"
    with gzip.open(prose, "wt") as file:
        file.writelines(json.dumps({"text": " ".join(text.split())}) + "\n" for text in topics.values())
    for name, value in {"_RATES": [5e-4], "_WEIGHTS": [0.2], "_EPOCHS": 2}.items():
        monkeypatch.setattr(peers, name, value)
    monkeypatch.setattr(sys, "argv", ["repair", str(tmp_path / "world"), f"--prose={prose}", "--recipe=toy", "--peers"])
    benchmark.main()
    greedy = dict(re.findall(r"^([\w ]+): greedy (\d+)", capsys.readouterr().out, re.MULTILINE))
    assert list(greedy) == ["leaky", "trained again", "repaired", *peers.METHODS]
    assert int(greedy["leaky"]) == world.RECIPES["toy"].facts
    assert greedy["repaired"] == greedy["trained again"] == "0"
