"""The run folder: its paths, its lock, its record, and writes that appear whole or not at all."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from memojax import devices
from memojax.errors import UserError, first_line
from memojax.study import lock, privacy
from memojax.study.taxonomy.taxonomy import Taxonomy

FORMAT_VERSION = 1
RECORD, RANKING, FIGURES, PAGE, _WORK = "run.json", "ranking.csv", "figures", "report.html", ".memojax"
RESERVED = (RECORD, RANKING, FIGURES, PAGE, _WORK)


class ModelPaths:
    def __init__(self, root: Path, name: str, repeat: int = 0) -> None:
        self.root = root / name
        self.samples = self.root / "samples.parquet"
        self.attention = self.root / "attention"
        # What depends on the seed. Repeats count from 0, and the first is the study itself.
        self._seeded = self.root / "repeats" / str(repeat) if repeat else self.root
        self.selection = self._seeded / "selection.parquet"
        self.predictions = self._seeded / "predictions.parquet"
        self.ranking = self.root / RANKING
        self.controls = self.root / "controls.csv"
        self.examples = self.root / "examples.json"
        self.heads = self.root / "heads.csv"
        self.pattern = self.root / "pattern.npz"
        self.icl = self.root / "icl.csv"
        self.ablation = self.root / "ablation.csv"
        self.figures = root / FIGURES / name

    def checkpoint(self, taxonomy: Taxonomy, epoch: int) -> Path:
        return self._seeded / "checkpoints" / taxonomy.slug / f"epoch-{epoch}"

    def epochs_saved(self, taxonomy: Taxonomy) -> list[int]:
        found = self.checkpoint(taxonomy, 0).parent.glob("epoch-*")
        return sorted(int(path.name.removeprefix("epoch-")) for path in found)

    def delta(self, taxonomy: Taxonomy, control: str = "") -> Path:
        return self.root / "localization" / control / f"{taxonomy.slug}.npz"

    def knockout(self, taxonomy: Taxonomy, target: str) -> Path:
        name = target.replace(" ", "-") if len(target) < 60 else hashlib.sha256(target.encode()).hexdigest()[:16]
        return self.root / "ablation" / taxonomy.slug / f"{name}.npz"

    def knockouts(self) -> list[Path]:
        return sorted(self.root.glob("ablation/*/*.npz"))

    def audit(self, table: str) -> Path:
        return self.root / "audit" / f"{table}.parquet"


def _fingerprint(values: Any) -> str:
    return hashlib.sha256(np.asarray(values).tobytes()).hexdigest()


class RunFolder:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()
        self.ranking = self.root / RANKING
        self.figures, self.page = self.root / FIGURES, self.root / PAGE
        self.confusions = self.figures / "confusions.json"
        self._work = self.root / _WORK
        self.writes = 0
        self.private = False  # whether what we write is for the owner alone
        self.record = self._read_record()

    @property
    def exists(self) -> bool:
        return (self.root / RECORD).exists()

    def model(self, name: str, repeat: int = 0) -> ModelPaths:
        return ModelPaths(self.root, name, repeat)

    def journal(self, key: str) -> Path:
        """Where a model's answers wait until their table is written."""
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
        was_there, holding = self.root.exists(), contextlib.ExitStack()

        def tidy() -> None:
            shutil.rmtree(self._work / "partial", ignore_errors=True)
            if not self.exists and not self.journal("").exists():
                shutil.rmtree(self._work, ignore_errors=True)
                if not was_there and not any(self.root.iterdir()):
                    self.root.rmdir()

        def acquire() -> None:
            try:
                self._work.mkdir(parents=True, exist_ok=True)
                holding.enter_context(lock.held(self._work / "lock"))
            except BlockingIOError:
                raise UserError(
                    f"another memojax job is working in {self.root}; wait for it, or choose another --out"
                ) from None
            except OSError as error:
                raise UserError(f"cannot write in {self.root}: {error.strerror}; choose another --out") from error
            holding.callback(tidy)
            shutil.rmtree(self._work / "partial", ignore_errors=True)

        with holding:
            devices.on_leader(acquire)
            self.record = self._read_record()
            for name in () if self.exists else set(RESERVED) - {_WORK}:
                self.require_free(name)
            yield

    def protect(self, inputs: Iterable[Path], remote: bool) -> None:
        """Leaves all our files to their owner if an input is not public, or is `remote` so that we cannot know.

        The mode of run.json tells later jobs, which may no longer see the inputs.
        """
        closed = self.exists and not (self.root / RECORD).stat().st_mode & 0o077
        self.private = closed or remote or not privacy.are_public(inputs, self.root)
        if self.private:
            devices.on_leader(
                lambda: privacy.close(*(self.root / name for name in (*RESERVED, *self.record["models"])))
            )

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
            if self.private:
                privacy.close(partial)
            for folder in path.relative_to(self.root).parents[-2::-1]:
                (self.root / folder).mkdir(0o700 if self.private else 0o777, exist_ok=True)
            partial.replace(path)

        try:
            if together:
                writer(partial)
            devices.on_leader(finish)
        except OSError as error:
            raise UserError(
                f"cannot write {path}: {os.strerror(error.errno) if error.errno else first_line(error)}. "
                "Finished work is kept, and the same command goes on from there"
            ) from error
        self.writes += 1

    def remove(self, folder: Path) -> None:
        devices.on_leader(lambda: shutil.rmtree(folder, ignore_errors=True))

    def save_record(self) -> None:
        text = json.dumps(self.record, indent=2) + "\n"
        self.write(self.root / RECORD, lambda path: path.write_text(text, encoding="utf-8"))

    def derive(
        self, path: Path, source: object, writer: Callable[[Path], object], load: Callable[[], object] = bool
    ) -> None:
        """Write an output that follows from stored results, unless it was already made from this `source`.

        All processes first call `load`, as none can read a checkpoint alone.
        """
        key, digest = (
            path.relative_to(self.root).as_posix(),
            hashlib.sha256(json.dumps(source, default=_fingerprint).encode()).hexdigest()[:16],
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
