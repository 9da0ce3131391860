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
    arguments = [f"--out={work}/r", f"--scale={SCALE}", "--study=curve-300", *(f"--corpus={path}" for path in corpora)]
    (work / "printed").write_text(finish(launch(["examples/randomized.py", *arguments], plain=True)))
    return work / "r"


def test_the_counts_are_true_and_decide_what_is_memorized(experiment):
    rows = pq.read_table(experiment / "mixed.parquet").to_pylist()
    plain = [row for row in rows if row["kind"] == "plain"]
    assert plain == pq.read_table(experiment / "plain.parquet").to_pylist()
    assert collections.Counter(row["sequence_duplicates"] for row in plain) == {0: 24, 4: 1, 16: 1, 32: 19, 128: 5}
    owners = {(row["sequence_id"], tuple(row["tokens"][at : at + 16])) for row in rows for at in range(49)}
    assert len(owners) == len({run for _, run in owners})
    memorized = memojax.load_model(experiment / "model").memorized([row["tokens"] for row in plain])
    copies = np.array([row["sequence_duplicates"] for row in plain])
    assert (memorized[copies == 0].any(), memorized[copies == 128].all()) == (False, True)


def test_it_runs_its_studies_and_prints_the_auc_of_two_classes(experiment):
    configs = {path.stem: memojax.Config.from_toml(path) for path in experiment.glob("*.toml")}
    assert (len(configs), configs["mixed"].repeats, configs["curve-1500"].train_per_class) == (5, 3, 15)
    rows = memojax.open_run(experiment / "curve-300").predictions().to_pylist()
    odds = collections.defaultdict(float)
    for row in (row for row in rows if row["epoch"] == 8):
        odds[row["label"], row["sequence_id"]] += np.log(row["probabilities"][0] / row["probabilities"][1])
    expected = np.mean([odds[a] > odds[b] for a in odds for b in odds if (a[0], b[0]) == ("Non-Memo", "Others")])
    printed = (experiment.parent / "printed").read_text()
    assert f"{'CNNs':29}{expected:.3f}" in printed
    arguments = [f"--run={experiment}/curve-300", "--taxonomy=Non-Memo, Others", "--classes=0,1"]
    lines = finish(launch(["examples/two_classes.py", *arguments])).splitlines()
    assert [line[:29].strip() for line in lines[-3:]] == ["source", "probe of the prefix", "tokens of the prefix"]
    assert all(line in printed for line in lines[-7:])
