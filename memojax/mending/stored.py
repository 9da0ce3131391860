"""Opens a stored audit again, with the options of its scan."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from memojax import devices
from memojax.audit.checkpoints import in_order
from memojax.audit.job import AuditJob
from memojax.audit.records import AUDIT
from memojax.audit.stages import SCAN
from memojax.errors import UserError
from memojax.options import Machine, declared
from memojax.runs.folder import RunFolder, Writer
from memojax.runs.job import Given, given_models
from memojax.runs.models import Model

REPAIRED = "repaired"  # In run.json's config, this has the id of each repaired model with that of its original.


def output_path(given: Given, verb: str) -> Path:
    if "run" not in given or "out" not in given:
        raise UserError(f"{verb} needs --run, the folder of an audit, and --out, where the result goes")
    out = Path(given["out"]).expanduser()
    return out.parent.resolve() / out.name


def require_new(out: Path, *originals: str | Path) -> None:
    """Refuses a place that is taken, or that lies in a folder which the result is made from."""
    if os.path.lexists(out):
        raise UserError(f"{out} exists; choose another --out")
    for original in originals:
        if Path(original).resolve() in out.parents:
            raise UserError(f"{out} would become part of {original}; choose another --out")


def write_whole(out: Path, writer: Writer) -> None:
    """Makes a new file or folder appear in one step."""

    def write() -> None:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".memojax-", dir=out.parent) as folder:
            partial = Path(folder, out.name)
            writer(partial)
            require_new(out)
            partial.rename(out)

    devices.on_leader(write)


@contextlib.contextmanager
def audit_job(given: Given) -> Iterator[AuditJob]:
    """Locks the run folder, and yields a job that repeats its last scan for one model."""
    folder = RunFolder(given["run"]).require_run()
    scan = folder.record.config.get(SCAN, {})
    if scan.get("sample"):
        raise UserError(f"the audit in {folder.root} knows only a sample of its corpus; scan again without --sample")
    machine = {name: given[name] for name in given.keys() & declared(Machine)}
    with AuditJob.working(folder.root, scan | machine | {"model": (_model(folder, given).id,)}) as job:
        yield job


def _model(folder: RunFolder, given: Given) -> Model:
    """Returns the model that the user has named, or else the last one that no repair has made."""
    audited = in_order(list(filter(AUDIT.of, folder.models)))
    if not audited:
        raise UserError(f"{folder.root} holds no audit; `memojax scan` makes one")
    if "model" not in given:
        return [model for model in audited if model.id not in folder.record.config.get(REPAIRED, ())][-1]
    named = [model for model in audited if model.name in given["model"] or model.id in given_models(given)]
    if len(named) != 1 or len(given["model"]) > 1:
        raise UserError(f"name one of the models of {folder.root}: {', '.join(model.name for model in audited)}")
    return named[0]
