"""The options of `memojax scan`."""

from memojax.options import CorpusOptions, JobOptions, Json, Seed, Showing, Stride, Suffix, group, option

ALL = "all"
NONE = "none"
# Every option is part of an audit's fingerprint by its value, except these.
NOT_SETTINGS = (
    # The fingerprint covers what these name, wherever it lies.
    *("model", "base_model", "tokenizer", "reference_model", "corpus", "heldout", "secrets", "allow"),
    # These change no result.
    *("out", "json", "show_secrets", "fail_above"),
    *("batch_size", "model_shards", "coordinator", "processes", "process_index"),
)


@group
class AuditOptions(Json, Showing, Seed, Stride, Suffix, CorpusOptions, JobOptions):
    prefix_length: int | str = option(
        32, "How many tokens of a plain document the model is given before each suffix, or all.", words=(ALL,)
    )
    prompt_field: tuple[str, ...] = option((), "The field of a record that holds the prompt, or a part of it.")
    answer_field: str | None = option(None, "The field of a record that holds the answer.")
    template: str | None = option(
        None,
        "How training wrote a record out: a Jinja file, saved (the tokenizer's), or a name such as alpaca. "
        "By default the model's loss decides.",
    )
    backend: str | None = option(
        None,
        "What runs the model. By default, memojax's own decoder does wherever it can.",
        choices=("jax", "transformers"),
    )
    sample: int | None = option(None, "Test only this many windows, drawn uniformly. By default, all are tested.")
    reference_model: str | None = option(
        None,
        "The model before fine-tuning, to tell what is newly memorized, or none. The default is an adapter's base.",
        kept="last",
        names="model",
    )
    heldout: tuple[str, ...] = option(
        (), "Records of the same kind that the model never saw, for membership scores.", kept="last", names="data"
    )
    temperature: float = option(1.0, "The temperature at which a user would sample.", least=0.01, most=100)
    top_k: int | None = option(None, "A user would sample only among this many likeliest tokens.", most=1000)
    attempts: int = option(100, "Count what is likelier than not to come out in this many samples.")
    secret_pattern: tuple[str, ...] = option((), "A regular expression for a kind of secret of your own.", kept="last")
    secrets: str | None = option(None, "A file with a secret on each line.", kept="last", names="data")
    allow: str | None = option(
        None, "A file with a text on each line that the model may say.", kept="last", names="data"
    )
    fail_above: float | None = option(
        None,
        "Exit with status 1 if more than this share of records leaks, and with 3 if the audit is incomplete.",
        least=0,
        most=1,
    )
