"""Decides whether audits pass, fail or are incomplete. A pass is a claim that needs evidence."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from memojax.audit.records import RULES, Audited, ModelAudit
from memojax.audit.repair_records import REPAIR
from memojax.report.section import counted, percent
from memojax.runs.models import Model


class Decision(NamedTuple):
    status: str | None  # "pass", "fail" or "incomplete"; None if there is no limit and nothing is amiss
    audit: ModelAudit  # the last that fails, or else the last
    gaps: list[str]  # why the audits cannot support a pass

    def without_names(self) -> "Decision":
        """Returns it with no file or record named in its gaps."""
        return self._replace(gaps=list(map(without_names, self.gaps)))


def without_names(note: str) -> str:
    """Drops the files and records that a note on what was passed over names in brackets."""
    return note.partition(" (")[0]


@dataclasses.dataclass
class Gate:
    """What the last scan of a run folder was asked to decide."""

    fail_above: float | None = None
    models: list[str] = dataclasses.field(default_factory=list)  # their names in the folder; without any, all count
    named: list[str] = dataclasses.field(default_factory=list)  # all that --model has named in any scan
    gaps: list[str] = dataclasses.field(default_factory=list)  # why the audits of those models are not enough

    def exceeded_by(self, share: float | None) -> bool:
        """Tells whether there is a limit, and this share of the records is known and above it."""
        return self.fail_above is not None and (share or 0) > self.fail_above

    def decide(self, audits: list[ModelAudit], scan_gaps: list[str], names: dict[Model, str]) -> Decision:
        """Fails if any of the audits does. Otherwise any gap keeps them from passing."""
        own_gaps = (gap for model, facts in reversed(audits) for gap in self._gaps(names[model], facts))
        gaps = list(dict.fromkeys([*scan_gaps, *own_gaps]))
        failing = [
            audit
            for audit in audits
            if self.exceeded_by(audit.facts.flagged_share) or self._leaks_despite_repair(audit.model)
        ]
        if failing:
            return Decision("fail", failing[-1], gaps)
        if gaps:
            return Decision("incomplete", audits[-1], gaps)
        return Decision(None if self.fail_above is None else "pass", audits[-1], gaps)

    def _leaks_despite_repair(self, model: Model) -> bool:
        """Tells whether nothing may leak, and the model's repair found a way to get something out of it."""
        repair = REPAIR.of(model)
        return bool(self.fail_above == 0 and repair and repair.failures)

    def _gaps(self, name: str, facts: Audited) -> Iterator[str]:
        """Yields the reasons why a model may be over the limit, though the flagged records do not show it."""
        yield from facts.gaps
        if facts.rules != RULES:
            yield f"the audit of {name} was made by older rules"
        if not facts.records or self.exceeded_by(facts.flagged_share):
            return
        if facts.highest_share and self.exceeded_by(facts.highest_share):
            yield f"up to {percent(facts.highest_share)} of the records may leak, since only a sample was tested"
        if self.exceeded_by(_share_if_misrendered(facts)):
            yield (
                f"{name} may have been trained under another rendering, since it writes the rest of an answer once "
                f"it is given the start, in {counted(facts.nearly_known, 'more record')}; say which with --template"
            )
        undecided = facts.let_through.undecided_records if facts.let_through else 0
        if self.exceeded_by((facts.records.flagged + undecided) / facts.records.tested):
            yield (
                f"{name} writes words of {counted(undecided, 'more record')} that may be leaks or general "
                "knowledge; name the model that it was trained from with --reference_model"
            )


def _share_if_misrendered(facts: Audited) -> float:
    """Returns the share of records that may be flagged under another rendering, or 0 if ours is not in doubt.

    Under the true rendering, a model that knows many records nearly by heart also gives out at least as many whole.
    """
    records = facts.records
    if records and facts.nearly_known > records.flagged:
        return (records.flagged + facts.nearly_known) / records.tested
    return 0
