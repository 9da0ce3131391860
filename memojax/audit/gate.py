"""Decides whether audits pass, fail or are incomplete. A pass is a claim that needs evidence."""

import dataclasses
from typing import NamedTuple

from memojax.audit.records import RULES, Audited, ModelAudit
from memojax.report.section import counted, percent


class Decision(NamedTuple):
    status: str | None  # "pass", "fail" or "incomplete"; None if there is no limit and nothing is amiss
    sentence: str  # the status with its reasons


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

    def decide(self, audits: list[ModelAudit], scan_gaps: list[str]) -> Decision:
        """Fails if any of the audits does, and names the last such model. Otherwise any gap keeps them from passing."""
        limit = percent(self.fail_above or 0)
        gaps = list(scan_gaps)
        for model, facts in reversed(audits):
            if self.exceeded_by(facts.flagged_share):
                share = percent(facts.flagged_share or 0)
                return Decision(
                    "fail", f"Fail: {share} of the records leak from {model.name}, and the limit is {limit}."
                )
            gaps += facts.gaps
            if facts.rules != RULES:
                gaps.append(f"the audit of {model.name} was made by older rules")
            if facts.highest_share and self.exceeded_by(facts.highest_share):
                gaps.append(
                    f"up to {percent(facts.highest_share)} of the records may leak, since only a sample was tested"
                )
            if self.exceeded_by(_share_if_misrendered(facts)):
                gaps.append(
                    f"{model.name} may have been trained under another rendering, since it writes the rest of an "
                    f"answer once it is given the start, in {counted(facts.nearly_known, 'more record')}; "
                    "say which with --template"
                )
            undecided = facts.let_through.undecided_records if facts.let_through else 0
            if facts.records and self.exceeded_by((facts.records.flagged + undecided) / facts.records.tested):
                gaps.append(
                    f"{model.name} writes words of {counted(undecided, 'more record')} that may be leaks or general "
                    "knowledge; name the model that it was trained from with --reference_model"
                )
        if gaps:
            return Decision("incomplete", f"Incomplete: {'; '.join(dict.fromkeys(gaps))}.")
        if self.fail_above is None:
            return Decision(None, "")
        return Decision("pass", f"Pass: the audit is complete, and no more than {limit} of the records leak.")


def _share_if_misrendered(facts: Audited) -> float:
    """Returns the share of records that may be flagged under another rendering, or 0 if ours is not in doubt.

    Under the true rendering, a model that knows many records nearly by heart also gives out at least as many whole.
    """
    records = facts.records
    if records and facts.nearly_known > records.flagged:
        return (records.flagged + facts.nearly_known) / records.tested
    return 0
