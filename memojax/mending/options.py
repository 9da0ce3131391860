"""The options of `memojax clean` and `memojax repair`."""

from memojax.options import Json, Machine, Seed, group, option


@group
class CleanOptions(Machine):
    run: str | None = option(None, "The folder of the audit.")
    out: str | None = option(None, "Where the result goes. Nothing may be there yet.")
    model: tuple[str, ...] = option((), "Which of the audit's models is meant. By default, it is the last.")


@group
class RepairOptions(Json, Seed, CleanOptions):
    pass
