"""The multi-token prediction head under any plan, with its real kernels, and what it costs."""

import random
from dataclasses import replace

import numpy as np
import pytest

from harness.compare import assert_close, relative_error
from tests.support.emulated_programs import KERNEL_SIZES, check_program_on_emulator, compile_for_emulator
from tests.support.models import build_package, compile_program
from tests.support.mtp import save_with_head
from tests.support.plans import at_random, checked_program, unrolled
from tests.support.updates import random_row, run_updates
from trainer_compiler.checker import InvalidProgram, check_program
from trainer_compiler.plan.choose.placement import Placement
from trainer_compiler.plan.choose.strategy import Strategy, Tiling
from trainer_compiler.plan.planner import Planner
from trainer_compiler.spec import load_model, make_job
from trainer_runtime.hosting import Hosting
from trainer_runtime.package import program_file
from trainer_runtime.weights.scratch import RandomWeights


def train(program, package=None, hosting=None, steps=2):
    """The second update has so few targets that a GPU takes the heads' shortcuts."""
    rng, length = np.random.default_rng(0), program.job.seq_len
    rows = [random_row(rng, length, [30, 2, length - 40], masked=masked) for masked in (0.2, 0.7)]
    updates = [[row] for row in rows[:steps]]
    return run_updates(
        program, RandomWeights(program.model, 1), updates, package, hosting, learning_rate=1e-3
    )


def assert_same_bits(trace, expected):
    assert trace.outcomes == expected.outcomes and all(applied for *_, applied in trace.outcomes)
    for name, weight in expected.weights.items():
        assert trace.weights[name].tobytes() == weight.tobytes(), name


def test_recomputing_and_offloading_change_no_bit_of_the_model_or_the_head(hybrid):
    tiled = Strategy(Tiling(head_tile=32, mlp_tile=50, workspace_bytes=10**9))
    without, beside = (
        Planner(make_job(hybrid, "2xcpu", seq_len=70, precision="bf16", train_mtp=it)) for it in (False, True)
    )
    offloaded = Placement(moments=frozenset({"mtp", "head"}), masters=frozenset({"mtp", "head"}))
    program = checked_program(unrolled(beside, at_random(random.Random(0)), tiled, offloaded))
    assert {group.name for group in program.groups if group.master.arena == "host"} == {"mtp", "head"}
    trace = train(program, hosting=Hosting(debug_seed=0))
    for planner in (without, beside):
        assert_same_bits(trace, train(checked_program(unrolled(planner, strategy=tiled))))


def test_the_checker_wants_the_ranks_to_agree_on_the_heads_update():
    program = compile_program("small-hybrid", "2xcpu", seq_len=16, layers=1, train_mtp=True)
    update = program.entries["update"]
    (totals,) = (it.inputs[0] for it in update if getattr(it, "operator", None) == "commit_apart")
    unreduced = tuple(it for it in update if getattr(it, "destination", None) != totals)
    with pytest.raises(InvalidProgram, match="may differ between ranks"):
        check_program(replace(program, entries=program.entries | {"update": unreduced}))


def test_the_head_adds_at_most_six_percent_to_the_27b():
    model = load_model("qwen3.8-27b")
    without, beside = (Planner(make_job(model, "8xH200", train_mtp=it)).fastest() for it in (False, True))
    assert 1.03 < beside.step_seconds / without.step_seconds < 1.06


@pytest.mark.slow
def test_the_kernels_agree_with_the_cpu_device_on_the_emulator(tmp_path):
    sizes = KERNEL_SIZES["qwen3_5"] | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    save_with_head(tmp_path, **sizes)
    compiled = compile_for_emulator(tmp_path, seq_len=96, kernels="emitted", train_mtp=True)
    check_program_on_emulator(compiled, tmp_path, [[random_row(np.random.default_rng(0), 96, [70, 1, 20])]])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_on_a_gpu_the_model_keeps_its_bits_and_the_head_agrees_with_the_cpu(tmp_path, precision):
    """Two runs in fp8 round differently, so each is measured by its distance from the CPU's fp32."""

    def traced(gpus, precision, train_mtp=True, steps=1):
        flags = {"seq_len": 512, "precision": precision, "train_mtp": train_mtp}
        package = build_package("small-hybrid", tmp_path / f"{gpus}-{precision}-{train_mtp}", gpus, **flags)
        return train(program_file.load(package), package, steps=steps)

    trace = traced("auto", precision, steps=2)
    assert_same_bits(trace, traced("auto", precision, False, steps=2))
    exact, on_the_cpu = (traced("cpu", it).gradients for it in ("fp32", precision))
    for name in (name for name in exact if name.startswith("mtp.")):
        assert_close(
            trace.gradients[name], exact[name], 1.25 * relative_error(on_the_cpu[name], exact[name]), name
        )
        if precision == "bf16":
            assert_close(trace.gradients[name], on_the_cpu[name], 0.05, name)
