"""Dropout, saved modules and token rows through whole runs, DPO and the engine."""

import json

import pytest

from tests.runtime.training.test_dpo import dpo, job  # noqa: F401
from tests.support.adapters import causal_lm, load_strictly, loss_of
from tests.support.engines import bits, open_engine, rollouts
from tests.support.trainers import (
    LLAMA,
    MIXTURE,
    assert_same_run,
    metrics,
    small_job,
    stopping_after,
    trainer,
    write_source,
)
from trainer_compiler.plan.planner import Planner
from trainer_compiler.spec import make_job
from trainer_compiler.spec.model_sources import model_from_config

DROPOUT = {"lora_r": 2, "lora_dropout": 0.3}
EVERYTHING = DROPOUT | {
    "lora_modules_to_save": "norm",
    "lora_trainable_token_indices": [3, 4],
    "lora_rank_pattern": {"v_proj": 3},
    "lora_alpha_pattern": {"up_proj": 5},
}
WIDER = LLAMA | {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}


def losses(output):
    return [record["loss"] for record in metrics(output) if "loss" in record]


def test_dropout_keeps_its_bits_through_recomputing_and_a_resume(tmp_path, monkeypatch):
    run = small_job(tmp_path, WIDER, rows=4, resume=True, threads=True)
    least = Planner(
        make_job(model_from_config(WIDER, "test-model"), "cpu", seq_len=16, **DROPOUT)
    ).smallest.peak_bytes
    roomy, tight = trainer(WIDER, **DROPOUT), trainer(WIDER, memory_budget=least, **DROPOUT)
    recomputed = [
        it.label for it in tight.program.entries["micro_step"] if "recompute" in getattr(it, "label", "")
    ]
    assert any("lora_a" in label for label in recomputed)
    roomy.run("train", **run | {"output_dir": tmp_path / "unbroken"}).succeeded()
    with stopping_after(2, monkeypatch):
        assert tight.run("train", **run).status == 143
    trainer(WIDER, lora_r=2).run("train", **run).refused("another --lora-dropout (0.3, not 0.0)")
    tight.run("train", **run).succeeded()
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


def test_masks_follow_the_seed_and_the_row_but_not_the_ranks_and_evaluation_has_none(tmp_path):
    run = small_job(tmp_path, rows=4, threads=True, no_shuffle=True)
    trainer(lora_r=2).run("train", **run | {"output_dir": tmp_path / "first"}).succeeded()
    run |= {
        "adapter": tmp_path / "first/final",
        "eval_data": run["data"],
        "learning_rate": 0,
        "num_train_epochs": 2,
    }

    def train(name, built, **flags):
        built.run("train", **run | {"output_dir": tmp_path / name}, **flags).succeeded()
        return losses(tmp_path / name), metrics(tmp_path / name)[-1]["eval_loss"]

    plain, evaluated = train("plain", trainer(lora_r=2), gradient_accumulation_steps=2)
    dropped, same = train("dropped", trainer(**DROPOUT), gradient_accumulation_steps=2)
    other_seed, _ = train("seed", trainer(**DROPOUT), gradient_accumulation_steps=2, seed=1)
    assert plain[:2] == plain[2:] and len({*plain, *dropped, *other_seed}) == 10
    assert train("ranks", trainer(gpus="2xcpu", **DROPOUT))[0] == pytest.approx(dropped, rel=1e-6)
    assert same == pytest.approx(evaluated, rel=1e-6)
    assert json.loads((tmp_path / "dropped/final/adapter_config.json").read_text())["lora_dropout"] == 0.3


@pytest.mark.parametrize(
    "flags",
    [
        {},
        pytest.param({"precision": "fp8"}, marks=pytest.mark.slow),
        {"precision": "fp8", "base_precision": "fp8"},
    ],
    ids=str,
)
def test_a_new_adapter_starts_as_the_base_and_peft_loads_the_result(tmp_path, flags):
    run = small_job(tmp_path, WIDER, rows=2, threads=True, max_steps=6, eval_on_start=True)
    built, tolerance = trainer(WIDER, "2xcpu", **EVERYTHING, **flags), 0.03 if flags else 1e-5
    built.run("train", **run, eval_data=run["data"]).succeeded()
    start, *_, end = metrics(tmp_path / "out")
    assert start["eval_loss"] == pytest.approx(loss_of(causal_lm(run["model"]), run["data"]), rel=tolerance)
    served = load_strictly(causal_lm(run["model"]), tmp_path / "out/final")
    assert (
        0.9 * start["eval_loss"]
        > end["eval_loss"]
        == pytest.approx(loss_of(served, run["data"]), rel=tolerance)
    )


def test_peft_loads_a_mixtures_adapter_with_dropout_and_a_saved_router(tmp_path):
    run, final = small_job(tmp_path, MIXTURE, rows=2), tmp_path / "out/final"
    built = trainer(MIXTURE, **DROPOUT, lora_modules_to_save="mlp.gate", lora_rank_pattern={"down_proj": 3})
    ours = built.run("train", **run, eval_data=run["data"]).succeeded().json["eval_loss"]
    assert loss_of(load_strictly(causal_lm(run["model"]), final), run["data"]) == pytest.approx(
        ours, rel=1e-5
    )


def test_the_engine_has_no_dropout_and_its_reference_is_the_bare_base(tmp_path):
    source, documents = write_source(tmp_path / "source", WIDER), rollouts()
    built = trainer(WIDER, "2xcpu", **EVERYTHING)
    with open_engine(built, source) as engine:
        before = engine.forward(documents)
        engine.forward_backward(documents)
        engine.optim_step(0.1)
        after = engine.forward(documents)
        assert bits(engine.forward(documents, reference=True)) == bits(before) != bits(after)
        engine.save_state(tmp_path / "state")
        assert bits(engine.forward_backward(documents).logprobs) == bits(after)
        load_strictly(causal_lm(source), engine.save_weights(tmp_path / "served"))
    with open_engine(built, source, resume=tmp_path / "state") as engine:
        assert bits(engine.forward(documents, reference=True)) == bits(before)
        assert bits(engine.forward(documents)) == bits(after)


def test_dpos_reference_is_the_bare_base(job):  # noqa: F811
    dpo(**EVERYTHING).run("train", **job, max_steps=3).succeeded()
    first, *_, last = metrics(job["output_dir"])
    assert first["rewards/margins"] == 0 != last["rewards/margins"]


def test_a_package_takes_only_its_own_dropout(tmp_path):
    run = small_job(tmp_path, rows=1, dry_run=True)
    trainer(**DROPOUT).run("train", **run, lora_dropout=0.3).succeeded()
    trainer(**DROPOUT).run("train", **run, lora_dropout=0).refused("--lora-dropout of 0.3")


def test_it_rehearses_and_checks():
    built = trainer(WIDER, "2xcpu", **EVERYTHING)
    assert built.run("rehearse", steps=1).succeeded().json["grad_norm"] > 0
    built.run("check").succeeded()
