"""Whole Programs in fp8, on the CPU device, which rounds as a GPU does."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

from harness.compare import relative_error
from tests.compiler.plan.test_plans import SEQ_LEN, TILED, assert_same_bits, train
from tests.support import trainers
from tests.support.models import CONFIGS, MIXTURES, SEVEN_LAYERS, compile_program, matmuls
from tests.support.plans import at_random, checked_program, unrolled
from tests.support.updates import random_row, run_updates
from trainer_compiler.passes.trainable import define_trainable
from trainer_compiler.pipeline import compile_job
from trainer_compiler.plan.planner import Planner
from trainer_compiler.spec import load_model, make_job
from trainer_compiler.spec.model_sources import model_from_config
from trainer_runtime.errors import UserError
from trainer_runtime.hosting import Hosting
from trainer_runtime.program import Collective, Compute, Gemm
from trainer_runtime.weights.scratch import RandomWeights

PRECISIONS = pytest.mark.parametrize("precision", ["fp8", "fp8-backward"])
FP8_BASE = {"lora_r": 32, "base_precision": "fp8"}


def family(name, **changes):
    return model_from_config((CONFIGS | MIXTURES)[name] | {"model_type": name} | changes, name)


def first_update(model, gpus="cpu", weights=None, settings=None, **flags):
    program = compile_job(make_job(model, gpus, seq_len=48, gradient_accumulation_steps=2, **flags)).program
    rng = np.random.default_rng(0)
    rows = [random_row(rng, 48, [20, 25]) for _ in range(2)]
    start = (weights or RandomWeights)(program.model, 1)
    return run_updates(program, start, [rows], hosting=Hosting(threads=True), **settings or {})


def matmul_instructions(program, entry="micro_step"):
    computes = (item for item in program.entries[entry] if isinstance(item, Compute))
    return [compute for compute in computes if "matmul" in compute.operator]


@pytest.mark.parametrize("name", CONFIGS | MIXTURES)
@pytest.mark.parametrize("fusion", [True, False])
def test_gradients_are_bf16s_with_e4m3s_rounding(name, fusion):
    exact = first_update(family(name), precision="bf16", fusion=fusion)
    # Each matmul adds a relative error of about 0.04.
    for precision, tolerance in ("fp8-backward", 0.15), ("fp8", 0.3):
        trace = first_update(family(name), precision=precision, fusion=fusion)
        errors = {key: relative_error(trace.gradients[key], value) for key, value in exact.gradients.items()}
        assert (
            0.02 < np.median(list(errors.values())) < tolerance / 2 and max(errors.values()) < 2 * tolerance
        )
        assert (trace.outcomes[0][0] == exact.outcomes[0][0]) == (precision == "fp8-backward")


@PRECISIONS
def test_which_matmuls_are_in_fp8_and_what_is_gathered(precision):
    program = compile_program("qwen3.5-0.8b", "8xH200", layers=7, precision=precision, seq_len=4096)
    # The first layer, attention and the last layer.
    sensitive = re.compile(r"layers\.(0/|3/mixer|6/)" if precision == "fp8" else "")
    for compute in matmul_instructions(program):
        stays_bf16 = "head/" in compute.label or any(32 in tensor.shape for tensor in compute.inputs)
        is_forward = not compute.label.startswith("backward")
        expected = "bf16" if stays_bf16 or (is_forward and sensitive.search(compute.label)) else "e4m3"
        assert compute.inputs[0].dtype == expected, compute.label
    assert {compute.inputs[0].dtype for compute in matmul_instructions(program, "evaluate")} == {"bf16"}
    collectives = [item for item in program.entries["micro_step"] if isinstance(item, Collective)]
    assert {item.source.dtype for item in collectives if item.kind == "reduce_scatter"} == {"f32"}
    large = [c for c in collectives if c.kind == "all_gather" and c.source.size > 1e6]
    for layer in range(7):
        dtypes = {c.source.dtype for c in large if f"layers.{layer}/" in c.label}
        assert dtypes == ({"bf16", "e4m3"} if sensitive.search(f"layers.{layer}/mixer") else {"e4m3"})


@pytest.mark.parametrize(
    ("model", "flags", "whole_in_bf16"),
    [
        ("qwen3.8-27b", {}, [0, 1, 2, 3, 62, 63]),
        ("qwen3.5-0.8b", {}, [0, 1, 2, 22, 23]),
        ("qwen3.5-0.8b", {"layers": 6}, []),
        ("qwen3.8-27b", {"lora_r": 32}, [0, 1, 2, 3, 62, 63]),
        ("qwen3.8-27b", FP8_BASE, []),
    ],
    ids=str,
)
def test_the_layers_at_either_end_run_forward_in_bf16_unless_the_base_is_fp8(model, flags, whole_in_bf16):
    job = make_job(load_model(model), "8xH200", precision="fp8", **flags)
    in_fp8 = {weight.scope.block for weight in define_trainable(job).parameters if weight.policy.fp8_forward}
    layers = range(len(job.model.layer_types))
    assert [layer for layer in layers if f"layers.{layer}" not in in_fp8] == whole_in_bf16


@pytest.mark.parametrize("gpus", ["8xH200", "8xB200"])
@pytest.mark.parametrize("flags", [{}, FP8_BASE], ids=str)
def test_norms_and_gates_find_every_scale_of_the_forward_pass(gpus, flags):
    program = compile_program("qwen3.5-0.8b", gpus, layers=4, precision="fp8", seq_len=4096, **flags)
    computes = [item for item in program.entries["micro_step"] if isinstance(item, Compute)]
    forward = {compute.operator for compute in computes if compute.label.startswith("forward")}
    assert "gated_rms_norm_with_scales" in forward and "scales" not in forward
    # Attention's output is rounded for the forward pass only over an fp8 base.
    assert "gate_with_scales" in forward or not flags


def test_the_b200_plan_is_the_one_that_hopper_runs_with_the_library():
    def kernels(gpus, **flags):
        program = compile_program("qwen3.5-0.8b", gpus, layers=4, precision="fp8", seq_len=4096, **flags)
        assert not any(kernel.name.startswith("sm90") for kernel in program.kernels)
        fp8 = [gemm for gemm in program.calls(Gemm) if gemm.a.dtype == "e4m3"]
        assert fp8 and all(not g.transpose_a and g.transpose_b and g.addend is None for g in fp8)
        return {kernel.name.rpartition("_")[0] for kernel in program.kernels}

    assert kernels("8xB200") == kernels("8xH200", kernels="library")


@pytest.mark.parametrize("gpus", ["8xH200", "8xB200"])
def test_experts_take_e4m3_rows_straight_from_the_tokens_and_the_router_stays_in_bf16(gpus):
    program = compile_program("qwen3.6-35b-a3b", gpus, layers=2, precision="fp8", seq_len=4096)
    grouped = [(compute, operator) for compute, operator in matmuls(program) if operator.grouping]
    assert len(grouped) >= 2 * 6 and all(operator.scaling for _, operator in grouped)
    assert {it.inputs[3].size for it, operator in grouped if not operator.scaling.per_column} == {256}
    of_router = [it for it, _ in matmuls(program) if it.label.endswith("/router")]
    assert {it.inputs[0].dtype for it in of_router} == {"bf16"}
    computes = [item for item in program.entries["micro_step"] if isinstance(item, Compute)]
    assert "dispatch" not in {compute.operator for compute in computes}
    rows = grouped[0][0].outputs[0].shape[0]
    scanned = [it for it in computes if it.operator == "scales" and it.inputs[0].shape[0] == rows]
    assert bool(scanned) == (gpus == "8xB200")  # on Hopper the epilogues find them


@pytest.mark.parametrize(
    ("name", "precision"), [("qwen3_5", "fp8"), ("qwen3_5", "fp8-backward"), ("qwen3_5_moe", "fp8")]
)
def test_any_choice_per_tensor_gives_the_same_bits(name, precision):
    model = family(name, **SEVEN_LAYERS)
    planner = Planner(make_job(model, "2xcpu", seq_len=SEQ_LEN, precision=precision))
    kept = train(checked_program(unrolled(planner, strategy=TILED)), hosting=Hosting(threads=True))
    for seed in range(3):
        plan = unrolled(planner, at_random(random.Random(seed)), replace(TILED, prefetch_depth=seed))
        program = checked_program(plan)
        assert_same_bits(train(program, hosting=Hosting(threads=True, debug_seed=seed)), kept)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_weights_round_alike_on_any_number_of_ranks(name):
    one, two = (first_update(family(name), gpus, precision="fp8") for gpus in ("cpu", "2xcpu"))
    assert np.array_equal(one.token_losses[0], two.token_losses[1])


@pytest.mark.parametrize("lora_r", [None, 4])
def test_weights_round_differently_for_another_seed(lora_r):
    flags = {"precision": "fp8", "lora_r": lora_r}
    one, other = (first_update(family("llama"), **flags, settings={"seed": seed}) for seed in (1, 2))
    assert not np.array_equal(one.token_losses[0], other.token_losses[0])


def with_value(tensor, value, count=1):
    class Changed(RandomWeights):
        def read(self, name, start, stop, *more):
            values = super().read(name, start, stop, *more)
            if name.endswith(tensor):
                values[: max(0, count - start)] = value
            return values

    return Changed


@PRECISIONS
@pytest.mark.parametrize("tensor", ["0.mlp.down_proj.weight", "1.input_layernorm.weight"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_skips_the_update(precision, tensor, value):
    ((_, norm, applied),) = first_update(
        family("llama"), weights=with_value(tensor, value), precision=precision
    ).outcomes
    assert not applied and not np.isfinite(norm)


@pytest.mark.parametrize(
    "weights",
    [
        with_value("0.post_attention_layernorm.weight", 0, count=36),
        with_value("0.input_layernorm.weight", 3e3),
    ],
    ids=["all-zero rows", "a huge outlier"],
)
def test_extreme_activations_train_as_in_bf16(weights):
    exact, trace = (first_update(family("llama"), weights=weights, precision=p) for p in ("bf16", "fp8"))
    assert trace.outcomes[0][2] and trace.outcomes[0][0] == pytest.approx(exact.outcomes[0][0], rel=0.01)


class UnevenExperts(RandomWeights):
    """A layer's first expert is so large that E4M3 would flush the others to zero under its scale."""

    def read(self, name, start, stop, *more):
        values = super().read(name, start, stop, *more)
        for ending, size, factor in ("gate_up_proj", 24 * 36, 2.0**20), ("down_proj", 36 * 12, 2.0**-50):
            if name.endswith(ending):
                values[: max(0, size - start)] *= factor
        return values


@pytest.mark.parametrize("flags", [{}, {"lora_r": 4}, {"lora_r": 4, "base_precision": "fp8"}], ids=str)
def test_one_large_expert_costs_the_others_no_precision(flags):
    def gradient(**flags):
        found = first_update(family("qwen3_moe"), "2xcpu", UnevenExperts, **flags).gradients
        if flags.get("lora_r"):
            return found["model.layers.0.mlp.experts.down_proj.lora_B.weight"]
        return found["model.layers.0.mlp.gate.weight"].T

    exact, rounded = (
        gradient(precision="bf16", lora_r=flags.get("lora_r")),
        gradient(precision="fp8", **flags),
    )
    lengths = np.linalg.norm(exact, axis=0)
    assert 0.02 < relative_error(rounded / lengths, exact / lengths) < 0.5  # 0.9 under one scale


def test_a_mixtures_package_passes_its_own_check():
    config = MIXTURES["qwen3_5_moe"] | {"model_type": "qwen3_5_moe"}
    trainers.trainer(config, precision="fp8").run("check").succeeded()


def test_a_run_resumes_to_the_same_bits_and_can_end_in_bf16(tmp_path, monkeypatch):
    job = trainers.small_job(tmp_path, trainers.HYBRID, max_steps=4)
    fp8, bf16 = (trainers.trainer(trainers.HYBRID, precision=precision) for precision in ("fp8", "bf16"))
    fp8.run("train", **job | {"output_dir": tmp_path / "unbroken"}).succeeded()
    for output in ("out", "mixed"):
        with trainers.stopping_after(2, monkeypatch):
            assert fp8.run("train", **job | {"output_dir": tmp_path / output}).status == 143
    fp8.run("train", **job, resume=True).succeeded()
    trainers.assert_same_run(tmp_path / "out", tmp_path / "unbroken")

    ended = bf16.run("train", **job | {"output_dir": tmp_path / "mixed"}, resume=True).succeeded()
    assert 'precision was "fp8" and is now "bf16"' in ended.stderr
    for line, expected in zip(*map(trainers.metrics, (tmp_path / "mixed", tmp_path / "out")), strict=True):
        assert line["loss"] == pytest.approx(expected["loss"], rel=0.02)
    flags = {"model": tmp_path / "out/final", "data": job["data"]}
    assert fp8.run("eval", **flags).json == bf16.run("eval", **flags).json


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"gpus": "A100"}, "has no fp8"),
        ({"seq_len": 2050}, "--seq-len 2064"),
        ({"base_precision": "fp8"}, "add --lora-r"),
        (FP8_BASE | {"precision": "fp8-backward"}, "pass --precision fp8"),
        ({"base_precision": "fp4"}, "one of bf16, fp8"),
    ],
)
def test_what_fp8_cannot_run_is_refused(flags, words):
    with pytest.raises(UserError, match=words):
        make_job(load_model("qwen3-0.6b"), **{"gpus": "H100", "precision": "fp8"} | flags)
