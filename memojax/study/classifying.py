"""`memojax classify`: a finished study's rules and CNNs, on new windows. It changes nothing that the study stored."""

import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pyarrow as pa

from memojax import devices, progress
from memojax.config import Config
from memojax.data.corpus import require_known
from memojax.data.features import complete_features
from memojax.data.read import named_columns, open_tables, read_samples, texts_of
from memojax.data.table import CATEGORIES, Samples
from memojax.errors import UserError
from memojax.kernels.tuning import Kernels, tuning_for
from memojax.shapes import PREFIX, WINDOW, Windows
from memojax.study import inputs, training
from memojax.study.delta.delta import delta
from memojax.study.extract import extract
from memojax.study.job import Job, Model
from memojax.study.localizing import localized_taxonomy
from memojax.study.probe import ensemble
from memojax.study.probe.cnn import Cnn
from memojax.study.probe.steps import BATCH
from memojax.study.probe.triangle import unpack
from memojax.study.selections import Selections
from memojax.study.store import Cells
from memojax.study.taxonomy.taxonomy import GUESS_RECALL

Row = dict[str, Any]


class _Input(NamedTuple):
    windows: Windows
    places: list[Row]


def classify(job: Job, models: list[Model], asked: Config) -> list[Row]:
    if bool(asked.text) == bool(asked.samples):
        raise UserError("classify takes either --text or --samples")
    return [row for model in models for row in _classify(job, model, asked)]


def _cut(job: Job, model: Model, texts: list[tuple[Any, str]]) -> _Input:
    tokenizer, windows, places, short, tails = model.source.need_tokenizer("read text"), [], [], 0, 0
    for id_, text in texts:
        text = text.encode(errors="replace").decode()
        (ids,), offsets = tokenizer.encode([text]), tokenizer.offsets(text)
        require_known(f"text {id_}", ids, model.source.architecture.vocab)
        starts = range(0, len(ids) - WINDOW + 1, job.option("stride"))
        windows += [ids[start : start + WINDOW] for start in starts]
        places += [{"sequence_id": id_, "token_offset": start, "offset": int(offsets[start])} for start in starts]
        short, tails = short + (not starts), tails + (len(ids) - starts[-1] - WINDOW if starts else 0)
    if not windows:
        raise UserError(f"a window takes {WINDOW} tokens, and no text has as many")
    if short or tails:
        progress.note(f"Not tested: {short:,} texts shorter than a window, and {tails:,} tokens after a last window")
    return _Input(np.array(windows), places)


def _read(job: Job, model: Model, asked: Config) -> _Input:
    if asked.text:
        return _cut(job, model, [(0, asked.text)])
    specs = inputs.table_specs(asked, model.id)
    tables = {spec: list(blocks) for spec, blocks in open_tables(specs, asked.max_rows, asked.text_field).items()}
    named = [(spec, named_columns(block, spec)) for spec, blocks in tables.items() for block in blocks]
    if named and all("text" in columns and "tokens" not in columns for _, columns in named):
        texts: list[tuple[Any, str]] = []
        for spec, columns in named:
            numbers = range(len(texts), len(texts) + len(columns["text"]))
            ids = columns["sequence_id"].to_pylist() if "sequence_id" in columns else numbers
            texts += zip(ids, texts_of(columns["text"], spec), strict=True)
        return _cut(job, model, texts)
    samples, counts = read_samples(tables, model.source, "builtin")
    for what, count in counts.items():
        progress.note(f"{count:,} {what}")
    return _Input(
        samples.tokens, [{"sequence_id": id_, "token_offset": 0, "offset": 0} for id_ in samples.ids.to_pylist()]
    )


@functools.partial(jax.jit, static_argnames="kernels")
def _mean_probabilities(cnns: list[Cnn], batch: jax.Array, kernels: Kernels) -> jax.Array:
    return jax.nn.softmax(ensemble.logits(cnns, batch, None, kernels)).mean(0)


def _probabilities(cnns: list[Cnn], maps: Cells) -> np.ndarray:
    padded = np.pad(maps, [(0, -len(maps) % BATCH), (0, 0), (0, 0), (0, 0)])
    parts = [_mean_probabilities(cnns, part, tuning_for().kernels()) for part in np.split(padded, len(padded) // BATCH)]
    return np.concatenate(parts)[: len(maps)]


def _classify(job: Job, model: Model, asked: Config) -> list[Row]:
    selections = Selections(model.paths.selection)
    taxonomy = localized_taxonomy(job, model, selections) if selections.ids() else None
    if taxonomy is None or job.config.epochs not in model.paths.epochs_saved(taxonomy):
        raise UserError(f"{model.paths.root} has no trained CNNs yet; `memojax run` comes first")
    model.require_unchanged()
    windows, places = _read(job, model, asked)
    lm, cnns = job.language_model(model), training.restore(job, model, taxonomy).state.cnns
    samples = Samples(pa.array(np.arange(len(windows))), windows)
    complete_features(samples, np.ones(len(windows), bool), lm.tokenizer.decode, "column")
    kinds, classes, results = GUESS_RECALL.if_memorized(samples.columns), taxonomy.shown_classes, {}
    with progress.bar("Classifying", len(windows), quiet_for=2) as bar:
        for rows, suffixes, maps in extract(lm, windows, np.zeros(len(windows), bool)):
            for row, suffix, own, shares in zip(rows, suffixes, maps, _probabilities(cnns, maps), strict=True):
                memorized = bool((suffix == windows[row, PREFIX:]).all())
                texts = lm.tokenizer.decode([windows[row, :PREFIX], windows[row, PREFIX:], suffix])
                results[row] = {"model": model.name, **places[row], "memorized": memorized}
                results[row] |= {"category": CATEGORIES[kinds[row] * memorized], "predicted": classes[shares.argmax()]}
                results[row] |= {"probabilities": dict(zip(classes, shares.tolist(), strict=True))}
                results[row] |= dict(zip(("prefix", "suffix", "continuation"), texts, strict=True)) | {"picture": None}
                if row < job.option("pictures"):
                    seen = np.r_[windows[row, :PREFIX], suffix]
                    name = hashlib.sha256(taxonomy.name.encode() + seen.tobytes()).hexdigest()[:12]
                    folder = (
                        Path(asked.out, model.name).expanduser() if asked.run and asked.out else model.paths.figures
                    )
                    path = results[row]["picture"] = str(folder / f"classify_{name}.png")
                    _draw(job, cnns, own, lm.tokenizer.decode(seen[:, None]), int(shares.argmax()), classes, Path(path))
            bar.update(len(rows))
    return [results[row] for row in range(len(windows))]


def _draw(
    job: Job, cnns: list[Cnn], maps: Cells, tokens: list[str], predicted: int, classes: tuple[str, ...], path: Path
) -> None:
    """The layer with the most of this window's Delta for the predicted class."""
    from memojax.report import study_figures, style

    if not path.exists():
        own = delta(cnns, lambda rows: maps[None][rows], np.array([0]), np.array([predicted]), job.option("gradients"))[
            predicted
        ]
        layer = int(own.sum((1, 2)).argmax())
        panels = {
            f"Attention in layer {layer + 1}": unpack(maps[0, layer]),
            f"What spoke for {classes[predicted]}": own[layer],
        }

        def save() -> None:
            picture = style.render(study_figures.token_maps, panels, tokens)["png"]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".partial").write_bytes(picture)
            path.with_suffix(".partial").replace(path)

        devices.on_leader(save)
