"""Checks that the rough copy of a model changes no label: python -m benchmarks.rough MODEL [--table=FILE]"""

import argparse

import numpy as np
import pyarrow.parquet as pq

import memojax
from benchmarks import workloads
from memojax.data.table import token_rows
from memojax.memorization.greedy import SECOND_TRY_THIN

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
        windows = workloads.partly_memorized(lm, WINDOWS, SHARE)
    labels = lm.memorized(windows)
    if (rough := lm.rough(windows.size)) is lm:
        raise SystemExit("No rough copy is in use: the processor lacks bfloat16, or no margin was safe.")
    (contexts, suffixes), barred = map(np.array, lm.policy.pairs(windows)), lm.policy.barred
    expected = (lm.score(contexts, suffixes, barred=barred, thin=SECOND_TRY_THIN).margins > 0).all(1)
    lowest = rough.score(contexts[expected], suffixes[expected], barred=barred).margins.min()
    print(f"{(labels != expected).sum()} of {len(labels):,} labels differ, and {expected.sum():,} are memorized.")
    print(f"Their lowest margin in bfloat16 is {lowest:.2f}, and the measured doubt is {rough.doubt.limit:.2f}.")
    if screen := lm.screen(windows.size):
        print(f"The doubt about the unembedding in bfloat16 is {screen.doubt.limit:.2f}.")
    raise SystemExit(int((labels != expected).any()))


if __name__ == "__main__":
    main()
