"""The options of the study's verbs. Each stage has those of the stage before it, and some of its own."""

from collections.abc import Iterator

from memojax.options import (
    CorpusOptions,
    Focus,
    JobOptions,
    Json,
    Seed,
    StoredRun,
    Stride,
    Suffix,
    TableOptions,
    group,
    option,
)


@group
class SearchOptions(Seed, Suffix, CorpusOptions, JobOptions):
    prefix_length: int = option(32, "How many tokens of a window the model is given.")
    scan_limit: int | None = option(None, "Stop searching a corpus after trying about this many windows.")
    code_detector: str = option(
        "builtin", "What decides whether a window is code.", choices=("builtin", "fasttext", "column")
    )
    taxonomies: tuple[str, ...] = option(
        ("Non-Memo, Guess, Others",),
        "A taxonomy's name, paper for the paper's 54, or rouge for its 27 kinds of Guess.",
        kept="all",
    )
    duplicate_thresholds: tuple[int, ...] = option(
        (5, 50, 1000), "The numbers of copies at which the paper's taxonomies divide windows.", least=0
    )
    train_per_class: int | None = option(
        None, "How many training windows each class gets. The default is 4,000, or as many as the data gives."
    )
    eval_per_class: int | None = option(None, "How many evaluation windows each class gets. By default, half as many.")
    split: str = option(
        "disjoint",
        "With disjoint, training and evaluation share no text, and with suffixes no suffix, which is the default for a "
        "chat audit. The paper deals rows at random.",
        choices=("disjoint", "suffixes", "rows"),
    )

    def idle(self) -> Iterator[tuple[str, str]]:
        if not self.corpus:
            yield from ((name, "--corpus") for name in ("chat_template", "bin_type", "skip_unreadable"))
        if not self.corpus and not getattr(self, "samples", ()):
            yield "text_field", "--corpus or --samples"


@group
class InputOptions(TableOptions, SearchOptions):
    def idle(self) -> Iterator[tuple[str, str]]:
        yield from super().idle()
        yield ("scan_limit", "a corpus to search, and no --samples") if self.samples else ("max_rows", "--samples")


@group
class LabelOptions(InputOptions):
    losses: bool = option(True, "Also compute each row's prefix_loss and suffix_loss, which takes much longer.")


@group
class ExtractOptions(InputOptions):
    match_on: str | None = option(None, "A column. Every class then gets equally many windows of each of its values.")
    repeats: int = option(1, "Select and train with this many seeds, and pool their results.", kept="last")
    reuse: str | None = option(None, "Another run folder, whose attention is copied and not computed again.")


@group
class TrainOptions(Focus, ExtractOptions):
    epochs: int | None = option(None, "How many epochs to train. The default is 3, or enough for 200 steps.")
    pooling: str = option("both", "How the eight CNNs pool a layer's heads.", choices=("both", "max", "mean"))
    controls: bool = option(
        False, "Also run the slower controls, and draw Delta from other gradients and untrained CNNs.", kept="last"
    )
    convolution: str | None = option(
        None, "How convolutions are computed. The default suits the device.", choices=("spectral", "direct", "patches")
    )
    data_megabytes: int | None = option(None, "How much attention a device holds in training. The rest is streamed.")


@group
class StudyOptions(TrainOptions):
    gradients: str = option("guided", "The kind of backpropagation that Delta uses.", choices=("guided", "plain"))


@group
class PlanOptions(StudyOptions):
    devices: str | None = option(None, "The GPUs to plan for, such as 8x80GB. The default is this machine.")


@group
class ClassifyOptions(Json, Stride, TableOptions, StoredRun):
    text: str | None = option(None, "Text to cut into windows, in place of --samples.")
    pictures: int = option(8, "Draw the attention of this many windows, under --out if that is given.", least=0)

    def idle(self) -> Iterator[tuple[str, str]]:
        if not self.samples:
            yield from ((name, "--samples") for name in ("max_rows", "text_field"))
