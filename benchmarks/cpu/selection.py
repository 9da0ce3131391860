"""Features and selection for the 54 taxonomies, on a generated table of Pythia-12B's size and columns.

python -m benchmarks.cpu.selection

The memorized rows are windows at random offsets of the standard library, so that nearly all overlap others, and a tenth
of them also hold one line of boilerplate. `memojax plan` reads them through `datasets`, and selects as a run would.
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.process import memojax_usage
from benchmarks.workloads import sources
from memojax.data.table import token_lists
from memojax.model.source import find_model
from memojax.model.tokenizer import Tokenizer
from memojax.shapes import PAPER

MODEL = "EleutherAI/pythia-70m-deduped"
MEMORIZED, RANDOM, _FILE_ROWS = 1_871_216, 5_000_000, 250_000


def _split(folder: Path, name: str, count: int, first_id: int, text: np.ndarray, memorized: bool) -> None:
    rng, files = np.random.default_rng(first_id), -(-count // _FILE_ROWS)
    for file, ids in enumerate(np.array_split(first_id + np.arange(count), files)):
        rows = len(ids)
        if memorized:
            tokens = sliding_window_view(text, PAPER.length)[rng.integers(len(text) - PAPER.length, size=rows)]
            tokens[::10, 16:48] = text[:32]
        else:
            tokens = rng.choice(text, (rows, PAPER.length))
        columns = {
            "sequence_id": ids,
            "tokens": token_lists(tokens).cast(pa.list_(pa.int64())),
            "text": pa.repeat("not read " * 28, rows),
            "memorization_score": np.ones(rows) if memorized else rng.integers(32, size=rows) / 32,
            "sequence_duplicates": (10 ** rng.uniform(0, 5, rows)).astype(np.int64),
            "is_incrementing": rng.random(rows) < 0.05,
            "is_repeating": rng.random(rows) < 0.05,
            "nl_scores": rng.random(rows),
            **{f"unused_{index}": np.zeros(rows) for index in range(19)},
        }
        pq.write_table(pa.table(columns), folder / f"{name}-{file:05}-of-{files:05}.parquet", row_group_size=10_000)


def generate(folder: Path, tokenizer: Tokenizer) -> None:
    (folder / "data").mkdir()
    text = sources.library_tokens(tokenizer)
    _split(folder / "data", "memories_deduped_70m", MEMORIZED, 0, text, memorized=True)
    _split(folder / "data", "pile_deduped_70m", RANDOM, MEMORIZED, text, memorized=False)


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        generate(Path(work), find_model(MODEL).need_tokenizer("generate the table"))
        samples = f"hf:{work}:memories_deduped_{{size}}+pile_deduped_{{size}}"
        usage = memojax_usage("plan", model=MODEL, samples=samples, taxonomies="paper", out=Path(work, "run"))
    print(usage.output)
    print(f"{MEMORIZED + RANDOM:,} rows: {usage.seconds:.0f} s and {usage.peak_bytes / 1e9:.1f} GB at the peak")


if __name__ == "__main__":
    main()
