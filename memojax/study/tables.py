"""The first stage: each model's samples.parquet, from a table or a scan."""

from collections.abc import Callable

import jax
import numpy as np

from memojax import progress
from memojax.errors import UserError
from memojax.samples.table import CATEGORIES, Samples, read_stored_samples, write_samples
from memojax.study import inputs
from memojax.study.job import Job, Model
from memojax.study.labeller import BLOCK, Labeller
from memojax.study.scanning import scan
from memojax.taxonomy.taxonomy import GUESS_RECALL


def check_inputs(job: Job) -> None:
    """Refuses what is missing, unknown or changed, before anything long."""
    new = [model for model in job.models if not model.paths.samples.exists()]
    if new or job.asked.samples or job.asked.corpus:
        for model in job.models:
            signature, stored = inputs.signature(job.config, model.id), model.entry.get("input")
            if (
                stored
                and stored["signature"] != signature
                and (
                    stored["kind"] != inputs.kind(job.config)
                    or stored["sha256"] != inputs.digest(job.config, model.source)
                )
            ):
                what = "samples" if job.config.samples else "corpus"
                raise UserError(
                    f"{what}: the input is not the one that {job.folder.root} was made from; choose another --out "
                    "(--reuse=DIR copies the attention)"
                )
    for model in job.models:
        model.require_unchanged()
    for model in new:
        _ = model.source.architecture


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
        job.register(model)
        model.samples = found.samples
        model.entry["input"] = {
            "kind": inputs.kind(job.config),
            "signature": inputs.signature(job.config, model.id),
            "sha256": found.digest,
            "counts": found.counts,
        }
        job.freeze("label")
        if not job.config.samples:
            job.freeze("scan")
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
    job.save()  # First, so that the model's folder is known to be ours.
    stamp = {"model": model.id, "tokenizer": model.id} | {
        key: entry[key] for key in ("weights_sha256", "tokenizer_sha256")
    }
    job.folder.write(model.paths.samples, lambda path: write_samples(path, samples, categories, stamp))
    Labeller(job, model).forget()


def label_rows(labeller: Labeller, samples: Samples, rows: np.ndarray, advance: Callable[[int], object]) -> None:
    size = BLOCK * jax.device_count()
    for part in np.split(rows, range(size, len(rows), size)):
        samples.record_verdicts(part, labeller(samples.tokens[part]))
        advance(len(part))


def label_every_row(job: Job) -> None:
    for model in job.models:
        samples = load_samples(model)
        rows = np.flatnonzero(samples.columns["verified"] == 0)
        if rows.size:
            inputs.add_features(samples, model.source, job.config, every_row=True)
            with progress.bar("Labelling", len(rows)) as bar:
                label_rows(Labeller(job, model), samples, rows, bar.update)
            save_samples(job, model)
        model.samples = None
