"""Every family and rotary scaling against transformers, with a CPU's kernels and, split over devices, a GPU's."""

import functools

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import memojax
from benchmarks.peers import baselines
from benchmarks.workloads import sources
from memojax.backends.jax.passes import Shared
from memojax.heads import measures
from memojax.model.block import Knockout
from tests.conftest import finish, launch
from tests.parity import families
from tests.parity.families import FAMILIES
from tests.parity.split import CONTEXTS, HEADS, SHORT, STEPS
from tests.parity.test_decoder import TOKENS, theirs

OUTPUTS = ("attention.dense", "attn.c_proj", "self_attn.o_proj", "attention.out_proj")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: families.write(family, tmp_path_factory.mktemp("family")))


@pytest.fixture(scope="module", params=FAMILIES)
def pair(request, saved):
    folder = saved(request.param)
    return memojax.load_model(folder, "float32", batch_size=4), families.load(folder)


def body(model):
    return getattr(model.base_model, "language_model", model.base_model)


def test_a_small_random_model(pair):
    lm, model = pair
    logits, attention = theirs(families.forget(model), TOKENS)
    np.testing.assert_allclose(lm.logits(TOKENS), logits, atol=2e-5, rtol=0)
    np.testing.assert_allclose(lm.attention(TOKENS), attention, atol=1e-5, rtol=0)
    from_scores = torch.tensor(np.where(attention > 0, lm.scores(TOKENS), -np.inf)).softmax(-1)
    np.testing.assert_allclose(from_scores, attention, atol=1e-5, rtol=0)
    suffixes = baselines.generate(families.forget(model), TOKENS, 3)
    assert (lm.greedy(TOKENS[:, :32]) == suffixes).all()
    assert lm.memorized(np.vstack([np.hstack([TOKENS[:, :32], suffixes]), TOKENS])).tolist() == [1, 1, 1, 0, 0, 0]


def decoded(model):
    """Returns what `generate` writes after each of the ragged contexts, and the margin and loss of each token."""
    rows = []
    for context, steps in zip(CONTEXTS, STEPS, strict=True):
        tokens, logits = families.generate(model, context, steps)
        best = np.sort(logits[:, 1:], axis=1)
        rows.append((tokens, best[:, -1] - best[:, -2], -log_softmax(logits, 1)[np.arange(steps), tokens]))
    return rows


@pytest.mark.parametrize("family", ["gemma2", "phi3 with longrope", "llama with dynamic"])
def test_padded_rows_are_decoded_and_scored_as_generate_does_each_alone(saved, family):
    lm = memojax.load_model(saved(family), "float32", batch_size=4)
    model = baselines.causal_model(saved(family), "eager")
    expected = decoded(model)
    written = lm.generate(CONTEXTS, STEPS, suppress_tokens=(0,)).tokens
    scores = lm.score(CONTEXTS, [tokens for tokens, _, _ in expected], suppress_tokens=(0,), losses=True)
    for row, (tokens, margins, losses) in enumerate(expected):
        assert written[row].tolist() == [*tokens, *[-1] * (max(STEPS) - len(tokens))]
        np.testing.assert_allclose(scores.margins[row, : len(tokens)], margins, atol=4e-5, rtol=0)
        np.testing.assert_allclose(scores.losses[row, : len(tokens)], losses, atol=4e-5, rtol=0)


def test_the_first_try_sees_capped_logits(saved):
    lm, candidate_ids = memojax.load_model(saved("gemma2"), "float32", batch_size=4), np.arange(100, 140)
    logits = theirs(baselines.causal_model(saved("gemma2"), "eager"), TOKENS)[0][:, 31:-1]
    own = np.take_along_axis(logits, TOKENS[:, 32:, None], 2)[..., 0]
    margins = lm.score_at(lm.scoring(64, 32), TOKENS, np.arange(32, 64), Shared(candidate_ids)).scores.margins
    np.testing.assert_allclose(margins, own - logits[..., candidate_ids].max(2), atol=2e-5, rtol=0)


def test_split_over_devices_and_stacked_in_a_loop(saved, tmp_path):
    names = list(FAMILIES)[list(FAMILIES).index("qwen3 with yarn") :]
    finish(launch(["-m", "tests.parity.split", tmp_path, *map(saved, names)], device_count=2), timeout=600)
    for name in names:
        ours, model = np.load(tmp_path / f"{saved(name).name}.npz"), families.load(saved(name))
        logits, attention = theirs(model, TOKENS)
        close = functools.partial(np.testing.assert_allclose, rtol=0, err_msg=name)
        close(ours["logits"], logits, atol=2e-5)
        close(ours["attention"], attention, atol=1e-5)
        close(ours["knocked_out"], hooked(model, zero), atol=2e-5)
        for row, (tokens, _, _) in zip(ours["written"], decoded(model), strict=True):
            assert row[: len(tokens)].tolist() == tokens.tolist(), name


@pytest.mark.parametrize("family", ["qwen3 with yarn", "gemma2", "olmo2"])
def test_the_copying_score_follows_a_token_through_the_norms_wherever_they_stand(saved, family):
    """Each norm is linear but for its divisor, so its gain is what it makes of a vector of ones."""
    model = baselines.causal_model(saved(family), "eager").cpu().double()
    block, ones = model.model.layers[1], torch.ones(32, dtype=torch.float64)
    size = block.self_attn.head_dim
    with torch.no_grad():
        before = 1 if family == "olmo2" else block.input_layernorm(ones)
        after = 1 if family.startswith("qwen3") else block.post_attention_layernorm(ones)
        # Head 2 has the second group's values.
        values = (model.model.embed_tokens.weight * before) @ block.self_attn.v_proj.weight[size:].T
        written = values @ block.self_attn.o_proj.weight[:, 2 * size : 3 * size].T * after
        logits = model.lm_head(written * model.model.norm(ones))
        eigenvalues = torch.linalg.eigvals(logits - logits.mean(1, keepdim=True))
    ours = measures.copying(memojax.load_model(saved(family)).decoder)[1, 2]
    assert ours == pytest.approx(float(eigenvalues.real.sum() / eigenvalues.abs().sum()), abs=1e-4)


def zero(layer, heads):
    heads[:, :, HEADS[layer]] = 0


def hooked(model, hook):
    """The losses, with `hook(layer, heads)` editing [batch, position, head, size] before each output projection."""
    families.forget(model)
    modules = [module for name, module in body(model).named_modules() if name.endswith(OUTPUTS)]
    handles = [
        module.register_forward_pre_hook(lambda _, args, layer=layer: hook(layer, args[0].unflatten(-1, (4, -1))))
        for layer, module in enumerate(modules)
    ]
    logits = torch.tensor(theirs(model, SHORT)[0])[:, :-1].mT
    for handle in handles:
        handle.remove()
    return torch.nn.functional.cross_entropy(logits, torch.tensor(SHORT[:, 1:]), reduction="none").numpy()


def test_knocking_out_heads_matches_a_hook(pair):
    lm, model = pair
    expected = hooked(model, zero)
    np.testing.assert_allclose(lm.losses(SHORT, knock_out=HEADS)[0], expected, atol=2e-5)
    assert np.abs(expected - lm.losses(SHORT)[0]).max() > 0.1


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "gemma2", "olmo2"])
def test_knocking_out_an_mlp_matches_a_hook(saved, family):
    lm, model = memojax.load_model(saved(family), batch_size=4), baselines.causal_model(saved(family), "eager")
    intact, heads = lm.losses(SHORT)[0], np.zeros((1, *HEADS.shape), bool)
    for layer, mlp in enumerate(module for name, module in body(model).named_modules() if name.endswith(".mlp")):
        with mlp.register_forward_hook(lambda _, __, output: 0 * output):
            expected = hooked(model, lambda *_: None)
        knockout = Knockout(heads, np.array(False), np.array(layer, np.int32))
        ours = lm.score(SHORT[:, :1], SHORT[:, 1:], losses=True, knockout=knockout).losses[:, 0]
        np.testing.assert_allclose(ours, expected, atol=2e-5)
        assert np.abs(expected - intact).max() > 0.01


def test_keeping_the_bias_gives_what_the_head_says_of_an_empty_stream(pair):
    lm, model = pair
    blocks = next(module for module in body(model).modules() if isinstance(module, torch.nn.ModuleList))
    blanks = {}
    handles = [block.register_forward_pre_hook(lambda _, args: (0 * args[0], *args[1:])) for block in blocks]
    hooked(model, lambda layer, heads: blanks.update({layer: heads.clone()}))
    for handle in handles:
        handle.remove()

    def blank(layer, heads):
        heads[:, :, HEADS[layer]] = blanks[layer][:, :, HEADS[layer]]

    np.testing.assert_allclose(lm.losses(SHORT, knock_out=HEADS, keep_bias=True)[0], hooked(model, blank), atol=2e-5)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        # GPT-2's logits reach 330, where PyTorch's own float32 is 2.2e-3 from its float64, and ours is 2.0e-3 from it.
        ("openai-community/gpt2", 5e-3),
        ("HuggingFaceTB/SmolLM2-135M", 2e-3),
        ("EleutherAI/gpt-neo-125m", 2e-3),
    ],
)
def test_a_real_model(name, tolerance):
    lm, model = memojax.load_model(name, "float32", batch_size=4), baselines.causal_model(name, "eager")
    tokens = sources.natural_windows(lm.tokenizer, 4)
    logits, attention = theirs(model, tokens)
    print(name, np.abs(lm.logits(tokens) - logits).max(), np.abs(lm.attention(tokens) - attention).max())
    np.testing.assert_allclose(lm.logits(tokens), logits, atol=tolerance, rtol=0)
    np.testing.assert_allclose(lm.attention(tokens), attention, atol=1e-4, rtol=0)
    assert (lm.greedy(tokens[:, :32]) == baselines.generate(model, tokens, 4)).all()
