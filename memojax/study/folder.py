"""The run folder: its paths, its lock, its record, and writes that appear whole or not at all."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from memojax import devices
from memojax.errors import UserError
from memojax.taxonomy.taxonomy import Taxonomy

FORMAT_VERSION = 1
RECORD, RANKING, FIGURES, _WORK = "run.json", "ranking.csv", "figures", ".memojax"
RESERVED = (RECORD, RANKING, FIGURES, "report.html", _WORK)


class ModelPaths:
    def __init__(self, root: Path, name: str) -> None:
        self.root = root / name
        self.samples = self.root / "samples.parquet"
        self.selection = self.root / "selection.parquet"
        self.attention = self.root / "attention"
        self.predictions = self.root / "predictions.parquet"
        self.ranking = self.root / RANKING
        self.localization = self.root / "localization"
        self._figures = root / FIGURES / name

    def checkpoint(self, taxonomy: Taxonomy, epoch: int) -> Path:
        return self.root / "checkpoints" / taxonomy.slug / f"epoch-{epoch}"

    def epochs_saved(self, taxonomy: Taxonomy) -> list[int]:
        found = self.checkpoint(taxonomy, 0).parent.glob("epoch-*")
        return sorted(int(path.name.removeprefix("epoch-")) for path in found)

    def delta(self, taxonomy: Taxonomy) -> Path:
        return self.localization / f"{taxonomy.slug}.npz"

    def figure(self, taxonomy: Taxonomy, kind: str) -> Path:
        return self._figures / f"{taxonomy.slug}_{kind}.png"


class RunFolder:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()
        self.ranking = self.root / RANKING
        self._work = self.root / _WORK
        self.writes = 0
        self.record = self._read_record()

    @property
    def exists(self) -> bool:
        return (self.root / RECORD).exists()

    def model(self, name: str) -> ModelPaths:
        return ModelPaths(self.root, name)

    def journal(self, key: str) -> Path:
        """Where labels wait until their table is written."""
        return self._work / "labels" / key

    def _read_record(self) -> dict[str, Any]:
        path = self.root / RECORD
        if not self.exists:
            return {
                "format_version": FORMAT_VERSION,
                "config": {},
                "frozen": {},
                "models": {},
                "outputs": {},
                "seconds": {},
            }
        try:
            record = json.loads(path.read_bytes())
            newer = record["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged, or was not written by memojax; choose another folder") from error
        if newer:
            raise UserError(
                f"{self.root} has format version {record['format_version']}, and this memojax reads up to "
                f"{FORMAT_VERSION}; upgrade memojax"
            )
        return record

    def require_free(self, name: str) -> None:
        """We are about to use this name for the first time."""
        if os.path.lexists(self.root / name):
            raise UserError(
                f"{self.root / name} was not written by memojax, which would overwrite it; choose another --out"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The only job in this folder. A job that fails before it records anything leaves nothing behind."""
        if self.root.exists() and not self.root.is_dir():
            raise UserError(f"{self.root} is a file; --out must be a folder")
        lock, was_there = filelock.FileLock(self._work / "lock"), self.root.exists()

        def acquire() -> None:
            self._work.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise UserError(
                    f"another memojax job is working in {self.root}; wait for it, or choose another --out"
                ) from None
            shutil.rmtree(self._work / "partial", ignore_errors=True)

        devices.on_leader(acquire)
        try:
            self.record = self._read_record()
            for name in () if self.exists else set(RESERVED) - {_WORK}:
                self.require_free(name)
            yield
        finally:
            if lock.is_locked:
                shutil.rmtree(self._work / "partial", ignore_errors=True)
                if not self.exists and not self.journal("").exists():
                    shutil.rmtree(self._work, ignore_errors=True)
                    if not was_there and not any(self.root.iterdir()):
                        self.root.rmdir()
                lock.release()

    def write(self, path: Path, writer: Callable[[Path], object], together: bool = False) -> None:
        """`writer` makes a file or folder at the path it is given, which then takes `path`'s place in one step.

        Only the leader calls it, unless it needs all processes `together`.
        """
        partial = self._work / "partial" / path.name

        def finish() -> None:
            if not together:
                partial.parent.mkdir(exist_ok=True)
                writer(partial)
            if partial.is_file():
                with partial.open("rb+") as file:
                    os.fsync(file.fileno())
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(path)

        if together:
            writer(partial)
        devices.on_leader(finish)
        self.writes += 1

    def remove(self, folder: Path) -> None:
        devices.on_leader(lambda: shutil.rmtree(folder, ignore_errors=True))

    def save_record(self) -> None:
        text = json.dumps(self.record, indent=2) + "\n"
        self.write(self.root / RECORD, lambda path: path.write_text(text, encoding="utf-8"))

    def derive(self, path: Path, source: object, writer: Callable[[Path], object], load: Callable[[], object]) -> None:
        """Write an output that follows from stored results, unless it was already made from this `source`.

        All processes first call `load`, as none can read a checkpoint alone.
        """
        key, digest = (
            path.relative_to(self.root).as_posix(),
            hashlib.sha256(json.dumps(source).encode()).hexdigest()[:16],
        )
        if not path.exists() or self.record["outputs"].get(key) != digest:
            load()
            self.write(path, writer)
            self.record["outputs"][key] = digest
            self.save_record()

    def require_space(self, needed: int) -> None:
        def check() -> None:
            if needed > (free := shutil.disk_usage(self.root).free):
                raise UserError(
                    f"too little disk: the study needs {needed / 1e9:.2f} GB more in {self.root}, "
                    f"and {free / 1e9:.2f} GB is free"
                )

        devices.on_leader(check)
