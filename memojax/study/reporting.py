"""The last stage of every verb: the figures and report.html, from all that the folder holds."""

import functools
from pathlib import Path

from memojax.errors import UserError
from memojax.study import sheets
from memojax.study.job import Job
from memojax.study.results import Study


def report(job: Job) -> None:
    from memojax.report import gallery, page, style  # Matplotlib takes a second to import.

    folder, contents = job.folder, Study(job.folder).contents()
    for name, rows in {"heads_by_depth": contents.by_depth, "heads_followed": contents.followed}.items():
        if rows:
            folder.derive(folder.figures / f"{name}.csv", rows, functools.partial(sheets.write_csv, rows))
    drawings = gallery.drawings(contents)
    for name, (function, *arguments) in drawings.items():
        rendered = functools.cache(functools.partial(style.render, function, *arguments))
        for kind in style.FORMATS:
            writer = functools.partial(
                lambda path, rendered, kind: path.write_bytes(rendered()[kind]), rendered=rendered, kind=kind
            )
            folder.derive(folder.figures / f"{name}.{kind}", arguments, writer)

    def picture(name: str) -> bytes | None:
        return (folder.figures / f"{name}.png").read_bytes() if name in drawings else None

    if folder.page.exists() and not _is_ours(folder.page, page.SIGNATURE):
        raise UserError(f"{folder.page} was not written by memojax, which would overwrite it; move it away")
    html = page.render(contents, picture)
    folder.derive(folder.page, html, lambda path: path.write_text(html, encoding="utf-8"))


def _is_ours(path: Path, signature: str) -> bool:
    with path.open("rb") as file:
        return signature.encode() in file.read(1000)
