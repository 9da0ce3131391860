"""The options of `memojax ablate`."""

from collections.abc import Iterator

from memojax.options import Seed, StoredRun, group, option

RANKED_BY = {"induction": "matching", "cmr": "cmr_distance"}


@group
class AblateOptions(Seed, StoredRun):
    heads: tuple[str, ...] = option(
        ("layers",),
        "What to knock out: layers for each layer's attention, mlps, each for each head of the most harmful layers, "
        "induction, cmr, or a list like L3H6,L3H1. For an audit the default is both layers and each.",
    )
    top_heads: int | None = option(None, "How many heads count as induction or cmr. The default is a tenth.")
    draws: int = option(20, "How many times to knock out as many other heads, for comparison.", least=2)
    ablate_windows: int = option(64, "The most windows or answers to use from each class.")

    def idle(self) -> Iterator[tuple[str, str]]:
        if not any(asked.strip().lower() in RANKED_BY for asked in self.heads):
            yield "top_heads", "--heads=induction or --heads=cmr"
