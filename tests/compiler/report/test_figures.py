"""report.json agrees with the Program that it describes, and with itself."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.support.reports import compile_report
from trainer_compiler.ops.launch.implementation import CANDIDATES, Implementation
from trainer_compiler.ops.norm import RmsNorm
from trainer_compiler.report import wording
from trainer_compiler.report.forms import FORMS, render_json
from trainer_compiler.report.text import render_text
from trainer_runtime.program import Compute, Launch, Transfer

CONTRACT = """
    parameters peak_bytes host_bytes model_flops recomputed_flops predicted_step_seconds
    predicted_tokens_per_second format_version
"""


def test_the_contract_keys_come_first_and_match_the_program(tight):
    compiled, report = tight
    program, job = compiled.program, compiled.program.job
    assert json.loads(render_json(report)) == report
    assert list(report)[:8] == CONTRACT.split()
    step = 3 * job.predicted_seconds["micro_step"] + job.predicted_seconds["update"]
    assert report["parameters"] == sum(p.length for tensor in program.model.tensors for p in tensor.pieces)
    assert (report["peak_bytes"], report["host_bytes"]) == tuple(program.arena_bytes.values())
    assert report["model_flops"] == 3 * job.model_flops
    assert report["predicted_step_seconds"] == step
    assert report["predicted_tokens_per_second"] == pytest.approx(2 * 3 * 32768 / step)
    assert report["predicted_mfu"] == pytest.approx(3 * job.model_flops / step / job.peak_flops)
    rerun = sum(row["flops"] for row in report["timeline"] if row["phase"] == "recompute")
    assert report["recomputed_flops"] == 3 * rerun > 0


def test_each_part_of_the_step_is_what_the_simulation_gave_it(tight):
    """The report takes the wait for collectives as the remainder, so the parts' sum would prove nothing."""
    compiled, report = tight
    timeline, busy = compiled.plan.training.timeline, Counter()
    for row in report["timeline"]:
        if row["stream"] == "compute":
            busy[row["part"]] += row["seconds"]
    assert {"matrix products", "attention", "delta rule", "recomputation", "optimizer"} <= set(busy)
    update = timeline.end - timeline.update_start
    waited_in_update = update - busy["optimizer"]
    busy["waiting for collectives"] = timeline.exposed["collective"] - waited_in_update
    busy["waiting for host transfers"] = timeline.exposed["to_host"] + timeline.exposed["to_device"]
    expected = {part: 3 * seconds for part, seconds in busy.items() if seconds > 0} | {"optimizer": update}
    parts = {row["part"]: row["seconds"] for row in report["step_parts"]}
    assert parts == pytest.approx(expected, abs=1e-6)


def test_the_breakdowns_of_memory_and_flops_add_up(tight):
    compiled, report = tight
    kinds = report["memory_at_peak"]
    on_gpu = [row for row in report["buffers"] if row["arena"] == "device"]
    most = max(sum(it["size"] for it in on_gpu if it["start"] <= row["start"] < it["end"]) for row in on_gpu)
    assert kinds["unused"] == compiled.program.arena_bytes["device"] - most >= 0
    assert (
        3 * kinds["accumulators"] == kinds["state"] == pytest.approx(12 * report["parameters"] / 2, rel=0.01)
    )
    assert (
        sum(row["flops"] for row in report["operators"]) == report["model_flops"] + report["recomputed_flops"]
    )


def test_the_timeline_names_the_programs_instructions(tight):
    compiled, report = tight
    free = Counter()
    for row in report["timeline"]:
        instruction = compiled.program.entries[row["entry"]][row["index"]]
        assert (instruction.label, instruction.stream) == (row["label"], row["stream"])
        assert row["operator"].endswith(getattr(instruction, "operator", ""))  # as swiglu_matmul is a matmul
        assert row["start"] >= free[row["stream"]] - 1e-8
        free[row["stream"]] = row["start"] + row["seconds"]
    assert len(free) == 4


def test_no_kernel_is_said_to_move_bytes_faster_than_the_memory_can():
    """A look-up reads little of a large embedding, and a cast writes only its rank's shard."""
    compiled, report = compile_report("qwen3-0.6b", "8xH200", layers=1, seq_len=4096)
    speeds = [row["bytes"] / row["seconds"] for row in report["timeline"] if not row["flops"]]
    assert 0.9 < max(speeds) / compiled.plan.job.hardware.rates["memory"].value <= 1.001
    assert "100% MFU: 989 TFLOP/s a GPU" in render_text(report)


def test_the_arena_map_never_puts_two_buffers_in_one_place(tight):
    _, report = tight
    buffers = [row for row in report["buffers"] if row["arena"] == "device"]
    assert max(row["offset"] + row["size"] for row in buffers) == report["peak_bytes"]
    for index, a in enumerate(buffers):
        for b in buffers[:index]:
            together = max(a["start"], b["start"]) < min(a["end"], b["end"])
            apart = a["offset"] + a["size"] <= b["offset"] or b["offset"] + b["size"] <= a["offset"]
            assert apart or not together, (a, b)


def test_what_is_said_to_be_offloaded_is_what_the_program_sends(tight):
    compiled, report = tight
    work = compiled.program.entries["micro_step"]
    sent = sum(i.source.row_count * i.source.pitch_bytes for i in work if isinstance(i, Transfer))
    offloaded = sum(row["bytes"] for row in report["saved_values"] if row["choice"] == "park")
    assert 2 * offloaded == pytest.approx(sent, rel=1e-3)


def test_kernels_carry_their_launches_and_what_ptxas_said():
    def cubins_of(sources):
        return [
            SimpleNamespace(source=s, registers=96, static_shared_bytes=16, spill_bytes=8) for s in sources
        ]

    compiled, report = compile_report("tiny-hybrid", "H200", kernels="emitted", cubins_of=cubins_of)
    work = (*compiled.program.entries["micro_step"], *compiled.program.entries["update"])
    calls = (call for item in work if isinstance(item, Compute) for call in item.calls)
    launches = Counter(call.kernel for call in calls if isinstance(call, Launch))
    assert [
        (row["name"], row["launches"], row["shared_bytes"], row["registers"], row["spill_bytes"])
        for row in report["kernels"]
    ] == [(k.name, launches[k.name], k.shared_bytes + 16, 96, 8) for k in compiled.program.kernels]
    assert "spilling registers: " in render_text(report)


@pytest.mark.parametrize(
    ("obstacle", "kernels", "reason"),
    [
        ("its rows are too short", "auto", "its rows are too short"),
        (None, "portable", "the build has --kernels portable"),
    ],
)
def test_a_tier_that_was_passed_over_gets_its_reason(monkeypatch, obstacle, kernels, reason):
    members = {"tier": "sm90", "obstacle": lambda self: obstacle}
    portable = [kind for kind in CANDIDATES[RmsNorm] if kind.tier == "portable"]
    monkeypatch.setitem(CANDIDATES, RmsNorm, [*portable, type("Better", (Implementation,), members)])
    _, report = compile_report("tiny-hybrid", "H200", kernels=kernels, layers=1)
    (row,) = (row for row in report["operators"] if row["operator"] == "rms_norm")
    assert row["tier"] == "portable"
    assert row["passed_over"]["sm90"].startswith(reason)
    assert reason in " ".join(render_text(report).split())


def test_the_curve_and_the_advice_on_host_memory_hold_when_planned_for():
    flags = {"model": "qwen3-8b", "gpus": "8xH200", "layers": 6, "seq_len": 16384, "kernels": "emitted"}
    _, report = compile_report(memory_budget="16GB", **flags)
    step, points = report["predicted_step_seconds"], report["budget_curves"][0]["points"]
    speeds = [point["predicted_tokens_per_second"] for point in points]
    assert speeds == sorted(speeds)
    assert {point["memory_budget"]: point["predicted_step_seconds"] for point in points}[16 * 10**9] == step

    advice = report["with_more_host_memory"]
    for promise, changes in (
        (points[-1], {"memory_budget": points[-1]["memory_budget"]}),
        (advice, {"memory_budget": "16GB", "host_memory": advice["host_memory"]}),
    ):
        planned = compile_report(**flags, **changes)[1]["predicted_step_seconds"]
        assert step - promise["predicted_step_seconds"] == pytest.approx(step - planned, rel=0.35)


def test_only_the_rates_in_use_are_listed():
    names = [
        {row["name"] for row in compile_report("tiny-hybrid", gpus, kernels="emitted")[1]["rates"]}
        for gpus in ("H200", "8xH200", "16xH200")
    ]
    assert [found & {"collective", "network"} for found in names] == [set(), {"collective"}, {"network"}]


def test_a_report_tells_adapters_from_the_frozen_base():
    compiled, report = compile_report("tiny-hybrid", "2xcpu", seq_len=32, lora_r=4)
    _, full = compile_report("tiny-hybrid", "2xcpu", seq_len=32)
    adapters = sum(p.length for tensor in compiled.program.trained_tensors for p in tensor.pieces)
    assert (report["parameters"], report["trained_parameters"]) == (full["parameters"], adapters)
    assert report["memory_at_peak"]["frozen"] > report["memory_at_peak"]["state"]
    text = " ".join(render_text(report).split())
    assert f"with {adapters:,} trained in adapters of rank 4" in text and "frozen weights" in text
    assert "frozen" not in render_text(full)


@pytest.mark.parametrize(
    ("flags", "sentence"),
    [
        (
            {"lora_r": 4, "lora_target_modules": ["q_proj"]},
            "Adapters: self_attn.q_proj in layer 1. All the rest",
        ),
        (
            {"freeze": [r"layers\.[01]\.mlp\.down"]},
            "Frozen: mlp.down_proj in layers 0, 1. All the rest are trained.",
        ),
        (
            {"train_only": ["mlp.down_proj"]},
            "Trained: mlp.down_proj in layers 0, 1. All the rest are frozen.",
        ),
    ],
)
def test_a_report_names_the_modules_that_are_adapted_frozen_or_trained(flags, sentence):
    _, report = compile_report("tiny-hybrid", "cpu", seq_len=32, **flags)
    assert sentence in " ".join(render_text(report).split())


def test_a_build_with_images_says_what_the_tower_adds_to_the_step():
    _, report = compile_report(
        "qwen3.5-0.8b", "H100", layers=1, seq_len=2048, images=True, with_tradeoffs=False
    )
    (seconds,) = (it["seconds"] for it in report["tower_passes"] if it["tokens"] == 1024)
    for form in ("text", "html"):
        assert f"full of those add {wording.duration(2 * seconds)}" in " ".join(FORMS[form](report).split())
