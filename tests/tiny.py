"""A small random GPT-NeoX with a byte-level tokenizer, and tables of windows for it. No download, no PyTorch."""

import json
import shutil

import numpy as np
import pyarrow as pa
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from memojax.data.table import token_lists

VOCAB = 272  # The tokenizer has 257 ids: like Pythia's, fewer than the embedding.
CONFIG = {
    "model_type": "gpt_neox",
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "rotary_pct": 0.5,
    "rotary_emb_base": 500,
    "eos_token_id": 0,
    "bos_token_id": 0,
    "tie_word_embeddings": False,
}


def random_tensors(config, seed=0):
    rng = np.random.default_rng(seed)
    width, hidden, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    tensors = {
        "gpt_neox.embed_in.weight": rng.normal(size=(vocab, width)),
        "embed_out.weight": rng.normal(size=(vocab, width)) / 6,
    }
    norms = ["gpt_neox.final_layer_norm"]
    for layer in range(config["num_hidden_layers"]):
        block = f"gpt_neox.layers.{layer}"
        norms += [f"{block}.input_layernorm", f"{block}.post_attention_layernorm"]
        for name, shape in {
            "attention.query_key_value": (3 * width, width),
            "attention.dense": (width, width),
            "mlp.dense_h_to_4h": (hidden, width),
            "mlp.dense_4h_to_h": (width, hidden),
        }.items():
            tensors[f"{block}.{name}.weight"] = 1.5 * rng.normal(size=shape) / np.sqrt(shape[1])
            if config.get("attention_bias", True) or name.startswith("mlp"):
                tensors[f"{block}.{name}.bias"] = 0.1 * rng.normal(size=shape[0])
    for norm in norms:
        tensors[f"{norm}.weight"], tensors[f"{norm}.bias"] = (
            1 + 0.1 * rng.normal(size=width),
            0.1 * rng.normal(size=width),
        )
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def write_model(folder, seed=0, edit=None, **changes):
    """`edit` may change the tensors in place. A config key set to None is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {key: value for key, value in (CONFIG | changes).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = random_tensors(config, seed)
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder, reverse=False):
    alphabet = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
UNENDED = TEMPLATE.replace(";", "")


def with_template(model, folder, template=TEMPLATE):
    (shutil.copytree(model, folder) / "chat_template.jinja").write_text(template)
    return folder


def only_letters(tensors):
    """An edit after which the model writes only printable ASCII, so that its windows survive being text."""
    tensors["embed_out.weight"][95:] = tensors["embed_out.weight"][0] = 0


def to_float16(tensors):
    """An edit that stores the model as Pythia is stored. Mixed precision narrows nothing in a float32 checkpoint."""
    tensors.update({name: tensor.astype(np.float16) for name, tensor in tensors.items()})


def random_windows(count, seed=0):
    return np.random.default_rng(seed).integers(1, 95, (count, 64))


def mixed_windows(lm, count, seed=0):
    """Windows of which every third is not memorized, and the rest are the model's own continuations."""
    windows = random_windows(count, seed)
    memorized = np.arange(count) % 3 > 0
    windows[memorized, 32:] = lm.greedy(windows[memorized, :32])
    return windows, memorized


def study_table(lm, count=240):
    """A third each of Non-Memo, Guess and Recall. Guess is declared through `is_repeating`."""
    windows, _ = mixed_windows(lm, count)
    rows = np.arange(count)
    return pa.table(
        {
            "sequence_id": 1000 + rows,
            "tokens": token_lists(windows),
            "is_repeating": rows % 3 == 1,
            "sequence_duplicates": 1 + rows // 3 % 10,
            "note": [f"row {row}" for row in rows],
        }
    )
