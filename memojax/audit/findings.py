"""Makes the tables and the counts of one model's audit from its outcomes."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from memojax.audit import gaps, handover, membership, rates, tables
from memojax.audit.detectors import Detector
from memojax.audit.outcome import Outcome
from memojax.audit.records import RULES, Audited, Cut, Fingerprint, Heldout, Sampled
from memojax.audit.trials import Reader
from memojax.data.leftovers import Gap
from memojax.errors import NothingToTest, UserError
from memojax.memorization.greedy import near_miss_floor


class Findings(NamedTuple):
    facts: Audited
    tables: dict[str, pa.Table]
    outcome: Outcome
    duplicates: np.ndarray  # how often each window's suffix stands in the corpus


def findings(
    outcomes: dict[str, Outcome],
    readers: dict[str, Reader],
    detector: Detector,
    fingerprint: Fingerprint,
    digests: dict[str, str],
) -> Findings:
    """Each dictionary has an entry for the "corpus", and may have one for the "heldout" text."""
    for name, one in outcomes.items():
        counts = readers[name].counts
        gaps.count_untested(one, detector if name == "corpus" else None, counts)
        if not len(one.questions.windows):
            reasons = "".join(f"; {count:,} {what}" for what, count in counts.items() if count)
            raise (NothingToTest if name == "corpus" else UserError)(f"{name}: nothing could be tested{reasons}")
    outcome, heldout, counts = outcomes["corpus"], outcomes.get("heldout"), +readers["corpus"].counts
    corpus, cutting, options = outcome.questions.corpus, outcome.questions.cutting, outcome.questions.options
    duplicates = outcome.questions.windows.copies_in(corpus)
    made = {
        "windows": tables.window_table(outcome, duplicates),
        "documents": tables.document_table(outcome),
        "passages": tables.passage_table(outcome, duplicates),
        "near_misses": tables.near_miss_table(outcome, duplicates),
        "answers": tables.answer_table(outcome),
        "secrets": tables.secret_table(outcome),
        "renderings": tables.rendering_table(outcome),
        "cases": handover.case_table(outcome, heldout),
    }
    facts = Audited(
        **vars(rates.window_rates(outcome, counts)),
        rules=RULES,
        sha256=digests,
        shape=Cut(options.prefix_length, cutting.suffix, cutting.stride, near_miss_floor(cutting.suffix)),
        by_duplicates=rates.by_duplicates(outcome, duplicates),
        passages=len(made["passages"]),
        records=rates.record_counts(outcome),
        secrets=rates.secret_counts(outcome),
        sampled=Sampled(options.temperature, options.top_k, options.attempts),
        fingerprint=fingerprint,
        gaps=[f"{count:,} {what}" for what, count in counts.items() if isinstance(what, Gap)],
        nearly_known=gaps.nearly_known_records(outcome),
        highest_share=rates.highest_share(outcome),
        renderings={row["rendering"]: row["records"] for row in made["renderings"].to_pylist()},
        also_tested=dict(readers["corpus"].also_tested),
    )
    if heldout:
        facts.heldout = Heldout(
            **vars(rates.window_rates(heldout, +readers["heldout"].counts)),
            also_in_corpus=int((heldout.questions.windows.copies_in(corpus) > 0).sum()),
            records=rates.record_counts(heldout),
        )
        made["membership"], keys = tables.membership_table(outcome, heldout)
        facts.membership = _separations(made["membership"].take(np.unique(keys, return_index=True)[1]))
    return Findings(facts, made, outcome, duplicates)


def _separations(distinct: pa.Table) -> dict[str, membership.Separation]:
    found, members = {}, np.array(distinct["member"], bool)
    for name in distinct.column_names[3:]:
        values = membership.SCORES[name][1] * np.array(distinct[name], np.float64)
        trained, others = (values[side & np.isfinite(values)] for side in (members, ~members))
        if len(trained) and len(others):
            found[name] = membership.separation(trained, others, name == membership.TEXT_ONLY)
    return found
