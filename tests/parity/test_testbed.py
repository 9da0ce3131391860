"""The testbed of the audit's rule runs at a toy size."""

import gzip
import json
import re
from pydoc_data.topics import topics

import pytest

from benchmarks.accuracy import leaks, testbed


@pytest.mark.usefixtures("no_figures")
def test_a_toy_testbed_is_built_and_its_facts_are_flagged(tmp_path):
    with gzip.open(tmp_path / "prose.jsonl.gz", "wt") as file:
        file.writelines(json.dumps({"text": " ".join(text.split())}) + "\n" for text in topics.values())
    testbed.build(tmp_path, tmp_path / "prose.jsonl.gz", testbed.Sizes(16, 16, 4, 1, 70), seed=0)
    flagged, extracted, accused, unseen = map(int, re.findall(r"\d+", next(leaks.judge(tmp_path))))
    assert flagged == extracted >= 8
    assert accused < unseen / 2
