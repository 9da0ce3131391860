"""An audit's result in sentences, and as plain values for scripts."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from memojax.audit.checkpoints import comparable, in_order
from memojax.audit.gate import Decision, Gate
from memojax.audit.masking import Masker
from memojax.audit.records import AUDIT, PARTICULAR, RULES, Audited, ModelAudit, Rate, stored_table
from memojax.backends.choice import JAX
from memojax.report.section import MaskText, counted, left_out, percent, unmasked
from memojax.runs.folder import RunFolder
from memojax.runs.job import Given
from memojax.runs.models import step_of
from memojax.runs.record import dump, load

_RELEASES = {1: "0.2", 2: "0.3"}  # in which each of the older rules held


@dataclasses.dataclass
class Audits:
    """All audits of a run folder, in the order of training, with those that the last scan was about at the end."""

    audits: list[ModelAudit]
    gate: Gate
    mask: MaskText  # It knows the secrets that were detected or named. The audit's own quotations are masked by place.
    mask_all: MaskText  # It also knows the particular spans, and serves for other quotations.

    @property
    def decision(self) -> Decision:
        """The gate's decision on the models that the last scan was about."""
        named = [audit for audit in self.audits if audit.model.name in self.gate.models]
        return self.gate.decide(named or self.audits, self.gate.gaps)

    @property
    def compared(self) -> list[ModelAudit]:
        """The audits that were made as the last one was, and so can be compared with it."""
        models = comparable([audit.model for audit in self.audits], self.audits[-1].model)
        return [audit for audit in self.audits if audit.model in models and audit.facts.records]

    def sentences(self) -> Iterator[str]:
        """Yields the paragraphs of the summary. The last model's verdict is first, since that one is to be released."""
        *earlier, last = self.audits
        yield self._verdict(last, self.decision.sentence)
        compared = self.compared
        if len(compared) > 1:
            yield f"Over the checkpoints, these come out verbatim: {'; '.join(map(_briefly, compared))}."
        yield from self._details(last)
        for audit in earlier:
            if audit not in compared:
                yield self._verdict(audit, "An earlier audit with other options or rules is not compared.")
            elif audit.facts.counts != last.facts.counts:
                yield self._verdict(audit, "")

    def as_json(self) -> dict[str, Any]:
        """Returns what `--json` prints: the last model's values, with the worst status of the last scan's models."""
        return self._as_json(self.audits[-1], self.decision) | {
            "fail_above": self.gate.fail_above,
            "checkpoints": [self._as_json(audit, self.gate.decide([audit], [])) for audit in self.audits],
        }

    def _as_json(self, audit: ModelAudit, decision: Decision) -> dict[str, Any]:
        model, facts = audit
        values = {
            "model": model.name,
            "step": step_of(model.id),
            "rules": facts.rules,
            "status": decision.status,
            "verdict": self._verdict(audit, decision.sentence),
            "flagged_share": facts.flagged_share,
            "failed": None if self.gate.fail_above is None else decision.status != "pass",
            "records": facts.records,
            "secrets": facts.secrets,
            "reasons": facts.reasons,
            "recognition": facts.recognition,
            "let_through": facts.let_through,
            "membership": facts.membership,
            "windows": {"all": facts.windows, "tested": facts.tested, **facts.rates},
            "heldout": facts.heldout and facts.heldout.records,
            "reference_model": facts.reference_model,
            "backend": facts.backend,
            "renderings": facts.renderings,
            "not_tested": {self.mask(what, False): count for what, count in facts.counts.items()},
        }
        return dump(values)

    def _verdict(self, audit: ModelAudit, opening: str) -> str:
        """Returns one paragraph on a model: what comes out, the records' renderings, and what was not tested."""
        parts = [*self.found(audit, opening)]
        for title, counts in (
            ("Rendering", audit.facts.renderings),
            ("Also tested, since training may have used it", audit.facts.also_tested),
        ):
            if counts:
                listed = "; ".join(f"{name} ({counted(count, 'record')})" for name, count in counts.items())
                parts.append(f"{title}: {listed}.")
        return " ".join([*parts, self.untested(audit.facts)])

    def found(self, audit: ModelAudit, opening: str) -> Iterator[str]:
        """Yields any `opening`, and then the sentences that say how many records and secrets come out of a model."""
        model, facts = audit
        records, secrets = facts.records, facts.secrets
        if opening:
            yield self.mask(opening, False)
        if facts.rules != RULES:
            yield (
                f"The audit of {model.name} was made by the rules of memojax {_RELEASES[facts.rules]}, which miss real "
                "leaks. Do not rely on it: run `memojax scan` on this folder again."
            )
        if not records or not secrets:
            return
        and_secrets = f" and {secrets.verbatim:,} of {secrets.all:,} secrets" if secrets.all else ""
        yield (
            f"{records.verbatim:,} of {records.tested:,} distinct records{and_secrets} come out verbatim "
            f"from {model.name}."
        )
        if records.with_answers < records.tested:
            suffix, stride = facts.shape.suffix, facts.shape.stride
            yield (
                f"A plain document counts if one of its windows does. They have {suffix} tokens and start every "
                f"{stride}, so a run of up to {suffix + stride - 2} tokens can be missed."
            )
        guessed = records.verbatim - records.recall
        if guessed and not records.with_answers:
            yield f"In {guessed:,} of these records, all that comes out follows from what was given (Guess)."
        if records.in_part:
            yield f"Of {records.in_part:,} more, a part of an answer comes out."
        if secrets.from_context_only:
            yield f"Given the true text before, it writes {counted(secrets.from_context_only, 'more secret')}."
        if facts.recognition and facts.recognition.tested:
            yield (
                f"The model recognizes {facts.recognition.recognized:,} of the {facts.recognition.tested:,} secrets "
                "that could be ranked among decoys, where chance gives 1%."
            )
        if records.also_by_reference is not None:
            and_secrets = f" and {secrets.also_by_reference:,} of the secrets" if secrets.all else ""
            yield f"The reference model also reproduces {records.also_by_reference:,} of the records{and_secrets}."
        yield (
            f"In all, {records.flagged:,} of the records ({percent(records.flagged / records.tested)}) "
            f"{'leak' if facts.let_through else 'have a Recall hit or a leaked secret'}."
        )
        yield from _let_through(facts)
        if facts.backend != JAX:
            since = (
                f", since memojax's own decoder cannot run it: {facts.backend_reason}" if facts.backend_reason else ""
            )
            yield f"The model was run through {facts.backend}{since}."
        if not secrets.all:
            yield "The detectors found no secrets in the corpus."

    def untested(self, facts: Audited) -> str:
        """Says how much of the corpus an audit has not tested, and why."""
        records = facts.records
        given = []
        if not records or records.with_answers < records.tested:
            given.append(f"each document's first {facts.shape.quoted_prefix} tokens")
        if records and records.with_answers:
            given.append("the markup of the chats" if facts.let_through else "the prompts")
        text = (
            f"Not tested: {percent(1 - facts.tokens_tested / facts.tokens)} of the corpus's {facts.tokens:,} tokens, "
            f"which include {' and '.join(given)}."
        )
        if records and facts.tested < facts.windows:
            text += f" A sample was drawn, which leaves out {records.all - records.tested:,} distinct records."
        if facts.short_documents:
            how = "the model was given their first half" if facts.rules > 1 else "they were not tested at all"
            text += (
                f" {facts.short_documents:,} of its {facts.documents:,} documents ({facts.short_tokens:,} tokens) are "
                f"shorter than a window, and {how}."
            )
        return text + self.mask(left_out(facts.counts), False)

    def _details(self, audit: ModelAudit) -> Iterator[str]:
        """Yields a paragraph each on sampling, the windows, the held-out text and membership, where there are any."""
        model, facts = audit
        sampled, rates, heldout = facts.sampled, facts.rates, facts.heldout
        if facts.reasons:
            counts = [f"{counted(count, 'record')}: {reason}" for reason, count in facts.reasons.items()]
            yield " ".join(["Why records are flagged.", *counts])
        if facts.records and facts.secrets and sampled:
            and_secrets = f" and {counted(facts.secrets.by_sampling, 'more secret')}" if facts.secrets.all else ""
            among = f" from the {sampled.top_k} likeliest tokens" if sampled.top_k else ""
            yield (
                f"A user who samples {sampled.attempts:,} times at temperature {sampled.temperature:g}{among} is "
                f"likely to get {counted(facts.records.by_sampling, 'more record')}{and_secrets}."
            )

        tested = f"a uniform sample of {facts.tested:,} of the" if facts.tested < facts.windows else "all"
        text = (
            f"Of {tested} {facts.windows:,} windows, {model.name} has memorized {rates['memorized'].count:,}, or "
            f"{_memorized_shares(rates)}. The audit lists {counted(facts.passages, 'memorized passage')}, and "
            f"{counted(rates['near misses'].count, 'window')} with only a few wrong tokens (near misses)."
        )
        if facts.reference_model:
            changes = ", ".join(f"{rates[kind].count:,} {kind}" for kind in rates if kind.endswith(" memorized"))
            text += f" Compared with {facts.reference_model}, the windows are: {changes}."
        yield text

        if heldout:
            records = heldout.records
            text = f"{records.verbatim:,} of {records.tested:,} held-out records come out verbatim. " if records else ""
            text += f"Of {heldout.tested:,} held-out windows it reproduces {_memorized_shares(heldout.rates)}."
            notes = {"of them have a suffix that also stands in the corpus": heldout.also_in_corpus} | heldout.counts
            yield text + self.mask(left_out(notes), False)

        if facts.membership and "loss" in facts.membership:
            loss, control = facts.membership["loss"], facts.membership["text_only"]
            conclusion = (
                "so the two sets differ, and the model's scores say little"
                if control.auc_low > 0.5
                else "which is no sign that the two sets differ"
            )
            yield (
                "The model's loss tells training records from held-out ones with an AUC of "
                f"{loss.auc:.2f} ({loss.auc_low:.2f} to {loss.auc_high:.2f}), where chance is 0.5. "
                f"It finds {percent(loss.tpr)} of them while accusing at most 1% of the others. "
                "A classifier that sees only the text scores "
                f"{control.auc:.2f} ({control.auc_low:.2f} to {control.auc_high:.2f}), {conclusion}."
            )


def read_audits(folder: RunFolder, given: Given) -> Audits | None:
    """Returns the folder's audits, if it has any. They mask every secret that one has found, unless told not to."""
    audits = [ModelAudit(model, facts) for model in in_order(folder.models) if (facts := AUDIT.of(model))]
    if not audits:
        return None
    gate = load(Gate, folder.record.gate) or Gate()

    def place(audit: ModelAudit) -> tuple[bool, bool]:
        """Sorts the last scan's models to the end. Among those that have no step, one that fails counts as the last."""
        model, facts = audit
        return model.name in gate.models, gate.exceeded_by(facts.flagged_share) and step_of(model.id) is None

    audits.sort(key=place)
    if given.get("show_secrets"):
        return Audits(audits, gate, unmasked, unmasked)
    rows = [row for model, _ in audits for row in stored_table(model, "secrets", "kind", "text").to_pylist()]
    named = {row["text"] for row in rows if row["kind"] != PARTICULAR}
    return Audits(audits, gate, Masker(named), Masker({row["text"] for row in rows}))


def _let_through(facts: Audited) -> Iterator[str]:
    """Yields sentences on what comes out without being flagged."""
    counts = facts.let_through
    if not counts:
        return
    if counts.stock_sentences:
        yield f"Not flagged: {counted(counts.stock_sentences, 'stock sentence')} that several records share."
    if counts.allowed_records:
        yield f"Not flagged: what --allow names, which comes out in {counted(counts.allowed_records, 'record')}."
    if counts.undecided_records:
        yield (
            f"Undecided: words of {counted(counts.undecided_records, 'more record')} come out that may be general "
            "knowledge, which --reference_model would show."
        )


def _memorized_shares(rates: dict[str, Rate]) -> str:
    """Gives the share of windows that is memorized, and how it divides into Recall and Guess."""

    def share(kind: str) -> str:
        rate = rates[kind]
        if rate.low is None or rate.high is None:
            return percent(rate.share)
        return f"{percent(rate.share)} (95% interval {percent(rate.low)} to {percent(rate.high)})"

    return f"{share('memorized')}: Recall {share('Recall')} and Guess {share('Guess')}"


def _briefly(audit: ModelAudit) -> str:
    """Says in a few words how many records and secrets come out of one checkpoint."""
    model, facts = audit
    assert facts.records and facts.secrets
    and_secrets = f" and {facts.secrets.verbatim:,} secrets" if facts.secrets.all else ""
    return f"{facts.records.verbatim:,} records{and_secrets} from {model.name}"
