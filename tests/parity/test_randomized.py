"""The randomized experiment, at a toy size."""

import collections
import json
import sysconfig
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import memojax
from tests.conftest import finish, launch

SCALE = 0.01


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    work = tmp_path_factory.mktemp("randomized")
    tables = ("".join(f" {word} {n};" for n in range(start, start + 40)) for word in "abcd" for start in (1, 101, 201))
    (work / "tables.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in tables))
    library = Path(sysconfig.get_path("stdlib"))
    corpora = [work / "tables.jsonl", library / "argparse.py", library / "calendar.py"]
    arguments = [f"--out={work}/r", f"--scale={SCALE}", *(f"--corpus={path}" for path in corpora)]
    finish(launch(["examples/randomized.py", *arguments]))
    return work / "r"


def test_the_counts_are_true_and_decide_what_is_memorized(experiment):
    rows = pq.read_table(experiment / "mixed.parquet").to_pylist()
    plain = [row for row in rows if row["kind"] == "plain"]
    assert plain == pq.read_table(experiment / "plain.parquet").to_pylist()
    assert collections.Counter(row["sequence_duplicates"] for row in plain) == {0: 5, 4: 1, 16: 1, 32: 7, 128: 5}
    owners = {(row["sequence_id"], tuple(row["tokens"][at : at + 16])) for row in rows for at in range(49)}
    assert len(owners) == len({run for _, run in owners})
    memorized = memojax.load_model(experiment / "model").memorized([row["tokens"] for row in plain])
    copies = np.array([row["sequence_duplicates"] for row in plain])
    assert (memorized[copies == 0].any(), memorized[copies == 128].all()) == (False, True)


def test_its_config_runs_and_two_classes_get_their_auc(experiment, no_figures):
    config = memojax.Config.from_toml(experiment / "plain.toml", repeats=1, controls=False, epochs=1)
    assert memojax.Config.from_toml(experiment / "mixed.toml").repeats == 3
    rows = memojax.run(config, "train").predictions().to_pylist()
    odds = collections.defaultdict(float)
    for row in (row for row in rows if row["taxonomy"] == "Non-Memo, Others"):
        odds[row["label"], row["sequence_id"]] += np.log(row["probabilities"][0] / row["probabilities"][1])
    expected = np.mean([odds[a] > odds[b] for a in odds for b in odds if (a[0], b[0]) == ("Non-Memo", "Others")])
    arguments = [f"--run={experiment}/plain", "--taxonomy=Non-Memo, Others", "--classes=0,1"]
    assert f"{'CNNs':29}{expected:.3f}" in finish(launch(["examples/two_classes.py", *arguments]))
