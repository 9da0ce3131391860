"""`memojax fetch`: all downloads, so that the study itself can run offline."""

from memojax.config import Config
from memojax.data.code import FASTTEXT_MODEL, load_fasttext
from memojax.data.hub import fetch_corpus, fetch_table
from memojax.model.source import find_model
from memojax.options import HUB_PREFIX
from memojax.study import inputs, settings
from memojax.study.folder import RunFolder


def fetch(config: Config) -> str:
    """Downloads the models and data sets, and returns a list of what is now on this machine."""
    record = RunFolder(settings.run_folder_path(config)).record
    config = settings.resolve(config, record)
    commits = {entry["id"]: entry["commit"] for entry in record["models"].values()}
    sources = [find_model(model, commits.get(model), config.tokenizer) for model in config.model]
    sources += (
        [find_model(config.reference_model, commits.get(config.reference_model))] if config.reference_model else []
    )
    tables = [spec for model in config.model for spec in inputs.table_specs(config, model)]
    corpora = [*config.corpus, *config.heldout, *config.documents]
    lines = [spec for spec in dict.fromkeys([*tables, *corpora]) if spec.startswith(HUB_PREFIX)]
    for spec in lines:
        if spec in tables:
            fetch_table(spec, config.text_field)
        if spec in corpora:
            fetch_corpus(spec)
    for source in sources:
        size = sum(file.stat().st_size for file in source.weight_files)
        lines.append(f"{source.name}: {size / 1e9:.2f} GB of weights, {'with' if source.tokenizer else 'no'} tokenizer")
    if config.code_detector == "fasttext":
        load_fasttext()
        lines.append(FASTTEXT_MODEL)
    return "\n  ".join(["Ready for HF_HUB_OFFLINE=1:", *lines])
