"""What `fp8` rounds in the backward pass besides the layers' matmuls' operands."""

import random
from dataclasses import replace

import numpy as np
import pytest

from harness.compare import assert_close
from tests.compiler.emit import test_shortcuts as shortcuts
from tests.compiler.passes.test_fp8 import family
from tests.compiler.plan.test_plans import SEQ_LEN, TILED, assert_same_bits, train
from tests.support.models import build_package, compile_program, random_model
from tests.support.plans import at_random, checked_program, unrolled
from tests.support.updates import run_updates
from trainer_compiler.ops.matmul.rounding import HopperRoundingMatmul
from trainer_compiler.plan.planner import Planner
from trainer_compiler.spec import make_job
from trainer_runtime.hosting import Hosting
from trainer_runtime.package import program_file
from trainer_runtime.program import Compute

ALL = {"fp8_attention_grad", "rounding_matmul", "compressed"}


def roundings(program):
    computes = [it for it in program.entries["micro_step"] if isinstance(it, Compute)]
    compressed = any(it.attributes.get("epilogue", {}).get("compressed") for it in computes)
    return {it.operator for it in computes} & ALL | ({"compressed"} if compressed else set())


@pytest.mark.parametrize(
    ("model", "gpus", "flags", "expected"),
    [
        ("qwen3.8-27b", "8xH200", {}, ALL),
        ("qwen3.8-27b", "H200", {"lora_r": 8}, ALL - {"rounding_matmul"}),
        ("qwen3.8-27b", "8xH200", {"precision": "fp8-backward"}, set()),
        ("qwen3-0.6b", "H100", {}, {"compressed"}),
    ],
)
def test_only_fp8_rounds_more_and_only_where_it_pays(model, gpus, flags, expected):
    program = compile_program(model, gpus, **{"precision": "fp8", "layers": 4, "seq_len": 4096} | flags)
    assert roundings(program) == expected


def test_any_choice_per_tensor_gives_the_same_bits():
    model = family("qwen3", head_dim=256, num_attention_heads=2, intermediate_size=64)
    planner = Planner(make_job(model, "cpu", seq_len=SEQ_LEN, precision="fp8"))
    keeping = checked_program(unrolled(planner, strategy=TILED))
    assert roundings(keeping) == ALL
    kept = train(keeping, hosting=Hosting(threads=True))
    for seed in range(3):
        plan = unrolled(planner, at_random(random.Random(seed)), replace(TILED, prefetch_depth=seed))
        assert_same_bits(train(checked_program(plan), hosting=Hosting(threads=True, debug_seed=seed)), kept)


@pytest.mark.gpu
def test_the_heads_rounding_stops_with_its_shortcuts_in_a_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(HopperRoundingMatmul, "extra_traffic", lambda _: 0)
    sizes = shortcuts.KERNEL_SIZES["llama"] | {"num_hidden_layers": 1, "vocab_size": 1024}
    random_model("llama", **sizes).save_pretrained(source := tmp_path / "model")
    updates = [[shortcuts.row_with(targets)] for targets in (768, 129, 641, 1, 385)]
    traces = {}
    for precision, graphs in ("bf16", True), ("fp8", False), ("fp8", True):
        flags = {"seq_len": shortcuts.SEQ_LEN, "precision": precision}
        package = build_package(source, tmp_path / precision, "auto", **flags)
        program = program_file.load(package)
        traces[precision, graphs] = run_updates(
            program, source, updates, package, Hosting(cuda_graphs=graphs)
        )
    assert "rounding_matmul" in roundings(program)
    exact, issued, replayed = traces.values()
    assert all(np.array_equal(replayed.weights[name], issued.weights[name]) for name in issued.weights)
    for ours, theirs in zip(replayed.outcomes, exact.outcomes, strict=True):
        assert ours == pytest.approx(theirs, rel=0.05)
    assert_close(replayed.gradients["lm_head.weight"], exact.gradients["lm_head.weight"], 0.15)
