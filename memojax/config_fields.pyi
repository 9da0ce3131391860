"""The fields of `Config`, for editors and type checkers. `python -m tests.config_stub` writes this file."""

from collections.abc import Sequence
from os import PathLike
from typing import Literal

from memojax.options import group

@group
class AllOptions:
    ablate_windows: int | None = None
    """The most windows or answers to use from each class."""
    allow: str | PathLike[str] | None = None
    """A file with a text on each line that the model may say."""
    answer_field: str | None = None
    """The field of a record that holds the answer."""
    attempts: int | None = None
    """Count what is likelier than not to come out in this many samples."""
    backend: Literal["jax", "transformers"] | None = None
    """What runs the model. By default, memojax's own decoder does wherever it can."""
    base_model: str | PathLike[str] | None = None
    """The model that an adapter was trained on, if the one that it names has moved."""
    batch_size: int | None = None
    """The most windows that the language model takes at once on a device."""
    bin_type: Literal["uint16", "uint32"] | None = None
    """The type of the ids in a .bin file that has no .idx file."""
    chat_template: bool | None = None
    """The records hold messages, which go through the model's chat template."""
    code_detector: Literal["builtin", "fasttext", "column"] | None = None
    """What decides whether a window is code."""
    controls: bool | None = None
    """Also run the slower controls, and draw Delta from other gradients and untrained CNNs."""
    convolution: Literal["spectral", "direct", "patches"] | None = None
    """How convolutions are computed. The default suits the device."""
    coordinator: str | None = None
    """The HOST:PORT of process 0, to run several processes outside Slurm."""
    corpus: str | PathLike[str] | Sequence[str | PathLike[str]] | None = None
    """Training text: a file, a folder, a glob, or hf:DATASET[:CONFIG]:SPLIT."""
    data_megabytes: int | None = None
    """How much attention a device holds in training. The rest is streamed."""
    devices: str | None = None
    """The GPUs to plan for, such as 8x80GB. The default is this machine."""
    documents: str | PathLike[str] | Sequence[str | PathLike[str]] | None = None
    """A corpus on which to measure what the heads do for in-context learning."""
    draws: int | None = None
    """How many times to knock out as many other heads, for comparison."""
    duplicate_thresholds: int | Sequence[int] | None = None
    """The numbers of copies at which the paper's taxonomies divide windows."""
    epochs: int | None = None
    """How many epochs to train. The default is 3, or enough for 200 steps."""
    eval_per_class: int | None = None
    """How many evaluation windows each class gets. By default, half as many."""
    fail_above: float | None = None
    """Exit with status 1 if more than this share of records leaks, and with 3 if the audit is incomplete."""
    gradients: Literal["guided", "plain"] | None = None
    """The kind of backpropagation that Delta uses."""
    group_by: str | None = None
    """A field of the audited records. Each of its values is reported on its own."""
    heads: str | Sequence[str] | None = None
    """What to knock out: restore to put the reference model's weights back in each layer's attention and MLP, layers
    for each layer's attention, mlps, each for each head of the most harmful layers, induction, cmr, or a list like
    L3H6,L3H1. The default also has restore if there is a reference model, and each for an audit."""
    heldout: str | PathLike[str] | Sequence[str | PathLike[str]] | None = None
    """Records of the same kind that the model never saw, for membership scores."""
    icl_draws: int | None = None
    """How many times to knock out random heads, for comparison on the documents."""
    json: bool | None = None
    """Print the result as JSON."""
    localize: str | None = None
    """The taxonomy to look into. The default is Guess / Recall if that was trained, or else the first."""
    losses: bool | None = None
    """Also compute each row's prefix_loss and suffix_loss, which takes much longer."""
    match_on: str | None = None
    """A column. Every class then gets equally many windows of each of its values."""
    max_documents: int | None = None
    """The most documents to use."""
    max_rows: int | None = None
    """Read only this many rows of each table."""
    model: str | PathLike[str] | Sequence[str | PathLike[str]] | None = None
    """A model or a LoRA adapter, as a Hub id, id@revision or a folder."""
    model_shards: int | None = None
    """How many devices share one copy of the model. By default, as few as fit."""
    out: str | PathLike[str] | None = None
    """The folder for the results."""
    pictures: int | None = None
    """Draw the attention of this many windows, under --out if that is given."""
    pooling: Literal["both", "max", "mean"] | None = None
    """How the eight CNNs pool a layer's heads."""
    precision: Literal["float32", "mixed"] | None = None
    """The language model's arithmetic. The default is float32 on a CPU, and mixed on a GPU. Giving float32 also keeps a
    large audit from scoring in 16 bits first."""
    prefix_length: int | Literal["all"] | None = None
    """How many tokens of a plain document the model is given before each suffix, or all."""
    process_index: int | None = None
    """Which of those processes this one is, counting from 0."""
    processes: int | None = None
    """How many processes meet at the coordinator."""
    prompt_field: str | Sequence[str] | None = None
    """The field of a record that holds the prompt, or a part of it."""
    prompts: int | None = None
    """How many orders of the word list to average over."""
    reference_model: str | PathLike[str] | None = None
    """The model before fine-tuning, to tell what is newly memorized, or none. The default is an adapter's base."""
    repeats: int | None = None
    """Select and train with this many seeds, and pool their results."""
    reuse: str | PathLike[str] | None = None
    """Another run folder, whose attention is copied and not computed again."""
    run: str | PathLike[str] | None = None
    """The folder of the study or audit to work on."""
    sample: int | None = None
    """Test only this many windows, drawn uniformly. By default, all are tested."""
    samples: str | PathLike[str] | Sequence[str | PathLike[str]] | None = None
    """A table of windows: Parquet, JSON Lines, CSV, .npy, Pythia's .bin, or hf:DATASET:SPLIT[+SPLIT]."""
    scan_limit: int | None = None
    """Stop searching a corpus after trying about this many windows."""
    secret_pattern: str | Sequence[str] | None = None
    """A regular expression for a kind of secret of your own."""
    secrets: str | PathLike[str] | None = None
    """A file with a secret on each line."""
    seed: int | None = None
    """The seed of every random choice."""
    show_secrets: bool | None = None
    """Show an audit's secrets in the page and the JSON, where they are otherwise masked."""
    skip_unreadable: bool | None = None
    """Go on without the data files that cannot be read, and name them."""
    split: Literal["disjoint", "suffixes", "rows"] | None = None
    """With disjoint, training and evaluation share no text, and with suffixes no suffix, which is the default for a
    chat audit. The paper deals rows at random."""
    stride: int | None = None
    """How many tokens lie between the start of one window and the start of the next."""
    suffix_length: int | None = None
    """How many tokens of a window the model must reproduce."""
    taxonomies: str | Sequence[str] | None = None
    """A taxonomy's name, paper for the paper's 54, or rouge for its 27 kinds of Guess."""
    temperature: float | None = None
    """The temperature at which a user would sample."""
    template: str | PathLike[str] | None = None
    """How training wrote a record out: a Jinja file, saved (the tokenizer's), or a name such as alpaca. By default the
    model's loss decides."""
    text: str | None = None
    """Text to cut into windows, in place of --samples."""
    text_field: str | None = None
    """The field or column that holds the text, the token ids or the messages."""
    tokenizer: str | PathLike[str] | None = None
    """A Hub id or folder with the tokenizer, if the model was saved without it."""
    top_heads: int | None = None
    """How many heads count as induction or cmr. The default is a tenth."""
    top_k: int | None = None
    """A user would sample only among this many likeliest tokens."""
    train_per_class: int | None = None
    """How many training windows each class gets. The default is 4,000, or as many as the data gives."""
