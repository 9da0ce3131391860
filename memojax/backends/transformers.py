"""Runs any causal language model that transformers loads, with its adapter and its quantization, through PyTorch."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Float, Int
from torch import Tensor

from memojax.backends.rounds import count_errors
from memojax.errors import UserError, first_line
from memojax.lm import NO_TOKEN, Comparison, Counts, LanguageModel, Sampling, Texts, TokenScores, Written
from memojax.model.source import Source

_TOKENS_AT_ONCE = 4096
_LOGITS_AT_ONCE = 2**27  # half a gigabyte in float32
# The lengths in a batch round up to one multiple of this. So no text is padded across the power of two at which
# LongRoPE changes its rates.
_LENGTH_STEP = 16


class TransformersModel(LanguageModel):
    """Never shows a model padding before a real token, since recurrent layers would carry it along despite a mask."""

    def __init__(self, source: Source, batch_size: int | None = None) -> None:
        self.source = source
        self._most_rows = batch_size or _TOKENS_AT_ONCE
        # An activated LoRA looks for its invocation only in what `generate` is given at once.
        is_activated = source.base and source.adapter_settings.get("alora_invocation_tokens")
        self._length_step = 1 if is_activated else _LENGTH_STEP
        try:
            self._model = _load(source)
            _require_causal(self._model)
        except Exception as error:  # transformers, peft and each library of quantization raise their own kinds.
            raise UserError(f"transformers cannot run {source.name}: {first_line(error)}") from error

    @torch.no_grad()
    def score_tokens(self, texts: Texts, positions: Texts, sampling: Sampling, zscores: bool = False) -> TokenScores:
        scores = [np.empty((len(TokenScores._fields), 0), np.float32)] * (len(texts) + 1)
        # Nothing from a text's last wanted token on needs to be read.
        lengths = np.array([wanted.max(initial=0) for wanted in positions], int)
        for rows in self._batches(lengths, lengths):
            ids = self._padded([texts[row] for row in rows], lengths[rows].max() + 1, 0)
            counts = [len(positions[row]) for row in rows]
            wanted_rows = np.repeat(range(len(rows)), counts)
            wanted_positions = np.concatenate([positions[row] for row in rows]).astype(int)
            # The states are counted from the end, since an adapter may put a learned prompt before the text.
            states = self._final_states(ids[:, :-1])[wanted_rows, wanted_positions - ids.shape[1]]
            targets = ids[wanted_rows, wanted_positions, None]
            chunk = _LOGITS_AT_ONCE // self.source.vocab_size
            chunks = [
                _score(self._logits(some_states), some_targets, sampling, zscores)
                for some_states, some_targets in zip(states.split(chunk), targets.split(chunk), strict=True)
            ]
            for row, own in zip(rows, np.hsplit(np.hstack(chunks), np.cumsum(counts)), strict=False):
                scores[row] = own
        found = TokenScores(*np.hstack(scores))
        self._require_finite(np.isfinite(found.losses).all())
        return found

    def generate_greedily(self, contexts: Texts, steps: Counts, stop_ids: Sequence[int] = ()) -> Written:
        written = np.full((len(contexts), steps.max(initial=0)), NO_TOKEN, np.int32)
        lengths = np.array(list(map(len, contexts)), int)
        for rows in self._batches(lengths * (steps > 0), lengths + steps):
            texts = self._generate([contexts[row] for row in rows], steps[rows], stop_ids)
            for row, text in zip(rows, texts, strict=True):
                new_tokens = text[lengths[row] :][: steps[row]]
                kept = list(itertools.takewhile(lambda token: token not in stop_ids, new_tokens))
                written[row, : len(kept)] = kept
        return written

    def compare_greedily(
        self, contexts: Texts, continuations: Texts, max_errors: Counts, sampling: Sampling
    ) -> Comparison:
        def generate(rows: np.ndarray, steps: Counts) -> Written:
            return self.generate_greedily([contexts[row] for row in rows], steps)

        return Comparison(count_errors(generate, continuations, max_errors), np.zeros(len(contexts)))

    def _generate(self, contexts: Texts, steps: np.ndarray, stop_ids: Sequence[int]) -> list[list[int]]:
        """Returns each context with at least its steps, or its tokens up to a stop, after it.

        Instead of being padded, all rows start at the shortest context, and are made to write the rest of their own.
        """
        lengths = np.array(list(map(len, contexts)))
        ends = lengths + steps
        given = self._padded(contexts, ends.max(), NO_TOKEN)

        def force_context(ids: Tensor, logits: Tensor) -> Tensor:
            self._require_finite(logits.amax(1).isfinite().all())
            next_ids = given[:, ids.shape[1]]
            in_context = next_ids != NO_TOKEN
            logits[in_context, next_ids[in_context]] = torch.inf
            return logits

        def is_finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            has_stopped = (ids.shape[1] > lengths) & np.isin(ids[:, -1].tolist(), stop_ids)
            return torch.tensor(has_stopped | (ids.shape[1] >= ends), device=ids.device)

        start = given[:, : lengths.min()]
        return self._model.generate(
            input_ids=start,
            attention_mask=torch.ones_like(start),
            max_new_tokens=given.shape[1] - start.shape[1],
            logits_processor=[force_context],
            stopping_criteria=[is_finished],
        ).tolist()

    def _batches(self, lengths: np.ndarray, final_lengths: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the numbers of rows of similar `lengths` that fit in memory together. Empty rows are left out."""
        if final_lengths.max(initial=0) > self.source.context_length:
            raise UserError(f"{self.source.name} takes at most {self.source.context_length} tokens")
        buckets = np.ceil(lengths / self._length_step)
        for bucket in np.unique(buckets[lengths > 0]):
            rows = np.flatnonzero(buckets == bucket)
            size = np.clip(_TOKENS_AT_ONCE // final_lengths[rows].max(), 1, self._most_rows)
            yield from np.split(rows, range(size, len(rows), size))

    def _padded(self, texts: Texts, length: int, filler: int) -> Int[Tensor, "row position"]:
        """Cuts or fills the texts to one length on the right, and puts them on the model's device."""
        ids = np.full((len(texts), length), filler)
        for row, text in zip(ids, texts, strict=True):
            row[: len(text)] = text[:length]
        return torch.tensor(ids, device=self._model.device)

    def _final_states(self, ids: Int[Tensor, "row position"]) -> Float[Tensor, "row position width"]:
        """Returns the hidden states that the model's head would make logits of."""
        seen = []

        def keep_from_head(states: Tensor) -> Tensor:
            seen.append(states)
            return states[:1, :1]

        self._run(ids, keep_from_head)
        return seen[0]

    def _logits(self, states: Float[Tensor, "token width"]) -> Float[Tensor, "token vocab"]:
        """Returns the logits of some final states.

        Many models scale or cap what their head gives. So the whole model runs, on one token, and its head is handed
        these states in the place of that token's.
        """
        return self._run(self._padded([np.zeros(1)], 1, 0), lambda _: states[None])[0].float()

    def _run(self, ids: Tensor, replace_states: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns the model's logits, with the hidden states replaced on their way into its head."""
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: replace_states(*inputs)):
            return self._model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits

    def _require_finite(self, is_finite: Any) -> None:
        if not is_finite:
            raise UserError(f"{self.source.name} gives values that are not finite; its weights may be damaged")


def _score(
    logits: Float[Tensor, "token vocab"], targets: Int[Tensor, "token 1"], sampling: Sampling, zscores: bool
) -> Float[np.ndarray, "field token"]:
    """Computes the fields of `TokenScores` for the target of each row of logits."""
    targets = targets.to(logits.device)
    own = logits.gather(1, targets)
    gaps = logits - own
    margins = -gaps.scatter(1, targets, -torch.inf).amax(1)
    # Logits in 16 bits often tie, and decoding then takes the lowest id.
    margins[(margins == 0) & (logits.argmax(1) == targets[:, 0])] = 1e-30
    losses = gaps.logsumexp(1)
    candidates = gaps.topk(min(sampling.top_k, gaps.shape[1])).values if sampling.top_k else gaps
    log_probabilities = -(candidates / sampling.temperature).logsumexp(1)
    log_probabilities[candidates.amin(1) > 0] = -torch.inf
    logprob_zscores = torch.zeros_like(losses)
    if zscores:
        probabilities = gaps.softmax(1)
        gaps.clamp_(min=-1e4)  # A token that the model masks out would add zero times infinity.
        mean = (probabilities * gaps).sum(1)
        variance = (probabilities * (gaps - mean[:, None]).square()).sum(1)
        logprob_zscores = -mean / variance.clamp(min=1e-30).sqrt()
    return torch.stack([margins, log_probabilities, losses, logprob_zscores]).cpu().numpy()


def _load(source: Source) -> Any:
    """Loads the model onto the GPUs or else the CPU, with its adapter and without its settings for generating."""
    full = source.base or source
    config = transformers.AutoConfig.from_pretrained(full.folder, trust_remote_code=False)
    # The paths in an adapter tell whether it was trained on a multimodal wrapper or on its text model alone.
    adapts_wrapper = source.base and any("language_model" in path for path in source.adapter.modules)
    is_wrapper = adapts_wrapper or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto_class: Any = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    # The faster kinds of attention leave out a cap on the scores.
    caps_scores = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    # transformers would load an adapter that lies beside the weights, so it sees only links to the model's own files.
    with tempfile.TemporaryDirectory() as folder:
        for path in [*full.weight_files, *full.folder.glob("*.index.json"), full.folder / "config.json"]:
            Path(folder, path.name).symlink_to(path)
        model, report = auto_class.from_pretrained(
            folder,
            dtype="auto" if _keeps_stored_type(full, config) else torch.float32,
            device_map="auto" if torch.cuda.is_available() else "cpu",
            attn_implementation="eager" if caps_scores else None,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
        )
    # transformers draws missing weights at random, and drops the scales of a quantization that it does not know.
    if report["missing_keys"]:
        raise ValueError(f"the checkpoint lacks the tensor {min(report['missing_keys'])}")
    for name in report["unexpected_keys"]:
        if "weight_scale" in name:
            raise ValueError(f"the checkpoint has a tensor that its config does not explain: {name}")
    model.generation_config = transformers.GenerationConfig()
    if source.base:
        import peft

        if source.vocab_size != full.vocab_size:
            model.resize_token_embeddings(source.vocab_size, mean_resizing=False)
        model = peft.PeftModel.from_pretrained(model, str(source.folder), strict_adapter_check="error")
    return model.eval()


def _keeps_stored_type(full: Source, config: Any) -> bool:
    """A model is widened to float32, unless it is quantized or would then leave its GPUs too little room to work."""
    free_bytes = [torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count())]
    stored_bytes = sum(path.stat().st_size for path in full.weight_files)
    return bool(getattr(config, "quantization_config", None) or (free_bytes and 3 * stored_bytes > sum(free_bytes)))


@torch.no_grad()
def _require_causal(model: Any) -> None:
    """Refuses a model such as BERT, which sees the token that it is to predict. Rounding alone changes far less."""
    ids = torch.tensor([[10, 11], [10, 12]], device=model.device)
    one, other = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[:, -2:]
    change_before, change_after = (one - other).abs().mean(1)
    if change_before > 0.1 * change_after:
        raise ValueError("it is not a causal model, since a token changes the predictions before it")
