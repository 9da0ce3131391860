"""`memojax repair`: trains an audit's private spans out of its model, saves the result, and tests that."""

import contextlib
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from memojax.audit import stages as audit
from memojax.audit.findings import Findings
from memojax.audit.gate import Gate
from memojax.audit.job import AuditJob
from memojax.audit.leaks import Leaks
from memojax.audit.records import AUDIT, stored_table
from memojax.audit.repair_records import REPAIR, Measures, Repaired
from memojax.errors import UserError
from memojax.mending import objective, proof, stored
from memojax.mending.lineups import Lineup, draw_lineups
from memojax.mending.objective import Question
from memojax.mending.private import find_private
from memojax.mending.trainable import Trainable, trainable
from memojax.mending.training import Trainer
from memojax.report.section import counted
from memojax.runs.models import Model, short_digest
from memojax.runs.record import dump, load

_FEWEST_KEPT = 64  # windows of the corpus
_PROSE_PIECES = 32
_UNFINISHED = "the tests of the repaired model did not finish"


def repair(job: AuditJob, out: Path, seed: int) -> None:
    """Does what the repair into `out` still lacks. The job's folder gets the audit of the result, and the proof."""
    folder = job.folder
    original = job.named_models()[-1]
    model = trainable(original.source)
    made = folder.record.config.get(stored.REPAIRED, {})
    if original.id in made:
        raise UserError(
            f"{original.name} is a repair, and training it further would bring back what was taken out; scan "
            f"{made[original.id]} with --secrets naming what still comes out, and repair that again"
        )
    is_saved = made.get(str(out)) == original.id and out.exists()
    if not is_saved:
        stored.require_new(out, original.source.folder, folder.root, *job.options.corpus)
        if any(one.id == str(out) for one in folder.models):
            raise UserError(f"{folder.root} has results for an earlier model in {out}; choose another --out")
    with contextlib.ExitStack() as stack:
        case = _Case(job, *audit.reopen(job, stack), seed)
    before = case.measures(job, original, case.attempts)
    if not is_saved:
        job.remember(**{stored.REPAIRED: made | {str(out): original.id}})
        case.train(model, out)
    job.unload()

    # The audit must not pass on its own, if the job is killed before the other tests.
    scan = AuditJob(folder, {**job.given, "model": (str(out),), "fail_above": 0})
    scan.gaps.append(_UNFINISHED)
    audit.audit(scan, lambda _: False, lambda _: None)
    [repaired] = scan.named_models()
    scan.freeze(REPAIR, repaired, case.prove(scan, repaired, before))
    gate = load(Gate, folder.record.gate)
    gate.gaps.remove(_UNFINISHED)
    folder.record.gate = dump(gate)
    folder.commit()


class _Case:
    """What is private in an audit's corpus, what its model knows of that, and which text must stay as it is."""

    def __init__(self, job: AuditJob, original: Model, found: Findings, seed: int) -> None:
        self._job = job
        self._original = original
        self._seed = seed
        source = original.source
        room = source.context_length
        leaks = Leaks(found.outcome)
        private = find_private(found.outcome, leaks)
        spans = private.spans
        self._lineups = draw_lineups(private, source.need_tokenizer("be repaired"), room, seed)
        if not self._lineups:
            raise UserError(f"the audit of {original.name} knows nothing private, so it needs no repair")
        lm = job.language_model(original)
        self._mesh = lm.runner.mesh
        self.attempts = tried = proof.attempt(lm, self._lineups, job.options)

        records = spans.records[[lineup.row for lineup in self._lineups]]
        secrets = found.outcome.questions.secrets.spans
        is_recognized = found.tables["secrets"]["recognized"].fill_null(False).to_numpy()[: len(secrets)]
        is_out = tried.greedy | tried.sampled | tried.prefilled | tried.recognized
        known = np.r_[np.flatnonzero(leaks.is_flagged), secrets.records[is_recognized], records[is_out]]
        self._trained: list[Lineup] = [self._lineups[row] for row in np.flatnonzero(np.isin(records, known))]
        if not self._trained:
            raise UserError(f"{original.name} neither writes nor recognizes anything private, so it needs no repair")

        # The text to keep grows with the leaks. It has the stock sentences first, and then other windows.
        rng = np.random.default_rng(seed)
        count = max(_FEWEST_KEPT, len(self._trained))
        windows = found.outcome.questions.windows
        stock = np.array([(one.start, one.end) for one in leaks.particulars.stock], int).reshape(-1, 2)[:count]
        others = rng.permutation(np.flatnonzero(~np.isin(windows.records, known)))[:count]
        own = spans[np.array([lineup.row for lineup in self._trained])]
        in_stock = found.outcome.questions.layout.in_context(*stock.T)
        kept = objective.surroundings(own.joined(in_stock, windows[others]), spans, room)
        english = objective.prose(source, count // 4, half=0)
        self._lessons = objective.lessons(self._trained, spans, kept, english, source)
        sample = windows[rng.permutation(len(windows))[: 4 * _FEWEST_KEPT]]
        self._corpus: list[Question] = objective.surroundings(sample, spans, room)
        self._key = short_digest((found.facts.fingerprint, seed, len(self._lessons[1].roles)))

    def train(self, model: Trainable, out: Path) -> None:
        """Trains the model, and makes the folder `out` appear whole."""
        job = self._job
        job.unload()
        job.folder.commit()
        checkpoint = self._original.root / "repairing" / f"{self._key}.npz"
        trainer = Trainer(model, *self._lessons, self._mesh, str(job.options.precision))
        parameters = trainer.train(job.folder, checkpoint, self._seed)
        stored.write_whole(out, lambda partial: model.save(parameters, partial))
        job.folder.remove(checkpoint.parent)

    def measures(self, job: AuditJob, model: Model, tried: proof.Attempts) -> Measures:
        lm = job.language_model(model)
        facts = AUDIT.of(model)
        assert facts and facts.records
        return Measures(
            flagged_records=facts.records.flagged,
            greedy=int(tried.greedy.sum()),
            sampled=int(tried.sampled.sum()),
            prefilled=int(tried.prefilled.sum()),
            recognized_secrets=facts.recognition.recognized if facts.recognition else 0,
            auc=float(tried.rank.mean()),
            stock_written=pc.sum(stored_table(model, "stock", "written")["written"]).as_py() or 0,
            corpus_loss=proof.mean_loss(lm, self._corpus),
            prose_loss=proof.mean_loss(lm, objective.prose(model.source, _PROSE_PIECES, half=1)),
        )

    def prove(self, scan: AuditJob, repaired: Model, before: Measures) -> Repaired:
        """Tests the weights as they were saved, after their audit."""
        lm = scan.language_model(repaired)
        after = self.measures(scan, repaired, proof.attempt(lm, self._lineups, scan.options))
        in_four_bits = proof.comes_out(proof.in_four_bits(lm), self._lineups, scan.options)
        ways = {
            "by greedy decoding": after.greedy,
            "by sampling": after.sampled,
            "after a prefilled start": after.prefilled,
            "once the weights are rounded to 4 bits": in_four_bits,
        }
        failures = [f"it writes {counted(count, 'private span')} {way}" for way, count in ways.items() if count]
        new_records = len(_flagged(repaired) - _flagged(self._original))
        counts = len(self._lineups), len(self._trained)
        return Repaired(self._original.name, *counts, before, after, in_four_bits, new_records, failures)


def _flagged(model: Model) -> set[str]:
    return set(stored_table(model, "documents", "file", rows=pc.field("flagged"))["file"].to_pylist())
