"""The nodes of a taxonomy: named conditions on a memorized window's features."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from memojax.data.table import Columns
from memojax.errors import UserError
from memojax.memorization.guess import THRESHOLD, resembles
from memojax.shapes import Mask
from memojax.study.taxonomy.conditions import Condition, parse_condition

LABEL = "[A-Za-z][A-Za-z0-9_]*"
RESERVED = ("recite", "recollect", "reconstruct", "code", "guess", "recall", "others")
_COPIES = "sequence_duplicates"


@dataclass(frozen=True)
class Node:
    """One class of memorized windows. Nodes are equal if their names are."""

    name: str
    needs: list[str] = field(compare=False)  # the columns that `holds` reads
    holds: Callable[[Columns], Mask] = field(compare=False, repr=False)
    conditions: tuple[Condition, ...] = ()  # on the table's own columns
    opposite: "Node | None" = field(default=None, compare=False)  # one that holds wherever this does not


def _any_flag(name: str, flags: list[str], *conditions: Condition) -> Node:
    """Returns a node that holds where any of these columns is true."""
    return Node(name, flags, lambda columns: np.any([columns[flag] == 1 for flag in flags], axis=0), conditions)


RECONSTRUCT = _any_flag("Reconstruct", ["is_incrementing", "is_repeating"])
CODE = _any_flag("Code", ["is_code"])


def recite(copies: int) -> Node:
    return Node(f"Recite[{_spell_count(copies)}]", [_COPIES], lambda columns: columns[_COPIES] > copies)


def recollect(copies: int) -> Node:
    name = f"Recollect[{_spell_count(copies)}]"
    return Node(name, [_COPIES], lambda columns: columns[_COPIES] <= copies, opposite=recite(copies))


def _spell_count(count: int) -> str:
    return re.sub("000$", "k", str(count))


def guess(rouge_l: float = THRESHOLD, rouge_3: float = THRESHOLD) -> Node:
    """Returns the node for a suffix that follows a template or resembles its prefix. A threshold of 1 is not used."""
    thresholds = {name: least for name, least in (("rouge_l", rouge_l), ("rouge_3", rouge_3)) if least < 1}

    def holds(columns: Columns) -> Mask:
        similar = [resembles(columns[name], least) for name, least in thresholds.items()]
        return np.any([RECONSTRUCT.holds(columns), *similar], axis=0)

    spelled = "-".join(np.format_float_positional(least, trim="-") for least in (rouge_l, rouge_3))
    name = "Guess" if rouge_l == rouge_3 == THRESHOLD else f"Guess[{spelled}]"
    return Node(name, [*RECONSTRUCT.needs, *thresholds], holds)


def either(first: Node, second: Node) -> Node:
    """Returns the node that holds where either of the two does."""
    return Node(
        f"{first.name}-or-{second.name}",
        first.needs + second.needs,
        lambda columns: first.holds(columns) | second.holds(columns),
        first.conditions + second.conditions,
    )


def split_outside_brackets(text: str, separator: str) -> list[str]:
    return re.split(rf"(?i){separator}(?![^\[\]]*\])", text)


def parse_node(text: str) -> Node:
    """Reads a node's name. Letter case and spaces don't matter, but for the names and values of columns."""
    alternatives = split_outside_brackets(text, r"-\s*or\s*-")
    if len(alternatives) > 1:
        return reduce(either, map(parse_node, alternatives))
    plain = "".join(text.lower().split())
    for node in (RECONSTRUCT, CODE, guess()):
        if plain == node.name.lower():
            return node
    counted = re.fullmatch(r"(recite|recollect)\[(\d{1,12}k?)\]", plain)
    if counted:
        make_node = recite if counted[1] == "recite" else recollect
        return make_node(int(counted[2].replace("k", "000")))
    thresholds = re.fullmatch(r"guess\[(0?\.\d+|[01]|1\.0+)-(0?\.\d+|[01]|1\.0+)\]", plain)
    if thresholds:
        return guess(*map(float, thresholds.groups()))
    own = re.fullmatch(rf"\s*({LABEL})\s*\[([^\[\]]*)\]\s*", text)
    if own and own[1].lower() not in RESERVED:
        condition = parse_condition(own[2])
        # `conditions.bind` puts the condition's outcome among the columns.
        return _any_flag(own[1] + condition.key, [condition.key], condition)
    raise UserError(
        f"unknown node {text.strip()!r}; the nodes are Recite[N], Recollect[N], Reconstruct, Code, Guess, "
        "Guess[L-G] with thresholds from 0 to 1, Column[COLUMN], NAME[COLUMN<VALUE], and A-or-B"
    )
