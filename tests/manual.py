"""The commands and programs in the docs, and the data in a report."""

import json
import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    lines = [re.sub(r"\$\(cat \S+\)", "some text " * 10, line) for line in lines]
    return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


def listings(source):
    """The rows of each long table in a report's HTML."""
    found = re.findall(r'<script type="application/json" id="(.*?)-rows">(.*?)</script>', source)
    return {name: json.loads(rows) for name, rows in found}
