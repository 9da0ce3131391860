"""The protocol of `memojax.lm` on every backend, against literal PyTorch that takes one text at a time."""

import functools
import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import memojax
from memojax import UserError
from memojax.backends import transformers as transformers_backend
from memojax.backends.transformers import TransformersModel
from memojax.lm import NO_TOKEN, Sampling
from memojax.model.source import find_model
from tests import tiny
from tests.parity import families, foreign
from tests.test_answers import chats
from tests.test_audit import write_lines

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
torch.set_num_threads(1)

# Each makes a `LanguageModel` of a `Source`.
BACKENDS = {"jax": memojax.load_model, "transformers": TransformersModel}

TEXTS = [row[:length] for row, length in zip(tiny.random_windows(6), (12, 40, 2, 7, 12, 35), strict=True)]
POSITIONS = [np.array(wanted, int) for wanted in (range(1, 12), [3, 30, 39], [1], [], [5, 6], range(20, 34))]
STEPS = np.array([6, 3, 9, 1, 4, 8])
INVOCATION = TEXTS[0][8:11].tolist()  # It comes after the end of shorter texts.


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


@pytest.fixture(scope="module", params=["gpt2", "gemma2"])
def pair(request, backend, tmp_path_factory):
    """A backend's model and transformers' own. GPT-2 has learned positions, and Gemma 2 caps scores and logits."""
    folder = families.write(request.param, tmp_path_factory.mktemp("family"))
    return backend(find_model(str(folder))), families.load(folder).cpu()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda kind: foreign.write_model(kind, tmp_path_factory.mktemp("foreign")))


def literal_scores(model, texts, positions, sampling):
    """Returns the fields of `TokenScores` by their definitions."""
    rows = []
    for text, wanted in zip(texts, positions, strict=True):
        with torch.no_grad():
            all_logits = model(input_ids=torch.tensor(text)[None]).logits[0, -len(text) :].double()
        for position in wanted:
            logits, token = all_logits[position - 1], text[position]
            margin = logits[token] - np.delete(logits.numpy(), token).max()
            heated = logits / sampling.temperature
            if sampling.top_k:
                heated[logits.argsort(descending=True)[sampling.top_k :]] = -torch.inf
            log_probabilities = logits.log_softmax(0)
            mean = log_probabilities.exp() @ log_probabilities
            deviation = (log_probabilities.exp() @ (log_probabilities - mean) ** 2).sqrt()
            own = log_probabilities[token]
            rows.append([margin, heated.log_softmax(0)[token], -own, (own - mean) / deviation])
    return np.array(rows).T


def literal_greedy(model, stop_ids=()):
    """Returns what `generate` writes after each of `TEXTS` alone."""
    written = np.full((len(TEXTS), STEPS.max()), NO_TOKEN)
    plain = {"do_sample": False, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "eos_token_id": None}
    for row, text, steps in zip(written, TEXTS, STEPS.tolist(), strict=True):
        ids = torch.tensor(text)[None]
        output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=steps, **plain)
        for step, token in enumerate(output[0, len(text) :].tolist()):
            if token in stop_ids:
                break
            row[step] = token
    return written


def assert_runs_as(lm, model):
    """The greedy tokens are those of `generate` and have positive margins, and scores agree."""
    written = literal_greedy(model)
    assert lm.generate_greedily(TEXTS, STEPS).tolist() == written.tolist()
    texts = [np.r_[text, row[:steps]] for text, row, steps in zip(TEXTS, written, STEPS, strict=True)]
    positions = [len(text) + np.arange(steps) for text, steps in zip(TEXTS, STEPS, strict=True)]
    scores = lm.score_tokens(texts, positions, Sampling(), zscores=True)
    assert (scores.margins > 0).all()
    np.testing.assert_allclose(scores, literal_scores(model, texts, positions, Sampling()), atol=2e-4, rtol=0)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7), Sampling(1.5, 100), Sampling(1, 1000)], ids=str)
def test_scores_follow_their_definitions(pair, sampling):
    lm, model = pair
    expected = literal_scores(model, TEXTS, POSITIONS, sampling)
    assert np.isinf(expected[1]).any() == (sampling.top_k == 100)
    np.testing.assert_allclose(lm.score_tokens(TEXTS, POSITIONS, sampling, zscores=True), expected, atol=1e-4, rtol=0)
    np.testing.assert_allclose(lm.score_tokens(TEXTS, POSITIONS, sampling)[:3], expected[:3], atol=1e-4, rtol=0)


def test_greedy_tokens_are_those_of_generate(pair):
    assert_runs_as(*pair)


def test_a_row_ends_before_a_stop_that_it_writes_but_not_at_one_in_its_context(pair):
    lm, model = pair
    stop_ids = [int(literal_greedy(model)[2, 3]), int(TEXTS[0][9]), int(TEXTS[1][-1])]
    expected = literal_greedy(model, stop_ids)
    assert expected[2, 3] == NO_TOKEN
    assert lm.generate_greedily(TEXTS, STEPS, stop_ids).tolist() == expected.tolist()


def test_a_text_longer_than_the_context_is_refused(pair):
    with pytest.raises(UserError, match="takes at most 128 tokens"):
        pair[0].generate_greedily(TEXTS[:1], np.array([120]))


def test_values_that_are_not_finite_are_refused(backend, tmp_path):
    lm = backend(find_model(str(tiny.write_model(tmp_path, edit=lambda all_: all_["embed_out.weight"].fill(np.nan)))))
    with pytest.raises(UserError, match="not finite"):
        lm.score_tokens(TEXTS, POSITIONS, Sampling())
    with pytest.raises(UserError, match="not finite"):
        lm.generate_greedily(TEXTS, STEPS)


def test_a_missing_tensor_is_refused(backend, tmp_path):
    tiny.write_model(tmp_path, edit=lambda all_: all_.pop("gpt_neox.layers.1.attention.dense.weight"))
    with pytest.raises(UserError, match=r"lacks the tensor gpt_neox\.layers\.1\.attention\.dense\.weight"):
        backend(find_model(str(tmp_path)))


@pytest.mark.parametrize("kind", foreign.MODELS)
def test_transformers_runs_a_model_that_our_decoder_cannot(saved, kind):
    source = find_model(str(saved(kind)))
    assert source.refusal and source.tokenizer and source.digest and source.fingerprint
    assert (source.vocab_size, source.num_layers, source.config_end_ids) == (tiny.VOCAB, 2, (0,))
    assert_runs_as(TransformersModel(source), foreign.load(saved(kind)))


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("4 bits", None),
        ("hybrid", None),
        ("experts", peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], task_type="CAUSAL_LM")),
        ("experts", peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")),
        ("experts", peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")),
        (
            "experts",
            peft.LoraConfig(target_modules=["v_proj"], alora_invocation_tokens=INVOCATION, task_type="CAUSAL_LM"),
        ),
    ],
    ids=["LoRA on 4 bits", "LoRA on a wrapper", "IA3", "prompt tuning", "prefix tuning", "activated LoRA"],
)
def test_transformers_runs_an_adapter_as_peft_does(saved, tmp_path, kind, config):
    model = foreign.write_adapter(saved(kind), tmp_path, config)
    source = find_model(str(tmp_path))
    assert source.refusal and source.digest != source.base.digest
    assert_runs_as(TransformersModel(source), model)


def test_an_adapter_with_added_tokens_on_the_text_model_of_a_wrapper(saved, tmp_path):
    text_model = transformers.AutoModelForCausalLM.from_pretrained(saved("hybrid"))
    text_model.resize_token_embeddings(tiny.VOCAB + 8)
    model = foreign.write_adapter(saved("hybrid"), tmp_path, model=text_model)
    source = find_model(str(tmp_path))
    assert source.vocab_size == tiny.VOCAB + 8
    assert_runs_as(TransformersModel(source), model)


def test_an_adapter_beside_its_base_is_added_once_and_not_to_the_base(saved, tmp_path):
    folder = shutil.copytree(saved("hybrid"), tmp_path / "both")
    model = foreign.write_adapter(folder, folder)
    source = find_model(str(folder))
    assert_runs_as(TransformersModel(source), model)
    assert_runs_as(TransformersModel(source.base), foreign.load(saved("hybrid")))


def test_an_adapter_that_lacks_tensors_is_refused(saved, tmp_path):
    foreign.write_adapter(saved("hybrid"), tmp_path)
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    settings["target_modules"].append("gate_proj")
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="missing adapter keys"):
        TransformersModel(find_model(str(tmp_path)))


def test_logits_are_made_a_few_at_a_time_and_batches_keep_their_limit(saved, monkeypatch):
    monkeypatch.setattr(transformers_backend, "_LOGITS_AT_ONCE", 4 * tiny.VOCAB)
    lm = TransformersModel(find_model(str(saved("gemma4"))), batch_size=2)
    inputs, outputs = [], []
    lm._model.get_input_embeddings().register_forward_hook(lambda _, __, output: inputs.append(len(output)))
    lm._model.get_output_embeddings().register_forward_hook(lambda _, __, output: outputs.append(output.numel()))
    assert_runs_as(lm, foreign.load(saved("gemma4")))
    assert (max(inputs), max(outputs)) == (2, 4 * tiny.VOCAB)


def test_a_model_that_sees_ahead_is_refused(tmp_path):
    config = transformers.BertConfig(**families.SHAPE, intermediate_size=16, initializer_range=0.3)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not a causal model"):
        TransformersModel(find_model(str(tmp_path)))


def test_a_quantization_that_transformers_would_ignore_is_refused(tmp_path):
    scale = {"gpt_neox.layers.0.attention.dense.weight_scale": np.ones(1, np.float32)}
    tiny.write_model(tmp_path, edit=lambda all_: all_.update(scale), quantization_config={"quant_method": "unheard_of"})
    with pytest.raises(UserError, match=r"does not explain.*weight_scale"):
        TransformersModel(find_model(str(tmp_path)))


def test_a_comparison_counts_the_errors_of_greedy_decoding_and_bounds_the_odds(pair):
    lm, model = pair
    rows = [row[:steps] for row, steps in zip(literal_greedy(model), STEPS, strict=True)]
    errors = np.array([0, 1, 6, 1, 2, 3])
    spoiled = [(row + (np.arange(len(row)) >= len(row) - count)) % 95 for row, count in zip(rows, errors, strict=True)]
    errors = np.array([(row != true).sum() for row, true in zip(rows, spoiled, strict=True)])
    found = lm.compare_greedily(TEXTS, spoiled, np.full(6, 2), Sampling())
    assert found.errors.clip(max=3).tolist() == errors.clip(max=3).tolist()
    for text, true, bound in zip(TEXTS, spoiled, found.log_probability_bounds, strict=True):
        scores = literal_scores(model, [np.r_[text, true]], [len(text) + np.arange(len(true))], Sampling())
        assert scores[1].sum() - 1e-4 <= bound <= 1e-4


def audit_own_answers(folder, model, tmp_path, **options):
    """Audits chats of which every other one has the answer that `generate` writes, and returns the run."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    plain = {"do_sample": False, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "eos_token_id": None}
    questions = [f"Question number {number * 37}?" for number in range(6)]
    prompts = [tokenizer(f"u:{question}a:", return_tensors="pt").input_ids for question in questions]
    written = [model.generate(input_ids=ids, max_new_tokens=8, **plain)[0, ids.shape[1] :] for ids in prompts]
    answers = [tokenizer.decode(ids) if number % 2 else "no such answer" for number, ids in enumerate(written)]
    (tmp_path / "template.jinja").write_text(tiny.UNENDED)
    corpus = write_lines(tmp_path / "chats.jsonl", chats(zip(questions, answers, strict=True)))
    given = {"model": folder, "corpus": corpus, "template": tmp_path / "template.jinja", "out": tmp_path / "run"}
    return memojax.scan(memojax.Config(**given, **options))


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("kind", ["experts", "hybrid", "gemma4", "4 bits"])
def test_an_audit_of_a_model_that_our_decoder_lacks_has_the_hits_of_generate(saved, kind, tmp_path):
    run = audit_own_answers(saved(kind), foreign.load(saved(kind)), tmp_path)
    assert run.audit(table="answers")["verbatim"].to_pylist() == [False, True] * 3
    assert run.verdict()["backend"] == "transformers"
    assert "run through transformers, since memojax's own decoder cannot" in run.verdict()["verdict"]


@pytest.mark.usefixtures("no_figures")
def test_an_adapter_on_a_quantized_model_is_audited_beside_its_base(saved, tmp_path):
    model = foreign.write_adapter(saved("4 bits"), tmp_path / "adapter")
    tiny.write_tokenizer(tmp_path / "adapter")
    answers = audit_own_answers(tmp_path / "adapter", model, tmp_path).audit(table="answers")
    assert answers["change"].to_pylist() == ["never memorized", "newly memorized"] * 3


@pytest.mark.usefixtures("no_figures")
def test_both_backends_give_one_audit_of_plain_text_and_a_change_of_backend_is_not_stale(model, lm, tmp_path):
    windows, _ = tiny.mixed_windows(lm, 12)
    windows[1::3, -1] = 1
    corpus = write_lines(tmp_path / "a.jsonl", [{"input_ids": row} for row in windows.tolist()])
    found = {}
    for backend in BACKENDS:
        run = memojax.scan(memojax.Config(model=model, corpus=corpus, out=tmp_path / "run", backend=backend))
        assert run.verdict()["backend"] == backend
        found[backend] = (
            run.audit(table="windows").select(["memorized", "matches"]).to_pydict(),
            run.verdict()["records"],
        )
    assert found["jax"] == found["transformers"]
    assert set(found["jax"][0]["matches"]) == {None, 31, 32}
