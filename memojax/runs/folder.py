"""The run folder: its lock, its record, and writes that appear whole or not at all."""

import contextlib
import errno
import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from memojax import devices
from memojax.errors import UserError, first_line
from memojax.runs import csv_io, privacy
from memojax.runs.models import Model
from memojax.runs.record import FORMAT_VERSION, RunRecord, dump, upgraded

_OUTPUT_NAMES = ("run.json", "ranking.csv", "figures", "report.html")
_RESERVED_NAMES = (*_OUTPUT_NAMES, ".memojax")

Writer = Callable[[Path], object]  # It makes a file or a folder at the path that it is given.


class RunFolder:
    """The folder of `--out`. `record` is its run.json, which jobs change in memory and `commit` writes back."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()
        self._record_file, self.ranking, self.figures, self.page, self._work = map(self.root.joinpath, _RESERVED_NAMES)
        self.journals = self._work / "labels"  # where a model's answers wait until their table is written
        self._partial = self._work / "partial"  # files that are still being written
        self._committed = self._work / "commit"  # complete files that have yet to be moved into place
        self._patterns_file = self._work / "secret_patterns.json"
        self.writes = 0
        self._is_private = False  # whether what we write is for the owner alone
        self._load_record()

    @property
    def exists(self) -> bool:
        """Whether a job has recorded anything here."""
        return self._record_file.exists()

    def require_run(self) -> "RunFolder":
        if not self.exists:
            raise UserError(f"{self.root} is not a run folder: it has no run.json")
        return self

    @property
    def models(self) -> list[Model]:
        """The models that have results, in the order in which the user named them."""
        ids = dict.fromkeys([*self.record.config.get("model", ()), *self._models])
        return [model for model in map(self._models.get, ids) if model and model.stored]

    def model(self, id_: str) -> Model:
        """Returns the model with this id. A new one gets a folder that is named for the last part of its id."""
        if id_ not in self._models:
            last_part = re.sub(r"^(/.*|[^@]*)/", "", id_)  # A Hub id keeps its @revision, even one with a slash.
            name = stem = re.sub(r"[^\w.@+-]", "_", last_part).lstrip(".") or "model"
            taken = {*_RESERVED_NAMES, *(model.name.lower() for model in self._models.values())}
            number = 1
            while name.lower() in taken:
                number += 1
                name = f"{stem}-{number}"
            self._require_unused(name)
            self._models[id_] = Model(id_, self.root / name)
        return self._models[id_]

    def move_model(self, model: Model, id_: str) -> None:
        """Gives a model the id of the place to which its weights have moved."""
        self.record.config["model"] = [id_ if one == model.id else one for one in self.record.config.get("model", ())]
        self._models[id_] = self._models.pop(model.id)
        model.id = model.record.id = id_

    def stored(self) -> dict[str, Any]:
        """Returns run.json as it is on disk, in whichever format version it has."""
        return json.loads(self._record_file.read_bytes())

    def _load_record(self) -> None:
        """Reads run.json and brings it up to the present format. Without the file, the record is empty."""
        self.record = RunRecord()
        try:
            if self.exists:
                stored = self.stored()
                if stored["format_version"] > FORMAT_VERSION:
                    raise UserError(
                        f"{self.root} has format version {stored['format_version']}, "
                        f"and this memojax reads up to {FORMAT_VERSION}; upgrade memojax"
                    )
                self.record = upgraded(stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{self._record_file} is damaged, or was not written by memojax; choose another folder"
            ) from error
        config = self.record.config
        self._unsaved_patterns: tuple[str, ...] = ()
        if "secret_pattern" in config:  # Older releases kept them in run.json.
            self.keep_secret_patterns(config.pop("secret_pattern") or ())
        self._record_on_disk = dump(self.record)
        self._models = {
            one.id: Model(one.id, self.root / name, one, config.get("tokenizer"), config.get("base_model"))
            for name, one in self.record.models.items()
        }

    def keep_secret_patterns(self, patterns: Sequence[str]) -> None:
        """Has the next commit store the values of --secret_pattern apart from run.json, which only counts them."""
        self._unsaved_patterns = tuple(patterns)
        self.record.secret_patterns = len(patterns) or None

    def secret_patterns(self) -> tuple[str, ...]:
        """Returns the patterns of the last scan. Their loss is refused, since a scan would then test less."""
        if self._unsaved_patterns or not self.record.secret_patterns:
            return self._unsaved_patterns
        try:
            return tuple(json.loads(self._patterns_file.read_bytes()))
        except (FileNotFoundError, ValueError):
            raise UserError(f"{self._patterns_file} is missing or damaged; give each --secret_pattern again") from None

    def _require_unused(self, name: str) -> None:
        """Refuses a name that we are about to use for the first time, if something of the user's has it."""
        if os.path.lexists(self.root / name):
            raise UserError(
                f"{self.root / name} was not written by memojax, which would overwrite it; choose another --out"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other jobs out of this folder. A job that fails before it records anything leaves nothing behind."""
        if self.root.is_file():
            raise UserError(f"{self.root} is a file; --out must be a folder")
        is_new = not self.root.exists()

        def tidy() -> None:
            shutil.rmtree(self._partial, ignore_errors=True)
            if not self.exists and not self.journals.exists():
                shutil.rmtree(self._work, ignore_errors=True)
                if is_new and not any(self.root.iterdir()):
                    self.root.rmdir()

        def acquire() -> None:
            try:
                self._work.mkdir(parents=True, exist_ok=True)
                holding.enter_context(_acquire_lock(self._work / "lock"))
            except filelock.Timeout as error:
                raise UserError(
                    f"another memojax job is working in {self.root}; wait for it, or choose another --out. "
                    f"If that job was killed, delete {error.lock_file}"
                ) from None
            except OSError as error:
                raise UserError(f"cannot write in {self.root}: {error.strerror}; choose another --out") from error
            holding.callback(tidy)
            self._finish_commit()
            shutil.rmtree(self._partial, ignore_errors=True)

        with contextlib.ExitStack() as holding:
            devices.on_leader(acquire)
            self._load_record()
            if not self.exists:
                for name in _OUTPUT_NAMES:
                    self._require_unused(name)
            yield

    def protect(self, is_private: bool) -> None:
        """Leaves all our files to their owner if the job `is_private`, an earlier one was, or the folder has an audit.

        The mode of run.json tells later jobs, which may no longer see the inputs. A new file is never open to others,
        because it is written in the working folder, which this closes, and gets its mode before it is moved.
        """
        was_private = self.exists and privacy.is_private(self._record_file)
        has_audit = any("audit" in model.facts for model in self.record.models.values())
        self._is_private = is_private or was_private or has_audit
        if self._is_private:
            ours = map(self.root.joinpath, (*_RESERVED_NAMES, *self.record.models))
            devices.on_leader(lambda: privacy.make_private(*ours))

    def write(self, path: Path, writer: Writer, together: bool = False) -> None:
        """Makes a file or folder appear in one step. The leader alone calls `writer`, unless all must `together`."""
        partial = self._partial / path.name

        def finish() -> None:
            self._write_durably(partial, None if together else writer)
            self._move_into_place(partial, path)

        with _explaining_write_errors(path):
            if together:
                writer(partial)
            devices.on_leader(finish)
        self.writes += 1

    def commit(self, files: Mapping[Path, Writer] | None = None) -> None:
        """Writes the files and, if it has changed, the record. After a kill the next job finds all of them or none."""
        files = dict(files or {})
        record = dump(self.record)
        if record != self._record_on_disk:
            files[self._record_file] = lambda path: path.write_text(json.dumps(record, indent=2) + "\n")
        if files and self._unsaved_patterns:
            files[self._patterns_file] = functools.partial(csv_io.write_json, self._unsaved_patterns)

        def write_all() -> None:
            staged = self._partial / "commit"
            for path, writer in files.items():
                with _explaining_write_errors(path):
                    self._write_durably(staged / path.relative_to(self.root), writer)
            staged.rename(self._committed)
            self._finish_commit()

        if files:
            devices.on_leader(write_all)
            self._record_on_disk = record
            self._unsaved_patterns = ()
            self.writes += 1

    def _finish_commit(self) -> None:
        """Moves a commit's files into place, and run.json last. A killed job may have left some of them."""
        if self._committed.exists():
            files = filter(Path.is_file, self._committed.rglob("*"))
            for path in sorted(files, key=lambda path: path.name == "run.json"):
                self._move_into_place(path, self.root / path.relative_to(self._committed))
            shutil.rmtree(self._committed)

    def _write_durably(self, partial: Path, writer: Writer | None) -> None:
        """Calls the writer, if there is one, then flushes what it made to the disk and gives that the run's mode."""
        if writer:
            partial.parent.mkdir(parents=True, exist_ok=True)
            writer(partial)
        if partial.is_file():
            with partial.open("rb+") as file:
                os.fsync(file)
        if self._is_private:
            privacy.make_private(partial)

    def _move_into_place(self, partial: Path, path: Path) -> None:
        for folder in path.relative_to(self.root).parents[-2::-1]:  # from the top down, without the root
            (self.root / folder).mkdir(0o700 if self._is_private else 0o777, exist_ok=True)
        partial.replace(path)

    def remove(self, folder: Path) -> None:
        devices.on_leader(lambda: shutil.rmtree(folder, ignore_errors=True))

    def derive(self, path: Path, source: object, writer: Writer, load: Callable[[], object] = lambda: None) -> None:
        """Writes an output that follows from stored results, unless it was already made from this `source`.

        All processes first call `load`, as none can read a checkpoint alone.
        """
        key = str(path.relative_to(self.root))
        text = json.dumps(dump(source), default=lambda array: hashlib.sha256(np.asarray(array).tobytes()).hexdigest())
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        if not path.exists() or self.record.outputs.get(key) != digest:
            load()
            self.record.outputs[key] = digest
            self.commit({path: writer})

    def require_space(self, needed: int) -> None:
        """Refuses to go on if the folder's disk has fewer bytes free."""

        def check() -> None:
            free = shutil.disk_usage(self.root).free
            if needed > free:
                raise UserError(
                    f"too little disk: the study needs {needed / 1e9:.2f} GB more in {self.root}, "
                    f"and {free / 1e9:.2f} GB is free"
                )

        devices.on_leader(check)


def _acquire_lock(path: Path) -> filelock.AcquireReturnProxy:
    """Takes an flock, which ends with its process. Where the file system has none, a marker file is the lock."""
    try:
        return filelock.FileLock(path).acquire(blocking=False)
    except OSError as error:
        # filelock falls back by itself on ENOSYS, which Lustre gives, but not on what some NFS mounts give.
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP):
            raise
        return filelock.SoftFileLock(path.with_suffix(".marker")).acquire(blocking=False)


@contextlib.contextmanager
def _explaining_write_errors(path: Path) -> Iterator[None]:
    """Turns a failure to write, such as a full disk, into a message that names the file."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else first_line(error)
        raise UserError(
            f"cannot write {path}: {cause}. Finished work is kept, and the same command goes on from there"
        ) from error
