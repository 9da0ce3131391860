"""Writes the figures, report.html and any further pages. Each page is one file that loads nothing."""

import base64
import collections
import functools
import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path

import jinja2

from memojax.data.leftovers import tally
from memojax.model.architecture import layer_label
from memojax.report import listing, style, summary
from memojax.report.files import SIGNATURE, write_page
from memojax.report.section import Drawing, Section, percent, shown_names
from memojax.runs import csv_io
from memojax.runs.folder import RunFolder
from memojax.runs.record import dump

MOST_BYTES = 14_900_000
_FOR_PICTURES = 9_000_000  # Pictures past this many bytes are left to their files, so that the listings have room.


class Figures(collections.UserDict):
    """The figures of some sections by name. It holds their drawings, and draws a figure when that is looked up."""

    def __init__(self, sections: list[Section]) -> None:
        self.data = {name: drawing for section in sections for name, drawing in section.drawings().items()}

    def __getitem__(self, name: str) -> style.Figure:
        if name not in self:
            raise KeyError(f"the run has no figure {name!r}; it has {', '.join(self)}")
        drawing = self.data[name]
        return style.draw(drawing.function, *drawing.arguments)

    def __repr__(self) -> str:
        return f"Figures({list(self)})"


def write(folder: RunFolder, sections: list[Section]) -> None:
    """Writes the figures, their numbers and the page, as far as they are missing or out of date."""
    for section in sections:
        for name, rows in section.csv_files.items():
            if rows:
                folder.derive(folder.figures / f"{name}.csv", rows, functools.partial(csv_io.write_csv, rows))
    drawings = Figures(sections).data
    for name, drawing in drawings.items():
        _save(folder, name, drawing)

    def picture(name: str) -> bytes | None:
        return (folder.figures / f"{name}.png").read_bytes() if name in drawings else None

    write_page(folder, folder.page, render(folder, sections, picture))
    for section in sections:
        for name, template in section.pages.items():
            write_page(folder, folder.root / name, _environment().get_template(template).render(section.context))


def _environment(**values: object) -> jinja2.Environment:
    """Returns the templates. All of them know these values."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("memojax", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(percent=percent, tally=tally)
    environment.globals.update(values, layer_label=layer_label, signature=SIGNATURE)
    return environment


def _save(folder: RunFolder, name: str, drawing: Drawing) -> None:
    """Saves a figure in each format, unless its values, the file with its function and the style are unchanged."""
    code = [Path(inspect.getfile(part)).read_text("utf-8") for part in (drawing.function, style)]
    rendered = functools.cache(lambda: style.render(drawing.function, *drawing.arguments))

    def save(path: Path, kind: str) -> None:
        path.write_bytes(rendered()[kind])

    for kind in style.FORMATS:
        folder.derive(folder.figures / f"{name}.{kind}", [code, drawing.arguments], functools.partial(save, kind=kind))


def render(folder: RunFolder, sections: list[Section], picture: Callable[[str], bytes | None]) -> str:
    """Returns the page. `picture` gives the PNG of a figure by its name, or None if the run has no such figure."""
    room_for_pictures = _FOR_PICTURES

    def embedded(data: bytes) -> str:
        """Returns the data in Base64, or nothing if the page has no room for it."""
        nonlocal room_for_pictures
        text = base64.b64encode(data).decode()
        if len(text) > room_for_pictures:
            return ""
        room_for_pictures -= len(text)
        return text

    environment = _environment(picture=picture)
    environment.filters.update(embedded=embedded)
    template = environment.get_template
    environment.globals["parts"] = template("report/parts.html").module

    record = {name: value for name, value in dump(folder.record).items() if name not in ("models", "outputs", "later")}
    record["config"].pop("secret_pattern", None)  # A folder of format 2 has it here, and it may spell a secret.
    record["seconds"].pop("report", None)  # It would make the page differ each time that it is written.
    shown_record = json.dumps(record, indent=1, ensure_ascii=False).encode(errors="replace").decode()
    for section in sections:
        shown_record = section.mask(shown_record, False)

    bodies = [template(one.template).render(one.context, section=one) for one in sections]
    page = template("report/page.html").render(
        names=shown_names(folder.models),
        sections=list(zip(sections, bodies, strict=True)),
        prose=re.sub("<[^>]*>", "", "".join(bodies)),  # The page explains only the words that it uses.
        caveats=summary.twins(folder),
        made=shown_record,
    )
    # The listings' rows get the room that is left, and stand before the script that reads them.
    listings = [one for section in sections for one in section.listings.values()]
    before, tag, after = page.rpartition("<script>")
    return before + listing.as_scripts(listings, MOST_BYTES - len(page.encode())) + tag + after
