"""`memojax clean`: writes an audit's corpus again without its private text and its copies."""

import collections
import contextlib
import dataclasses
import os
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from memojax.audit import stages as audit
from memojax.audit.detectors import Detector
from memojax.audit.leaks import Leaks
from memojax.audit.outcome import Questions
from memojax.audit.secrets import read_listed
from memojax.audit.spans import record_keys
from memojax.data import files
from memojax.data.cells import is_id_list
from memojax.data.formats import FileKind, identify, open_text, shown
from memojax.data.listing import find_files
from memojax.errors import UserError
from memojax.mending import rewriting, stored
from memojax.mending.private import PLACEHOLDER, Kind, Private, find_private
from memojax.mending.scrubbing import Scrubber
from memojax.options import HUB_PREFIX
from memojax.report.section import counted
from memojax.runs.job import Given

_ADVICE = "save its records as JSON, JSON Lines, CSV or Parquet, and scan and clean those"


@dataclasses.dataclass
class Cleaned:
    """What `clean` has changed. `print` shows it."""

    path: Path
    records: int  # of the original
    changed: int = 0
    secrets: int = 0  # Each counts once for each record that has it, and so do the next two.
    particulars: int = 0
    passages: int = 0
    copies: int = 0
    respelled: int = 0  # records that were dropped, since their private text does not stand in them as it was rendered
    gaps: list[str] = dataclasses.field(default_factory=list)  # what the audit could not test

    def __str__(self) -> str:
        replaced = {"secret": self.secrets, "particular span": self.particulars, "memorized window": self.passages}
        listed = ", ".join(counted(count, what) for what, count in replaced.items())
        lines = [
            f"The cleaned corpus is in {self.path}. {self.changed:,} of {counted(self.records, 'record')} changed.",
            f"Replaced by {PLACEHOLDER}: {listed}.",
            f"Dropped: {self.copies:,} as copies, and {self.respelled:,} in which private text could not be located.",
        ]
        return "\n".join(lines + [f"Not tested, and so it may still be private: {gap}." for gap in self.gaps])


def clean(given: Given) -> Cleaned:
    """One file becomes the file `out`, and several keep their names in the folder `out`. It appears whole or not."""
    out = stored.output_path(given, "clean")
    with stored.audit_job(given) as job, contextlib.ExitStack() as stack:
        specs = job.options.corpus
        stored.require_new(out, *specs)
        if any(spec.startswith(HUB_PREFIX) for spec in specs):
            raise UserError(f"clean cannot write a Hub data set; {_ADVICE}")
        model, found = audit.reopen(job, stack)
        cleaner = _Cleaner(found.outcome.questions, find_private(found.outcome, Leaks(found.outcome)), out)
        cleaner.result.gaps = found.facts.gaps
        headings = job.reading(model.source).headings
        names = set(found.outcome.questions.corpus.names)
        read = names | {name.rpartition(":")[0] for name in names}
        kinds = {path: identify(path, headings) for path in find_files(specs).files if shown(path) in read}
        for path, kind in kinds.items():
            if kind not in rewriting.KINDS:
                raise UserError(f"clean cannot write {kind} files such as {shown(path)}; {_ADVICE}")
        kinds |= {path: "text" for path in kinds if shown(path) in names}  # Source code may have JSON files.
        is_one_file = len(specs) == 1 and Path(specs[0]).is_file()
        top = Path(specs[0] if is_one_file else os.path.commonpath([path.parent for path in kinds]))

        def write(partial: Path) -> None:
            for path, kind in kinds.items():
                cleaner.write(path, kind, headings, partial / path.relative_to(top))

        stored.write_whole(out, write)
        return cleaner.result


class _Cleaner:
    """Knows each record's private text by the record's name."""

    def __init__(self, questions: Questions, private: Private, out: Path) -> None:
        names = [re.sub(r"#\d+$", "", name) for name in questions.corpus.record_names]  # A pack is cleaned as one.
        self._texts = collections.defaultdict[tuple[str, int], list[str]](list)
        for record, kind, text in zip(private.spans.records, private.kinds, private.texts, strict=True):
            self._texts[names[record], kind].append(text)
        firsts = np.unique(record_keys(questions.corpus), return_index=True)[1]
        self._copies = set(names) - {names[record] for record in firsts}
        self._allowed = questions.allowed
        self._tokenizer = questions.renderer.source.need_tokenizer("take private text out")
        # A secret of one record may stand in any other, also where no detector would know it.
        secrets = [*questions.secrets.texts, *read_listed(questions.options.secrets)]
        self._detector = Detector(questions.options.secret_pattern, secrets)
        self.result = Cleaned(out, len(set(names)))

    def write(self, path: Path, kind: FileKind, headings: tuple[str, ...], out: Path) -> None:
        """Writes one file, and reads it back to see that no known secret is left in it."""
        out.parent.mkdir(parents=True, exist_ok=True)
        rewriting.rewrite(path, kind, headings, out, self._change)
        shutil.copymode(path, out)
        with open_text(out) as file:
            records = [(1, file.read())] if kind == "text" else files.read_records(out, kind, headings)
        for _, record in records:
            text = str(record).replace(PLACEHOLDER, " ")
            found = (text[start:end] for start, end, kind in self._detector(text) if kind == "listed")
            if not all(map(self._allowed.holds, found)):
                raise UserError(f"a secret of {shown(path)} stands where clean cannot replace it; {_ADVICE}")

    def _change(self, name: str, record: Any) -> Any:
        result = self.result
        if name in self._copies:
            result.copies += 1
            return None
        secrets, words, passages = (self._texts.get((name, kind), []) for kind in Kind)
        scrubber = Scrubber(self._detector, self._allowed, self._tokenizer, words, passages)
        scrubbed = scrubber({"tokens": record})["tokens"] if is_id_list(record) else scrubber(record)
        if not scrubber.has_replaced(secrets):
            result.respelled += 1
            return None
        result.changed += bool(scrubber.replaced)
        result.secrets += len(secrets)
        result.particulars += len(words)
        result.passages += len(passages)
        return scrubbed
