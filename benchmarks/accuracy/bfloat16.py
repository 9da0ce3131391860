"""Checks that the copies of a model in bfloat16 change no label.

python -m benchmarks.accuracy.bfloat16 MODEL [--table=FILE]
"""

import argparse

import numpy as np
import pyarrow.parquet as pq

import memojax
from benchmarks.workloads import sources
from memojax.backends.jax.greedy_check import SECOND_TRY_DIVISOR
from memojax.data.table import token_rows
from memojax.memorization.greedy import is_verbatim

WINDOWS, SHARE = 1000, 0.3  # Without a table, this share of so many windows get the model's own suffix.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--table", help="A Parquet file whose `tokens` are windows in the model's ids.")
    given = parser.parse_args()
    lm = memojax.load_model(given.model, "float32")
    if given.table:
        windows = token_rows(pq.read_table(given.table)["tokens"])
    else:
        windows = sources.partly_memorized(lm, WINDOWS, SHARE)
    labels = lm.memorized(windows)
    check = lm.check
    if check.model_tolerance.sample(len(windows)).any() or not check.model_tolerance.is_useful:
        raise SystemExit("No copy in bfloat16 is in use: the processor lacks that type, or no margin was safe.")
    contexts, suffixes = map(np.array, lm.policy.pairs(windows))
    suppressed = lm.policy.suppress_tokens
    exact = lm.score(contexts, suffixes, suppress_tokens=suppressed, batch_divisor=SECOND_TRY_DIVISOR)
    expected = is_verbatim(exact.margins)
    lowest = check.rounded_model.score(contexts[expected], suffixes[expected], suppress_tokens=suppressed).margins.min()
    print(f"{(labels != expected).sum()} of {len(labels):,} labels differ, and {expected.sum():,} are memorized.")
    print(f"Their lowest margin in bfloat16 is {lowest:.2f}, and the tolerance is {check.model_tolerance.limit:.2f}.")
    print(f"The tolerance of the unembedding in bfloat16 is {check.table_tolerance.limit:.2f}.")
    raise SystemExit(int((labels != expected).any()))


if __name__ == "__main__":
    main()
