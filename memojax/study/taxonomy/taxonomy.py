"""A taxonomy: Non-Memo, then some nodes in order, then Others."""

import dataclasses
import hashlib
import re

import numpy as np
from jaxtyping import Int8

from memojax.ablation.cases import NON_MEMO, PRIVATE, STOCK
from memojax.data.table import Columns
from memojax.errors import UserError
from memojax.study.taxonomy.conditions import Condition
from memojax.study.taxonomy.nodes import Node, guess, parse_node, split_outside_brackets

UNKNOWN = -1
_MOST_NODES = 14
_LONGEST_NAME = 1000


@dataclasses.dataclass(frozen=True)
class Taxonomy:
    nodes: tuple[Node, ...]

    @property
    def classes(self) -> tuple[str, ...]:
        return ("Non-Memo", *(node.name for node in self.nodes), "Others")

    @property
    def shown_classes(self) -> tuple[str, ...]:
        """The classes' names as people see them, where Others may have a name of its own."""
        if self == PRIVATE_STOCK:
            return NON_MEMO, PRIVATE, STOCK
        return ("Non-Memo", "Guess", "Recall") if self == GUESS_RECALL else self.classes

    @property
    def name(self) -> str:
        return ", ".join(self.classes)

    @property
    def slug(self) -> str:
        """The name as a file name. A condition may hold any characters, so a hash keeps such names apart."""
        slug = "_".join(re.sub(r"\[(.*?)\]", r"-\1", name).lower() for name in self.classes)
        if not self.conditions:
            return slug
        return f"{re.sub(r'[^a-z0-9_.-]+', '-', slug):.100}_{hashlib.sha256(self.name.encode()).hexdigest()[:8]}"

    @property
    def conditions(self) -> list[Condition]:
        return [condition for node in self.nodes for condition in node.conditions]

    @property
    def needs(self) -> set[str]:
        """The columns that its nodes read."""
        return {name for node in self.nodes for name in node.needs}

    def if_memorized(self, columns: Columns) -> Int8[np.ndarray, " window"]:
        """Returns the class that each window has if it is memorized, or `UNKNOWN` if that needs a missing value."""
        classes = np.full(len(columns["memorized"]), len(self.nodes) + 1, np.int8)
        for index, node in reversed(list(enumerate(self.nodes, 1))):
            for name in node.needs:
                classes[np.isnan(columns[name])] = UNKNOWN
            classes[node.holds(columns)] = index
        return classes

    def classify(self, columns: Columns) -> Int8[np.ndarray, " window"]:
        """Returns each window's index in `classes`, or `UNKNOWN`."""
        memorized = columns["memorized"]
        return np.select([memorized == 1, memorized == 0], [self.if_memorized(columns), 0], UNKNOWN)


GUESS_RECALL = Taxonomy((guess(),))
PRIVATE_STOCK = Taxonomy((parse_node("Private[audit_class==Private]"),))  # for the answers of a chat audit


def parse_taxonomy(name: str) -> Taxonomy:
    """Reads a name such as "Non-Memo, Guess, Others"."""
    if len(name) > _LONGEST_NAME:
        raise UserError(f"the taxonomy {name!r:.60} is too long: at most {_LONGEST_NAME:,} characters")
    parts = [part.strip() for part in split_outside_brackets(name, ",")]
    if len(parts) < 2 or parts[0].lower() != "non-memo" or parts[-1].lower() not in ("others", "recall"):
        raise UserError(f'unknown taxonomy {name!r}; give paper, rouge, or a name such as "Non-Memo, Guess, Others"')
    try:
        nodes = tuple(map(parse_node, parts[1:-1]))
    except UserError as error:
        raise UserError(f"unknown taxonomy {name!r}: {error}") from None
    if len(set(nodes)) < len(nodes):
        raise UserError(f"the taxonomy {name!r} has the same class twice")
    if len(nodes) > _MOST_NODES or len(Taxonomy(nodes).slug) > 200:
        raise UserError(f"the taxonomy {name!r:.60} is too long: at most {_MOST_NODES} nodes and 200 characters")
    return Taxonomy(nodes)
