"""Time and peak memory of each stage at ten times the windows: python -m benchmarks.scaling"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import memojax
from benchmarks import workloads
from benchmarks.process import memojax_usage
from memojax.backends.jax.windows import StudyModel
from memojax.data.table import token_lists
from memojax.shapes import PAPER

MODEL = "EleutherAI/pythia-70m-deduped"
WINDOWS = 640  # at the smaller size


def _measure(work: Path, lm: StudyModel, times: int) -> dict[str, tuple[float, int]]:
    """Seconds are the stage's own, without the start of Python."""
    natural = workloads.natural_windows(lm.tokenizer, times * WINDOWS)
    windows, memorized = natural.copy(), np.arange(len(natural)) % 2 == 0
    windows[memorized, PAPER.prefix :] = lm.greedy(windows[memorized, : PAPER.prefix])
    text = times * "".join(path.read_text(encoding="utf-8") for path in workloads.library_files())
    (audited,) = lm.tokenizer.decode(workloads.library_tokens(lm.tokenizer)[None, : (len(windows) + 1) * PAPER.suffix])
    work.mkdir()
    np.save(work / "windows.npy", natural)
    pq.write_table(pa.table({"tokens": token_lists(windows), "memorized": memorized}), work / "labelled.parquet")
    (work / "corpus.txt").write_text(text, encoding="utf-8")
    (work / "audited.txt").write_text(audited, encoding="utf-8")
    sizes = {"train_per_class": len(windows) // 3 - 16, "eval_per_class": len(windows) // 6 - 16, "split": "rows"}
    study = {"out": work / "study", "samples": work / "labelled.parquet", "taxonomies": "Non-Memo, Others", **sizes}
    commands: dict[str, dict] = {
        "label": {"out": work / "label", "samples": work / "windows.npy", "losses": False},
        "label, with losses": {"out": work / "losses", "samples": work / "windows.npy"},
        "search": {"out": work / "search", "corpus": work / "corpus.txt", "scan_limit": len(windows)},
        "scan": {"out": work / "audit", "corpus": work / "audited.txt"},
        "extract": study,
        "train": study | {"epochs": 3, "data_megabytes": 1},
    }
    results = {}
    for name, options in commands.items():
        verb = name.partition(",")[0]
        usage = memojax_usage(verb, model=MODEL, **options)
        results[name] = memojax.open_run(options["out"]).record["seconds"][verb], usage.peak_bytes
    return results


def main() -> None:
    lm = memojax.load_model(MODEL)
    with tempfile.TemporaryDirectory() as work:
        small, large = (_measure(Path(work, str(times)), lm, times) for times in (1, 10))
    print(f"{WINDOWS:,} and {10 * WINDOWS:,} windows; the search has the standard library once and ten times")
    for stage, ((time1, peak1), (time10, peak10)) in ((stage, (small[stage], large[stage])) for stage in small):
        print(
            f"{stage:20}{time1:6.1f} s {time10:6.1f} s  x{time10 / time1:4.1f}    "
            f"{peak1 / 1e9:.2f} GB {peak10 / 1e9:.2f} GB  x{peak10 / peak1:.2f}"
        )


if __name__ == "__main__":
    main()
