"""Whole runs with the multi-token prediction head: their figures, checkpoints, exports and evaluation."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from tests.support.trainers import (
    HYBRID,
    HYBRID_MIXTURE,
    assert_same_run,
    metrics,
    small_job,
    stopping_after,
    stored_tensors,
    trainer,
    trial_errors,
    write_records,
    write_rows,
    write_source,
)
from trainer_compiler import api
from trainer_compiler.cli.evaluate import evaluate
from trainer_compiler.passes.trainable import define_trainable
from trainer_runtime.program import NO_TARGET
from trainer_runtime.weights.experts import is_stack, separated

FIGURES = {"mtp_loss", "mtp_accuracy", "mtp_grad_norm", "eval_mtp_loss", "eval_mtp_accuracy"}


def job_with_head(folder, built, config=HYBRID, **flags):
    """The head's experts are stored one by one, as some published checkpoints have them."""
    rng, shapes = np.random.default_rng(0), {}
    for it in built.program.model.tensors:
        is_separate = it.name.startswith("mtp.") and is_stack(it.name)
        shapes |= separated(it.name, it.shape) if is_separate else {it.name: it.shape}
    tensors = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    return {
        "model": write_source(folder / "source", config, tensors),
        "data": write_rows(folder / "rows.jsonl", 12),
        "eval_data": folder / "rows.jsonl",
        "output_dir": folder / "out",
        "learning_rate": 0.01,
        "max_steps": 4,
    } | flags


def changed_tensors(source, exported):
    before, after = stored_tensors(source), stored_tensors(exported)
    assert before.keys() == after.keys()
    return {name for name in before if before[name] != after[name]}


def head_of(folder):
    return {name for name in stored_tensors(folder) if name.startswith("mtp.")}


def test_a_run_exports_the_new_head_beside_the_same_model_and_resumes_exactly(tmp_path, monkeypatch):
    built = trainer(HYBRID, train_mtp=True)
    job, (out, plain, broken) = job_with_head(tmp_path, built), (tmp_path / it for it in ("out", "a", "b"))
    assert "mtp loss" in built.run("train", **job).succeeded().stderr
    trainer(HYBRID).run("train", **job | {"output_dir": plain}).succeeded()

    assert changed_tensors(plain / "final", out / "final") == head_of(job["model"])
    assert {key for record in metrics(out) for key in record} > FIGURES
    assert [{k: v for k, v in it.items() if k not in FIGURES} for it in metrics(out)] == metrics(plain)
    page = (out / "curves.html").read_text()
    assert page.count("The multi-token prediction head") >= 2 and "each held-out file" not in page

    with stopping_after(2, monkeypatch):
        built.run("train", **job | {"output_dir": broken})
    built.run("train", **job | {"output_dir": broken}, resume=True).succeeded()
    assert_same_run(broken, out)


def test_the_head_is_refreshed_alone_and_ranked_by_its_own_loss(tmp_path):
    built = trainer(HYBRID_MIXTURE, "2xcpu", train_mtp=True, train_only="mtp")
    job, out = job_with_head(tmp_path, built, HYBRID_MIXTURE, eval_steps=2, keep_best=True), tmp_path / "out"
    result = built.run("train", **job).succeeded()
    assert changed_tensors(job["model"], out / "final") == head_of(job["model"])
    first, *_, last = (it for it in metrics(out) if "eval_loss" in it)
    assert last["eval_loss"] == first["eval_loss"] and last["eval_mtp_loss"] < first["eval_mtp_loss"]
    best = {name: it for name, it in result.json.items() if name.startswith("best_")}
    assert best == {"best_step": 4, "best_eval_mtp_loss": last["eval_mtp_loss"]}
    for text in (result.stderr, (out / "curves.html").read_text()):
        assert f"mtp_loss {last['eval_mtp_loss']:.4f}" in text
    assert all(it["grad_norm"] == it["mtp_grad_norm"] > 0 for it in metrics(out) if "loss" in it)


@pytest.mark.parametrize(
    ("flags", "frozen"),
    [({"freeze": r"layers\.0"}, set()), ({"train_only": "lm_head"}, set()), ({"freeze": "mtp.fc"}, {"fc"})],
)
def test_only_a_pattern_that_finds_nothing_else_freezes_the_head(flags, frozen):
    model = define_trainable(
        api.make_job(api.load_model("qwen3.5-0.8b"), "cpu", layers=2, train_mtp=True, **flags)
    )
    names = [rows.source.name for it in model.parameters if not it.policy.trained for rows in it.rows]
    assert names and {name.split(".")[1] for name in names if name.startswith("mtp.")} == frozen


def test_a_checkpoint_starts_a_run_with_or_without_the_head_but_resumes_only_its_own(tmp_path):
    plain, built = trainer(HYBRID_MIXTURE), trainer(HYBRID_MIXTURE, train_mtp=True)
    job = job_with_head(tmp_path, built, HYBRID_MIXTURE, max_steps=1)
    first, second, third = (tmp_path / name for name in ("out", "second", "third"))
    built.run("train", **job).succeeded()
    plain.run("train", **job | {"max_steps": 2}, resume=True).refused("other tensors", "--train-mtp")
    plain.run("train", **job | {"model": first / "checkpoint-1", "output_dir": second}).succeeded()
    assert changed_tensors(first / "final", second / "final").isdisjoint(head_of(job["model"]))
    built.run("train", **job | {"model": second / "checkpoint-1", "output_dir": third}).succeeded()
    assert changed_tensors(second / "final", third / "final") > head_of(job["model"])


def test_a_model_without_the_head_is_refused(tmp_path):
    trainer(HYBRID, train_mtp=True).run("train", **small_job(tmp_path, HYBRID)).refused(
        "no multi-token prediction head", "--train-mtp"
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--gpus 2xcpu --context-parallel 2 --share-prefixes 2",
        pytest.param("--gpus 3xcpu", marks=pytest.mark.slow),
    ],
)
def test_evaluation_agrees_with_torch(tmp_path, flags):
    from tests.support.mtp import save_with_head, score_documents

    model, head = save_with_head(tmp_path / "model", vocab_size=7)
    rng = np.random.default_rng(0)
    documents = [np.append([1, 2, 3, 4], rng.integers(0, 7, length)) for length in range(3, 12)]
    documents = [(ids, np.where(rng.random(len(ids)) < 0.2, NO_TARGET, ids)) for ids in documents]
    records = [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in documents]
    data = write_records(tmp_path / "data.jsonl", records)
    command = [str(tmp_path / "model"), "--data", str(data), "--mtp", "--seq-len", "32", *flags.split()]
    figures = json.loads(CliRunner().invoke(evaluate, command, catch_exceptions=False).stdout)
    losses, hits = score_documents(model, head, documents)
    assert figures["eval_mtp_loss"] == pytest.approx(losses.mean().item(), rel=1e-5)
    assert figures["eval_mtp_accuracy"] == pytest.approx(hits.double().mean().item()) and hits.any()


def test_a_script_trains_the_head_through_the_engine(tmp_path):
    built = trainer(HYBRID, train_mtp=True)
    source = job_with_head(tmp_path, built)["model"]
    with api.load(built.folder).engine(source) as engine:
        engine.forward_backward([{"input_ids": list(range(9))}])
        assert engine.optim_step(learning_rate=0.01).mtp_loss > 0
        engine.save_weights(tmp_path / "saved")
    assert changed_tensors(source, tmp_path / "saved") > head_of(source)


@pytest.mark.parametrize(
    "flags",
    [{}, pytest.param({"gpus": "2xcpu", "context_parallel": 2, "share_prefixes": 2}, marks=pytest.mark.slow)],
)
def test_check_can_try_every_instruction(flags):
    errors = trial_errors(trainer(HYBRID | {"linear_num_key_heads": 2}, seq_len=832, train_mtp=True, **flags))
    assert any(compute.operator == "commit_apart" for compute, _ in errors)
    assert not [(compute.label, error) for compute, error in errors if not error < 1e-4]
