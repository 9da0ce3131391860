"""The stages of the head analysis: the options that each freezes, and what it records of a model."""

import dataclasses

from memojax.runs.stage import Facts, Stage

TABLE = "heads.csv"
PATTERN = "pattern.npz"
ICL_TABLE = "icl.csv"


@dataclasses.dataclass
class Surveyed(Facts):
    prompts: int
    prompt_rule: str
    prompt_loss: float
    second_list_loss: float
    cmr_top_overlap: float | None = None  # the share of their top heads that two prompts have in common
    matching_top_overlap: float | None = None


@dataclasses.dataclass
class InContext(Facts):
    sha256: str
    heads: int
    counts: dict[str, int]


HEADS = Stage("heads", ("precision", "prompts"), Surveyed, "heads")
ICL = Stage("icl", ("seed", "max_documents", "icl_draws"), InContext, "icl")
