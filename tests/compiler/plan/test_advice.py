"""Whatever a refusal, a summary or the budget curve suggests is built here, and must do what was said."""

import itertools
import re
import shlex
from dataclasses import replace

import numpy as np
import pytest

from tests.support.reports import compile_report
from trainer_compiler.assets import HARDWARE_SPECS
from trainer_compiler.pipeline import compile_job
from trainer_compiler.plan import advice
from trainer_compiler.plan.choose import estimator
from trainer_compiler.plan.planner import Planner
from trainer_compiler.report import wording
from trainer_compiler.spec import load_model, make_job
from trainer_compiler.spec.job import parse_size
from trainer_compiler.stages import stage
from trainer_runtime.errors import UserError

slow = pytest.mark.slow
SPEED = "predicted_tokens_per_second"


def job_of(model, gpus, add_tokens=(), **flags):
    return make_job(load_model(model, add_tokens), gpus, **flags)


@stage("Planning")  # as a build does, for its fewer garbage collections
def plan_for(**flags):
    return Planner(job_of(**flags)).fastest()


def refused(**flags):
    with pytest.raises(UserError, match=r"does not fit|kernels a step") as error:
        compile_job(job_of(**flags))
    return str(error.value)


def remedies(message):
    """Each as the arguments of `make_job` that it changes."""
    offered = re.search(r"would fit with(?: any one of)?: (.*?)\.( |$)", message)
    for remedy in offered[1].split("; ") if offered else ():
        words = shlex.split(remedy)
        pairs = zip(words[::2], words[1::2], strict=True)
        yield {flag[2:].replace("-", "_"): int(value) if value.isdigit() else value for flag, value in pairs}


def assert_remedies_work(flags):
    message, gpu = refused(**flags), job_of(**flags).hardware
    for change in remedies(message):
        plan = plan_for(**flags | change)
        assert plan, (change, message)
        job = plan.job
        assert job.memory_budget <= gpu.memory_bytes - gpu.reserve_bytes
        assert "host_memory" not in change or job.host_memory <= gpu.host_bytes
        assert "gpus" not in change or job.ranks <= gpu.gpus_per_node or job.ranks % gpu.gpus_per_node == 0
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


def test_a_gpu_of_ones_own_is_named_by_its_file(tmp_path):
    spec = tmp_path / "my gpu.toml"
    spec.write_text((HARDWARE_SPECS / "rtx4090.toml").read_text().replace("RTX4090", "Mine"))
    assert "gpus" in assert_remedies_work(
        {"model": "qwen3-8b", "gpus": f"1x{spec}", "layers": 2, "seq_len": 64}
    )


def test_the_owner_of_one_gpu_is_told_of_fp8():
    flags = {"model": "qwen3.8-27b", "gpus": "1xL40S", "layers": 8, "seq_len": 1024, "lora_r": 32}
    assert "base_precision" in assert_remedies_work(flags | {"memory_budget": "11GB"})
    assert "An fp8 base costs loss" in refused(**flags, precision="fp8", memory_budget="11GB")
    assert "--precision" not in refused(**flags | {"gpus": "1xA100", "memory_budget": "11GB"})


def test_lora_is_not_offered_beside_the_head_that_refuses_it():
    flags = {"model": "qwen3.5-0.8b", "gpus": "1xH100", "layers": 4, "seq_len": 256, "memory_budget": "4GB"}
    assert "--lora-r" in refused(**flags) and "--lora-r" not in refused(**flags, train_mtp=True)


def test_flags_that_cost_memory_are_weighed():
    flags = SMALL | {"layers": 2, "gradient_accumulation_steps": 4, "share_prefixes": 2}
    flags["memory_budget"] = Planner(job_of(**flags)).smallest.peak_bytes * 98 // 100
    assert {"gradient_accumulation_steps", "share_prefixes"} <= assert_remedies_work(flags)


def test_two_flags_are_named_where_no_one_is_enough():
    flags = {"model": "qwen3-8b", "gpus": "cpu", "layers": 2, "seq_len": 16384, "memory_budget": "7GB"}
    job = job_of(**flags)
    with pytest.raises(UserError, match="No one flag is enough") as error:
        compile_job(replace(job, hardware=replace(job.hardware, memory_bytes=job.memory_budget)))
    (change,) = remedies(str(error.value))
    assert len(change) == 2 and plan_for(**flags | change)


def test_no_budget_inside_the_reserve_is_offered():
    job = job_of(**SMALL | {"layers": 1, "seq_len": 256})
    needed = Planner(job).smallest.peak_bytes
    gpu = replace(job.hardware, memory_bytes=needed + 10**8, reserve_bytes=2 * 10**8)
    with pytest.raises(UserError, match="does not fit") as error:
        compile_job(replace(job, hardware=gpu, memory_budget=needed - 10**8))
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
    for module in (estimator, advice):
        monkeypatch.setattr(module, "MOST_LAUNCHES", 300)
    flags = {"model": "qwen3-0.6b", "gpus": "1xH200", "layers": 1, "seq_len": 131072}
    shared, change = remedies(refused(**flags))
    assert shared.keys() == {"gpus", "context_parallel"} and plan_for(**flags | shared)
    compiled = compile_job(job_of(**flags | change))
    launches = sum(len(getattr(item, "calls", ())) for item in compiled.program.entries["micro_step"])
    assert 100 < launches <= 450 and change["seq_len"] >= 32768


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
    own, *offloading = report["budget_curves"]
    assert len(own["points"]) >= 3
    promises = [(point, curve["host_memory"]) for curve in (own, *offloading) for point in curve["points"]]
    if more := report["with_more_host_memory"]:
        (flag,) = re.findall(r"--host-memory (\S+)", wording.host_memory(report))
        promises.append((more, parse_size(flag, "--host-memory")))
    for point, host in promises:
        plan = plan_for(**flags | {"memory_budget": point["memory_budget"], "host_memory": host})
        assert plan.step_seconds == pytest.approx(point["predicted_step_seconds"], rel=1e-6)
        assert host <= plan.job.hardware.host_bytes
    for curve in offloading:
        budgets, speeds = ([p[key] for p in curve["points"]] for key in ("memory_budget", SPEED))
        for point in own["points"]:
            assert np.interp(point["memory_budget"], budgets, speeds, np.inf, np.inf) >= point[SPEED]


def test_the_summary_names_only_memory_that_would_help():
    def summary(**flags):
        _, report = compile_report(**SMALL | {"layers": 3, "memory_budget": "4.2GB"} | flags)
        report["step_parts"] = [{"part": "recomputation", "seconds": report["predicted_step_seconds"]}]
        return wording.limit(report)[1], wording.host_memory(report), report

    limit, host, report = summary(host_memory="200GB")
    assert "--host-memory" not in limit + host and "A usual node has no more" in host
    limit, host, report = summary()
    faster = plan_for(**SMALL | {"layers": 3, "memory_budget": re.search(r"budget (\S+)", limit)[1]})
    assert faster.step_seconds < report["predicted_step_seconds"]
    assert ("--host-memory" in limit) == ("--host-memory" in host)
