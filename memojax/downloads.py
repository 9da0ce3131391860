"""`memojax fetch`: all downloads, so that the study itself can run offline."""

from memojax.audit.job import AuditJob
from memojax.audit.options import NONE
from memojax.audit.output_folders import contents
from memojax.config import Config
from memojax.data.code import FASTTEXT_MODEL, load_fasttext
from memojax.data.hub import fetch_corpus, fetch_table, fill_size
from memojax.model.source import find_model
from memojax.options import HUB_PREFIX
from memojax.runs.folder import RunFolder
from memojax.runs.models import Model
from memojax.study.job import StudyJob
from memojax.verbs import folder_of


def fetch(config: Config) -> str:
    """Downloads the models and data sets, and returns a list of what is now on this machine."""
    folder = RunFolder(folder_of(config.given()))
    study = StudyJob.resolve(folder, config.for_any_verb())
    audit = AuditJob.resolve(folder, config.given())
    stored = {model.id: model.stored for model in folder.models}
    sources = [
        Model(id_, folder.root, stored.get(id_), study.tokenizer, study.base_model).source
        for named in study.model
        for id_ in contents(named).models
    ]
    if audit.reference_model and audit.reference_model.lower() != NONE:
        sources.append(find_model(audit.reference_model))
    tables = [fill_size(spec, model) for model in study.model for spec in study.samples]
    corpora = [*study.corpus, *audit.heldout, *config.given().get("documents", ())]
    lines = [spec for spec in dict.fromkeys([*tables, *corpora]) if spec.startswith(HUB_PREFIX)]
    for spec in lines:
        if spec in tables:
            fetch_table(spec, study.text_field)
        if spec in corpora:
            fetch_corpus(spec)
    for source in sources:
        size = sum(file.stat().st_size for file in source.weight_files)  # Asking for the files downloads them.
        lines.append(f"{source.name}: {size / 1e9:.2f} GB of weights, {'with' if source.tokenizer else 'no'} tokenizer")
    if study.code_detector == "fasttext":
        load_fasttext()
        lines.append(FASTTEXT_MODEL)
    return "\n  ".join(["Ready for HF_HUB_OFFLINE=1:", *lines])
