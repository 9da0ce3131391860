"""The commands and programs in the docs."""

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
