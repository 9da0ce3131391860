"""Small random models that our decoder cannot run, each saved with the byte-level tokenizer of `tests.tiny`."""

import peft
import torch
import transformers

from tests import tiny
from tests.parity.families import SHAPE, VISION

TEXT = SHAPE | {"max_position_embeddings": 512, "intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRID = TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
HYBRID_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
GEMMA = TEXT | {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 9,
    "global_head_dim": 16,
    "pad_token_id": 0,
    "vocab_size_per_layer_input": tiny.VOCAB,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": False,
}
GEMMA_VISION = VISION | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 16}
# For each: the `model_type` and the rest of its config.
MODELS = {
    "experts": ("qwen3_moe", EXPERTS),
    "hybrid": ("qwen3_5", {"text_config": HYBRID, "vision_config": HYBRID_VISION}),
    "gemma4": ("gemma4", {"text_config": GEMMA, "vision_config": GEMMA_VISION, "tie_word_embeddings": False}),
    "recurrent": ("mamba", {"vocab_size": tiny.VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "4 bits": ("llama", TEXT | {"hidden_size": 64}),
}


def load(folder, **options):
    """Returns transformers' model of the class that was saved."""
    saved_class = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return saved_class.from_pretrained(folder, **options).eval()


def write_model(kind, folder):
    """Saves one of `MODELS`. Like a published model, it has settings for sampling, which an audit must ignore."""
    model_type, settings = MODELS[kind]
    is_wrapper = "vision_config" in settings
    auto_class = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    # As with `tiny.only_letters`, what the model writes then survives being text.
    head = model.get_output_embeddings().weight.data
    head[95:] *= 0.1
    head[0] *= 0.1
    model.generation_config.update(do_sample=True, temperature=2.0, repetition_penalty=3.0, no_repeat_ngram_size=1)
    model.save_pretrained(folder)
    if kind == "4 bits":
        model = load(folder, quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True), device_map="cpu")
        (folder / "model.safetensors").unlink()  # The model may still read from the old file.
        model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return folder


def write_adapter(base, folder, config=None, model=None):
    """Saves a random adapter, by default a LoRA, of the model in `base`, and returns peft's model with it."""
    config = config or peft.LoraConfig(r=4, target_modules=["up_proj", "down_proj"], task_type="CAUSAL_LM")
    torch.manual_seed(1)
    model = peft.get_peft_model(model or load(base), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model
