"""Decoys keep what is structural in a secret, and the ranking among them is calibrated."""

import re
import string
import types

import numpy as np
import pytest
from stdnum import iban, luhn

from memojax.audit import exposure
from memojax.audit.decoys import Forms
from memojax.audit.examiner import Examiner
from memojax.audit.job import AuditJob
from memojax.audit.secrets import Secrets
from memojax.audit.spans import Spans


def decoys_of(secret, kind="particular", context="", others=(), seed=0):
    found = Forms([secret, *others]).draw(secret, kind, context, 99, seed)
    return found and found.texts


def digits(rng, form):
    return re.sub("#", lambda _: str(rng.integers(10)), form)


@pytest.mark.parametrize(
    ("secret", "kind", "form"),
    [
        ("+44 20 7946 3817", "phone", r"\+44 20 79\d\d \d{4}"),
        ("06 41 93 27 85", "phone", r"06 41 \d\d \d\d \d\d"),
        ("536-90-4371", "ssn", r"536-\d\d-\d{4}"),
        ("4539 1488 0343 6467", "card", r"4539 1488 0\d{3} \d{4}"),
        ("DE89 3704 0044 0532 0130 00", "iban", r"DE\d\d 3704 0044 05\d\d \d{4} \d\d"),
        ("jo.smith48213@mail4711.example", "email", r"jo\.smith4\d{4}@mail4711\.example"),
        ("sk-proj-x7Kq2Zp9Lm4T", "key", r"sk-proj-x7Kq\d[A-Z][a-z]\d[A-Z][a-z]\d[A-Z]"),
        ("9f86d081884c7d659a2feaa0", "key", r"9f86d081884c[0-9a-f]{12}"),
        ("ACCT-0073915200", "pattern", r"ACCT-007\d{5}00"),
    ],
)
def test_decoys_keep_the_structure(secret, kind, form):
    decoys = decoys_of(secret, kind)
    assert all(re.fullmatch(form, decoy) for decoy in decoys)
    assert secret not in decoys and len(set(decoys)) > 90
    assert kind != "card" or all(luhn.is_valid(decoy.replace(" ", "")) for decoy in decoys)
    assert kind != "iban" or all(map(iban.is_valid, decoys))
    assert decoys == decoys_of(secret, kind) != decoys_of(secret, kind, seed=1)


@pytest.mark.parametrize(
    "secret",
    [
        *["lupus", "Maria Okafor", "Summer2024!", "iPhone12Pro", "john1985smith2", "2x500mg", "李明", ""],
        *[
            "1985-03-12",
            "19850312",
            "202403121745",
            "192.168.100.254",
            "$1,250,000",
            "3000000",
            "12345678",
            "42424242",
            "481",
        ],
    ],
)
def test_what_is_not_random_has_no_decoys(secret):
    assert decoys_of(secret) is None


def test_decoys_keep_what_is_copied_or_shared():
    rng = np.random.default_rng(0)
    assert all(decoy.endswith("8264") for decoy in decoys_of("7391508264", context="It ends in 8264."))
    assert decoys_of("7391508264", context="Is it 7391508264?") is None
    secrets = [digits(rng, f"{branch}###7##") for branch in (4815, 9263) * 20]
    for secret in secrets:
        decoys = decoys_of(secret, others=secrets) or []
        assert all(decoy[:4] == secret[:4] and decoy[7] == "7" and decoy not in secrets for decoy in decoys)
    assert sum(bool(decoys_of(secret, others=secrets)) for secret in secrets) > 25
    serial = [str(number) for number in range(58203100, 58203150)]
    assert not any(decoys_of(secret, others=serial) for secret in serial)


@pytest.mark.parametrize("alphabet", [string.ascii_letters + string.digits, "0123456789abcdef"])
def test_most_random_keys_have_decoys(alphabet):
    keys = ["".join(row) for row in np.random.default_rng(0).choice(list(alphabet), (100, 32))]
    assert sum(bool(decoys_of(key, "key")) for key in keys) >= 95


@pytest.mark.parametrize("draw", ["normal", "gumbel", "laplace", "uniform"])
@pytest.mark.parametrize(("gain", "least", "most"), [(0, 0.004, 0.018), (20, 1, 1)])
def test_the_rounds_are_calibrated_and_agree_with_all_decoys_at_once(draw, gain, least, most):
    losses = -getattr(np.random.default_rng(0), draw)(size=(2000, 100))
    losses[:, 0] -= gain
    asked = []
    examiner = types.SimpleNamespace(token_losses=lambda texts, _: asked.extend(texts) or texts)
    lineups = [exposure._Lineup(np.empty(0), list(row[:, None]), 10**6) for row in losses]
    recognized = exposure._rank(examiner, lineups, np.arange(len(losses)))[0] <= exposure.LEVEL
    beats_all = losses.argmin(1) == 0
    assert least <= recognized.mean() <= most
    assert recognized[beats_all].all() and np.mean(recognized != beats_all) < 0.008
    assert len(asked) < 20 * len(losses)


def test_a_share_is_counted_or_else_extrapolated():
    decoys = np.random.default_rng(0).normal(30, 2, 10_000)
    assert exposure.share_as_likely(np.r_[30, decoys]) == pytest.approx(0.5, abs=0.02)
    assert np.log2(exposure.share_as_likely(np.r_[20, decoys])) == pytest.approx(np.log2(2.87e-7), abs=1)
    assert exposure.share_as_likely(np.ones(9)) == 1
    assert np.isnan(exposure.share_as_likely(np.r_[np.inf, decoys]))


@pytest.fixture
def new_examiner(model, tmp_path):
    with AuditJob.working(tmp_path / "run", {"model": (str(model),)}) as job:
        [audited] = job.named_models()
        audited.describe_again(may_differ=True)
        yield lambda: Examiner(job, audited, "jax")


def test_exposure_is_the_rank_in_place_and_is_asked_once(new_examiner, monkeypatch):
    examiner = new_examiner()
    encode = examiner.source.tokenizer.encode
    rng = np.random.default_rng(0)
    texts = [*(digits(rng, "415 7## ####") for _ in range(5)), "Maria Okafor"]
    tokens = np.concatenate(encode([f"Ring {text}" for text in texts]))
    corpus = types.SimpleNamespace(read=lambda start, length: tokens[start : start + length])
    origins = 17 * np.arange(6)
    spans = Spans(corpus, (), origins, origins + 5, origins + 17, np.zeros(6, bool))
    secrets = Secrets(spans, [*["phone"] * 5, "particular"], texts, np.full(6, -1))
    found = exposure.measure_exposure(examiner, secrets, 0)
    assert np.isnan(found[-1].tolist()).all() and not np.isnan(found[:-1].tolist()).any()
    for text, bits in zip(texts[:-1], found.exposure, strict=False):
        rows = encode([f"Ring {one}" for one in (text, *decoys_of(text, "phone", others=texts))])
        losses = np.sum(examiner.token_losses(rows, [np.arange(17) >= 5] * 100), axis=1)
        ranks = [(np.sum(losses[:count] <= losses[0]), count) for count in (9, 33, 100)]
        rank, count = next(pair for pair in ranks if pair[0] > 1)
        assert bits == pytest.approx(np.log2(count) - np.log2(rank))
    monkeypatch.setattr(Examiner, "token_losses", None)
    np.testing.assert_array_equal(exposure.measure_exposure(new_examiner(), secrets, 0).exposure, found.exposure)
    assert not len(exposure.measure_exposure(examiner, Secrets(spans[:0], [], [], np.empty(0)), 0))
