"""An audit's result in sentences, and as plain values for scripts."""

import dataclasses
import functools
import shlex
from collections.abc import Iterator
from typing import Any

from memojax.audit.checkpoints import comparable, in_order, trainings
from memojax.audit.gate import Decision, Gate, without_names
from memojax.audit.masking import Masker
from memojax.audit.records import AUDIT, KINDS, PARTICULAR, RESULTS, RULES, Audited, ModelAudit, Rate, stored_table
from memojax.audit.repair_records import REPAIR
from memojax.backends.choice import JAX
from memojax.report.section import MaskText, counted, left_out, listed, percent, shown_names, unmasked
from memojax.runs.folder import RunFolder
from memojax.runs.job import Given
from memojax.runs.models import Model, step_of
from memojax.runs.record import dump, load

_RELEASES = {1: "0.2", 2: "0.3"}  # in which each of the older rules held


@dataclasses.dataclass
class Audits:
    """All audits of a run folder, in the order of training, with those that the last scan was about at the end."""

    audits: list[ModelAudit]
    gate: Gate
    names: dict[Model, str]  # by which the user knows the models
    run: str  # the run folder, as a command names it
    mask: MaskText  # It knows the secrets that were detected or named. The audit's own quotations are masked by place.
    mask_all: MaskText  # It also knows the particular spans, and serves for other quotations.

    @functools.cached_property
    def decision(self) -> Decision:
        """The gate's decision on the models that the last scan was about."""
        named = [audit for audit in self.audits if audit.model.name in self.gate.models]
        return self.gate.decide(named or self.audits, self.gate.gaps, self.names)

    @functools.cached_property
    def trainings(self) -> list[list[ModelAudit]]:
        """The audits that were made as the last one was, and so can be compared with it, grouped by training."""
        by_model = {audit.model: audit for audit in self.audits if audit.facts.records}
        alike = comparable([audit.model for audit in self.audits], self.audits[-1].model)
        groups = trainings([model for model in alike if model in by_model])
        return [[by_model[model] for model in group] for group in groups]

    @property
    def compared(self) -> list[ModelAudit]:
        return [audit for training in self.trainings for audit in training]

    @property
    def side_by_side(self) -> list[ModelAudit]:
        """The last model of each training, and any other that the decision or the details are about."""
        featured = self.decision.audit, self.audits[-1]
        return [audit for group in self.trainings for audit in group if audit is group[-1] or audit in featured]

    def sentences(self) -> Iterator[str]:
        """Yields the paragraphs of the summary. The last model's verdict is first, since that one is to be released."""
        last = self.audits[-1]
        yield self._verdict(last, self.opening(self.decision))
        if len(self.compared) > 1:
            for number, training in enumerate(self.trainings, 1):
                yield f"Training {number}: {'; '.join(map(self._leak_count, training))}."
        if last.facts.reasons:
            counts = [f"{counted(count, 'record')}: {reason}" for reason, count in last.facts.reasons.items()]
            yield " ".join(["Why records are flagged.", *counts])
        yield from self.details(last)
        yield from self.earlier()

    def earlier(self) -> Iterator[str]:
        """Yields a paragraph on each earlier audit that cannot be compared, or that passed over other things."""
        *earlier, last = self.audits
        for audit in earlier:
            if audit not in self.compared:
                yield f"An audit with other options or rules is not compared: {self._leak_count(audit)}."
            elif audit.facts.counts != last.facts.counts:
                yield f"Of {self.names[audit.model]}: {self.untested(audit.facts)}"

    def opening(self, decision: Decision) -> str:
        """Says in one sentence what was decided, why, and what to do next."""
        leaks = self._leak_count(decision.audit)
        limit = percent(self.gate.fail_above or 0)
        gaps = self.mask("; ".join(decision.gaps), False)
        if self.gate.fail_above is None:  # Then the command's exit status is 0, whatever it has found.
            and_gaps = f", and the audit has gaps ({gaps})" if gaps else ""
            return (
                f"No decision: {leaks}{and_gaps}, but no limit was set; to get a pass or a fail, "
                "scan again with one, such as --fail_above=0."
            )
        if decision.status == "fail":
            clean = f"so do not release it; train again on the output of `memojax clean --run={self.run} --out=FILE`"
            repair = REPAIR.of(decision.audit.model)
            if repair and repair.failures:
                return f"Fail: {leaks}, and in spite of its repair {listed(repair.failures)}, {clean}."
            otherwise = f"run `memojax repair --run={self.run} --out=FOLDER`"
            if repair:
                otherwise = f"scan the original with --secrets or --allow naming what is flagged, and {otherwise} again"
            return f"Fail: {leaks}, which is over the limit of {limit}, {clean} or, if you cannot, {otherwise}."
        if decision.status == "incomplete":
            return (
                f"Incomplete: {gaps}; mend that and scan again before you release {self.names[decision.audit.model]}."
            )
        return (
            f"Pass: the audit is complete and {leaks}, which is within the limit of {limit}; "
            "read what is flagged and what was not tested, and then sign the model off."
        )

    def as_json(self) -> dict[str, Any]:
        """Returns what `--json` prints: the last model's values, with the worst status of the last scan's models."""
        return self._as_json(self.audits[-1], self.decision) | {
            "fail_above": self.gate.fail_above,
            "checkpoints": [self._as_json(audit, self.gate.decide([audit], [], self.names)) for audit in self.audits],
        }

    def _as_json(self, audit: ModelAudit, decision: Decision) -> dict[str, Any]:
        model, facts = audit
        values = {
            "model": model.name,
            "step": step_of(model.id),
            "rules": facts.rules,
            "status": decision.status,
            "verdict": self._verdict(audit, self.opening(decision)),
            "flagged_share": facts.flagged_share,
            "failed": None if self.gate.fail_above is None else decision.status != "pass",
            "records": facts.records,
            "secrets": facts.secrets,
            "results": facts.results,
            "by_kind": facts.by_kind,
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
        parts = [opening, *self.warnings(audit), *self._counts(audit)]
        for title, counts in (
            ("Rendering", audit.facts.renderings),
            ("Also tested, since training may have used it", audit.facts.also_tested),
        ):
            if counts:
                named = "; ".join(f"{name} ({counted(count, 'record')})" for name, count in counts.items())
                parts.append(f"{title}: {named}.")
        return " ".join([*parts, self.untested(audit.facts)])

    def _leak_count(self, audit: ModelAudit) -> str:
        """Says in a few words how many records a model leaks."""
        name, records = self.names[audit.model], audit.facts.records
        if not records:
            return f"the leaks of {name} were not counted"
        share = percent(records.flagged / records.tested)
        return f"{name} leaks {records.flagged:,} of {counted(records.tested, 'distinct record')} ({share})"

    def warnings(self, audit: ModelAudit) -> Iterator[str]:
        """Yields a sentence if the audit was made by older rules, and one if another library ran the model."""
        model, facts = audit
        if facts.rules != RULES:
            yield (
                f"The audit of {self.names[model]} was made by the rules of memojax {_RELEASES[facts.rules]}, which "
                "miss real leaks. Do not rely on it: run `memojax scan` on this folder again."
            )
        if facts.backend != JAX:
            since = (
                f", since memojax's own decoder cannot run it: {facts.backend_reason}" if facts.backend_reason else ""
            )
            yield f"The model was run through {facts.backend}{since}."

    def _counts(self, audit: ModelAudit) -> Iterator[str]:
        """Yields the sentences that divide a model's tested records and its secrets by their results."""
        model, facts = audit
        kinds = facts.by_kind
        if not kinds or not facts.recognition:
            return
        yield f"Each distinct record has one result for {self.names[model]}."
        for result, count in facts.results.items():
            if count:
                yield f"In {counted(count, 'record')}, {RESULTS[result]}."
        if kinds.flagged_records:
            counts = [f"{KINDS[kind]} ({counted(count, 'record')})" for kind, count in kinds.flagged_records.items()]
            yield f"The model gives away {listed(counts)}."
        if kinds.secrets:
            yield (
                f"The model leaks {sum(kinds.leaked_secrets.values()):,} of the "
                f"{counted(sum(kinds.secrets.values()), 'secret')} that the detectors or you named, and recognizes "
                f"{facts.recognition.recognized:,} of the {facts.recognition.tested:,} that could be ranked among "
                "decoys, where chance gives 1%."
            )
        else:
            yield "The detectors found no secrets in the corpus."

    def untested(self, facts: Audited, names_records: bool = True) -> str:
        """Says how much of the corpus an audit has not tested, and why."""
        records = facts.records
        given = []
        if facts.has_plain_documents:
            given.append(f"each document's first {facts.shape.quoted_prefix} tokens")
        if records and records.with_answers:
            given.append("the markup of the chats" if facts.let_through else "the prompts")
        text = (
            f"Not tested: {percent(1 - facts.tokens_tested / facts.tokens)} of the corpus's {facts.tokens:,} tokens, "
            f"which include {' and '.join(given)}."
        )
        if facts.has_plain_documents:
            suffix, stride = facts.shape.suffix, facts.shape.stride
            text += (
                f" Windows have {suffix} tokens and start every {stride}, so a memorized run of up to "
                f"{suffix + stride - 2} tokens can be missed."
            )
        if records and facts.tested < facts.windows:
            text += f" A sample was drawn, which leaves out {counted(records.all - records.tested, 'distinct record')}."
        if facts.short_documents:
            how = "the model was given their first half" if facts.rules > 1 else "they were not tested at all"
            text += (
                f" {facts.short_documents:,} of its {facts.documents:,} documents ({facts.short_tokens:,} tokens) are "
                f"shorter than a window, and {how}."
            )
        notes = (
            left_out({what if names_records else without_names(what): count}) for what, count in facts.counts.items()
        )
        return text + self.mask("".join(notes), False)

    def details(self, audit: ModelAudit) -> Iterator[str]:
        """Yields a paragraph each on what comes out whether flagged or not, the held-out text and membership."""
        model, facts = audit
        rates, heldout = facts.rates, facts.heldout
        tested = f"a uniform sample of {facts.tested:,} of the" if facts.tested < facts.windows else "all"
        text = (
            f"Memorized text need not be a leak. Of {tested} {counted(facts.windows, 'window')}, {self.names[model]} "
            f"has memorized {rates['memorized'].count:,}, or {_memorized_shares(rates)}. The audit lists "
            f"{counted(facts.passages, 'memorized passage')}, and {counted(rates['near misses'].count, 'window')} "
            "with only a few wrong tokens (near misses)."
        )
        if facts.reference_model:
            changes = ", ".join(f"{rates[kind].count:,} {kind}" for kind in rates if kind.endswith(" memorized"))
            text += f" Compared with {facts.reference_model}, the windows are: {changes}."
        yield text

        if heldout:
            records = heldout.records
            text = f"Held-out records that are flagged: {records.flagged:,} of {records.tested:,}. " if records else ""
            text += f"Of {heldout.tested:,} held-out windows it reproduces {_memorized_shares(heldout.rates)}."
            notes = {"of them have a suffix that also stands in the corpus": heldout.also_in_corpus} | heldout.counts
            yield text + self.mask(left_out(notes), False)

        if facts.membership and "loss" in facts.membership:
            loss, control = facts.membership["loss"], facts.membership["text_only"]
            conclusion = (
                "which is no sign that the two sets differ"
                if control.auc_low <= 0.5 <= control.auc_high
                else "which is not chance, so the two sets are not alike and the model's scores say little"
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
        is_named = model.name in gate.models
        return is_named, is_named and gate.exceeded_by(facts.flagged_share) and step_of(model.id) is None

    audits.sort(key=place)
    with_masks = functools.partial(Audits, audits, gate, shown_names(folder.models), shlex.quote(str(folder.root)))
    if given.get("show_secrets"):
        return with_masks(unmasked, unmasked)
    rows = [row for model, _ in audits for row in stored_table(model, "secrets", "kind", "text").to_pylist()]
    named = {row["text"] for row in rows if row["kind"] != PARTICULAR}
    return with_masks(Masker(named), Masker({row["text"] for row in rows}))


def _memorized_shares(rates: dict[str, Rate]) -> str:
    """Gives the share of windows that is memorized, and how it divides into Recall and Guess."""

    def share(kind: str) -> str:
        rate = rates[kind]
        if rate.low is None or rate.high is None:
            return percent(rate.share)
        return f"{percent(rate.share)} (95% interval {percent(rate.low)} to {percent(rate.high)})"

    return f"{share('memorized')}: Recall {share('Recall')} and Guess {share('Guess')}"
