"""Time and peak memory of an audit of 1 GB of text, by a sample of its windows.

python -m benchmarks.cpu.large_corpus
"""

import itertools
import json
import tempfile
from pathlib import Path

from benchmarks.process import memojax_usage
from benchmarks.workloads import sources

BYTES, RECORD = 10**9, 2000


def main() -> None:
    """Half is one text file, and half is JSON Lines with short records."""
    text = "".join(path.read_text(encoding="utf-8") for path in sources.library_files())
    lines = "".join(json.dumps({"text": text[start : start + RECORD]}) + "\n" for start in range(0, len(text), RECORD))
    with tempfile.TemporaryDirectory() as work:
        (corpus := Path(work, "corpus")).mkdir()
        for name, content in {"whole.txt": text, "records.jsonl": lines}.items():
            with (corpus / name).open("w", encoding="utf-8") as file:
                file.writelines(itertools.repeat(content, BYTES // 2 // len(text) + 1))
        size = sum(path.stat().st_size for path in corpus.iterdir())
        usage = memojax_usage("scan", corpus=corpus, sample=500, out=Path(work, "run"))
    print(f"{usage.output}\n{size / 1e9:.2f} GB of text: {usage.seconds:.0f} s, {usage.peak_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
