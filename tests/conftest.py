import functools
import os
import re
import shutil
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import jax
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import settings

import memojax
from memojax import devices
from memojax.data.table import token_lists, token_rows
from memojax.report import style
from memojax.runs.folder import RunFolder
from memojax.study.job import StudyJob
from memojax.study.probe.tuning import CPU, GPU
from tests import quick, tiny

# The tests state what a CPU computes, and a GPU would take an hour to compile them. test_gpu.py compares the two.
jax.config.update("jax_platforms", "cpu")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Every way to compute the CNNs. A CPU runs those for a GPU too. Of TF32's rounding it has only that of `patches`.
KERNELS = {
    f"{device} {name}": kernels
    for device, tuning in {"cpu": CPU, "gpu": GPU}.items()
    for name, kernels in tuning.convolutions.items()
}
SMALL = {"train_per_class": 24, "eval_per_class": 12, "epochs": 2}
TEXTS = ("</script><img src=x onerror=alert(1)>", "$x_1^$", "=1+1")
AWKWARD = "".join(TEXTS)


def pytest_collection_modifyitems(items):
    """Slow files go first, so that the two processes end together. Side by side, these compile different programs."""
    slow = [
        "test_gpu",
        "test_devices",
        "test_memorization",
        "test_grid",
        "test_shapes",
        "test_docs",
        "test_pages",
        "test_controls",
    ]
    items.sort(key=lambda item: [*slow, item.path.stem].index(item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Compiled programs are shared by the tests' processes, and stay out of the user's cache."""
    from huggingface_hub import constants

    os.environ["HF_HOME"] = constants.HF_HOME
    os.environ.pop("TQDM_DISABLE", None)  # Importing the benchmarks sets it, and some tests wait for a progress bar.
    own = tmp_path_factory.getbasetemp()
    os.environ["XDG_CACHE_HOME"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")
    devices.start(None, None, None)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.03)


@pytest.fixture(scope="session")
def reference():
    """The folder of real windows and published values, which is not part of the project."""
    folder = os.environ.get("MEMOJAX_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MEMOJAX_REFERENCE_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "tiny", edit=tiny.only_letters)


@pytest.fixture(scope="session")
def lm(model):
    return memojax.load_model(model)


@pytest.fixture(scope="session")
def table(lm, tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "windows.parquet"
    pq.write_table(tiny.study_table(lm), path)
    return path


@pytest.fixture(scope="session")
def study(model, table, tmp_path_factory):
    """A finished study. A test that changes it works on a copy."""
    return memojax.run(
        memojax.Config(model=model, samples=table, out=tmp_path_factory.mktemp("runs") / "study", **SMALL)
    )


@pytest.fixture(scope="session")
def awkward(model, lm, table, tmp_path_factory):
    """A study in which text, ids and names look like markup, mathematics and formulas."""
    work, rows = tmp_path_factory.mktemp("awkward"), pq.read_table(table)
    windows = token_rows(rows["tokens"]).copy()
    windows[::3, 64 - len(AWKWARD) :] = lm.tokenizer.encode([AWKWARD])[0]
    rows = rows.set_column(1, "tokens", token_lists(windows)).set_column(
        0, "sequence_id", pa.array([f"{AWKWARD}{row}" for row in range(240)])
    )
    pq.write_table(rows, work / "t.parquet")
    folder = shutil.copytree(model, work / "$x_1^$ <img src=x>")
    names = ["Non-Memo, Guess, Others", "Non-Memo, Recite[5], Others"]
    config = memojax.Config(
        model=folder, samples=work / "t.parquet", out=work / "run", taxonomies=names, split="rows", **SMALL
    )
    return memojax.run(config)


@pytest.fixture
def copy(study, tmp_path):
    return shutil.copytree(study.path, tmp_path / "moved")


@pytest.fixture(autouse=True)
def _keep_signals():
    """The command takes over SIGTERM."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def compiled(caplog):
    """Gives the names of the programs compiled since it was last called."""

    def names():
        found = re.findall(r"Finished XLA compilation of jit\((\w+)\)", caplog.text)
        caplog.clear()
        return found

    jax.config.update("jax_log_compiles", True)  # The context manager would miss other threads.
    yield names
    jax.config.update("jax_log_compiles", False)


@pytest.fixture
def unoptimized():
    """For a test that compiles CNNs of its own, and takes only a few steps with them."""
    jax.config.update("jax_disable_most_optimizations", quick.WANTED)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes most of a small job's time, and test_report.py covers it."""
    monkeypatch.setattr(style, "render", lambda *_, **__: dict.fromkeys(style.FORMATS, b"figure"))


def study_options(**given):
    """The study's options, as a job in a new folder gets them."""
    return StudyJob.resolve(RunFolder("no such folder"), memojax.Config(**given).given())


def flags(**options):
    return [
        f"--{name}={one}" for name, value in options.items() for one in (value if isinstance(value, list) else [value])
    ]


def launch(arguments, device_count=1, plain=False, **environment):
    """Starts Python with that many CPU devices. Unless it is `plain`, it compiles as this process does."""
    if quick.WANTED and not plain:
        arguments = ["-m", "tests.quick", *arguments]
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)} | environment
    root = Path(__file__).parent.parent
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=variables,
        cwd=root,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A shell starts its background jobs with SIGINT ignored, and their children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@functools.cache
def has_gpu():
    if not metadata.entry_points(group="jax_plugins"):
        return False
    program = "import jax, sys; sys.exit(jax.default_backend() == 'cpu')"
    process = launch(["-c", program], plain=True, JAX_PLATFORMS="", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    process.communicate()
    return process.returncode == 0


def finish(*processes, timeout=300):
    try:
        outputs = [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes), "\n".join(outputs)[-5000:]
    return outputs[0]


def assert_same_delta(found, expected):
    """For runs that round differently. Each near tie that falls the other way moves a few cells, and those a little."""
    apart = abs(found - expected) / expected.max()
    assert (apart > 1e-3).mean() < 0.005 and apart.max() < 0.1


def snapshot(folder):
    """Each file's time of last change, but for the lock's."""
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file() and path.name != "lock"}
