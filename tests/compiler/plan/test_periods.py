"""A sample of the layers stands for them all."""

from dataclasses import replace

import pytest

from tests.support.plans import unrolled
from trainer_compiler.passes.trainable import define_trainable
from trainer_compiler.plan.choose.periods import MOST_RUNS, Periods
from trainer_compiler.plan.planner import Planner
from trainer_compiler.spec import load_model, make_job

ODD_LAYERS = r"layers\.\d*[13579]\."


@pytest.mark.parametrize(
    ("model", "flags", "layers"),
    [
        ("qwen3-0.6b", {}, [0, 1, 2, 26, 27]),
        ("qwen3-0.6b", {"layers": 4}, [0, 1, 2, 3]),
        ("qwen3-0.6b", {"freeze": ODD_LAYERS}, [0, 1, 2, 3, 26, 27]),
        ("qwen3-0.6b", {"precision": "fp8"}, [*range(7), *range(24, 28)]),
        ("qwen3.5-0.8b", {}, [*range(6), 22, 23]),
    ],
)
def test_the_sample_is_the_ends_and_one_period_of_each_kind(model, flags, layers):
    definition = define_trainable(make_job(load_model(model), "H100", **flags))
    periods = Periods.of(definition)
    assert sorted({it.scope.layer for it in periods.sample(definition).parameters} - {None}) == layers
    for stand_in in periods.sampled:
        tied = {
            tie for tie, other in zip(periods.ties(), periods.stand_ins, strict=True) if other == stand_in
        }
        assert len(tied) <= 2 * MOST_RUNS and all(periods.stand_ins[tie] == stand_in for tie in tied)


@pytest.mark.parametrize(
    ("model", "gpus", "flags"),
    [
        ("qwen3.5-0.8b", "4xH100", {"precision": "fp8", "context_parallel": 2}),
        ("qwen3-0.6b", "2xH100", {"lora_r": 8, "share_prefixes": 2, "gradient_accumulation_steps": 2}),
        ("qwen3-0.6b", "H100", {"freeze": r"embed_tokens|layers\.\d\."}),
        ("qwen3-30b-a3b", "8xH200", {"layers": 12}),
    ],
)
def test_the_sample_predicts_the_whole_model(model, gpus, flags):
    planner = Planner(make_job(load_model(model), gpus, seq_len=8192, **flags))
    plan = planner.smallest
    assert plan.solution.seconds == pytest.approx(plan.step_seconds, rel=0.02)
    assert plan.solution.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.03)
    profiles = planner.estimator.solver(plan.strategy).problem.profiles
    for block, profile in zip(plan.activations.blocks, profiles, strict=True):
        own, stand_in = (
            [replace(it, producer="") for it in b.activations.values()] for b in (block, profile.block)
        )
        assert own == stand_in


def test_a_model_of_hundreds_of_layers_is_solved_as_a_few():
    model = load_model("tiny-hybrid")
    planner = Planner(make_job(replace(model, layer_types=model.layer_types * 100), "cpu"))
    plan = unrolled(planner)
    assert len(plan.activations.blocks) == 202
    assert len(set(planner.estimator.solver(plan.strategy).problem.ties)) < 20
