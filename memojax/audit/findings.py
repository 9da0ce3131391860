"""Makes the tables and the counts of one model's audit from its outcomes."""

import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from memojax.audit import exports, gaps, membership, rates, tables
from memojax.audit.close_calls import settled
from memojax.audit.detectors import Detector
from memojax.audit.exposure import measure_exposure
from memojax.audit.leaks import Leaks
from memojax.audit.membership_table import membership_table
from memojax.audit.outcome import Outcome
from memojax.audit.records import RULES, Audited, Cut, Fingerprint, Heldout, Sampled
from memojax.audit.trials import Reader
from memojax.data.leftovers import Gap, tally
from memojax.errors import NothingToTest, UserError
from memojax.memorization.greedy import near_miss_floor


class Findings(NamedTuple):
    facts: Audited
    tables: dict[str, pa.Table]
    outcome: Outcome


def findings(
    outcomes: dict[str, Outcome],
    readers: dict[str, Reader],
    detector: Detector,
    fingerprint: Fingerprint,
    digests: dict[str, str],
) -> Findings:
    """Returns all that is stored of one model's audit, and refuses an input of which nothing was tested.

    Each dictionary has an entry for the "corpus", and may have one for the "heldout" text.
    """
    outcomes = {name: settled(outcome) for name, outcome in outcomes.items()}
    untested = {}
    for name, outcome in outcomes.items():
        gaps.count_untested(outcome, detector if name == "corpus" else None, readers[name].counts)
        untested[name] = +readers[name].counts  # The sign drops the counts of zero.
        if not outcome.questions.windows:
            reasons = "".join(f"; {tally(count, what)}" for what, count in untested[name].items())
            error = NothingToTest if name == "corpus" else UserError
            raise error(f"{name}: nothing could be tested{reasons}")

    outcome, heldout = outcomes["corpus"], outcomes.get("heldout")
    questions = outcome.questions
    options = questions.options
    leaks = Leaks(outcome)
    exposures = measure_exposure(outcome.examiner, questions.secrets, options.seed)
    stored = tables.corpus_tables(outcome, leaks, exposures) | {"cases": exports.case_table(outcome, leaks, heldout)}
    facts = Audited(
        **vars(rates.window_rates(outcome, untested["corpus"])),
        rules=RULES,
        sha256=digests,
        shape=Cut(options.prefix_length, options.suffix_length, options.stride, near_miss_floor(options.suffix_length)),
        by_duplicates=rates.by_duplicates(outcome),
        passages=len(stored["passages"]),
        records=rates.record_counts(outcome, leaks.is_flagged),
        secrets=rates.secret_counts(outcome),
        sampled=Sampled(options.temperature, options.top_k, options.attempts),
        fingerprint=fingerprint,
        gaps=[tally(count, what) for what, count in untested["corpus"].items() if isinstance(what, Gap)],
        nearly_known=gaps.nearly_known_records(outcome, leaks.is_flagged),
        highest_share=rates.highest_share(outcome, leaks.is_flagged),
        renderings={row["rendering"]: row["records"] for row in stored["renderings"].to_pylist()},
        also_tested=readers["corpus"].also_tested,
        date=str(datetime.date.today()),
    )
    rates.count_rows(facts, stored)
    if heldout:
        facts.heldout = Heldout(
            **vars(rates.window_rates(heldout, untested["heldout"])),
            also_in_corpus=int(np.count_nonzero(heldout.questions.windows.copies_in(questions.corpus))),
            records=rates.record_counts(heldout, Leaks(heldout).is_flagged),
        )
        scores = membership_table(outcome, heldout)
        stored["membership"] = scores.drop_columns("key")
        facts.membership = membership.separations(scores.take(np.unique(scores["key"], return_index=True)[1]))
    return Findings(facts, stored, outcome)
