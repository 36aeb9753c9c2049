"""The benchmarks of drawn jobs and beside Unsloth, with tiny models on the CPU."""

import json
from itertools import islice

import pytest

from benchmarks.beside_unsloth import write_unsloth_folder
from benchmarks.jobs.__main__ import planned
from benchmarks.jobs.draw import LORA_RANKS, MODELS, draw_jobs
from benchmarks.jobs.floors import update_gap
from tests.benchmarks.test_comparisons import run_benchmark
from tests.support.models import CONFIGS
from trainer_compiler.spec import load_model, make_job


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "tiny.json").write_text(
        json.dumps(CONFIGS["llama"] | {"model_type": "llama", "hidden_size": 132})
    )
    return tmp_path / "tiny.json"


def test_a_seed_draws_the_same_valid_jobs_of_every_kind():
    drawn, again, other = (
        list(islice(draw_jobs(seed, MODELS, "H100", (1000, 32768)), 100)) for seed in (0, 0, 1)
    )
    assert drawn == again != other
    assert {it.lora_r for it in drawn} == {None, *LORA_RANKS} and {it.model for it in drawn} == set(MODELS)
    jobs = [make_job(load_model(it.model), **it.keywords) for it in drawn]
    assert {job.precision for job in jobs} == {"bf16", "fp8"}
    assert all(1000 <= job.seq_len <= 32768 for job in jobs)


@pytest.mark.parametrize("lora_r", [None, 8])
def test_a_gaps_parts_are_what_lies_above_the_floor(lora_r):
    plan = planned("qwen3-0.6b", {"gpus": "H100", "layers": 2, "seq_len": 1024, "lora_r": lora_r})
    gap = update_gap(plan)
    assert plan.model_flops / plan.job.hardware.peak_flops < gap.floor < gap.seconds == plan.step_seconds
    assert sum(gap.parts.values()) == pytest.approx(gap.seconds - gap.floor)
    assert ("thin matmul" in gap.parts) == bool(lora_r)


@pytest.mark.slow
def test_a_job_is_timed_through_each_interface_until_the_time_runs_out(request, tiny):
    flags = "--gpu=cpu", "--model", tiny, "--rows", 32, 64, "--jobs=1", "--seconds=0.01"
    timed = json.loads(run_benchmark(request, "jobs", *flags, "--profile").stdout.splitlines()[-1])
    assert {it["interface"] for it in timed["findings"]} == {"train", "python", "eval"}
    assert all(
        it["start"]["seconds"] > it["start"]["parts"]["Python and imports"] for it in timed["findings"]
    )
    late = json.loads(run_benchmark(request, "jobs", *flags, "--time-limit=0").stdout.splitlines()[-1])
    assert not late["findings"] and [*late["left_out"].values()] == ["The time ran out."]


@pytest.mark.slow
def test_transformers_loads_the_folder_that_unsloth_is_given(tiny, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    write_unsloth_folder(str(tiny), tmp_path / "model")
    model, found = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert model.config.architectures == ["LlamaForCausalLM"] and not found["missing_keys"]
    assert AutoTokenizer.from_pretrained(tmp_path / "model").pad_token == "<pad>"


@pytest.mark.slow
def test_ours_are_timed_without_unsloth(request, tiny):
    finished = run_benchmark(
        request, "beside_unsloth", "--gpu=cpu", "--model", tiny, "--seq-len=32", "--steps=1"
    )
    results = json.loads(finished.stdout.splitlines()[-1])
    assert [*results] == ["Ours, bf16", "Ours, fp8"] and all(
        it["step_seconds"] > 0 for it in results.values()
    )
