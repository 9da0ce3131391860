"""An audit's result in sentences, and as plain values for scripts."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from memojax.audit import membership
from memojax.audit.checkpoints import comparable, in_order
from memojax.audit.gate import FAIL, PASS, Decision, Gate, decide, flagged_share, together
from memojax.audit.masking import Masker
from memojax.audit.options import ALL
from memojax.audit.records import AUDIT, RULES, Audited, Rate, table_path
from memojax.report.section import Mask, counted, left_out, percent, unmasked
from memojax.runs import sheets
from memojax.runs.folder import RunFolder
from memojax.runs.job import Given
from memojax.runs.models import Model, step_of
from memojax.runs.record import dump, load

_RELEASES = {1: "0.2", 2: "0.3"}  # in which each of the older rules held


class One(NamedTuple):
    model: Model
    facts: Audited


@dataclasses.dataclass
class Audits:
    """All audits of a run folder, in the order of training, with those that the last scan was about at the end."""

    audits: list[One]
    gate: Gate
    mask: Mask

    @functools.cached_property
    def decision(self) -> Decision:
        named = [one for one in self.audits if one.model.name in self.gate.models] or self.audits
        status, reasons = together(list(map(self._decide, named)), self.gate.gaps)
        return Decision(status, [self.mask(reason, False) for reason in reasons])

    def _decide(self, one: One) -> Decision:
        return decide(one.model.name, one.facts, self.gate.fail_above)

    @property
    def compared(self) -> list[One]:
        """Those that were made as the last one was."""
        models = comparable([one.model for one in self.audits], self.audits[-1].model)
        return [one for one in self.audits if one.model in models and one.facts.records]

    def sentences(self) -> Iterator[str]:
        """The last model's verdict comes first, since that is the one to be released."""
        *earlier, last = self.audits
        yield f"{self.decision.sentence} {self.verdict(last)}".lstrip()
        compared = self.compared
        if len(compared) > 1:
            yield "Over the checkpoints, these come out verbatim: " + "; ".join(map(_briefly, compared)) + "."
        yield from self._details(last)
        for one in earlier:
            if one not in compared:
                yield f"An earlier audit with other options or rules is not compared. {self.verdict(one)}"
            elif one.facts.counts != last.facts.counts:
                yield self.verdict(one)

    def as_json(self) -> dict[str, Any]:
        """The top level is the last model's, except that its status is the worst of the last scan's models."""
        found = [self._as_json(one, self._decide(one)) for one in self.audits]
        top = self._as_json(self.audits[-1], self.decision)
        return top | {"fail_above": self.gate.fail_above, "checkpoints": found}

    def _as_json(self, one: One, decision: Decision) -> dict[str, Any]:
        model, facts = one
        return {
            "model": model.name,
            "step": step_of(model.id),
            "rules": facts.rules,
            "status": decision.status,
            "verdict": f"{self.mask(decision.sentence, False)} {self.verdict(one)}".lstrip(),
            "flagged_share": flagged_share(facts),
            "failed": None if self.gate.fail_above is None else decision.status != PASS,
            **dump({"records": facts.records, "secrets": facts.secrets, "membership": facts.membership}),
            "windows": {"all": facts.windows, "tested": facts.tested, **dump(facts.rates)},
            "heldout": dump(facts.heldout and facts.heldout.records),
            "reference_model": facts.reference_model,
            "renderings": facts.renderings,
            "not_tested": {self.mask(what, False): count for what, count in facts.counts.items()},
        }

    def verdict(self, one: One) -> str:
        return " ".join(filter(None, (self.found(one), _renderings(one.facts), self.untested(one.facts))))

    def found(self, one: One) -> str:
        (model, facts), records, secrets = one, one.facts.records, one.facts.secrets
        parts = []
        if facts.rules != RULES:
            parts.append(
                f"The audit of {model.name} was made by the rules of memojax {_RELEASES[facts.rules]}, which miss real "
                "leaks. Do not rely on it: run `memojax scan` on this folder again."
            )
        if not records or not secrets:
            return " ".join(parts)
        of_secrets = f" and {secrets.verbatim:,} of {secrets.all:,} secrets" if secrets.all else ""
        parts.append(
            f"{records.verbatim:,} of {records.tested:,} distinct records{of_secrets} come out verbatim "
            f"from {model.name}."
        )
        if records.with_answers < records.tested:
            suffix, stride = facts.shape.suffix, facts.shape.stride
            parts.append(
                f"A plain document counts if one of its windows does. They have {suffix} tokens and start every "
                f"{stride}, so a run of up to {suffix + stride - 2} tokens can be missed."
            )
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
            how = "the model was given their first half" if facts.rules > 1 else "they were not tested at all"
            text += (
                f" {facts.short_documents:,} of its {facts.documents:,} documents ({facts.short_tokens:,} tokens) are "
                f"shorter than a window, and {how}."
            )
        return text + self.mask(left_out(facts.counts), False)

    def _details(self, one: One) -> Iterator[str]:
        (model, facts), options, rates = one, one.facts.sampled, one.facts.rates
        if facts.records and facts.secrets and options:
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
    gate: Gate = load(Gate, folder.record.gate) or Gate()
    paths = [path for model, _ in audits if (path := table_path(model, "secrets")).exists()]
    secrets = {text for path in paths for text in sheets.read_table(path)["text"].to_pylist()}

    def place(one: One) -> tuple[bool, bool]:
        """Nothing says which of several models without a step is the last, so one that fails counts as that."""
        fails = decide(one.model.name, one.facts, gate.fail_above).status == FAIL
        return one.model.name in gate.models, fails and step_of(one.model.id) is None

    audits.sort(key=place)
    return Audits(audits, gate, unmasked if given.get("show_secrets") else Masker(sorted(secrets)))


def _renderings(facts: Audited) -> str:
    """Says how the records were shown to the model."""

    def listed(counts: dict[str, int]) -> str:
        return "; ".join(f"{name} ({counted(count, 'record')})" for name, count in counts.items())

    shown = f"Rendering: {listed(facts.renderings)}." if facts.renderings else ""
    others = f"Also tested, since training may have used it: {listed(facts.also_tested)}." if facts.also_tested else ""
    return f"{shown} {others}".strip()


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
