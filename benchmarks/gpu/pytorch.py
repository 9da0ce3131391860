"""Times the same work in PyTorch, with TF32, the data on the card and, for training, steps captured as CUDA graphs."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.sizes import CLASSES, Sizes
from benchmarks.gpu.timing import Figures, timed
from benchmarks.peers import baselines, peer
from benchmarks.peers.baselines import DEVICE
from benchmarks.workloads import models, sources
from benchmarks.workloads.adapters import Chats
from memojax.backends.jax.greedy_check import FIRST_TRY
from memojax.shapes import PAPER, POOLINGS
from memojax.study.probe.cnn import DENSE_WIDTH, Variant
from memojax.study.probe.steps import BATCH, LEARNING_RATE, WEIGHT_DECAY

_ON_GPU = DEVICE == "cuda"
_SCORING_ROWS, _DECODING_ROWS = 128, 256
_LABELLING_TOKENS, _CHAT_ROWS, _LOGIT_ROWS = 8192, 64, 2048


def start(sizes: Sizes, tf32: bool) -> None:
    if sizes.needs_gpu and not _ON_GPU:
        raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU.")
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    torch.manual_seed(0)


def _timed(work: Callable[[], object], *how: Any) -> Figures:
    def and_wait() -> None:
        work()
        baselines.wait()

    return timed(and_wait, *how)


def rates(sizes: Sizes) -> Figures:
    side, calls, found = sizes.matrix_side, 10, {}
    for name, dtype in {"half": torch.float16, "tf32": torch.float32, "float32": torch.float32}.items():
        start(sizes, tf32=name == "tf32")
        matrix = torch.randn(side, side, dtype=dtype, device=DEVICE)
        work = functools.partial(lambda one: [one @ one for _ in range(calls)], matrix)
        found[name] = 2 * side**3 / _timed(work, sizes.repeats, calls, 0, "")["seconds"]
    return found | {"torch": torch.__version__}


class Grouped(nn.Module):
    """One variant's CNNs for several taxonomies, as grouped convolutions and batched products."""

    def __init__(self, variant: Variant, layers: int, taxonomies: int) -> None:
        super().__init__()
        blocks: list[nn.Module] = []
        for inputs in (layers, variant.features):
            blocks += [nn.Conv2d(taxonomies * inputs, taxonomies * variant.features, variant.kernel, groups=taxonomies)]
            blocks += [nn.ReLU(), nn.Dropout(0.5), nn.MaxPool2d(2)]
        self.blocks, self.taxonomies = nn.Sequential(*blocks), taxonomies
        shapes = (variant.sides(PAPER.length)[1] ** 2 * variant.features, DENSE_WIDTH), (DENSE_WIDTH, CLASSES)
        self.kernels = nn.ParameterList(torch.randn(taxonomies, *shape) / shape[0] ** 0.5 for shape in shapes)
        self.biases = nn.ParameterList(torch.zeros(taxonomies, 1, shape[1]) for shape in shapes)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        """Takes maps [batch, taxonomy x layer, y, x], and returns logits [taxonomy x batch, class]."""
        hidden = self.blocks(maps).reshape(len(maps), self.taxonomies, -1).transpose(0, 1)
        hidden = nn.functional.dropout(torch.baddbmm(self.biases[0], hidden, self.kernels[0]).relu(), 0.5)
        return torch.baddbmm(self.biases[1], hidden, self.kernels[1]).flatten(0, 1)


def _captured(step: Callable[[], None]) -> Callable[[], None]:
    """Returns the step as one CUDA graph. It must first run outside the default stream, where cuDNN tunes itself."""
    if not _ON_GPU:
        return step
    aside, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    aside.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(aside):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(aside)
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def training(sizes: Sizes, form: str) -> Figures:
    """Form "in turn" is the authors' eager step, "graph" captures it, and "grouped" takes all taxonomies."""
    start(sizes, tf32=True)
    count = sizes.taxonomies if form == "grouped" else 1
    shape = (len(POOLINGS), sizes.windows, sizes.layers, PAPER.length, PAPER.length)
    data = torch.rand(shape, dtype=torch.float16, device=DEVICE).tril_()
    orders = torch.randint(sizes.windows, (sizes.steps, BATCH, count), device=DEVICE)
    rows = orders[0].clone()

    def in_layout(layout: torch.memory_format) -> Figures:
        nets: list[Any] = [Grouped(variant, sizes.layers, count) for variant in sizes.variants]
        if count == 1:
            nets = list(map(baselines.network, sizes.cnns()))
        for layer in (layer for net in nets for layer in net.to(DEVICE).modules() if isinstance(layer, nn.Conv2d)):
            layer.to(memory_format=layout)  # type: ignore[call-overload]
        owners = nets if form == "in turn" else [nn.ModuleList(nets)]
        how = {"weight_decay": WEIGHT_DECAY, "fused": True, "capturable": _ON_GPU and form != "in turn"}
        optimizers = [torch.optim.AdamW(owner.parameters(), LEARNING_RATE, **how) for owner in owners]  # type: ignore[arg-type]

        def step() -> None:
            maps = [pooled[rows].flatten(1, 2).to(torch.float32, memory_format=layout) for pooled in data]
            labels = rows.T.flatten() % CLASSES
            for optimizer in optimizers:
                optimizer.zero_grad()
            for variant, net in zip(sizes.variants, nets, strict=True):
                nn.functional.cross_entropy(net(maps[POOLINGS.index(variant.pooling)]), labels).backward()
            for optimizer in optimizers:
                optimizer.step()

        take = step if form == "in turn" else _captured(step)

        def work() -> None:
            for order in orders:
                rows.copy_(order)
                take()

        flops = BATCH * sources.cnn_flops(sizes.layers, 2, 3, sizes.variants)
        return _timed(work, min(2, sizes.repeats), count * sizes.steps, flops, "tf32") | {"layout": str(layout)}

    return min(map(in_layout, (torch.contiguous_format, torch.channels_last)), key=lambda one: one["seconds"])


def random_model(config: dict[str, Any], dtype: torch.dtype) -> Any:
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=dtype).eval()


def attend(model: Any, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns whether each window is memorized, and its attention as memojax stores it, pooled on the card."""
    model.set_attn_implementation("eager")
    lower, parts = torch.tril_indices(PAPER.length, PAPER.length, device=DEVICE), []
    with torch.inference_mode():
        for tokens in baselines.tensor(windows).split(_SCORING_ROWS):
            output = model(tokens, output_attentions=True, use_cache=False, logits_to_keep=PAPER.suffix + 1)
            pooled = torch.stack([torch.stack([heads.amax(1), heads.mean(1)], 1) for heads in output.attentions], 2)
            parts.append((_reproduces(model, output.logits, tokens), pooled[..., lower[0], lower[1]].half()))
        verdicts, cells = (torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True))
    model.set_attn_implementation("sdpa")
    return verdicts, cells


def _reproduces(model: Any, logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    logits[..., model.config.eos_token_id] = -torch.inf
    return (logits[:, :-1].argmax(-1) == tokens[:, PAPER.prefix :]).all(1)


def language_model(sizes: Sizes, name: str) -> Figures:
    """The model runs wholly in float16. That is less work than memojax does, and loses float32's labels."""
    start(sizes, tf32=True)
    model, architecture = random_model(sizes.models[name], torch.float16), models.architecture(sizes.models[name])
    windows = np.random.default_rng(0).integers(1, architecture.vocab, size=(sizes.rows, PAPER.length))

    def label() -> None:
        """Random windows all fail within their first tokens, as most real ones do."""
        peer.label(model, windows, _LABELLING_TOKENS, FIRST_TRY)

    def decode() -> None:
        attend(model, np.hstack([windows[:, : PAPER.prefix], baselines.generate(model, windows, _DECODING_ROWS)]))

    passes = {"labelling": label, "extraction": lambda: attend(model, windows), "decoding": decode}
    how = min(2, sizes.repeats), sizes.rows, sources.decoder_flops(architecture, PAPER.length), "half"
    found = {name: _timed(work, *how) for name, work in passes.items()}
    model.to("meta")
    torch.cuda.empty_cache()
    return found


@torch.inference_mode()
def score_answers(model: Any, texts: list[np.ndarray], chats: Chats) -> tuple[np.ndarray, np.ndarray]:
    """Returns for each token of the answers whether it is the greedy one, and its log-probability.

    The system prompt is read once and cached. Only the answers are unembedded. The texts should go by length.
    """
    system = model.base_model(baselines.tensor(texts[0][None, : chats.system]), use_cache=True).past_key_values
    are_greedy, log_probabilities = [], []
    for start in range(0, len(texts), _CHAT_ROWS):
        rows = [torch.from_numpy(text[chats.system :]) for text in texts[start : start + _CHAT_ROWS]]
        # Padding stands on the right, where no real token sees it.
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(DEVICE)
        cache = copy.deepcopy(system)
        cache.batch_repeat_interleave(len(rows))
        hidden = model.base_model(ids[:, :-1], past_key_values=cache).last_hidden_state
        states = torch.cat([own[chats.question - 1 : len(row) - 1] for own, row in zip(hidden, rows, strict=True)])
        answers = torch.cat([own[chats.question : len(row)] for own, row in zip(ids, rows, strict=True)])
        for some, targets in zip(states.split(_LOGIT_ROWS), answers.split(_LOGIT_ROWS), strict=True):
            logits = model.get_output_embeddings()(some)
            are_greedy.append(logits.argmax(1) == targets)
            log_probabilities.append(-nn.functional.cross_entropy(logits, targets, reduction="none"))
    return torch.cat(are_greedy).cpu().numpy(), torch.cat(log_probabilities).float().cpu().numpy()


def audit(sizes: Sizes) -> Figures:
    """The model runs wholly in bfloat16 with fused attention, as if the adapter had been merged into it.

    That is the fastest form, though rounding the merged weights would lose a small update.
    """
    start(sizes, tf32=True)
    model = random_model(sizes.chat_model, torch.bfloat16)
    model.set_attn_implementation("sdpa")
    architecture = models.architecture(sizes.chat_model)
    texts = sorted(sizes.chats.texts(architecture.vocab), key=len)
    how = min(2, sizes.repeats), len(texts), sizes.chats.flops(architecture), "half"
    return {"first pass": _timed(lambda: score_answers(model, texts, sizes.chats), *how)}
