"""The options of `memojax scan`."""

from memojax.options import CorpusOptions, JobOptions, Lengths, Seed, Stride, group, option


@group
class AuditOptions(Seed, Stride, Lengths, CorpusOptions, JobOptions):
    sample: int | None = option(None, "Test only this many windows, drawn uniformly. By default, all are tested.")
    reference_model: str | None = option(
        None, "The model before fine-tuning, to tell what is newly memorized.", kept="last", names="model"
    )
    heldout: tuple[str, ...] = option(
        (), "Text of the same kind that the model never saw, for comparison.", kept="last", names="data"
    )
