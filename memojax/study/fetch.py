"""`memojax fetch`: all downloads, so that the study itself can run offline."""

from memojax.config import HUB_PREFIX, Config
from memojax.lm.source import find_model
from memojax.samples.code import FASTTEXT_MODEL, load_fasttext
from memojax.samples.hub import fetch_dataset
from memojax.study import inputs, settings
from memojax.study.folder import RunFolder


def fetch(config: Config) -> str:
    """Gives a list of what is now on this machine."""
    record = RunFolder(settings.run_folder_path(config)).record
    config = settings.resolve(config, record)
    commits = {entry["id"]: entry["commit"] for entry in record["models"].values()}
    sources = [find_model(model, commits.get(model)) for model in filter(None, (*config.model, config.reference_model))]
    specs = dict.fromkeys(spec for model in config.model for spec in inputs.table_specs(config, model))
    lines = []
    for spec in (*specs, *config.documents):
        if spec.startswith(HUB_PREFIX):
            fetch_dataset(spec)
            lines.append(spec)
    for source in sources:
        size = sum(file.stat().st_size for file in source.weight_files)
        lines.append(f"{source.name}: {size / 1e9:.2f} GB of weights, {'with' if source.tokenizer else 'no'} tokenizer")
    if config.code_detector == "fasttext":
        load_fasttext()
        lines.append(FASTTEXT_MODEL)
    return "\n  ".join(["Ready for HF_HUB_OFFLINE=1:", *lines])
