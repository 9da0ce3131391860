"""Slow versions of the methods, written to be read beside the paper's formulas."""

import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erf, softmax

from memojax.study.probe.kernels import direct


def decoder(tensors, config, tokens):
    """One sequence through GPT-NeoX in float64: logits, and attention [layer, head, query, key]."""
    weights = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    size = config["hidden_size"] // config["num_attention_heads"]
    half = int(size * config["rotary_pct"]) // 2

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def dense(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def rotate(x):
        angles = np.outer(np.arange(len(x)), config["rotary_emb_base"] ** (-np.arange(half) / half))
        turned = (x[:, :half] + 1j * x[:, half : 2 * half]) * np.exp(1j * angles)
        return np.hstack([turned.real, turned.imag, x[:, 2 * half :]])

    x, attention = weights["gpt_neox.embed_in.weight"][tokens], []
    for layer in range(config["num_hidden_layers"]):
        block = f"gpt_neox.layers.{layer}"
        fused = dense(norm(x, f"{block}.input_layernorm"), f"{block}.attention.query_key_value")
        maps, outputs = [], []
        for head in np.split(fused, config["num_attention_heads"], axis=1):
            q, k, v = np.split(head, 3, axis=1)
            scores = rotate(q) @ rotate(k).T / math.sqrt(size)
            maps.append(softmax(np.where(np.tri(len(x)), scores, -np.inf), axis=1))
            outputs.append(maps[-1] @ v)
        hidden = dense(norm(x, f"{block}.post_attention_layernorm"), f"{block}.mlp.dense_h_to_4h")
        hidden = hidden * (1 + erf(hidden / math.sqrt(2))) / 2
        x = x + dense(np.hstack(outputs), f"{block}.attention.dense") + dense(hidden, f"{block}.mlp.dense_4h_to_h")
        attention.append(maps)
    return norm(x, "gpt_neox.final_layer_norm") @ weights["embed_out.weight"].T, np.array(attention)


def greedy(tensors, config, prefix):
    tokens = list(prefix)
    for _ in range(32):
        logits = decoder(tensors, config, tokens)[0][-1]
        logits[config["eos_token_id"]] = -np.inf
        tokens.append(int(logits.argmax()))
    return tokens[32:]


def is_incrementing(text):
    words = [str(int(w, 0)) if re.fullmatch(r"0([xX][\da-fA-F]+|[oO][0-7]+|[bB][01]+)", w) else w for w in text.split()]
    words = [re.sub(r"""['"\\]""", "", word.replace("\\n", "").replace("\\x", "")) for word in words]
    pieces = [int(p) if p.isdigit() else p for word in words for p in re.findall(r"\d+|\D+", word)]
    if len(pieces) > 4:
        pieces = pieces[1:-1]
    for period in range(1, len(pieces) // 2 + 1):
        columns = [pieces[offset::period] for offset in range(period)]
        numeric = [column for column in columns if all(isinstance(piece, int) for piece in column)]
        steps = [{b - a for a, b in itertools.pairwise(column)} for column in numeric]
        if all(len(set(column)) == 1 for column in columns if column not in numeric) and all(
            len(s) == 1 for s in steps
        ):
            if all(step == {0} for step in steps):
                return False
            if any(len(column) >= 3 for column in numeric):
                return True
    return False


def is_periodic(text):
    text = text[1:-1]
    return any(all(text[i] == text[i - p] for i in range(p, len(text))) for p in range(1, len(text) // 2 + 1))


def node_holds(name, row):
    if "-or-" in name:
        return any(node_holds(part, row) for part in name.split("-or-"))
    kind, _, argument = name.rstrip("]").partition("[")
    reconstruct = bool(row["is_incrementing"] or row["is_repeating"])
    if kind in ("Recite", "Recollect"):
        return (row["sequence_duplicates"] > int(argument.replace("k", "000"))) == (kind == "Recite")
    if kind == "Guess":
        least_l, least_3 = map(float, (argument or "0.5-0.5").split("-"))
        return reconstruct or 1 > least_l <= row["rouge_l"] or 1 > least_3 <= row["rouge_3"]
    return {"Reconstruct": reconstruct, "Code": bool(row["is_code"]), "Others": True}[kind]


def class_of(taxonomy_name, row):
    if not row["memorized"]:
        return "Non-Memo"
    return next(name for name in taxonomy_name.split(", ")[1:] if node_holds(name, row))


def runs(windows):
    return {tuple(window[start : start + 32]) for window in windows.tolist() for start in range(33)}


class Network:
    """One CNN on one window, in float64, with its backward pass written out. Maps are [channel, y, x].

    A gradient takes one path or another by which element wins a pool, and by the sign of a ReLU's input. `lean` is
    added to each such input, and favours a pool's later elements, so it decides the calls that are closer than it.
    """

    def __init__(self, cnn, lean=0):
        self.lean = lean
        self.convs = [(np.float64(c.kernel[...]), np.float64(c.bias[...])) for c in (cnn.conv1, cnn.conv2)]
        self.denses = [(np.float64(d.kernel[...]), np.float64(d.bias[...])) for d in (cnn.dense1, cnn.dense2)]

    def forward(self, maps, masks=(None, None, None)):
        """`masks` are dropout's, true where an element is kept."""
        self.tape = []
        for (kernel, bias), mask in zip(self.convs, masks, strict=False):
            patches = sliding_window_view(maps, kernel.shape[:2], axis=(1, 2))
            before = np.tensordot(kernel, patches, ([2, 0, 1], [0, 3, 4])) + bias[:, None, None]
            side = before.shape[1] // 2
            after = np.maximum(before, 0)[:, : 2 * side, : 2 * side] * (1 if mask is None else 2 * mask)
            cells = after.reshape(-1, side, 2, side, 2).swapaxes(2, 3).reshape(-1, side, side, 4)
            first_equal = (cells[..., None] == cells[..., None, :]).argmax(-1)  # An exact tie goes to the first.
            self.tape.append((maps.shape, before, (cells + self.lean * first_equal).argmax(-1)))
            maps = cells.max(-1)
        self.pooled_shape = maps.transpose(1, 2, 0).shape
        self.hidden = maps.transpose(1, 2, 0).ravel() @ self.denses[0][0] + self.denses[0][1]
        return (np.maximum(self.hidden, 0) * (1 if masks[2] is None else 2 * masks[2])) @ self.denses[1][
            0
        ] + self.denses[1][1]

    def backward(self, logit, guided):
        def relu(gradient, before):
            return gradient * (before + self.lean > 0) * (gradient > 0 if guided else 1)

        gradient = self.denses[0][0] @ relu(self.denses[1][0][:, logit], self.hidden)
        gradient = gradient.reshape(self.pooled_shape).transpose(2, 0, 1)
        for (kernel, _), (shape, before, winner) in zip(self.convs[::-1], self.tape[::-1], strict=True):
            spread = np.zeros(before.shape)
            c, y, x = np.indices(winner.shape)
            spread[c, 2 * y + winner // 2, 2 * x + winner % 2] = gradient
            spread, gradient = relu(spread, before), np.zeros(shape)
            for i, j in np.ndindex(kernel.shape[:2]):
                gradient[:, i : i + spread.shape[1], j : j + spread.shape[2]] += np.tensordot(kernel[i, j], spread, 1)
        return gradient


def direct_logits(cnn, maps):
    """One CNN alone, without dropout, for JAX to differentiate. A pool takes the first of equal elements."""
    for conv in (cnn.conv1, cnn.conv2):
        maps = jax.nn.relu(direct.convolve(maps, conv.kernel[...]) + conv.bias[...][:, None])
        even = len(maps) // 2 * 2
        corners = jnp.stack([maps[y:even:2, x:even:2] for y in (0, 1) for x in (0, 1)])
        maps = jnp.take_along_axis(corners, corners.argmax(0)[None], axis=0)[0]
    hidden = cnn.dense1.kernel[...].T @ maps.reshape(-1, maps.shape[-1]) + cnn.dense1.bias[...][:, None]
    return cnn.dense2.kernel[...].T @ jax.nn.relu(hidden) + cnn.dense2.bias[...][:, None]


def delta(cnns, attention, labels, classes, guided=True, lean=0):
    """The paper's Delta, head by head. `attention` is [window, layer, head, query, key]."""
    total = np.zeros((classes, attention.shape[1], *attention.shape[-2:]))
    for cnn in cnns:
        network = Network(cnn, lean)
        for heads, label in zip(attention, labels, strict=True):
            if cnn.variant.pooling == "max":
                network.forward(heads.max(1))
                to_heads = np.arange(heads.shape[1])[:, None, None] == heads.argmax(1)[:, None]
            else:
                network.forward(heads.mean(1))
                to_heads = np.full(heads.shape, 1 / heads.shape[1])
            b = [network.backward(logit, guided)[:, None] * to_heads for logit in range(classes)]
            c = b[label] - np.mean([b[other] for other in range(classes) if other != label], axis=0)
            d = np.maximum(c, 0) / c.max() if c.max() > 0 else 0 * c
            total[label] += (d * heads).max(1) / len(cnns) / list(labels).count(label)
    return total


def assert_delta(found, tolerance, *arguments, **options):
    """Compares with `delta`. A cell that depends on a call within float32's rounding may be what either side gives."""
    expected, *leaning = (delta(*arguments, **options, lean=lean) for lean in (0, 1e-7, -1e-7))
    allowed = tolerance * expected.max()
    undecided = sum(abs(one - expected) for one in leaning)
    assert (undecided > allowed).mean() < 0.02
    np.testing.assert_array_less(abs(found - expected), allowed + undecided)


def random_attention(windows, layers, heads, seed=0):
    """Causal maps whose values, and whose means over 2^n heads, float16 holds exactly."""
    scores = 3 * np.random.default_rng(seed).normal(size=(windows, layers, heads, 64, 64))
    return np.round(softmax(np.where(np.tri(64), scores, -np.inf), axis=-1) * 256) / 256


def pooled_cells(attention):
    rows, columns = np.tril_indices(64)
    return np.stack([attention.max(2), attention.mean(2)], axis=1)[..., rows, columns].astype(np.float16)
