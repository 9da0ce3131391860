"""`memojax classify`: a finished study's rules and CNNs, on new windows. It changes nothing that the study stored."""

import functools
import hashlib
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from memojax import devices, progress
from memojax.data.corpus import require_known
from memojax.data.read import named_columns, open_tables, read_samples, texts_of
from memojax.data.table import CATEGORIES
from memojax.errors import UserError
from memojax.memorization.guess import is_guessable
from memojax.model.architecture import layer_label
from memojax.runs.models import Model
from memojax.shapes import Windows
from memojax.study import inputs, training
from memojax.study.delta.delta import delta
from memojax.study.extraction import extract
from memojax.study.job import StudyJob
from memojax.study.localization import localized_taxonomy
from memojax.study.options import ClassifyOptions
from memojax.study.probe import ensemble
from memojax.study.probe.cnn import Cnn
from memojax.study.probe.steps import BATCH
from memojax.study.probe.triangle import unpack
from memojax.study.probe.tuning import Kernels, cnn_tuning
from memojax.study.records import TRAIN
from memojax.study.store import Cells
from memojax.study.trial import Trial

Row = dict[str, Any]


class _Input(NamedTuple):
    windows: Windows
    places: list[Row]


def classify(job: StudyJob, asked: ClassifyOptions) -> list[Row]:
    if bool(asked.text) == bool(asked.samples):
        raise UserError("classify takes either --text or --samples")
    return [row for model in job.named_models(stored=True) for row in _classify(job, Trial(model, job.shape), asked)]


def _cut(model: Model, length: int, stride: int, texts: list[tuple[Any, str]]) -> _Input:
    tokenizer, windows, places, short, tails = model.source.need_tokenizer("read text"), [], [], 0, 0
    for id_, text in texts:
        text = text.encode(errors="replace").decode()
        (ids,), offsets = tokenizer.encode([text]), tokenizer.offsets(text)
        require_known(f"text {id_}", ids, model.source.vocab_size)
        starts = range(0, len(ids) - length + 1, stride)
        windows += [ids[start : start + length] for start in starts]
        places += [{"sequence_id": id_, "token_offset": start, "offset": int(offsets[start])} for start in starts]
        short, tails = short + (not starts), tails + (len(ids) - starts[-1] - length if starts else 0)
    if not windows:
        raise UserError(f"a window takes {length} tokens, and no text has as many")
    if short or tails:
        progress.note(f"Not tested: {short:,} texts shorter than a window, and {tails:,} tokens after a last window")
    return _Input(np.array(windows), places)


def _read(job: StudyJob, model: Model, asked: ClassifyOptions) -> _Input:
    if asked.text:
        return _cut(model, job.shape.length, asked.stride, [(0, asked.text)])
    specs = inputs.table_specs(asked.samples, model.id)
    tables = {
        spec: list(blocks)
        for spec, blocks in open_tables(specs, asked.max_rows, asked.text_field, length=job.shape.length).items()
    }
    named = [(spec, named_columns(block, spec)) for spec, blocks in tables.items() for block in blocks]
    if named and all("text" in columns and "tokens" not in columns for _, columns in named):
        texts: list[tuple[Any, str]] = []
        for spec, columns in named:
            numbers = range(len(texts), len(texts) + len(columns["text"]))
            ids = columns["sequence_id"].to_pylist() if "sequence_id" in columns else numbers
            texts += zip(ids, texts_of(columns["text"], spec), strict=True)
        return _cut(model, job.shape.length, asked.stride, texts)
    samples, counts = read_samples(tables, model.source, "builtin", job.shape)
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
    parts = [_mean_probabilities(cnns, part, cnn_tuning().kernels()) for part in np.split(padded, len(padded) // BATCH)]
    return np.concatenate(parts)[: len(maps)]


def _classify(job: StudyJob, trial: Trial, asked: ClassifyOptions) -> list[Row]:
    model, prefix = trial.model, job.shape.prefix
    if not TRAIN.has_run(job.folder) or job.options.epochs not in trial.epochs_saved(
        taxonomy := localized_taxonomy(job, trial)
    ):
        raise UserError(f"{model.root} has no trained CNNs yet; `memojax run` comes first")
    model.require_unchanged()
    windows, places = _read(job, model, asked)
    lm, cnns = job.language_model(model, job.shape), training.restore(job, trial, taxonomy).state.cnns
    guessable = is_guessable(windows[:, :prefix], windows[:, prefix:], lm.tokenizer)
    folder = (Path(asked.out).expanduser() if asked.run and asked.out else job.folder.figures) / model.name
    classes, results = taxonomy.shown_classes, {}
    with progress.bar("Classifying", len(windows), quiet_for=2) as bar:
        for rows, suffixes, maps in extract(lm, job.policy(model), windows, np.zeros(len(windows), bool)):
            for row, suffix, own, shares in zip(rows, suffixes, maps, _probabilities(cnns, maps), strict=True):
                memorized = bool((suffix == windows[row, prefix:]).all())
                texts = lm.tokenizer.decode([windows[row, :prefix], windows[row, prefix:], suffix])
                results[row] = {"model": model.name, **places[row], "memorized": memorized}
                results[row] |= {
                    "category": CATEGORIES[(2 - guessable[row]) * memorized],
                    "predicted": classes[shares.argmax()],
                }
                results[row] |= {"probabilities": dict(zip(classes, shares.tolist(), strict=True))}
                results[row] |= dict(zip(("prefix", "suffix", "continuation"), texts, strict=True)) | {"picture": None}
                if row < asked.pictures:
                    seen = np.r_[windows[row, :prefix], suffix]
                    name = hashlib.sha256(taxonomy.name.encode() + seen.tobytes()).hexdigest()[:12]
                    path = results[row]["picture"] = str(folder / f"classify_{name}.png")
                    _draw(job, cnns, own, lm.tokenizer.decode(seen[:, None]), int(shares.argmax()), classes, Path(path))
            bar.update(len(rows))
    return [results[row] for row in range(len(windows))]


def _draw(
    job: StudyJob, cnns: list[Cnn], maps: Cells, tokens: list[str], predicted: int, classes: tuple[str, ...], path: Path
) -> None:
    """Draws the layer that has the most of this window's Delta for the predicted class."""
    from memojax.report import style
    from memojax.report.attention import token_maps

    if not path.exists():
        own = delta(cnns, maps[None].__getitem__, np.array([0]), np.array([predicted]), job.options.gradients)[
            predicted
        ]
        layer = int(own.sum((1, 2)).argmax())
        panels = {
            f"Attention in {layer_label(layer)}": unpack(maps[0, layer]),
            f"What spoke for {classes[predicted]}": own[layer],
        }

        def save() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            # The picture shows the user's text, so it keeps a temporary file's mode, which is the owner's alone.
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(style.render(token_maps, panels, tokens, job.shape.prefix, formats=["png"])["png"])
            Path(file.name).replace(path)

        devices.on_leader(save)


def as_line(row: Row) -> str:
    """The window's text is quoted and escaped, so that it is one line and stays text."""
    shares = ", ".join(f"{name} {share:.2f}" for name, share in row["probabilities"].items())
    place = f"{row['model']} {row['sequence_id']!r} token {row['token_offset']} character {row['offset']}"
    verdict = f"memorized ({row['category']})" if row["memorized"] else "not memorized (Non-Memo)"
    return "\t".join(filter(None, [place, verdict, f"CNNs: {shares}", repr(row["suffix"][:60]), row["picture"]]))
