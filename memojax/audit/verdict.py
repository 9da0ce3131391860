"""An audit's result in sentences, and as plain values for scripts."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from memojax.audit import membership
from memojax.audit.checkpoints import in_order
from memojax.audit.masking import Masker
from memojax.audit.options import ALL, AuditOptions
from memojax.audit.records import AUDIT, RULES, Audited, Rate, table_path
from memojax.audit.stages import AuditJob
from memojax.options import declared
from memojax.report.section import Mask, counted, left_out, percent, unmasked
from memojax.runs import sheets
from memojax.runs.folder import RunFolder
from memojax.runs.job import Given
from memojax.runs.models import Model, step_of
from memojax.runs.record import dump


class One(NamedTuple):
    model: Model
    facts: Audited


@dataclasses.dataclass
class Audits:
    """All audits of a run folder, in the order of training, with those that the command names last."""

    options: AuditOptions
    audits: list[One]
    mask: Mask
    named: set[str]  # the names of the models that the command is about

    def sentences(self) -> Iterator[str]:
        """The last model's verdict comes first, since that is the one to be released."""
        *earlier, last = self.audits
        yield self.verdict(last)
        if earlier and all(one.facts.records for one in self.audits):
            yield "Over the checkpoints, these come out verbatim: " + "; ".join(map(_briefly, self.audits)) + "."
        yield from self._details(last)
        yield from (
            self.verdict(one) for one in earlier if not one.facts.records or one.facts.counts != last.facts.counts
        )

    def as_json(self) -> dict[str, Any]:
        """The top level is the last model's. It has `failed` if any of the named models is over the limit."""
        limit, found = self.options.fail_above, []
        for model, facts in self.audits:
            share = facts.records.flagged / facts.records.tested if facts.records else None
            found.append(
                {
                    "model": model.name,
                    "step": step_of(model.id),
                    "rules": facts.rules,
                    "verdict": self.verdict(One(model, facts)),
                }
                | {"flagged_share": share, "failed": None if limit is None else share is None or share > limit}
                | dump({"records": facts.records, "secrets": facts.secrets, "membership": facts.membership})
                | {"windows": {"all": facts.windows, "tested": facts.tested, **dump(facts.rates)}}
                | {"heldout": dump(facts.heldout and facts.heldout.records), "reference_model": facts.reference_model}
                | {"not_tested": {self.mask(what, False): count for what, count in facts.counts.items()}}
            )
        failed = None if limit is None else any(one["failed"] for one in found if one["model"] in self.named)
        return found[-1] | {"fail_above": limit, "failed": failed, "checkpoints": found}

    def verdict(self, one: One) -> str:
        return f"{self.found(one)} {self.untested(one.facts)}"

    def found(self, one: One) -> str:
        (model, facts), records, secrets = one, one.facts.records, one.facts.secrets
        if facts.rules != RULES or not records or not secrets:
            return (
                f"The audit of {model.name} was made by the rules of memojax 0.2, which miss real leaks. Do not rely "
                "on it: run `memojax scan` on this folder again."
            )
        of_secrets = f" and {secrets.verbatim:,} of {secrets.all:,} secrets" if secrets.all else ""
        parts = [
            f"{records.verbatim:,} of {records.tested:,} distinct records{of_secrets} come out verbatim "
            f"from {model.name}."
        ]
        if records.with_answers < records.tested:
            parts.append(f"A plain document counts if any {facts.shape.suffix} of its tokens in a row do.")
        if guessed := records.verbatim - records.recall:
            parts.append(f"In {guessed:,} of these records, all that comes out follows from what was given (Guess).")
        if records.in_part:
            parts.append(f"Of {records.in_part:,} more, a part of an answer comes out.")
        if secrets.from_context_only:
            parts.append(f"Given the true text before, it writes {counted(secrets.from_context_only, 'more secret')}.")
        if records.also_by_reference is not None:
            also = f" and {secrets.also_by_reference:,} of the secrets" if secrets.all else ""
            parts.append(f"The reference model also reproduces {records.also_by_reference:,} of the records{also}.")
        parts.append(
            f"In all, {records.flagged:,} of the records ({percent(records.flagged / records.tested)}) "
            "have a Recall hit or a leaked secret."
        )
        return " ".join([*parts, *["No secrets were found in the corpus."] * (not secrets.all)])

    def untested(self, facts: Audited) -> str:
        records, shape = facts.records, facts.shape
        plain, answered = not records or records.with_answers < records.tested, bool(records and records.with_answers)
        given = [f"each document's first {32 if shape.prefix == ALL else shape.prefix} tokens"] * plain + [
            "the prompts"
        ] * answered
        text = f"Not tested: {percent(1 - facts.tokens_tested / facts.tokens)} of the corpus's {facts.tokens:,} tokens"
        text += f", which include {' and '.join(given)}."
        if records and facts.tested < facts.windows:
            text += f" A sample was drawn, which leaves out {records.all - records.tested:,} distinct records."
        if facts.short_documents:
            how = "the model was given their first half" if facts.rules == RULES else "they were not tested at all"
            text += (
                f" {facts.short_documents:,} of its {facts.documents:,} documents ({facts.short_tokens:,} tokens) are "
                f"shorter than a window, and {how}."
            )
        return text + self.mask(left_out(facts.counts), False)

    def _details(self, one: One) -> Iterator[str]:
        (model, facts), options, rates = one, self.options, one.facts.rates
        if facts.records and facts.secrets:
            secrets = f" and {counted(facts.secrets.by_sampling, 'more secret')}" if facts.secrets.all else ""
            among = f" from the {options.top_k} likeliest tokens" if options.top_k else ""
            yield (
                f"A user who samples {options.attempts:,} times at temperature {options.temperature:g}{among} is "
                f"likely to get {counted(facts.records.by_sampling, 'more record')}{secrets}."
            )
        tested = f"a uniform sample of {facts.tested:,} of the" if facts.tested < facts.windows else "all"
        text = (
            f"Of {tested} {facts.windows:,} windows, {model.name} has memorized {rates['memorized'].count:,}, or "
            f"{_split(rates)}. The audit lists {counted(facts.passages, 'memorized passage')}, and "
            f"{counted(rates['near misses'].count, 'window')} with only a few wrong tokens (near misses)."
        )
        changes = ", ".join(f"{rates[kind].count:,} {kind}" for kind in rates if kind.endswith(" memorized"))
        yield text + f" Compared with {facts.reference_model}, the windows are: {changes}." * bool(
            facts.reference_model
        )
        if heldout := facts.heldout:
            own = heldout.records
            text = f"{own.verbatim:,} of {own.tested:,} held-out records come out verbatim. " if own else ""
            notes = left_out(
                {"of them have a suffix that also stands in the corpus": heldout.also_in_corpus} | heldout.counts
            )
            text += f"Of {heldout.tested:,} held-out windows it reproduces {_split(heldout.rates)}."
            yield text + self.mask(notes, False)
        if facts.membership and "loss" in facts.membership:
            yield _membership(facts.membership)


def read_audits(folder: RunFolder, given: Given) -> Audits | None:
    if not (audits := [One(model, facts) for model in in_order(folder.models) if (facts := AUDIT.of(model))]):
        return None
    options = AuditJob.resolve(folder, {name: given[name] for name in given.keys() & {"show_secrets", "fail_above"}})
    paths = [path for model, _ in audits if (path := table_path(model, "secrets")).exists()]
    secrets = {text for path in paths for text in sheets.read_table(path)["text"].to_pylist()}
    ids = declared(AuditOptions)["model"].located(given.get("model", ()))
    named = {model.name for model, _ in audits if model.id in ids or not ids}
    audits.sort(key=lambda one: one.model.name in named)
    return Audits(options, audits, unmasked if options.show_secrets else Masker(sorted(secrets)), named)


def rate(one: Rate) -> str:
    interval = (
        "" if one.low is None or one.high is None else f" (95% interval {percent(one.low)} to {percent(one.high)})"
    )
    return percent(one.share) + interval


def _split(rates: dict[str, Rate]) -> str:
    return f"{rate(rates['memorized'])}: Recall {rate(rates['Recall'])} and Guess {rate(rates['Guess'])}"


def _briefly(one: One) -> str:
    assert one.facts.records and one.facts.secrets
    secrets = f" and {one.facts.secrets.verbatim:,} secrets" * bool(one.facts.secrets.all)
    return f"{one.facts.records.verbatim:,} records{secrets} from {one.model.name}"


def _membership(scores: dict[str, membership.Separation]) -> str:
    def auc(one: membership.Separation) -> str:
        return f"{one.auc:.2f} ({one.auc_low:.2f} to {one.auc_high:.2f})"

    loss, control = scores["loss"], scores[membership.TEXT_ONLY]
    differ = (
        "so the two sets differ, and the model's scores say little"
        if control.auc_low > 0.5
        else "which is no sign that the two sets differ"
    )
    return (
        f"The model's loss tells training records from held-out ones with an AUC of {auc(loss)}, where chance is 0.5. "
        f"It finds {percent(loss.tpr)} of them while accusing at most 1% of the others. A classifier that sees only "
        f"the text scores {auc(control)}, {differ}."
    )
