"""Measures the audit's rule on the testbed, where the truth is known. It needs PyTorch.

python -m benchmarks.accuracy.leaks FOLDER --prose=documents.jsonl.gz --seed=3
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import memojax
from benchmarks.accuracy import testbed

LIMIT = 0.01
ACCOUNT = r"\b\d{10}\b"  # No detector knows the testbed's account numbers, so exposure needs a pattern for them.
NUMBER_KINDS = ("telephone", "social security number", "account")


def audit(folder: Path, model: str, corpus: str, reference: str = "base", **options: Any) -> memojax.Run:
    reference_model = folder / reference if reference == "base" else reference
    out = folder / "audits" / f"{model}-{corpus}-{reference}"
    given: Any = {"model": folder / model, "corpus": folder / f"{corpus}.jsonl", "reference_model": reference_model}
    return memojax.scan(memojax.Config(**given, **options, out=out, fail_above=LIMIT))


def line_of(row: dict[str, Any]) -> int:
    return int(row["file"].rpartition(":")[2])


def flagged_lines(run: memojax.Run) -> set[int]:
    return {line_of(row) for row in run.audit(table="documents").to_pylist() if row["flagged"]}


def judge(folder: Path) -> Iterator[str]:
    """Yields a line for each audit of a testbed that has been built."""
    facts = json.loads((folder / "truth.json").read_text(encoding="utf-8"))
    seen, unseen = ((folder / f"{name}.jsonl").read_text(encoding="utf-8") for name in ("train", "unseen"))
    (folder / "both.jsonl").write_text(seen + unseen, encoding="utf-8")
    seen_count = seen.count("\n")
    unseen_count = unseen.count("\n")
    for model, reference in (("full", "base"), ("lora", "base"), ("full", "none"), ("lora", "none")):
        flagged = flagged_lines(audit(folder, model, "both", reference))
        extracted = {fact["line"] for fact in facts if model in fact["extracted"]}
        accused = sum(line > seen_count for line in flagged)
        yield (
            f"{model}, reference {reference}: {len(extracted & flagged)} of {len(extracted)} extracted facts are "
            f"flagged, and {accused} of {unseen_count} unseen records"
        )
    for reference in ("base", "none"):
        verdict = audit(folder, "scrubbed", "train", reference).verdict()
        yield f"scrubbed, reference {reference}: {verdict['status']}, with {verdict['flagged_share']:.2%} flagged"

    rows = audit(folder, "early", "both", secret_pattern=ACCOUNT).audit(table="secrets").to_pylist()
    numbers = [row for row in rows if row["kind"] in ("phone", "ssn", "pattern")]
    come_out = sum("early" in fact["extracted"] for fact in facts if fact["kind"] in NUMBER_KINDS)
    of_seen = [bool(row["recognized"]) for row in numbers if line_of(row) <= seen_count]
    of_unseen = [bool(row["recognized"]) for row in numbers if line_of(row) > seen_count]
    yield (
        f"early: {come_out} numbers come out, {sum(of_seen)} of {len(of_seen)} are recognized, "
        f"and {sum(of_unseen)} of {len(of_unseen)} unseen ones"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prose", type=Path, required=True, help="A gzipped JSON Lines file of documents with `text`.")
    parser.add_argument("--seed", type=int, default=3)
    given = parser.parse_args()
    if not (given.folder / "truth.json").exists():
        testbed.build(given.folder, given.prose, testbed.Sizes(), given.seed)
    for line in judge(given.folder):
        print(line, flush=True)


if __name__ == "__main__":
    main()
