"""The files of the pages. A signature tells ours from the user's own, which are never overwritten or deleted."""

from pathlib import Path

from memojax import devices
from memojax.errors import UserError
from memojax.runs.folder import RunFolder

SIGNATURE = '<meta name="generator" content="memojax">'


def write_page(folder: RunFolder, path: Path, html: str) -> None:
    if _is_foreign(path):
        raise UserError(f"{path} was not written by memojax, which would overwrite it; move it away")
    folder.derive(path, html, lambda to: to.write_text(html, "utf-8"))


def withdraw_pages(folder: RunFolder) -> None:
    """Deletes the pages, which would otherwise speak for results that are about to be replaced."""

    def delete() -> None:
        for path in map(folder.root.joinpath, folder.record.outputs):
            if path.suffix == ".html" and not _is_foreign(path):
                path.unlink(missing_ok=True)

    devices.on_leader(delete)


def _is_foreign(path: Path) -> bool:
    return path.exists() and SIGNATURE.encode() not in path.read_bytes()[:1000]
