"""The plan of a GPU whose fp8 matmuls are cuBLASLt's, run on the CPU device by its operators' references."""

import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from tests.compiler.passes.test_fp8 import FP8_BASE
from tests.compiler.plan.test_plans import assert_same_bits
from tests.support.models import compile_program
from tests.support.plans import at_random, checked_program, keep_all, unrolled
from tests.support.updates import random_row, run_updates
from trainer_compiler.ops import run_reference
from trainer_compiler.ops.fp8.scales import rounded
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.matmul.scaling import Scaling
from trainer_compiler.passes import lowering
from trainer_compiler.plan.choose.strategy import Strategy, Tiling
from trainer_compiler.plan.planner import Planner
from trainer_compiler.spec import make_job
from trainer_compiler.spec.model_sources import model_from_config
from trainer_runtime.checking.kernels import TOLERANCE, run_trials
from trainer_runtime.hosting import Hosting
from trainer_runtime.program import TRIAL_TOKENS, Compute
from trainer_runtime.rehearsal.lone_rank import run_alone
from trainer_runtime.weights.scratch import RandomWeights

HYBRID = {
    "model_type": "qwen3_5",
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
TILED, WHOLE = (Strategy(Tiling(48, mlp_tile, workspace_bytes=10**9)) for mlp_tile in (48, 80))


def program_of(choose=keep_all, *, strategy, seq_len=80, **flags):
    job = make_job(model_from_config(HYBRID, "hybrid"), "B200", seq_len=seq_len, **flags)
    # Launches are free, or at these sizes one would outweigh any pass over memory.
    rates = job.hardware.rates | {"launches": replace(job.hardware.rates["launches"], value=1e15)}
    planner = Planner(replace(job, hardware=replace(job.hardware, rates=rates)))
    return checked_program(unrolled(planner, choose, strategy))


def on_cpu(program):
    return replace(program, job=replace(program.job, architecture="cpu"))


def train(program):
    rng = np.random.default_rng(0)
    updates = [[random_row(rng, 80, [50, 25])] for _ in range(2)]
    start = RandomWeights(program.model, 1)
    return run_updates(on_cpu(program), start, updates, hosting=Hosting(threads=True), learning_rate=1e-3)


def as_the_library_rounds(matmul, inputs, reference=Matmul.reference):
    """cuBLASLt stores the sums, and any low-rank term, before a kernel scales and adds them."""
    if matmul.scaling != Scaling():
        return reference(matmul, inputs)
    operands = matmul.named(inputs)
    term = operands.get("addend", 0)
    if matmul.low_rank:
        term = rounded(matmul.low_rank.layout.multiply(operands["thin_a"], operands["thin_b"]) + term, "bf16")
    return [matmul.scaling.applied(rounded(matmul.layout.multiply(*inputs[:2]), "bf16"), operands) + term]


def computes(program):
    return [item for item in program.entries["micro_step"] if isinstance(item, Compute)]


@pytest.mark.parametrize(
    ("precision", "lora_r", "strategy"),
    [("fp8", None, TILED), ("fp8", 16, WHOLE), ("fp8-backward", None, WHOLE)],
)
def test_neither_folding_nor_what_is_recomputed_changes_a_bit(precision, lora_r, strategy, monkeypatch):
    flags = {"precision": precision, "lora_r": lora_r, "strategy": strategy}
    monkeypatch.setattr(Matmul, "reference", as_the_library_rounds)
    folded = program_of(**flags)
    readers = {it.operator for it in computes(folded) if it.attributes.get("pending")}
    assert {"casting_swiglu_grad", "gated_rms_norm_grad_of_sums"} <= readers
    assert (
        "rms_norm_grad_with_scales" in readers or strategy == TILED
    )  # where it reads several matmuls' results
    assert ("casting_swiglu" in readers) == (precision == "fp8")
    expected = train(folded)
    assert_same_bits(train(program_of(at_random(random.Random(0)), **flags)), expected)
    assert_same_bits(train(program_of(lambda _: "recompute", **flags)), expected)
    monkeypatch.setattr(lowering, "FOLDS", ())
    assert_same_bits(train(program_of(**flags)), expected)


@pytest.mark.parametrize("lora_r", [None, 16])
def test_check_compares_the_right_windows_of_the_folded_kernels(lora_r):
    tokens = TRIAL_TOKENS + 48
    strategy = Strategy(Tiling(tokens, tokens, workspace_bytes=10**9))
    program = program_of(
        lambda _: "recompute", strategy=strategy, seq_len=tokens, precision="fp8", lora_r=lora_r
    )
    package = SimpleNamespace(program=on_cpu(program), references=run_reference)
    errors = run_alone(package, partial(run_trials, run_reference), cuda_graphs=False)
    assert {"unscaled_matmul", "casting_swiglu", "casting_swiglu_grad"} <= {it.operator for it, _ in errors}
    assert max(error for _, error in errors) < TOLERANCE


@pytest.mark.parametrize("flags", [{}, {"lora_r": 32}, FP8_BASE], ids=str)
def test_no_kernel_but_swiglus_own_passes_over_the_mlps_width(flags):
    program = compile_program("qwen3.5-0.8b", "B200", layers=2, precision="fp8", seq_len=4096, **flags)
    widths = {(4096, 3584), (4096, 2 * 3584)}
    wide = [it for it in computes(program) if widths & {t.shape for t in (*it.inputs, *it.outputs)}]
    # An adapter's matmuls read the gradient in bf16, and so a cast may as well.
    others = {it.operator for it in wide} - {"matmul", "unscaled_matmul", *["quantise"] * bool(flags)}
    assert others == {"casting_swiglu", "casting_swiglu_grad"}
    writers = [it for it in wide if it.inputs[0].dtype == "e4m3" and it.outputs[0].shape in widths]
    assert [(it.operator, len(it.calls)) for it in writers] == [("unscaled_matmul", 1)] * 4
