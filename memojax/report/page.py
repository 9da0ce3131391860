"""Writes the figures, and report.html, which is one file that loads nothing."""

import base64
import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jinja2

from memojax.errors import UserError
from memojax.model.architecture import layer_label
from memojax.report import listing, style, summary
from memojax.report.section import Drawing, Section, percent
from memojax.runs import sheets
from memojax.runs.folder import RunFolder
from memojax.runs.record import dump

SIGNATURE = '<meta name="generator" content="memojax">'
MOST_BYTES = 14_900_000
_FOR_PICTURES = 9_000_000  # Pictures past this many bytes are left to their files, so that the listings have room.


class Figures(Mapping[str, style.Figure]):
    """The figures of some sections by name, each of which is drawn when it is looked up."""

    def __init__(self, sections: list[Section]) -> None:
        self.drawings = {name: drawing for section in sections for name, drawing in section.drawings().items()}

    def __getitem__(self, name: str) -> style.Figure:
        if name not in self.drawings:
            raise KeyError(f"the run has no figure {name!r}; it has {', '.join(self.drawings)}")
        return style.draw(self.drawings[name].function, *self.drawings[name].arguments)

    def __iter__(self) -> Iterator[str]:
        return iter(self.drawings)

    def __len__(self) -> int:
        return len(self.drawings)

    def __repr__(self) -> str:
        return f"Figures({list(self.drawings)})"


def write(folder: RunFolder, sections: list[Section]) -> None:
    drawings = Figures(sections).drawings
    for name, rows in (item for section in sections for item in section.sheets.items() if item[1]):
        folder.derive(folder.figures / f"{name}.csv", rows, functools.partial(sheets.write_csv, rows))
    for name, drawing in drawings.items():
        _draw(folder, name, drawing)
    if folder.page.exists():
        with folder.page.open("rb") as file:
            if SIGNATURE.encode() not in file.read(1000):
                raise UserError(f"{folder.page} was not written by memojax, which would overwrite it; move it away")

    def picture(name: str) -> bytes | None:
        return (folder.figures / f"{name}.png").read_bytes() if name in drawings else None

    html = render(folder, sections, picture)
    folder.derive(folder.page, html, lambda path: path.write_text(html, encoding="utf-8"))


def _draw(folder: RunFolder, name: str, drawing: Drawing) -> None:
    """A figure is drawn again if its values have changed, or the file with its function, or the shared style."""
    code = [Path(inspect.getfile(part)).read_text(encoding="utf-8") for part in (drawing.function, style)]
    rendered = functools.cache(lambda: style.render(drawing.function, *drawing.arguments))

    def save(kind: str, path: Path) -> None:
        path.write_bytes(rendered()[kind])

    for kind in style.FORMATS:
        folder.derive(folder.figures / f"{name}.{kind}", [code, drawing.arguments], functools.partial(save, kind))


def render(folder: RunFolder, sections: list[Section], picture: Callable[[str], bytes | None]) -> str:
    """`picture` gives the PNG of a figure by its name, or None if the run has no such figure."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("memojax", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    left = _FOR_PICTURES

    def embedded(data: bytes) -> str:
        """Returns the data in Base64, or nothing if the page has no room for it."""
        nonlocal left
        text = base64.b64encode(data).decode()
        text = text if len(text) <= left else ""
        left -= len(text)
        return text

    environment.filters |= {"embedded": embedded, "percent": percent}
    environment.globals |= {"picture": picture, "layer_label": layer_label}
    environment.globals["parts"] = environment.get_template("report/parts.html").module
    made = {name: value for name, value in dump(folder.record).items() if name not in ("models", "outputs", "later")}
    made["config"].pop("secret_pattern", None)  # It may spell a secret.
    made["seconds"].pop("report", None)  # It would make the page differ each time that it is written.
    text = json.dumps(made, indent=1, ensure_ascii=False).encode(errors="replace").decode()
    page = environment.get_template("report/page.html").render(
        models=folder.models,
        sections=[(one, environment.get_template(one.template).render(one.context, section=one)) for one in sections],
        signature=SIGNATURE,
        caveats=summary.twins(folder),
        made=functools.reduce(lambda shown, section: section.mask(shown, False), sections, text),
    )
    listings = [one for section in sections for one in section.listings.values()]
    before, tag, after = page.rpartition("<script>")
    return before + listing.as_scripts(listings, MOST_BYTES - len(page.encode())) + tag + after
