"""Decides whether audits pass, fail or are incomplete. A pass is a claim that needs evidence."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from memojax.audit.records import RULES, Audited
from memojax.report.section import counted, percent

PASS, FAIL, INCOMPLETE = "pass", "fail", "incomplete"


@dataclasses.dataclass
class Gate:
    """What the last scan of a run folder was asked to decide."""

    fail_above: float | None = None
    models: list[str] = dataclasses.field(default_factory=list)  # their names in the folder; without any, all count
    named: list[str] = dataclasses.field(default_factory=list)  # all that --model has named in any scan
    gaps: list[str] = dataclasses.field(default_factory=list)  # why the audits of those models are not enough


class Decision(NamedTuple):
    status: str | None  # It is None if there is no limit and nothing is amiss.
    reasons: Sequence[str] = ()

    @property
    def sentence(self) -> str:
        return f"{self.status.capitalize()}: {'; '.join(self.reasons)}." if self.status else ""


def flagged_share(facts: Audited) -> float | None:
    return facts.records.flagged / facts.records.tested if facts.records else None


def decide(name: str, facts: Audited, limit: float | None) -> Decision:
    """Decides about one model's audit."""
    share, gaps = flagged_share(facts), list(facts.gaps)
    if limit is not None and share is not None and share > limit:
        return Decision(FAIL, [f"{percent(share)} of the records leak from {name}, and the limit is {percent(limit)}"])
    if facts.rules != RULES:
        gaps.append(f"the audit of {name} was made by older rules")
    if limit is not None and facts.highest_share is not None and facts.highest_share > limit:
        gaps.append(f"up to {percent(facts.highest_share)} of the records may leak, since only a sample was tested")
    if limit is not None and _may_be_misrendered(facts, limit):
        gaps.append(
            f"{name} may have been trained under another rendering, since it writes the rest of an answer once it is "
            f"given the start, in {counted(facts.nearly_known, 'more record')}; say which with --template"
        )
    if gaps:
        return Decision(INCOMPLETE, gaps)
    if limit is None:
        return Decision(None)
    return Decision(PASS, [f"the audit is complete, and no more than {percent(limit)} of the records leak"])


def _may_be_misrendered(facts: Audited, limit: float) -> bool:
    """Under the true rendering, a model that knows many records nearly by heart also gives out some whole."""
    records, nearly = facts.records, facts.nearly_known
    return bool(records and nearly > records.flagged and (records.flagged + nearly) / records.tested > limit)


def together(decisions: list[Decision], gaps: list[str]) -> Decision:
    """The worst decision counts, with the reasons of the last model that fails, or with all gaps."""
    failures = [one for one in decisions if one.status == FAIL]
    gaps = [*gaps, *(reason for one in decisions[::-1] if one.status == INCOMPLETE for reason in one.reasons)]
    if failures:
        return failures[-1]
    return Decision(INCOMPLETE, list(dict.fromkeys(gaps))) if gaps else decisions[-1]
