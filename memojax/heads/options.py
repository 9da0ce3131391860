"""The options of `memojax heads` and `memojax crp`."""

from collections.abc import Iterator

from memojax.options import JobOptions, Output, ReadingOptions, Seed, declared, group, option


@group
class HeadsOptions(Seed, ReadingOptions, JobOptions):
    prompts: int = option(1, "How many orders of the word list to average over.")
    documents: tuple[str, ...] = option(
        (), "A corpus on which to measure what the heads do for in-context learning.", names="data"
    )
    max_documents: int = option(1000, "The most documents to use.", least=2)
    icl_draws: int = option(5, "How many times to knock out random heads, for comparison on the documents.")

    def idle(self) -> Iterator[tuple[str, str]]:
        if not self.documents:
            yield from (
                (name, "--documents") for name in ("max_documents", "icl_draws", "seed", *declared(ReadingOptions))
            )


@group
class CrpOptions(Seed, Output):
    pass
