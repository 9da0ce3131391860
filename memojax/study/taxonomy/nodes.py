"""The nodes of a taxonomy: named conditions on a memorized window's features."""

import dataclasses
import re
from collections.abc import Callable

import numpy as np

from memojax.data.table import Columns
from memojax.errors import UserError
from memojax.memorization.guess import THRESHOLD, resembles
from memojax.shapes import Mask
from memojax.study.taxonomy.conditions import Condition, parse_condition

_TEMPLATES = ("is_incrementing", "is_repeating")
LABEL = "[A-Za-z][A-Za-z0-9_]*"
RESERVED = ("recite", "recollect", "reconstruct", "code", "guess", "recall", "others")


@dataclasses.dataclass(frozen=True)
class Node:
    name: str
    needs: tuple[str, ...] = dataclasses.field(compare=False)
    holds: Callable[[Columns], Mask] = dataclasses.field(compare=False, repr=False)
    conditions: tuple[Condition, ...] = dataclasses.field(default=(), compare=False)  # on the table's own columns


def _reconstruct(columns: Columns) -> Mask:
    return (columns["is_incrementing"] == 1) | (columns["is_repeating"] == 1)


RECONSTRUCT = Node("Reconstruct", _TEMPLATES, _reconstruct)
CODE = Node("Code", ("is_code",), lambda columns: columns["is_code"] == 1)


def recite(duplicates: int) -> Node:
    return Node(
        f"Recite[{_count(duplicates)}]", ("sequence_duplicates",), lambda c: c["sequence_duplicates"] > duplicates
    )


def recollect(duplicates: int) -> Node:
    name = f"Recollect[{_count(duplicates)}]"
    return Node(name, ("sequence_duplicates",), lambda c: c["sequence_duplicates"] <= duplicates)


def guess(rouge_l: float = THRESHOLD, rouge_3: float = THRESHOLD) -> Node:
    """A threshold of 1 turns its condition off."""
    thresholds = {name: least for name, least in (("rouge_l", rouge_l), ("rouge_3", rouge_3)) if least < 1}

    def holds(columns: Columns) -> Mask:
        similar = [resembles(columns[name], least) for name, least in thresholds.items()]
        return np.any([_reconstruct(columns), *similar], axis=0)

    spelled = "-".join(np.format_float_positional(least, trim="-") for least in (rouge_l, rouge_3))
    return Node("Guess" if rouge_l == rouge_3 == THRESHOLD else f"Guess[{spelled}]", (*_TEMPLATES, *thresholds), holds)


def either(*nodes: Node) -> Node:
    needs = tuple(dict.fromkeys(name for node in nodes for name in node.needs))
    name = "-or-".join(node.name for node in nodes)
    conditions = tuple(condition for node in nodes for condition in node.conditions)
    return Node(name, needs, lambda columns: np.any([node.holds(columns) for node in nodes], axis=0), conditions)


def column_node(label: str, condition: Condition) -> Node:
    """It reads the condition's outcome, which `conditions.bind` puts among the columns."""
    return Node(f"{label}[{condition}]", (condition.key,), lambda columns: columns[condition.key] == 1, (condition,))


def split_outside_brackets(text: str, separator: str) -> list[str]:
    return re.split(rf"{separator}(?![^\[\]]*\])", text, flags=re.IGNORECASE)


def _count(duplicates: int) -> str:
    return f"{duplicates // 1000}k" if duplicates and duplicates % 1000 == 0 else str(duplicates)


def parse_node(text: str) -> Node:
    """Letter case and spaces don't matter, but for the names and values of columns."""
    plain = "".join(text.lower().split())
    if len(parts := split_outside_brackets(text, r"-\s*or\s*-")) > 1:
        return either(*map(parse_node, parts))
    if plain in (fixed := {"reconstruct": RECONSTRUCT, "code": CODE, "guess": guess()}):
        return fixed[plain]
    if match := re.fullmatch(r"(recite|recollect)\[(\d{1,12})(k?)\]", plain):
        return (recite if match[1] == "recite" else recollect)(int(match[2]) * (1000 if match[3] else 1))
    if match := re.fullmatch(r"guess\[(0?\.\d+|[01]|1\.0+)-(0?\.\d+|[01]|1\.0+)\]", plain):
        return guess(float(match[1]), float(match[2]))
    if (match := re.fullmatch(rf"({LABEL})\s*\[([^\[\]]*)\]", text.strip())) and match[1].lower() not in RESERVED:
        return column_node(match[1], parse_condition(match[2]))
    raise UserError(
        f"unknown node {text.strip()!r}; the nodes are Recite[N], Recollect[N], Reconstruct, Code, Guess, "
        "Guess[L-G] with thresholds from 0 to 1, Column[COLUMN], NAME[COLUMN<VALUE], and A-or-B"
    )
