"""Frozen weights in host memory: the same bits, where the planner puts them, and what it says of them."""

import random
import re
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.compiler.plan.test_advice import refused
from tests.compiler.plan.test_host_state import DEEP, PLENTY, bits
from tests.support.gpus import card
from tests.support.plans import at_random, checked_program, only_tiling, unrolled
from tests.support.reports import compile_report
from tests.support.trainers import HYBRID_MIXTURE, MIXTURE, assert_same_run, small_job, trainer
from trainer_compiler import pipeline
from trainer_compiler.cli import auto_host
from trainer_compiler.cli.auto_host import with_enough_host_memory
from trainer_compiler.cli.run_job import job_for_run
from trainer_compiler.plan.choose.placement import Placement
from trainer_compiler.plan.choose.strategy import Strategy
from trainer_compiler.plan.planner import Planner
from trainer_compiler.report import wording
from trainer_compiler.spec import job as job_spec
from trainer_compiler.spec import load_model, make_job
from trainer_compiler.spec.job import parse_size
from trainer_compiler.spec.model_sources import model_from_config
from trainer_runtime import api
from trainer_runtime.hosting import Hosting
from trainer_runtime.package import program_file
from trainer_runtime.program import Transfer
from trainer_runtime.training.output_folder import OutputFolder
from trainer_runtime.training.request import Request

slow = pytest.mark.slow
GB = 10**9
DENSE = DEEP | {"num_hidden_layers": 4}
LORA = {"lora_r": 2, "precision": "bf16"}
FP8, FP8_BASE = LORA | {"precision": "fp8"}, LORA | {"precision": "fp8", "base_precision": "fp8"}
# Its frozen weights are twice its budget.
SMALL_GPU = {"model": "qwen3-8b", "gpus": "1xRTX4090", "layers": 20, "lora_r": 8, "memory_budget": "5.5GB"}


def streamed_share(program):
    sizes = [(group.weights.arena == "host", group.weights.size) for group in program.frozen]
    return sum(size for in_host, size in sizes if in_host) / sum(size for _, size in sizes)


def smallest_budget(job):
    return Planner(replace(job, host_memory=10 * PLENTY)).smallest.peak_bytes


@pytest.mark.parametrize(
    ("config", "gpus", "flags", "depth", "shards"),
    [
        (DENSE | {"tie_word_embeddings": True}, "cpu", LORA, 1, False),
        (DENSE, "2xcpu", FP8, 2, True),
        (DENSE, "cpu", FP8_BASE, 0, False),
        (DENSE, "2xcpu", {"freeze": [r"layers\.0\.|mlp|embed"], "precision": "fp8-backward"}, 1, False),
        (HYBRID_MIXTURE, "cpu", LORA, 1, False),
        (MIXTURE, "cpu", FP8, 1, False),
        (MIXTURE, "2xcpu", FP8_BASE, 1, True),
    ],
    ids=["tied", "fp8", "fp8 base", "freeze", "experts", "experts in fp8", "experts with an fp8 base"],
)
def test_streaming_keeps_the_bits_in_any_legal_order(config, gpus, flags, depth, shards):
    planner = Planner(make_job(model_from_config(config, "test"), gpus, seq_len=16, **flags))
    strategy, rng = Strategy(planner.estimator.tilings[0], depth, shards), random.Random(depth)
    resident = checked_program(unrolled(planner))
    names = [group.name for group in resident.frozen]
    expected = bits(resident)
    for streamed in names, names[1::2]:
        placement = Placement(streamed=frozenset(streamed))
        program = checked_program(unrolled(planner, at_random(rng), strategy, placement))
        assert [group.name for group in program.frozen if group.weights.arena == "host"] == streamed
        assert bits(program, hosting=Hosting(threads=True, debug_seed=depth)) == expected
        # Each pass fetches a group at most once for each block that reads it.
        sources = [it.source for it in program.entries["micro_step"] if isinstance(it, Transfer)]
        assert max(sources.count(group.weights) for group in program.frozen) in (2, 3)


KILLED_AFTER_A_SAVE = """
import os, runpy, signal, sys
from pathlib import Path
package, output = sys.argv[1], Path(sys.argv[sys.argv.index("--output-dir") + 1])
sys.path.insert(0, package)
from trainer_runtime.training.loop import Loop
agree = Loop._agree
def die(loop):
    if any(output.glob("checkpoint-*")) and not (output / "final").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return agree(loop)
Loop._agree = die
sys.argv = sys.argv[1:]
runpy.run_path(package, run_name="__main__")
"""


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (DEEP, LORA),
        pytest.param(DEEP, FP8, marks=slow),
        pytest.param(DEEP, FP8_BASE, marks=slow),
        pytest.param(MIXTURE | {"num_hidden_layers": 8}, LORA, marks=slow),
        pytest.param(MIXTURE | {"num_hidden_layers": 8}, FP8_BASE, marks=slow),
    ],
)
def test_a_streamed_run_that_is_killed_resumes_to_the_bits_of_a_resident_one(config, flags, tmp_path):
    resident = trainer(config, **flags)
    job = make_job(model_from_config(config, "test"), "cpu", seq_len=resident.program.job.seq_len, **flags)
    streamed = trainer(config, **flags, memory_budget=smallest_budget(job), host_memory=10 * PLENTY)
    assert streamed_share(resident.program) == 0 and streamed_share(streamed.program) > 0.5

    run = small_job(tmp_path, config, rows=12, resume=True, save_steps=2)
    resident.run("train", **run | {"output_dir": tmp_path / "unbroken"}).succeeded()
    words = [f"--{name}" for name in ("resume", "save-steps=2", "learning-rate=0.01")]
    words += ["--model", run["model"], "--data", run["data"], "--output-dir", run["output_dir"]]
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_A_SAVE, streamed.folder, "train", *words])
    assert killed.returncode == -signal.SIGKILL
    assert "Resuming from" in streamed.run("train", **run).succeeded().stderr
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


def test_the_report_names_the_row_that_hides_the_streaming():
    compiled, short = compile_report(**SMALL_GPU, seq_len=1024, host_memory="16GB", with_tradeoffs=False)
    assert 0.5 < streamed_share(compiled.program) < 1
    assert short["peak_bytes"] <= 5.5 * GB and short["host_frozen_bytes"] <= short["host_bytes"] <= 16 * GB
    plan = compiled.plan
    assert plan.solution.seconds == pytest.approx(plan.step_seconds, rel=0.05)
    row = short["with_longer_row"]
    assert re.search(
        rf"The wait is \d\d% of the step; --seq-len {row['seq_len']} ", wording.host_memory(short)
    )
    longer = Planner(replace(plan.job, seq_len=row["seq_len"])).fastest()
    waiting = longer.training.timeline.exposed["to_device"] / longer.step_seconds
    assert waiting == pytest.approx(row["waiting_share"], abs=0.02) and waiting < 0.05


def test_too_little_host_memory_is_refused_with_the_amount_needed():
    flags = SMALL_GPU | {"seq_len": 1024}
    amount = parse_size(re.search(r"--host-memory (\w[\w.]*B)", refused(**flags, host_memory="2GB"))[1], "")
    job = make_job(load_model(flags.pop("model")), **flags, host_memory=amount)
    assert Planner(job).fastest().memory.arena_bytes["host"] <= amount
    assert not Planner(replace(job, host_memory=amount * 9 // 10)).fastest()

    # With no flag, a job takes what it needs beyond the usual share, but no more than the machine has.
    chosen = with_enough_host_memory(replace(job, host_memory=100 * GB), least=GB).host_memory
    assert amount <= chosen <= 1.5 * amount
    assert with_enough_host_memory(replace(job, host_memory=100 * GB), least=50 * GB).host_memory == 50 * GB
    assert with_enough_host_memory(replace(job, host_memory=3 * GB), least=GB).host_memory == 3 * GB


def test_train_fits_the_row_and_the_host_memory_to_a_small_gpu(tmp_path, monkeypatch):
    # So little is free that the usual share is too little.
    monkeypatch.setattr(job_spec, "spare_host_memory", lambda ranks: 4 * GB)
    monkeypatch.setattr(auto_host, "spare_host_memory", lambda ranks, pinned_share: 7 * GB)
    (data := tmp_path / "texts.jsonl").write_text(200 * f'{{"text": "{"word " * 200}"}}\n')
    options = api.TrainingOptions(num_train_epochs=100)
    request = Request(None, (str(data),), OutputFolder(tmp_path / "out"), options, api.DataOptions())
    flags = dict(SMALL_GPU)
    job = job_for_run(flags.pop("model"), flags, request, api.Hosting())
    assert 4 * GB < job.host_memory <= 7 * GB and 2048 <= job.seq_len < job.model.seq_len
    assert Planner(job).fits(job.memory_budget)


def test_a_forecast_for_another_machine_is_not_held_to_this_ones_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(job_spec, "spare_host_memory", lambda ranks: 0)
    monkeypatch.setattr(auto_host, "spare_host_memory", lambda ranks, pinned_share: 0)
    monkeypatch.setattr("trainer_compiler.cli.run_job.local_gpus", list)
    (data := tmp_path / "texts.txt").write_text("word " * 200)
    output = OutputFolder(tmp_path / "out")
    request = Request(None, (str(data),), output, api.TrainingOptions(), api.DataOptions())
    flags = SMALL_GPU | {"seq_len": 2048}
    model = flags.pop("model")
    run, forecast = (job_for_run(model, flags, request, api.Hosting(), dry) for dry in (False, True))
    assert run.host_memory == 0 and Planner(forecast).fits(forecast.memory_budget) and forecast.host_memory


def the_27b(gpus, **flags):
    plan = Planner(make_job(load_model("qwen3.8-27b"), gpus, lora_r=32, **flags)).fastest()
    assert plan.peak_bytes <= plan.job.memory_budget
    assert plan.memory.arena_bytes["host"] <= plan.job.host_memory
    return plan


@pytest.mark.parametrize(
    "flags",
    [
        {"host_memory": "48GB"},
        pytest.param({"host_memory": "24GB", "precision": "fp8", "base_precision": "fp8"}, marks=slow),
    ],
    ids=["bf16", "fp8"],
)
def test_the_27b_plans_for_one_rtx_4090(flags):
    plan = the_27b("1xRTX4090", seq_len=4096, **flags)
    streaming = 2 * plan.host_bytes("frozen") / plan.cost.host_rate
    assert plan.training.timeline.exposed["to_device"] < 0.2 * streaming, "most of it must be hidden"


@slow
def test_the_27b_in_a_small_gpus_memory_is_predicted_to_be_nearly_as_fast():
    small = the_27b("1xH100", seq_len=8192, memory_budget="22.5GB", host_memory="64GB")
    assert small.step_seconds < 1.25 * the_27b("1xH100", seq_len=8192).step_seconds


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [LORA, FP8, FP8_BASE], ids=["bf16", "fp8", "fp8 base"])
def test_a_gpu_gives_the_same_bits_when_it_streams(flags, tmp_path, monkeypatch):
    only_tiling(monkeypatch, 64, 64)
    job = make_job(load_model("small-hybrid"), f"1x{card()}", seq_len=64, **flags | {"lora_r": 8})
    lean, results = replace(job, memory_budget=smallest_budget(job), host_memory=10 * PLENTY), []
    for name, each in [("resident", job), ("streamed", lean)]:
        pipeline.build(each, tmp_path / name)
        program = program_file.load(tmp_path / name)
        assert (streamed_share(program) > 0) == (name == "streamed")
        results.append(bits(program, tmp_path / name))
    assert results[0] == results[1]
