"""Release a7ed049's runs go on as they began, with no more flags than it left unrecorded."""

import hashlib
import json
import shutil
from functools import partial

import pytest

from tests.support.models import build_package, run_python
from tests.support.trainers import (
    Trainer,
    assert_same_run,
    checkpoint_steps,
    command_line,
    metrics,
    state_bits,
    write_records,
    write_rows,
)
from trainer_runtime.checkpoints.reader import Checkpoint
from trainer_runtime.training.output_folder import OutputFolder
from trainer_runtime.training.request import stored_build


@pytest.fixture
def folder(stored_a7ed049):
    return stored_a7ed049


def inputs(folder, output):
    return {"model": folder / "model", "data": folder / "rows.jsonl", "output_dir": folder / output}


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("full", {"num_train_epochs": 2, "seed": 7}), ("lora", {"max_steps": 6, "lora_alpha": 8})],
)
def test_a_stopped_run_takes_its_settings_from_itself(folder, kind, flags):
    train = partial(Trainer(folder / f"{kind}-package").run, "train", resume=True)
    for name, given in [("told", flags | {"learning_rate": 0.01}), ("untold", {})]:
        shutil.copytree(folder / f"stopped-{kind}-run", folder / name)
        assert "settings differ" not in train(**inputs(folder, name), **given).succeeded().stderr
    assert_same_run(folder / "untold", folder / "told")


def test_a_stored_run_keeps_the_uneven_last_row_that_a_new_run_evens_out(folder):
    write_records(folder / "rows.jsonl", [{"input_ids": [1, 2 + number]} for number in range(25)])
    package, flags = folder / "lora-package", {"max_steps": 8, "resume": True}

    def tokens(output):
        return [line["num_tokens"] for line in metrics(folder / output)]

    run_python(package, *command_line("train", **inputs(folder, "ours"), max_steps=1))
    shutil.copytree(folder / "ours", folder / "theirs")
    run_python(package, *command_line("train", **inputs(folder, "theirs"), **flags))
    for steps in 2, 8:  # the second start reads what the first has stored
        Trainer(package).run("train", **inputs(folder, "ours"), **flags | {"max_steps": steps}).succeeded()
    assert tokens("ours") == tokens("theirs") and sorted(tokens("ours")[:4]) == [2, 16, 16, 16]
    Trainer(package).run("train", **inputs(folder, "new"), **flags).succeeded()
    assert sorted(tokens("new")[:4]) == [8, 10, 16, 16]


def test_lora_in_fp8_keeps_its_fp8_base(folder):
    for name in ("by-the-release", "bare", "in-bf16"):
        shutil.copytree(folder / "stopped-fp8-lora-run", folder / name)
    flags = inputs(folder, "by-the-release") | {"max_steps": 6, "learning_rate": 0.01}
    run_python(folder / "fp8-lora-package", *command_line("train", **flags, resume=True))
    package = build_package(folder / "model", folder / "new", seq_len=16, precision="fp8", lora_r=4)
    Trainer(package).run("train", **inputs(folder, "bare"), resume=True).refused("--base-precision fp8")

    def resume(output, **flags):
        flags |= inputs(folder, output) | {"gpus": "cpu", "resume": True}
        return run_python("-m", "trainer_compiler", *command_line("train", flags.pop("model"), **flags))

    assert "settings differ" not in resume("bare").stderr
    assert state_bits(folder / "bare/checkpoint-6") == state_bits(folder / "by-the-release/checkpoint-6")
    assert 'base_precision was "fp8" and is now "bf16"' in resume("in-bf16", precision="bf16").stderr


def test_a_finished_run_is_finished_only_for_its_own_build(folder):
    job = inputs(folder, "finished-lora-run") | {"resume": True}
    result = Trainer(folder / "lora-package").run("train", **job).succeeded()
    assert "already finished" in result.stderr and result.json["step"] == 6
    Trainer(folder / "full-package").run("train", **job).refused("--lora-r (4, not none)")
    build = stored_build(OutputFolder(job["output_dir"]))
    assert build.items() >= {"seq_len": 16, "lora_r": 4, "host_memory": 0}.items()
    assert "in_proj_qkv" in build["lora_target_modules"]


@pytest.mark.parametrize("record", [None, {"input_ids": [1, 2], "loss_mask": [1, 5]}], ids=["other", "bad"])
def test_data_that_is_read_differently_is_refused_with_what_works(folder, record):
    job, built = inputs(folder, "stopped-full-run"), Trainer(folder / "full-package")
    write_rows(job["data"], 24, seed=9)
    if record:
        job["data"].write_text(json.dumps(record))
    built.run("train", **job, resume=True).refused("own package", "checkpoint-3: name it as --model")
    write_rows(job["data"], 4)
    anew = {"model": job["output_dir"] / "checkpoint-3", "output_dir": folder / "anew"}
    built.run("train", **job | anew).succeeded()


def test_a_checkpoint_keeps_the_fingerprint_that_runs_from_it_recorded(folder):
    checkpoint = folder / "stopped-full-run/checkpoint-3"
    recorded = hashlib.sha256((checkpoint / "checkpoint.json").read_bytes()).hexdigest()
    assert Checkpoint(checkpoint).fingerprint == recorded


def test_the_best_checkpoint_stays_the_best_and_is_never_deleted(folder):
    job = inputs(folder, "out") | {"eval_data": write_rows(folder / "held.jsonl", 4, seed=1), "eval_steps": 1}
    write_rows(job["data"], 2)  # which the adapter learns by heart
    flags = {"keep_best": True, "save_total_limit": 1, "learning_rate": 0.02, "max_steps": 12}
    run_python(folder / "lora-package", *command_line("train", **job, **flags))
    best, last = checkpoint_steps(folder / "out")
    shutil.copytree(folder / "out", folder / "bare", ignore=shutil.ignore_patterns("metrics.jsonl"))
    train = partial(Trainer(folder / "lora-package").run, "train", resume=True)
    assert train(**job).succeeded().json["best_step"] == best
    assert train(**job, max_steps=last + 1).succeeded().json["best_step"] == best
    assert "It is kept" in train(**job | {"output_dir": folder / "bare"}, max_steps=last + 1).stderr
    assert checkpoint_steps(folder / "bare") == [best, last, last + 1]
