"""Each fault ends in one line, finished work is kept, and the same command goes on."""

import errno
import hashlib
import http.server
import os
import resource
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import memojax
from memojax import Config, UserError, cli
from tests.conftest import SMALL, finish, flags, launch, snapshot

TOKEN = "hf_aMadeUpTokenForTheTests"


@pytest.mark.filterwarnings("ignore:Error writing persistent compilation cache")
def test_a_disk_that_fills_up_at_each_stage(study, model, table, tmp_path, capsys):
    usual, named = resource.getrlimit(resource.RLIMIT_FSIZE), []
    for verb, room in (("extract", 5_000), ("extract", 100_000), ("train", 100_000), ("report", 100_000)):
        command = [verb, *flags(model=model, samples=table, out=tmp_path, **SMALL)]
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
        try:
            assert cli.main(command) == 2
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        named.append(capsys.readouterr().err.splitlines()[-1])
        assert room == 5_000 or cli.main(["localize" if verb == "train" else verb, *command[1:]]) == 0
    for line, piece in zip(named, ("samples.parquet", "attention", "checkpoint", ""), strict=True):
        assert line.startswith("memojax: cannot write")
        assert piece in line
        assert "File too large" in line
    assert memojax.open_run(tmp_path).predictions() == study.predictions()


def test_a_read_only_folder_can_be_read_and_not_worked_in(study, monkeypatch):
    def refuse(path, *_, **__):  # Permissions would not stop root.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    monkeypatch.setattr(Path, "mkdir", refuse)
    with pytest.raises(UserError, match=r"cannot write in .*Read-only file system"):
        memojax.run(Config(out=study.path))
    assert memojax.open_run(study.path).summary() == study.summary()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal(study, model, table, tmp_path, number):
    process = launch(["-m", "memojax", "train", *flags(model=model, samples=table, out=tmp_path, **SMALL)])
    next(line for line in process.stdout if "Training" in line)
    process.send_signal(number)
    output = process.communicate(timeout=100)[0]
    assert (process.returncode, "Traceback" in output) == (130, False)
    assert "Finished work is kept" in output.splitlines()[-1]
    kept = snapshot(tmp_path / "tiny" / "attention")
    assert memojax.run(Config(out=tmp_path, **SMALL), "train").ranking == study.ranking
    assert snapshot(tmp_path / "tiny" / "attention") == kept


def test_a_signal_that_hits_a_finalizer_still_stops_the_job(monkeypatch):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def perform(*_):
        Interrupted()
        for _ in range(500):
            time.sleep(0.01)
        return "", 0

    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(cli, "perform", perform)
    assert cli.main(["run"]) == 130


@pytest.mark.parametrize(
    "piece",
    [
        *("samples.parquet", "selection.parquet", "attention/*/rows.parquet", "attention/*/maps/c/0/0/0/0"),
        *("attention/*/maps/zarr.json", "checkpoints/*/*/**/d/*", "localization/*.npz"),
    ],
)
def test_a_truncated_file_is_named_and_gives_no_result(copy, piece):
    paths = list((copy / "tiny").glob(piece))
    for path in paths:
        os.truncate(path, path.stat().st_size // 2)
    for derived in ("ranking.csv", "tiny/examples.json"):
        (copy / derived).unlink()
    with pytest.raises(UserError, match=f"{piece.split('/')[0]}.* is damaged; delete it"):
        memojax.run(Config(out=copy))


def test_a_report_that_is_not_ours_is_kept(copy):
    (copy / "report.html").write_text("mine")
    with pytest.raises(UserError, match="not written by memojax"):
        memojax.run(Config(out=copy))
    assert (copy / "report.html").read_text() == "mine"


@pytest.fixture
def hub(model):
    """A Hub on this machine, with one model. While it is `broken`, it hangs up halfway through the weights."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.tokens.add(self.headers["Authorization"])
            path = model / self.path.rpartition("/")[2]
            body = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if body else 404)
            headers = {"ETag": hashlib.sha256(body).hexdigest()} if body else {"X-Error-Code": "EntryNotFound"}
            for name, value in (headers | {"X-Repo-Commit": "a" * 40, "Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            body = self.do_HEAD()
            self.wfile.write(body[: len(body) // 2] if server.broken and "safetensors" in self.path else body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.tokens, server.broken = set(), True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_downloads_that_break_off_working_offline_and_the_token(hub, table, tmp_path):
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1"}
    settings |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf" / "hub")}
    settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "0"}

    def start(verb, offline):
        arguments = ["-m", "memojax", verb, *flags(model="lab/tiny", samples=table, out=tmp_path / "run")]
        return launch(arguments, plain=True, HF_HUB_OFFLINE=str(int(offline)), **settings)

    logs = []
    for verb, offline, advice in (
        ("label", True, "memojax fetch --model=lab/tiny"),
        ("fetch", False, "cannot download"),
    ):
        logs.append((process := start(verb, offline)).communicate(timeout=100)[0])
        assert (process.returncode, "Traceback" in logs[-1], advice in logs[-1]) == (2, False, True), logs[-1]
    hub.broken = False
    logs += [finish(start("fetch", offline=False)), finish(start("label", offline=True))]
    assert "80 Guess" in logs[-1]
    assert f"Bearer {TOKEN}" in hub.tokens
    assert TOKEN not in "".join(logs)
    assert not any(TOKEN.encode() in path.read_bytes() for path in snapshot(tmp_path / "run"))


def test_a_model_folder_that_moved_is_the_same_model(model, table, tmp_path):
    first = shutil.copytree(model, tmp_path / "first")
    memojax.run(Config(model=first, samples=table, out=tmp_path / "run"), "label")
    memojax.run(Config(model=first.rename(tmp_path / "second"), out=tmp_path / "run"), "label")
    assert memojax.run(Config(out=tmp_path / "run", **SMALL), "extract").models == ["first"]
