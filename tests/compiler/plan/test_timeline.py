"""The price of the multiprocessors that NCCL holds."""

from dataclasses import replace

import pytest

from tests.support.plans import unrolled
from trainer_compiler.ops.movement.transfers import Exchange
from trainer_compiler.plan.planner import Planner
from trainer_compiler.plan.schedule.timeline import _slowed_end
from trainer_compiler.spec import load_model, make_job


def with_and_without(gpus):
    job = make_job(load_model("qwen3-8b"), gpus, layers=3)
    free = replace(job, hardware=replace(job.hardware, collective_multiprocessors=0))
    return unrolled(Planner(job)), unrolled(Planner(free))


@pytest.mark.parametrize(
    ("collectives", "end"),
    [
        ([(0, 10), (20, 30)], 14),
        ([(0, 99)], 18),
        ([(8, 12)], 15),
        ([(13, 99)], 15),
        ([(10, 12), (14, 99)], 16),
        ([(10, 12), (11, 12)], 15),
    ],
)
def test_a_kernel_runs_at_half_speed_for_as_long_as_half_the_gpu_is_held(collectives, end):
    assert _slowed_end(10, 14, collectives, 0.5) == end


def test_matmuls_lose_the_held_share_of_the_time_that_collectives_run_beside_them():
    held, free = with_and_without("8xH200")
    assert held.memory.buffers == free.memory.buffers
    rehearsed = [plan.training.timeline.update_start - plan.contention_seconds for plan in (held, free)]
    assert rehearsed[0] == pytest.approx(rehearsed[1])

    cost, timeline = held.cost, held.training.timeline
    spans = list(zip(held.training.graph.nodes, timeline.starts, timeline.ends, strict=True))
    collectives = [(start, end) for node, start, end in spans if isinstance(node.operator, Exchange)]
    kernels = [span for span in spans if span[0].operator.stream == "compute"]
    overlap = sum(
        max(0, min(end, last) - max(start, first))
        for node, start, end in kernels
        for first, last in collectives
        if node.operator.flops(node.input_types)
    )
    lost = sum(end - start - cost.seconds(node) for node, start, end in kernels) - timeline.interference
    assert lost == pytest.approx(24 / 132 * overlap)
    assert 0 < held.contention_seconds - free.contention_seconds < 0.1 * timeline.end


def test_a_rehearsals_prediction_does_not_depend_on_the_links():
    job = make_job(load_model("qwen3-8b"), "8xH200", layers=3, seq_len=512)
    rates = job.hardware.rates | {"collective": replace(job.hardware.rates["collective"], value=50e9)}
    fast, slow = (
        unrolled(Planner(it)) for it in (job, replace(job, hardware=replace(job.hardware, rates=rates)))
    )
    assert slow.step_seconds > 2 * fast.step_seconds
    expected = fast.step_seconds - fast.contention_seconds
    assert slow.step_seconds - slow.contention_seconds == pytest.approx(expected, rel=0.05)


def test_one_gpu_pays_nothing():
    held, free = with_and_without("H200")
    assert held.training.timeline == free.training.timeline and held.contention_seconds == 0
