"""The options of `memojax ablate`."""

from collections.abc import Iterator

from memojax.options import Seed, StoredRun, group, option

RESTORE = "restore"
RANKED_BY = {"induction": "matching", "cmr": "cmr_distance"}


@group
class AblateOptions(Seed, StoredRun):
    heads: tuple[str, ...] = option(
        ("layers",),
        "What to knock out: restore to put the reference model's weights back in each layer's attention and MLP, "
        "layers for each layer's attention, mlps, each for each head of the most harmful layers, induction, cmr, or a "
        "list like L3H6,L3H1. The default also has restore if there is a reference model, and each for an audit.",
    )
    reference_model: str | None = option(
        None,
        "The model before fine-tuning, or none. The default is that of the audit, or else an adapter's base.",
        kept="last",
        names="model",
    )
    group_by: str | None = option(None, "A field of the audited records. Each of its values is reported on its own.")
    top_heads: int | None = option(None, "How many heads count as induction or cmr. The default is a tenth.")
    draws: int = option(20, "How many times to knock out as many other heads, for comparison.", least=2)
    ablate_windows: int = option(64, "The most windows or answers to use from each class.")

    def idle(self) -> Iterator[tuple[str, str]]:
        if not any(asked.strip().lower() in RANKED_BY for asked in self.heads):
            yield "top_heads", "--heads=induction or --heads=cmr"
