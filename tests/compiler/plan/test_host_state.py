"""Optimizer state in host memory: the same bits, the checker's proof, and when the planner chooses it."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.support.gpus import card
from tests.support.models import compile_program
from tests.support.plans import checked_program, unrolled
from tests.support.reports import compile_report
from tests.support.trainers import LLAMA, assert_same_run, small_job, stopping_after, trainer
from tests.support.updates import random_row, run_updates
from trainer_compiler import pipeline
from trainer_compiler.checker import InvalidProgram, check_program
from trainer_compiler.passes.groups import lay_out_groups
from trainer_compiler.plan.choose.placement import Placement
from trainer_compiler.plan.choose.solver import Solver
from trainer_compiler.plan.choose.strategy import Strategy
from trainer_compiler.plan.planner import Planner
from trainer_compiler.spec import load_model, make_job
from trainer_compiler.spec.model_sources import model_from_config
from trainer_runtime.errors import UserError
from trainer_runtime.hosting import Hosting
from trainer_runtime.package import program_file
from trainer_runtime.program import Compute, Transfer
from trainer_runtime.weights.scratch import RandomWeights

# Its state far outweighs its activations.
DEEP = LLAMA | {"num_hidden_layers": 8, "hidden_size": 64, "intermediate_size": 160}
PLENTY = 10**9


def job_for(gpus="2xcpu", **flags):
    return make_job(model_from_config(DEEP, "deep"), gpus, seq_len=16, **flags)


def placed(job, moments=0.0, masters=0.0, prefetch_depth=1):
    """A Program with those shares of its groups' state in host memory, whether or not it needs to."""
    planner = Planner(job)
    names = [group.name for group in lay_out_groups(planner.estimator.model.parameters, job.ranks)]
    placement = Placement(*(frozenset(names[: round(it * len(names))]) for it in (moments, masters)))
    strategy = Strategy(planner.estimator.tilings[0], prefetch_depth)
    return checked_program(unrolled(planner, strategy=strategy, placement=placement))


def in_host(program, part):
    return sum(getattr(group, part).arena == "host" for group in program.groups) / len(program.groups)


def bits(program, package=None, hosting=None):
    rng, job = np.random.default_rng(0), program.job
    rows = job.ranks * job.accumulation_steps
    updates = [[random_row(rng, job.seq_len, [9, 7], 50) for _ in range(rows)] for _ in range(3)]
    trace = run_updates(
        program, RandomWeights(program.model, 0), updates, package, hosting, learning_rate=0.01
    )
    return trace.outcomes, {name: values.tobytes() for name, values in trace.weights.items()}


@pytest.mark.parametrize(
    ("gpus", "flags", "depth"),
    [("cpu", {}, 0), ("2xcpu", {"gradient_accumulation_steps": 2}, 1), ("cpu", {"precision": "fp8"}, 2)],
)
def test_results_keep_their_bits_in_any_legal_order(gpus, flags, depth):
    job = job_for(gpus, **flags)
    on_the_gpu, some, everything = placed(job), placed(job, 0.5, 0, depth), placed(job, 1, 1, depth)
    assert 0 < in_host(some, "second_moment") < 1 and in_host(some, "master") == 0
    assert in_host(everything, "first_moment") == in_host(everything, "master") == 1
    hostile = Hosting(threads=True, debug_seed=depth)
    assert (
        bits(some, hosting=hostile) == bits(everything, hosting=hostile) == bits(on_the_gpu, hosting=hostile)
    )


def test_the_checker_follows_state_through_the_gpu():
    program = placed(job_for(), 1, 1)
    update = program.entries["update"]
    first, second = [i for i in update if isinstance(i, Transfer) and "write_first_moment" in i.label][:2]
    fetch = next(i for i in update if isinstance(i, Transfer) and i.source == first.destination)
    step = next(i for i in update if isinstance(i, Compute) and fetch.destination in i.inputs)
    clear = Compute("to_host", "stray", "clear", {}, (first.source,), (first.source,), (), ())
    other = next(g.second_moment for g in program.groups if g.first_moment == first.destination)

    def refused(words, old, *new):
        changed = tuple(each for item in update for each in (new if item is old else [item]))
        with pytest.raises(InvalidProgram, match=words):
            check_program(replace(program, entries=program.entries | {"update": changed}))

    refused("does not return to host memory", first)
    refused("does not return to host memory", first, clear, first)
    refused("does not return to host memory", fetch, replace(fetch, source=other))
    refused("writes first_moment/", second, second, replace(second, label="again"))
    refused("does not return|exactly one step|race", step)


def test_moments_leave_first_when_a_job_does_not_fit(tmp_path, monkeypatch):
    least = Planner(job_for("cpu")).smallest.peak_bytes
    roomy = trainer(DEEP, host_memory=PLENTY)
    master = sum(4 * group.master.size for group in roomy.program.groups)
    assert in_host(roomy.program, "first_moment") == 0
    tight, tighter = (
        trainer(DEEP, memory_budget=least - int(share * master), host_memory=PLENTY) for share in (0.5, 2)
    )
    assert 0 < in_host(tight.program, "first_moment") < 1
    assert all(group.master.arena == "device" for group in tight.program.groups[1:-1])
    assert in_host(tighter.program, "first_moment") == 1 and in_host(tighter.program, "master") > 0
    with pytest.raises(UserError, match="does not fit"):
        trainer(DEEP, memory_budget=least - master, host_memory=master // 2)

    # A run may stop with its state in one place, and go on with it in another.
    job = small_job(tmp_path, DEEP, rows=4, resume=True)
    roomy.run("train", **job | {"output_dir": tmp_path / "unbroken"}).succeeded()
    with stopping_after(2, monkeypatch):
        tighter.run("train", **job)
    assert "Resuming from" in tight.run("train", **job).succeeded().stderr
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


# Its state leaves little room for activations, and the link cannot offload them all in time.
CROWDED = {"layers": 6, "seq_len": 16384, "memory_budget": "28GB"}


@pytest.mark.parametrize(("micro_steps", "pays"), [(1, False), (32, True)])
def test_state_that_fits_on_the_gpu_leaves_it_only_if_that_is_faster(micro_steps, pays):
    flags = CROWDED | {"gradient_accumulation_steps": micro_steps, "host_memory": "100GB"}
    job = make_job(load_model("qwen3-8b"), "2xH100", **flags)
    planner = Planner(job)
    plan = planner.fastest()
    stays = replace(plan.estimator.solver(plan.strategy).problem, trained=[])
    on_the_gpu = planner.unroll(plan.strategy, Solver(stays).fastest(job.memory_budget, job.host_memory))
    assert (plan.step_seconds < 0.99 * on_the_gpu.step_seconds) == pays == (plan.host_bytes("state") > 0)
    assert plan.step_seconds < 1.005 * on_the_gpu.step_seconds


def test_the_summary_offers_host_memory_that_only_state_would_use():
    flags = CROWDED | {"gradient_accumulation_steps": 32, "gpus": "2xH100", "model": "qwen3-8b"}
    _, ample = compile_report(**flags, host_memory="200GB")
    activations = ample["host_bytes"] - ample["host_state_bytes"]
    _, report = compile_report(**flags, host_memory=activations + 10**9)
    more = report["with_more_host_memory"]
    assert more["host_memory"] >= 0.95 * ample["host_bytes"]
    assert more["predicted_step_seconds"] == pytest.approx(ample["predicted_step_seconds"], rel=0.005)


@pytest.mark.slow
def test_a_refusal_names_host_memory_and_adapters_and_both_fit():
    with pytest.raises(UserError, match="--lora-r 32") as refusal:
        compile_program("qwen3-8b", "1xH100")
    host = re.search(r"--host-memory (\w+)", str(refusal.value))[1]
    assert in_host(compile_program("qwen3-8b", "1xH100", host_memory=host), "second_moment") > 0
    assert compile_program("qwen3-8b", "1xH100", lora_r=32).frozen


@pytest.mark.gpu
def test_a_gpu_gives_the_same_bits(tmp_path):
    job = make_job(load_model("small-hybrid"), f"1x{card()}", seq_len=64)
    lean = replace(job, host_memory=10 * PLENTY)
    lean = replace(lean, memory_budget=Planner(lean).smallest.peak_bytes)
    results = []
    for name, each in [("roomy", job), ("lean", lean)]:
        pipeline.build(each, tmp_path / name)
        program = program_file.load(tmp_path / name)
        assert (in_host(program, "master") > 0) == (name == "lean")
        results.append(bits(program, tmp_path / name))
    assert results[0] == results[1]
