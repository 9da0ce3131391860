"""The run folder: its lock, its record, and writes that appear whole or not at all."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from memojax import devices
from memojax.errors import UserError, first_line
from memojax.runs import lock, privacy
from memojax.runs.models import Model
from memojax.runs.record import FORMAT_VERSION, RunRecord, dump, upgraded

RECORD, RANKING, FIGURES, PAGE, _WORK = "run.json", "ranking.csv", "figures", "report.html", ".memojax"
RESERVED = (RECORD, RANKING, FIGURES, PAGE, _WORK)

Writer = Callable[[Path], object]  # It makes a file or a folder at the path that it is given.


class RunFolder:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()
        self.ranking, self.figures, self.page = self.root / RANKING, self.root / FIGURES, self.root / PAGE
        self._work = self.root / _WORK
        self.journals = self._work / "labels"  # where a model's answers wait until their table is written
        self.writes = 0
        self.private = False  # whether what we write is for the owner alone
        self._read()

    @property
    def exists(self) -> bool:
        return (self.root / RECORD).exists()

    def require_run(self) -> "RunFolder":
        if not self.exists:
            raise UserError(f"{self.root} is not a run folder: it has no run.json")
        return self

    @property
    def models(self) -> list[Model]:
        """Those that have results, in the order in which the user named them."""
        ids = dict.fromkeys([*self.record.config.get("model", ()), *self._models])
        return [self._models[id_] for id_ in ids if id_ in self._models and self._models[id_].stored]

    def model(self, id_: str) -> Model:
        """A model that is new here is named for the last part of its id, with a number if that name is taken."""
        if id_ not in self._models:
            path, at, revision = (id_, "", "") if Path(id_).is_absolute() else id_.partition("@")
            base = re.sub(r"[^\w.@+-]", "_", path.rpartition("/")[2] + at + revision).lstrip(".") or "model"
            taken = {name.lower() for name in (*RESERVED, *(model.name for model in self._models.values()))}
            name = next(n for n in (base, *(f"{base}-{i}" for i in range(2, len(taken) + 3))) if n.lower() not in taken)
            self.require_free(name)
            self._models[id_] = Model(id_, self.root / name)
        return self._models[id_]

    def move_model(self, model: Model, id_: str) -> None:
        self.record.config["model"] = [id_ if one == model.id else one for one in self.record.config.get("model", ())]
        self._models[id_] = self._models.pop(model.id)
        model.id = model.record.id = id_

    def stored(self) -> dict[str, Any]:
        """Returns run.json as it is on disk, in whichever format version it has."""
        return json.loads((self.root / RECORD).read_bytes())

    def _read(self) -> None:
        try:
            if self.exists and (version := self.stored()["format_version"]) > FORMAT_VERSION:
                raise UserError(
                    f"{self.root} has format version {version}, and this memojax reads up to {FORMAT_VERSION}; "
                    "upgrade memojax"
                )
            self.record = upgraded(self.stored()) if self.exists else RunRecord()
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{self.root / RECORD} is damaged, or was not written by memojax; choose another folder"
            ) from error
        self._saved, elsewhere = (
            dump(self.record),
            [self.record.config.get(name) for name in ("tokenizer", "base_model")],
        )
        self._models = {
            one.id: Model(one.id, self.root / name, one, *elsewhere) for name, one in self.record.models.items()
        }

    def require_free(self, name: str) -> None:
        """We are about to use this name for the first time."""
        if os.path.lexists(self.root / name):
            raise UserError(
                f"{self.root / name} was not written by memojax, which would overwrite it; choose another --out"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other jobs out of this folder. A job that fails before it records anything leaves nothing behind."""
        if self.root.exists() and not self.root.is_dir():
            raise UserError(f"{self.root} is a file; --out must be a folder")
        was_there, holding = self.root.exists(), contextlib.ExitStack()

        def tidy() -> None:
            shutil.rmtree(self._work / "partial", ignore_errors=True)
            if not self.exists and not self.journals.exists():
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
            self._finish_commit()
            shutil.rmtree(self._work / "partial", ignore_errors=True)

        with holding:
            devices.on_leader(acquire)
            self._read()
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
            devices.on_leader(lambda: privacy.close(*(self.root / name for name in (*RESERVED, *self.record.models))))

    def write(self, path: Path, writer: Writer, together: bool = False) -> None:
        """Makes a file or folder appear in one step. The leader alone calls `writer`, unless all must `together`."""
        partial = self._work / "partial" / path.name

        def finish() -> None:
            self._prepare(partial, None if together else writer)
            self._place(partial, path)

        with _explaining(path):
            if together:
                writer(partial)
            devices.on_leader(finish)
        self.writes += 1

    def commit(self, files: Mapping[Path, Writer] | None = None) -> None:
        """Writes the files and, if it has changed, the record. After a kill the next job finds all of them or none."""
        files, now, staged = dict(files or {}), dump(self.record), self._work / "partial" / "commit"
        if now != self._saved:
            files[self.root / RECORD] = lambda path: path.write_text(json.dumps(now, indent=2) + "\n", encoding="utf-8")

        def finish() -> None:
            for path, writer in files.items():
                with _explaining(path):
                    self._prepare(staged / path.relative_to(self.root), writer)
            staged.rename(self._work / "commit")
            self._finish_commit()

        if files:
            devices.on_leader(finish)
            self._saved, self.writes = now, self.writes + 1

    def _finish_commit(self) -> None:
        if (staged := self._work / "commit").exists():
            for path in sorted(filter(Path.is_file, staged.rglob("*")), key=lambda path: path.name == RECORD):
                self._place(path, self.root / path.relative_to(staged))
            shutil.rmtree(staged)

    def _prepare(self, partial: Path, writer: Writer | None) -> None:
        if writer:
            partial.parent.mkdir(parents=True, exist_ok=True)
            writer(partial)
        if partial.is_file():
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        if self.private:
            privacy.close(partial)

    def _place(self, partial: Path, path: Path) -> None:
        for folder in path.relative_to(self.root).parents[-2::-1]:
            (self.root / folder).mkdir(0o700 if self.private else 0o777, exist_ok=True)
        partial.replace(path)

    def remove(self, folder: Path) -> None:
        devices.on_leader(lambda: shutil.rmtree(folder, ignore_errors=True))

    def derive(self, path: Path, source: object, writer: Writer, load: Callable[[], object] = bool) -> None:
        """Writes an output that follows from stored results, unless it was already made from this `source`.

        All processes first call `load`, as none can read a checkpoint alone.
        """
        key, text = path.relative_to(self.root).as_posix(), json.dumps(dump(source), default=_fingerprint)
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        if not path.exists() or self.record.outputs.get(key) != digest:
            load()
            self.record.outputs[key] = digest
            self.commit({path: writer})

    def require_space(self, needed: int) -> None:
        def check() -> None:
            if needed > (free := shutil.disk_usage(self.root).free):
                raise UserError(
                    f"too little disk: the study needs {needed / 1e9:.2f} GB more in {self.root}, "
                    f"and {free / 1e9:.2f} GB is free"
                )

        devices.on_leader(check)


def _fingerprint(values: Any) -> str:
    return hashlib.sha256(np.asarray(values).tobytes()).hexdigest()


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {os.strerror(error.errno) if error.errno else first_line(error)}. "
            "Finished work is kept, and the same command goes on from there"
        ) from error
