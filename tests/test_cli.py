import contextlib
import io
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memojax import Config, UserError, cli
from memojax.backends.jax.windows import StudyModel
from memojax.config import OPTIONS
from memojax.study.taxonomy.families import expand
from tests import tiny
from tests.conftest import finish, flags, launch

ROOT = Path(__file__).parent.parent


def test_help_lists_the_verbs_and_imports_nothing_heavy():
    text = finish(launch(["-X", "importtime", "-m", "memojax", "--help"], plain=True))
    assert all(f"  {verb} " in text for verb in cli.VERBS)
    assert not {"jax", "numpy", "pyarrow", "transformers"} & {
        line.rpartition("|")[2].strip() for line in text.splitlines()
    }


def test_flags_win_over_the_file(tmp_path):
    (tmp_path / "a.toml").write_bytes(b'\xef\xbb\xbfmodel = ["a", "b"]\r\nseed = 3\r\nepochs = 4\r\n')
    arguments = ["train", f"--config={tmp_path}/a.toml", "--seed", "0", "--model=c", "--duplicate_thresholds=2, 5"]
    assert cli.parse(arguments) == ("train", Config(model="c", seed=0, epochs=4, duplicate_thresholds=[2, 5]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "unknown key 'epoch'; did you mean epochs"),
        ("epochs = true", "epochs must be"),
        ("epochs = ", "not valid TOML"),
    ],
)
def test_a_bad_config_file(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        Config.from_toml(tmp_path / "a.toml")


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5), lambda v: st.lists(v, max_size=2)
)


@given(st.sampled_from(list(OPTIONS)), values)
def test_any_value_is_refused_or_survives_a_round_trip(name, value):
    with contextlib.suppress(UserError):
        config = Config(**{name: value})
        assert Config(**config.given()) == config


@given(st.lists(st.sampled_from([*OPTIONS, " = ", "\n", "\r", "[", "]", '"', "1", "-", ",", ".", "true", "\0", "é"])))
def test_any_config_file_is_read_or_refused(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "fuzzed.toml"
    path.write_bytes("".join(pieces).encode())
    with contextlib.suppress(UserError):
        assert Config.from_toml(path).given().keys() <= tomllib.loads(path.read_text()).keys()


@pytest.mark.parametrize(
    ("name", "count"), [("paper", 54), ("as_released", 54), ("rouge_sweep", 27), ("quickstart", 1)]
)
def test_the_shipped_configs(name, count):
    config = Config.from_toml(ROOT / "configs" / f"{name}.toml")
    assert len(expand(config.taxonomies, config.duplicate_thresholds)) == count


def test_results_go_to_stdout(study, capsys):
    assert cli.main(["report", f"--out={study.path}"]) == 0
    output = capsys.readouterr()
    assert output.out == study.summary() + "\n"
    assert f"{study.ranking['min_f1'][0].as_py():.3f}" in output.out
    assert output.err == "memojax is running on the CPU, in float32 precision.\n"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"samples": "missing.parquet"}, "no such file or folder: .*missing.parquet"),
        ({"corpus": "missing"}, "no such file or folder: .*missing"),
        ({"samples": "words.csv"}, "no `tokens` or `text` column"),
        ({"samples": "short.npy"}, "windows must have 64 tokens"),
        ({"samples": "range.npy"}, "row 1: the id of token 1 is out of the model's range"),
        ({"samples": "bare.npy", "taxonomies": "paper"}, "no `sequence_duplicates` column"),
        ({"model": "./nowhere"}, "unknown model ./nowhere"),
        ({"model": "not a model"}, "unknown model not a model"),
        ({"taxonomies": "Non-Memo, Recall[5], Others"}, "unknown node 'Recall.5.'"),
        ({"train_per_class": 4000}, "class Guess is too small: it has at most 80 windows, and needs 6,000"),
        ({"epochs": 0}, "epochs must be a whole number from 1"),
        ({"split": "random"}, "split must be one of disjoint, suffixes, rows"),
        ({"sampels": "a"}, "sampels.*Did you mean: samples"),
        ({"reuse": "nowhere"}, "nowhere is not a run folder"),
        ({"out": "words.csv"}, "is a file"),
        ({"config": "missing.toml"}, "cannot read the config missing.toml"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_gets_one_line_and_status_2_before_any_work(
    model, table, tmp_path, monkeypatch, capsys, changes, cause
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(StudyModel, "__init__", lambda *_: pytest.fail("the model was loaded"))
    Path("words.csv").write_text("words\nx\n")
    for name, tokens in {
        "short": np.ones((2, 60), int),
        "range": np.full((2, 64), 5000),
        "bare": tiny.random_windows(9),
    }.items():
        np.save(name, tokens)
    assert cli.main(["run", *flags(**{"model": model, "samples": table, "out": "run"} | changes)]) == 2
    output = capsys.readouterr()
    assert not output.out
    assert len([line for line in output.err.splitlines() if not line.startswith("memojax is running on")]) == 1
    assert re.search(cause, output.err)
    assert not Path("run").exists()


def test_a_result_is_printed_in_any_encoding(monkeypatch):
    monkeypatch.setattr(cli, "perform", lambda *_: ("Zo\u00eb", False))
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii", write_through=True))
    assert (cli.main(["report"]), written.getvalue()) == (0, b"Zo\\xeb\n")
