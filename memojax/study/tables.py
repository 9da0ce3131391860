"""The first stage: each model's samples.parquet, from a table or a scan."""

import collections
from collections.abc import Callable

import numpy as np

from memojax import progress
from memojax.data.table import CATEGORIES, LOSSES, Samples, read_stored_samples, write_samples
from memojax.errors import UserError
from memojax.study import inputs
from memojax.study.job import Job, Model
from memojax.study.journal import Journal, blocks, labeller
from memojax.study.scanning import scan
from memojax.study.taxonomy.taxonomy import GUESS_RECALL


def check_inputs(job: Job) -> None:
    """Refuses what is missing, unknown or changed, before anything long."""
    new = [model for model in job.models if not model.paths.samples.exists()]
    if new or job.asked.samples or job.asked.corpus:
        for model in job.models:
            signature, stored = inputs.signature(job.config, model.id), model.entry.get("input")
            if stored and (stored["signature"] != signature or None in signature) and not _same_content(job, model):
                what = "samples" if job.config.samples else "corpus"
                raise UserError(
                    f"{what}: the input is not the one that {job.folder.root} was made from; choose another --out "
                    "(--reuse=DIR copies the attention)"
                )
    for model in job.models:
        model.require_unchanged()
    for model in new:
        _ = model.source.architecture


def _same_content(job: Job, model: Model) -> bool:
    """A column that the job names must be as it was. If it is new in the table, it is taken in."""
    stored = model.entry["input"]
    if stored["kind"] != inputs.kind(job.config):
        return False
    if not job.config.samples:
        with inputs.open_corpus(job.config, model.source, collections.Counter()) as corpus:
            return corpus.digest == stored["sha256"]
    now = inputs.read_table(job.config, model.source)
    named = now.samples.carried.keys() & {*inputs.named_columns(job.taxonomies), job.config.match_on}
    if now.digest != stored["sha256"] or not named or not model.paths.samples.exists():
        return now.digest == stored["sha256"]
    before, after = load_samples(model).carried, now.samples.carried
    if any(repr(before[name].to_pylist()) != repr(after[name].to_pylist()) for name in named & before.keys()):
        return False
    if added := named - before.keys():
        before |= {name: after[name] for name in sorted(added)}
        save_samples(job, model)
    return True


def prepare(job: Job, check: Callable[[Model, Samples], None] = lambda *_: None) -> None:
    """Gives each model its table. `check` may refuse a table before any is stored."""
    new = [model for model in job.models if not model.paths.samples.exists()]
    read = {}
    for model in new if job.config.samples else ():
        read[model] = inputs.read_table(job.config, model.source)
        inputs.add_features(read[model].samples, model.source, job.config)
        check(model, read[model].samples)
    for model in new:
        found = read.pop(model) if job.config.samples else scan(job, model)
        if not job.config.samples:
            job.freeze("scan")
        store(job, model, found)


def store(job: Job, model: Model, found: inputs.Input) -> None:
    job.register(model)
    model.samples = found.samples
    model.entry["input"] = {
        "kind": inputs.kind(job.config),
        "signature": inputs.signature(job.config, model.id),
        "sha256": found.digest,
        "counts": found.counts,
    }
    ran = "precision" in job.record["frozen"].get("label", ()) or found.samples.columns["verified"].any()
    job.freeze("label")
    if not ran:
        job.thaw("label", "precision")
    job.remember("samples", "corpus")
    save_samples(job, model)


def load_samples(model: Model) -> Samples:
    if model.samples is None:
        model.samples = read_stored_samples(model.paths.samples, model.entry["architecture"]["vocab"])
    return model.samples


def save_samples(job: Job, model: Model) -> None:
    samples, entry = load_samples(model), model.entry
    categories = GUESS_RECALL.classify(samples.columns)
    counts = np.bincount(categories[categories >= 0], minlength=len(CATEGORIES)).tolist()
    entry["rows"] = {
        "all": len(samples),
        "verified": int(samples.columns["verified"].sum(dtype=np.int64)),
        "corrected": int((abs(samples.columns["memorized"] - samples.columns["claimed_memorized"]) == 1).sum()),
        "without_duplicate_count": int(np.isnan(samples.columns["sequence_duplicates"]).sum()),
        **dict(zip(CATEGORIES, counts, strict=True)),
    }
    if entry["rows"]["verified"] or samples.carried.keys() & set(LOSSES):
        job.freeze("label")
    job.save()  # First, so that the model's folder is known to be ours.
    stamp = {"model": model.id, "tokenizer": model.id} | {
        key: entry[key] for key in ("weights_sha256", "tokenizer_sha256")
    }
    job.folder.write(model.paths.samples, lambda path: write_samples(path, samples, categories, stamp))
    labeller(job, model).forget()


def label_rows(journal: Journal, samples: Samples, rows: np.ndarray, advance: Callable[[int], object]) -> None:
    for part in blocks(rows):
        samples.record_verdicts(part, journal(samples.tokens[part]))
        advance(len(part))


def label_every_row(job: Job, model: Model) -> None:
    samples = load_samples(model)
    if (rows := np.flatnonzero(samples.columns["verified"] == 0)).size:
        inputs.add_features(samples, model.source, job.config, every_row=True)
        with progress.bar("Labelling", len(rows)) as bar:
            label_rows(labeller(job, model), samples, rows, bar.update)
        save_samples(job, model)
