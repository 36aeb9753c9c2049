"""Whatever a refusal, a summary or the budget curve suggests is built here, and must do what was said."""

import io
import itertools
import re
import shlex
import time
from dataclasses import replace

import numpy as np
import pytest

from tests.support.reports import compile_report
from trainer_compiler import stages
from trainer_compiler.assets import HARDWARE_SPECS
from trainer_compiler.pipeline import compile_job
from trainer_compiler.plan import draft, effort, planner, refusal, search
from trainer_compiler.plan.planner import Planner
from trainer_compiler.report import wording
from trainer_compiler.report.page import render_page
from trainer_compiler.spec import load_model, make_job
from trainer_compiler.spec.job import parse_size
from trainer_runtime.errors import UserError

slow = pytest.mark.slow
SPEED = "predicted_tokens_per_second"


def job_of(model, gpus, add_tokens=(), **flags):
    return make_job(load_model(model, add_tokens), gpus, **flags)


def plan_for(**flags):
    return Planner(job_of(**flags)).fastest()


def refused(**flags):
    with pytest.raises(UserError, match=r"does not fit|kernels a step") as error:
        compile_job(job_of(**flags))
    return str(error.value)


def remedies(message):
    """Each as the arguments of `make_job` that it changes."""
    offered = re.search(r"would fit with(?: any one of)?: (.*)\.$", message)
    for remedy in offered[1].split("; ") if offered else ():
        words = shlex.split(remedy)
        pairs = zip(words[::2], words[1::2], strict=True)
        yield {flag[2:].replace("-", "_"): int(value) if value.isdigit() else value for flag, value in pairs}


def assert_remedies_work(flags):
    message, card = refused(**flags), job_of(**flags).hardware
    for change in remedies(message):
        plan = plan_for(**flags | change)
        assert plan, (change, message)
        job = plan.job
        assert job.memory_budget <= card.memory_bytes - card.reserve_bytes
        assert "host_memory" not in change or job.host_memory <= card.host_bytes
        assert "gpus" not in change or job.ranks <= card.gpus_per_node or job.ranks % card.gpus_per_node == 0
        if "memory_budget" in change:
            needed = parse_size(re.search(r"needs (\S+ \S+) a rank", message)[1], "needs")
            assert needed == pytest.approx(job.memory_budget, rel=0.006)
            assert not plan_for(**flags | {"memory_budget": job.memory_budget * 99 // 100})
    return {flag for change in remedies(message) for flag in change}


SMALL = {"model": "qwen3-0.6b", "gpus": "2xH100", "layers": 6, "seq_len": 32768}
DEEP = {"model": "qwen3-0.6b", "gpus": "8xH100", "layers": 10, "seq_len": 65536}


@pytest.mark.parametrize(
    ("flags", "offered"),
    [
        (
            DEEP | {"memory_budget": "5.1GB"},
            {"memory_budget", "context_parallel", "host_memory", "seq_len", "lora_r", "gpus"},
        ),
        (
            {"model": "qwen3-8b", "gpus": "1xRTX4090", "layers": 2, "seq_len": 1024},
            {"host_memory", "lora_r", "gpus"},
        ),
        (
            {"model": "qwen3-8b", "gpus": "1xRTX4090", "layers": 2, "seq_len": 1024, "add_tokens": ["<new>"]},
            {"host_memory", "gpus"},
        ),
        (
            {"model": "qwen3-8b", "gpus": "2xRTX4090", "layers": 2, "seq_len": 65536, "memory_budget": "6GB"},
            {"memory_budget"},
        ),
    ],
)
def test_every_remedy_works_and_the_stated_minimum_is_real(flags, offered):
    assert assert_remedies_work(flags) == offered


def test_a_card_of_ones_own_is_named_by_its_file(tmp_path):
    spec = tmp_path / "my card.toml"
    spec.write_text((HARDWARE_SPECS / "rtx4090.toml").read_text().replace("RTX4090", "Mine"))
    assert "gpus" in assert_remedies_work(
        {"model": "qwen3-8b", "gpus": f"1x{spec}", "layers": 2, "seq_len": 64}
    )


def test_a_refusal_with_no_effort_left_still_gets_one_remedy(monkeypatch):
    flags = SMALL | {"layers": 2, "seq_len": 2048}
    flags["memory_budget"] = Planner(job_of(**flags)).smallest.peak_bytes * 98 // 100
    every = list(remedies(refused(**flags)))
    monkeypatch.setattr(effort, "BUILD_NODES", 0)
    assert len(every) > 2 and list(remedies(refused(**flags))) == every[:1]


def test_no_budget_inside_the_reserve_is_offered():
    job = job_of(**SMALL | {"layers": 1, "seq_len": 256})
    needed = Planner(job).smallest.peak_bytes
    card = replace(job.hardware, memory_bytes=needed + 10**8, reserve_bytes=2 * 10**8)
    with pytest.raises(UserError, match="does not fit") as error:
        compile_job(replace(job, hardware=card, memory_budget=needed - 10**8))
    assert "--memory-budget" not in str(error.value)


@slow
@pytest.mark.parametrize(
    ("model", "gpus", "seq_len"),
    [
        *itertools.product(["qwen3-8b", "llama-3.1-8b"], ["1xH100", "2xL40S", "4xRTX4090"], [4096, 65536]),
        ("qwen3.5-9b", "1xA100", 32768),
        ("qwen3.8-27b", "3xH200", 32768),
        ("qwen3.8-27b", "8xH100", 131072),
        ("qwen3-0.6b", "6xH200", 1048576),
    ],
)
def test_the_remedies_for_whole_models_work(model, gpus, seq_len):
    assert assert_remedies_work({"model": model, "gpus": gpus, "seq_len": seq_len})


def test_a_row_that_launches_too_many_kernels_is_refused_with_one_that_builds(monkeypatch):
    for module in (draft, refusal):
        monkeypatch.setattr(module, "MOST_LAUNCHES", 300)
    flags = {"model": "qwen3-0.6b", "gpus": "1xH200", "layers": 1, "seq_len": 131072}
    shared, change = remedies(refused(**flags))
    assert shared.keys() == {"gpus", "context_parallel"} and plan_for(**flags | shared)
    compiled = compile_job(job_of(**flags | change))
    launches = sum(len(getattr(item, "calls", ())) for item in compiled.program.entries["micro_step"])
    assert 100 < launches <= 450 and change["seq_len"] >= 32768


def test_too_large_a_graph_is_refused_and_is_never_a_remedy(monkeypatch):
    flags = {"model": "qwen3-8b", "gpus": "1xRTX4090", "layers": 2, "seq_len": 1024}
    plain = Planner(job_of(**flags))
    for module in (planner, refusal):
        monkeypatch.setattr(module, "MOST_NODES", plain.draft(plain.shapes[0]).nodes)
    with pytest.raises(UserError, match=r"operators in a step.* more of: --precision fp8, --lora-r\.$"):
        compile_job(job_of(**flags, precision="fp8", lora_r=32))
    offered = assert_remedies_work(flags)
    assert "host_memory" in offered and "lora_r" not in offered


def test_too_many_layers_are_refused_before_any_work():
    model = load_model("tiny-hybrid")
    with pytest.raises(UserError, match="162 layers, and the planner takes at most 160"):
        Planner(make_job(replace(model, layer_types=model.layer_types * 81), "cpu"))


@pytest.mark.parametrize(
    "flags",
    [
        SMALL | {"memory_budget": "6GB"},
        pytest.param(
            {"model": "small-hybrid", "gpus": "4xA100", "seq_len": 32768, "memory_budget": "2GB"}, marks=slow
        ),
        pytest.param({"model": "qwen3-8b", "gpus": "8xH100"}, marks=slow),
        pytest.param({"model": "qwen3-0.6b", "gpus": "2xRTX4090", "seq_len": 16384}, marks=slow),
        pytest.param({"model": "qwen3.8-27b", "gpus": "8xB200"}, marks=slow),
    ],
    ids=lambda flags: f"{flags['model']}-{flags['gpus']}",
)
def test_every_dot_of_the_curves_and_the_summarys_advice_build_as_drawn(flags):
    _, report = compile_report(**flags)
    own, *parked = report["budget_curves"]
    assert len(own["points"]) >= 3
    promises = [(point, curve["host_memory"]) for curve in (own, *parked) for point in curve["points"]]
    if more := report["with_more_host_memory"]:
        (flag,) = re.findall(r"--host-memory (\S+)", wording.host_memory(report))
        promises.append((more, parse_size(flag, "--host-memory")))
    for point, host in promises:
        plan = plan_for(**flags | {"memory_budget": point["memory_budget"], "host_memory": host})
        assert plan.step_seconds == pytest.approx(point["predicted_step_seconds"], rel=1e-6)
        assert host <= plan.job.hardware.host_bytes
    for curve in parked:
        budgets, speeds = ([p[key] for p in curve["points"]] for key in ("memory_budget", SPEED))
        for point in own["points"]:
            assert np.interp(point["memory_budget"], budgets, speeds, np.inf, np.inf) >= point[SPEED]


def test_the_summary_names_only_memory_that_would_help():
    def advice(**flags):
        _, report = compile_report(**SMALL | {"layers": 3, "memory_budget": "4.2GB"} | flags)
        report["step_parts"] = [{"part": "recomputation", "seconds": report["predicted_step_seconds"]}]
        return wording.limit(report)[1], wording.host_memory(report), report

    limit, host, report = advice(host_memory="200GB")
    assert "--host-memory" not in limit + host and "A usual node has no more" in host
    limit, host, report = advice()
    faster = plan_for(**SMALL | {"layers": 3, "memory_budget": re.search(r"budget (\S+)", limit)[1]})
    assert faster.step_seconds < report["predicted_step_seconds"]
    assert ("--host-memory" in limit) == ("--host-memory" in host)


def test_a_report_with_no_effort_left_claims_nothing_that_it_did_not_plan(monkeypatch):
    flags = {"model": "qwen3-8b", "gpus": "8xH200", "layers": 4, "seq_len": 16384, "memory_budget": "14GB"}
    _, whole = compile_report(**flags)
    monkeypatch.setattr(effort, "BUILD_NODES", 0)
    _, short = compile_report(**flags)
    assert whole["with_more_host_memory"] and not whole["cut_short"]
    assert short["cut_short"] == ["with_more_host_memory", "budget_curves"]
    assert "may help" in wording.host_memory(short) and "were not tried" in render_page(short)
    (own,) = short["budget_curves"]
    assert [point["predicted_step_seconds"] for point in own["points"]] == [whole["predicted_step_seconds"]]


@pytest.mark.parametrize("allowed", [0, 1500, 3000])
def test_a_search_short_of_effort_still_fits_and_ignores_what_was_planned_before(monkeypatch, allowed):
    job = job_of(**SMALL | {"layers": 3, "memory_budget": "4.2GB"})
    used = Planner(job)
    best, unlimited = used.fastest(), used.effort.nodes
    monkeypatch.setattr(search, "SEARCH_NODES", allowed)
    fresh, again = Planner(job).fastest(), used.fastest()
    assert fresh.peak_bytes <= job.memory_budget and fresh.step_seconds >= best.step_seconds
    assert (fresh.draft.shape, fresh.choices) == (again.draft.shape, again.choices)
    assert allowed or fresh.planner.effort.nodes < unlimited


def test_a_long_stage_shows_itself_on_a_terminal_and_a_short_one_does_not(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(stages, "_QUIET_SECONDS", 600)
    with stages.stage("Quick"):
        pass
    assert terminal.getvalue() == ""
    monkeypatch.setattr(stages, "_QUIET_SECONDS", 0.01)
    with stages.stage("Planning"):
        deadline = time.monotonic() + 30
        while not terminal.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert "Planning: 00:" in terminal.getvalue()
