"""`memojax classify`: a finished study's rules and CNNs, on new windows. It changes nothing that the study stored."""

import functools
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from memojax import devices, progress
from memojax.data.corpus import require_known
from memojax.data.leftovers import tally
from memojax.data.read import named_columns, open_tables, read_samples, texts_of
from memojax.errors import UserError
from memojax.memorization.guess import is_guessable
from memojax.model.architecture import layer_label
from memojax.report.section import Row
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
from memojax.study.replicate import Replicate
from memojax.study.store import Cells


def classify(job: StudyJob, asked: ClassifyOptions) -> list[Row]:
    """Returns a row for each model and window: whether it is memorized, and what the study's CNNs take it for."""
    if bool(asked.text) == bool(asked.samples):
        raise UserError("classify takes either --text or --samples")
    return [row for model in job.named_models(stored=True) for row in _classify_with(model, job, asked)]


def _read_windows(model: Model, job: StudyJob, asked: ClassifyOptions) -> tuple[Windows, list[Row]]:
    """Returns the windows of `--text` or `--samples`, and where each is from. Text is cut into as many as it gives."""
    length = job.shape.length
    texts: list[tuple[Any, str]] = []  # each with its id
    if asked.text:
        texts.append((0, asked.text))
    else:
        specs = inputs.table_specs(asked.samples, model.id)
        opened = open_tables(specs, asked.max_rows, asked.text_field, length=length)
        tables = {spec: list(blocks) for spec, blocks in opened.items()}
        named = [(spec, named_columns(block, spec)) for spec in tables for block in tables[spec]]
        if not named or any("tokens" in columns or "text" not in columns for _, columns in named):
            samples, counts = read_samples(tables, model.source, "builtin", job.shape)
            for what, count in counts.items():
                progress.note(tally(count, what))
            origins = [{"sequence_id": id_, "token_offset": 0, "offset": 0} for id_ in samples.ids.to_pylist()]
            return samples.tokens, origins
        for spec, columns in named:
            for row, text in enumerate(texts_of(columns["text"], spec)):
                texts.append((columns["sequence_id"][row].as_py() if "sequence_id" in columns else len(texts), text))
    return _cut_into_windows(texts, model, length, asked.stride)


def _cut_into_windows(
    texts: list[tuple[Any, str]], model: Model, length: int, stride: int
) -> tuple[Windows, list[Row]]:
    """Returns a window for every `stride` tokens of each (id, text), and where each is from. It notes what is left."""
    tokenizer = model.source.need_tokenizer("read text")
    windows, origins = [], []
    short_texts = tail_tokens = 0
    for id_, text in texts:
        text = text.encode(errors="replace").decode()  # A tokenizer refuses a lone surrogate.
        (tokens,) = tokenizer.encode([text])
        offsets = tokenizer.offsets(text)
        require_known(f"text {id_}", tokens, model.source.vocab_size)
        last_start = len(tokens) - length
        if last_start < 0:
            short_texts += 1
        else:
            tail_tokens += last_start % stride
        for start in range(0, last_start + 1, stride):
            windows.append(tokens[start : start + length])
            origins.append({"sequence_id": id_, "token_offset": start, "offset": int(offsets[start])})
    if not windows:
        raise UserError(f"a window takes {length} tokens, and no text has as many")
    if short_texts or tail_tokens:
        progress.note(
            f"Not tested: {short_texts:,} texts shorter than a window, and {tail_tokens:,} tokens after a last window"
        )
    return np.array(windows), origins


@functools.partial(jax.jit, static_argnames="kernels")
def _mean_probabilities(cnns: list[Cnn], batch: jax.Array, kernels: Kernels) -> jax.Array:
    """Returns each class's probability for each window, on average over the CNNs."""
    return jax.nn.softmax(ensemble.logits(cnns, batch, None, kernels)).mean(0)


def _probabilities(cnns: list[Cnn], maps: Cells) -> Iterator[np.ndarray]:
    """Yields each window's `_mean_probabilities`. The last batch is filled up, so that one program serves all."""
    for start in range(0, len(maps), BATCH):
        batch = maps.take(range(start, start + BATCH), 0, mode="clip")
        yield from np.asarray(_mean_probabilities(cnns, batch, cnn_tuning().kernels()))[: len(maps) - start]


def _classify_with(model: Model, job: StudyJob, asked: ClassifyOptions) -> list[Row]:
    """Returns the rows of one model, with the CNNs that were trained on its attention."""
    replicate = Replicate(model, job.shape)
    taxonomy = localized_taxonomy(job, replicate) if TRAIN.has_run(job.folder) else None
    if not taxonomy or job.options.epochs not in replicate.epochs_saved(taxonomy):
        raise UserError(f"{model.root} has no trained CNNs yet; `memojax run` comes first")
    model.require_unchanged()
    windows, origins = _read_windows(model, job, asked)
    lm = job.language_model(model, job.shape)
    cnns = training.restore(job, replicate, taxonomy).state.cnns
    classes = taxonomy.shown_classes
    prefixes, suffixes = np.hsplit(windows, [job.shape.prefix])
    guessable = is_guessable(prefixes, suffixes, lm.tokenizer)
    figures = Path(asked.out).expanduser() if asked.run and asked.out else job.folder.figures

    def draw(tokens: np.ndarray, maps: Cells, predicted: int) -> str:
        """Draws the layer that has the most of a window's Delta for the predicted class, and returns the file."""
        from memojax.report import style  # Matplotlib takes a second to import.
        from memojax.report.attention import token_maps

        digest = hashlib.sha256(taxonomy.name.encode() + tokens.tobytes()).hexdigest()[:12]
        path = figures / model.name / f"classify_{digest}.png"
        if not path.exists():
            deltas = delta(
                cnns, lambda rows: maps[None][rows], np.array([0]), np.array([predicted]), job.options.gradients
            )
            layer = deltas[predicted].sum((1, 2)).argmax()
            panels = {
                f"Attention in {layer_label(layer)}": unpack(maps[0, layer]),
                f"What spoke for {classes[predicted]}": deltas[predicted, layer],
            }
            labels = lm.tokenizer.decode(tokens[:, None])
            picture = style.render(token_maps, panels, labels, job.shape.prefix, formats=["png"])["png"]
            devices.on_leader(lambda: _write_privately(path, picture))
        return str(path)

    results: list[Row] = []
    with progress.bar("Classifying", len(windows), quiet_for=2) as bar:
        # No window is said to be memorized, so they all come back in their order.
        for rows, continuations, part in extract(lm, job.policy(model), windows, np.zeros(len(windows), bool)):
            for row, continuation, maps, shares in zip(
                rows, continuations, part, _probabilities(cnns, part), strict=True
            ):
                memorized = np.array_equal(continuation, suffixes[row])
                kind = "Guess" if guessable[row] else "Recall"
                predicted = int(shares.argmax())
                texts = lm.tokenizer.decode([prefixes[row], suffixes[row], continuation])
                picture = draw(np.r_[prefixes[row], continuation], maps, predicted) if row < asked.pictures else None
                results.append(
                    {
                        "model": model.name,
                        **origins[row],
                        "memorized": memorized,
                        "category": kind if memorized else "Non-Memo",
                        "predicted": classes[predicted],
                        "probabilities": dict(zip(classes, shares.tolist(), strict=True)),
                        **dict(zip(("prefix", "suffix", "continuation"), texts, strict=True)),
                        "picture": picture,
                    }
                )
            bar.update(len(rows))
    return results


def _write_privately(path: Path, content: bytes) -> None:
    """Writes a file in one step. It keeps a temporary file's mode, the owner's alone, as it shows the user's text."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    Path(file.name).replace(path)


def as_line(row: Row) -> str:
    """Returns a row as the command prints it. The window's text is quoted and escaped, so that it stays one line."""
    shares = ", ".join(f"{name} {share:.2f}" for name, share in row["probabilities"].items())
    place = f"{row['model']} {row['sequence_id']!r} token {row['token_offset']} character {row['offset']}"
    verdict = f"memorized ({row['category']})" if row["memorized"] else "not memorized (Non-Memo)"
    return "\t".join(filter(None, [place, verdict, f"CNNs: {shares}", repr(row["suffix"][:60]), row["picture"]]))
