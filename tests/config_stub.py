"""Writes memojax/config_fields.pyi from the declared options: python -m tests.config_stub"""

import json
import textwrap
from pathlib import Path

from memojax.config import OPTIONS
from memojax.options import Option

PATH = Path(__file__).parent.parent / "memojax" / "config_fields.pyi"
_START = '''"""The fields of `Config`, for editors and type checkers. `python -m tests.config_stub` writes this file."""

from collections.abc import Sequence
from os import PathLike
from typing import Literal

from memojax.options import group

@group
class AllOptions:
'''
_OTHER_PATHS = ("out", "run", "reuse", "template")  # beside the options that declare what they name


def _type(option: Option) -> str:
    """Spells the type of what a user may give for the option."""
    kinds = [] if option.choices else [option.kind.__name__]
    if option.choices or option.words:
        kinds.append(f"Literal{json.dumps(option.choices + option.words)}")
    if option.names or option.name in _OTHER_PATHS:
        kinds.append("PathLike[str]")
    if option.many:
        kinds.append(f"Sequence[{' | '.join(kinds)}]")
    return " | ".join([*kinds, "None"])


def text() -> str:
    lines = []
    for name, option in sorted(OPTIONS.items()):
        lines.append(f"    {name}: {_type(option)} = None")
        lines.append(textwrap.indent(textwrap.fill(f'"""{option.help}"""', 116), "    "))
    return _START + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PATH.write_text(text())
