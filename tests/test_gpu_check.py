"""The rules of `make gpu-check`, and the GPU benchmark's handling of failures. Neither needs the CUDA plugin here."""

import math

import pytest

from benchmarks.gpu.parts import Part, run
from benchmarks.gpu_check import adapter, hlo, rules, whole_study
from benchmarks.gpu_check.cards import A100
from benchmarks.gpu_check.compiled import Program
from benchmarks.workloads import adapters, models, projection
from memojax.backends.jax.sizing import size_study
from memojax.backends.jax.tuning import GPU
from memojax.backends.jax.weights import describe

TEXT = """
%body (p: f32[16,36,65,65]) -> f32[16,52,58,58] {
  %maps = f32[16,36,65,65]{3,2,1,0} parameter(0)
  %filter = f32[52,36,SIDE,SIDE]{3,2,1,0} parameter(1)
  ROOT %conv = (f32[16,52,58,58]{3,2,1,0}, u8[0]{0}) custom-call(%maps, %filter), window={size=SIDExSIDE}, \
dim_labels=bf01_oi01->bf01, custom_call_target="__cudnn$convForward", operand_precision={PRECISION,PRECISION}
}

ENTRY %main (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %loop = f32[8]{0} while(%p), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"5"}}
}
"""


def program(side=8, precision="high", name="training", size=10**9, planned=1.1):
    kernels = hlo.kernels(TEXT.replace("SIDE", str(side)).replace("PRECISION", precision))
    return Program(name, A100, kernels, 5, 5, size, int(planned * size), 0)


def test_a_kernel_is_counted_for_each_turn_of_its_loop():
    flops = 2 * 16 * 52 * 58 * 58 * 36 * 8 * 8
    traffic = 4 * (16 * 36 * 65 * 65 + 52 * 36 * 8 * 8 + 16 * 52 * 58 * 58)
    assert program().launches() == {"convForward": 1}
    assert program().least_seconds() == pytest.approx((5 * flops / 156e12, 5 * traffic / 2.039e12, 5 * flops / 156e12))


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"side": 58}, "run as forward convolutions"),
        ({"precision": "highest"}, "miss the tensor cores"),
        ({"precision": "highest", "name": "Delta"}, None),
        ({"size": 60 * 10**9}, "the card offers"),
        ({"planned": 0.99}, "`plan` expects"),
        ({"planned": 1.26}, "`plan` expects"),
    ],
)
def test_each_rule_finds_its_fault(change, fault):
    assert [fault in found for found in rules.faults(program(**change))] == [True] * bool(fault)


def test_a_fence_is_a_fault():
    (fault,) = rules.faults(program()._replace(kernels=[hlo.Kernel("conditional", 1, 0, [])]))
    assert "fence" in fault


def test_fused_attention_counts_as_two_products_of_which_a_causal_mask_skips_half():
    text = """
ENTRY %main (q: bf16[4,2048,32,128]) -> bf16[4,32,2048,128] {
  %q = bf16[4,2048,32,128]{3,2,1,0} parameter(0)
  %k = bf16[4,2048,8,128]{3,2,1,0} parameter(1)
  ROOT %a = (bf16[4,32,2048,128]{3,1,2,0}, u8[0]{0}) custom-call(%q, %k, %k), \
custom_call_target="__cudnn$fmhaScaleBiasSoftmax", backend_config={"mask_type": "CAUSAL"}
}
"""
    (kernel,) = hlo.kernels(text)
    assert kernel.products == [hlo.Product(2 * 4 * 32 * 2048 * 2048 * 128, hlo.HALF, "")]


@pytest.mark.parametrize(
    ("weight_bytes", "waste", "fault"), [(17e9, 0.25, None), (19e9, 0.25, "weights take 19.0"), (17e9, 0.35, "1.35")]
)
def test_an_adapters_audit_must_stay_small_and_near_its_bare_products(weight_bytes, waste, fault):
    architecture = models.architecture(models.CONFIGS[models.CHAT])
    matrices = sum(math.prod(weight.shape) for weight in describe(architecture) if weight.matrix and weight.layers)
    assert adapters.block_flops(architecture) == 2 * matrices

    def half(name, flops):
        kernel = hlo.Kernel("product", 1 + waste, 0, [hlo.Product(10 * flops, hlo.HALF, "")])
        return Program(name, A100, [kernel], 1, 10, 0, None, weight_bytes)

    halves = [half(adapter.READING, 2 * matrices), half(adapter.SCORES, 2 * 4096 * 151_936)]
    found = rules.adapted(halves[0], adapter.slowdown(architecture, halves))
    assert [fault in one for one in found] == [True] * bool(fault)


def test_only_an_exact_pass_may_attend_off_the_tensor_cores():
    kernels = [hlo.Kernel("product", 1, 0, [hlo.Product(1e9, hlo.FLOAT32, "jit(step)/attention/dot_general")])]
    assert not rules.faults(program(name="audit reading")._replace(kernels=kernels))
    assert rules.faults(program(name=adapter.READING)._replace(kernels=kernels))


def test_the_whole_study_scales_the_measured_times_by_the_change_in_kernels():
    found = whole_study.project({"Pythia-12B": {"extraction": 2.105e-3 / 2}}).seconds
    assert found["extraction"] == pytest.approx(55_757 * 3.13e-3 / 2)
    assert found["selection"] == 60


def test_pythia_12b_has_its_published_size_and_is_split_over_two_small_cards():
    architecture = models.architecture(models.CONFIGS["Pythia-12B"])
    assert sum(math.prod(weight.shape) for weight in describe(architecture)) == 11_846_072_320
    shards = [size_study(architecture, "mixed", GPU, 8, memory).model_shards for memory in (24 << 30, A100.memory)]
    assert shards == [2, 1]


def test_a_projection_says_what_it_lacks():
    found = projection.project({"a": dict.fromkeys(projection.UNITS, 1.0), "b": {"training": 2.0}})
    assert found.seconds["training"] == 3 * 180 * 3 * 250
    assert "b's decoding" in str(found)


def test_the_benchmark_goes_on_after_a_part_that_fails_crashes_or_hangs():
    fine = Part("fine", "json:loads", ('{"seconds": 1}',))
    parts = [Part("fails", "json:loads", ("{",)), Part("crashes", "os:_exit", (1,)), fine]
    found = dict(run(parts, seconds=300, seconds_each=100))
    assert found["fails"]["error"].startswith("JSONDecodeError")
    assert found["crashes"] == {"error": "Its process died."}
    assert found["fine"] == {"seconds": 1}
    found = dict(run([Part("hangs", "time:sleep", (300,)), fine], seconds=1, seconds_each=100))
    assert found == {"hangs": {"error": "It was stopped after 1 s."}, "fine": {"error": "No time was left for it."}}
