"""`trainer-compiler train`, `eval` and `export`, with no package named and no build flags."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.corpora import short_chat, write_tokenizer
from tests.support.photos import data_uri, encoded, photo
from tests.support.reports import run_compiler
from tests.support.trainers import (
    LLAMA,
    Result,
    Trainer,
    files,
    metrics,
    stopping_after,
    trainer,
    write_records,
    write_source,
)
from tests.support.vision import seeing_model
from trainer_compiler import api
from trainer_compiler.cli import run_job
from trainer_compiler.spec import job as job_spec
from trainer_runtime.system.commands import COMMAND_VARIABLE
from trainer_runtime.training.output_folder import OutputFolder
from trainer_runtime.training.request import Request

GB = 10**9
TRAIN = "train", "model", "--gpus", "cpu", "--data", "chats.jsonl", "--output-dir", "out"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `trainer-compiler` in this process, and with it the package that `train` would become."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAINER_COMPILER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(COMMAND_VARIABLE, "")  # so that what `train` sets is undone

    def become(_, words):
        result = Trainer(Path(words[1])).run(*words[2:])
        print(result.stdout, end="")
        print(result.stderr, end="", file=sys.stderr)
        sys.exit(result.status)

    monkeypatch.setattr(os, "execv", become)
    write_source(Path("model"))
    write_chats([12, 20, 30, 40] * 3)
    return lambda *arguments: Result(*run_compiler(capsys, *arguments))


def write_chats(lengths):
    ids = [[(place * length) % 49 for place in range(length)] for length in lengths]
    write_records(Path("chats.jsonl"), [{"input_ids": it, "labels": [-100] * 4 + it[4:]} for it in ids])


def test_a_model_is_trained_evaluated_and_exported(command):
    command(*TRAIN, "--eval-data", "chats.jsonl", "--max-steps", 2).succeeded()
    during = metrics(Path("out"))[-1]
    after = command("eval", "out/checkpoint-2", "--gpus", "cpu", "--data", "chats.jsonl").succeeded().json
    assert after == pytest.approx(
        {name: during[name] for name in during.keys() - {"step"}} | {"num_targets": 258}
    )
    assert "eval_exact_match" in after
    for number, source in enumerate(["out/checkpoint-2", "out"]):
        command("export", source, "-o", number).succeeded()
        assert files(Path(str(number))) == files(Path("out/final"))
    command("train", "out", *TRAIN[2:], "--output-dir", "more", "--max-steps", 1).succeeded()
    assert OutputFolder(Path("more")).remembered()["model_name"] == "out/final"


def test_an_adapter_brings_its_own_rank_and_modules(command):
    lora = "--lora-r", 3, "--lora-target-modules", "v_proj,up_proj", "--learning-rate", 0.05
    trained = command(*TRAIN, *lora, "--eval-data", "chats.jsonl", "--max-steps", 3).succeeded().json
    command("export", "out/final", "-o", "merged", "--merge").succeeded()

    command("train", "out", *TRAIN[2:], "--output-dir", "more").refused("out/final", "--adapter")
    command(*TRAIN, "--adapter", "out", "--output-dir", "more", "--max-steps", 1).succeeded()
    assert OutputFolder(Path("more")).read_description()["recipe"]["lora_r"] == 3

    def loss(*model):
        return command("eval", *model, "--gpus", "cpu", "--data", "chats.jsonl").succeeded().json["eval_loss"]

    assert loss("model", "--adapter", "out") == loss("out") == pytest.approx(trained["eval_loss"])
    assert abs(loss("merged") - trained["eval_loss"]) < abs(loss("model") - trained["eval_loss"]) / 10

    Path("model").rename("moved")
    command("eval", "out", "--gpus", "cpu", "--data", "chats.jsonl").refused("as MODEL, with --adapter")
    assert loss("moved", "--adapter", "out/final") == pytest.approx(trained["eval_loss"])


def test_data_reads_the_tokenizer_of_a_run_or_a_checkpoint(command):
    write_source(write_tokenizer(Path("chat")), LLAMA | {"vocab_size": 416})
    write_records(Path("chats.jsonl"), [{"messages": short_chat()}])
    command("train", "chat", *TRAIN[2:]).succeeded()
    models = "chat", "out", "out/checkpoint-1"
    assert len({command("data", it, "chats.jsonl", "--jsonl").succeeded().stdout for it in models}) == 1


def test_the_records_figures_never_replace_the_data(command):
    before = Path("chats.jsonl").read_bytes()
    flags = "--gpus", "cpu", "--data", "chats.jsonl", "--per-record", "./chats.jsonl"
    command("eval", "model", *flags).refused("would overwrite")
    assert Path("chats.jsonl").read_bytes() == before


def test_no_chat_that_fits_the_model_is_dropped_and_data_shows_the_same_row(command):
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    write_chats([20, 20, 4500])
    rows = "3 documents in 1 row of 6,144"
    assert rows in command(*TRAIN, "--dry-run").succeeded().stdout
    assert rows in command("data", "model", "chats.jsonl").succeeded().stderr
    write_chats([20, 20, 9000])
    command(*TRAIN, "--dry-run").refused("--overlong")
    assert "rows of 64" in command(*TRAIN, "--dry-run", "--overlong", "drop").succeeded().stdout


def test_a_resumed_run_takes_its_build_from_the_run(command, monkeypatch):
    build = "--gpus", "2xcpu", "--seq-len", 48, "--precision", "bf16", "--lora-r", 2, "--no-fusion"
    run = *build, "--gradient-accumulation-steps", 2, "--max-steps", 3
    command(*TRAIN, *run, "--output-dir", "unbroken").succeeded()
    with stopping_after(1, monkeypatch):
        assert command(*TRAIN, *run).status == 128 + signal.SIGTERM
    resumed = command("train", "--output-dir", "out", "--resume").succeeded()
    assert "Resuming" in resumed.stderr and "Building" not in resumed.stderr
    assert metrics(Path("out")) == metrics(Path("unbroken"))


@pytest.mark.parametrize("scratch", [False, True], ids=["deleted", "from scratch"])
def test_a_run_without_its_model_is_built_for_its_checkpoint(command, monkeypatch, scratch):
    model = ("model/config.json", "--from-scratch") if scratch else (Path("model").absolute(),)
    run = "train", *model, *TRAIN[2:], "--max-steps", 3
    command(*run, "--output-dir", "unbroken").succeeded()
    with stopping_after(1, monkeypatch):
        command(*run)
    shutil.rmtree("model")
    assert "Resuming" in command("train", "--output-dir", "out", "--resume").succeeded().stderr
    assert files(Path("out/final")) == files(Path("unbroken/final"))


def test_added_tokens_are_remembered_while_the_model_is_away(command):
    write_source(write_tokenizer(Path("chat")), LLAMA | {"vocab_size": 416})
    command("train", Path("chat").absolute(), *TRAIN[2:], "--add-tokens", "<x>", "--max-steps", 1).succeeded()
    for steps, names in (2, ("chat", "away")), (3, ("away", "chat")):
        os.rename(*names)
        command("train", "--output-dir", "out", "--resume", "--max-steps", steps).succeeded()
    assert OutputFolder(Path("out")).remembered()["build"]["add_tokens"] == ["<x>"]


def test_host_memory_is_the_least_of_any_rank_and_a_resume_keeps_it(monkeypatch):
    def chosen(stored, resume=True, **given):
        monkeypatch.setattr(Request, "stored_run", lambda request: resume)
        monkeypatch.setattr(run_job, "stored_build", lambda output: stored)
        request = Request(
            None, (), OutputFolder(Path("nowhere")), api.TrainingOptions(resume=resume), api.DataOptions()
        )
        return run_job.job_for_run("small-hybrid", {"seq_len": 64} | given, request, api.Hosting())

    monkeypatch.setattr(job_spec, "spare_host_memory", lambda ranks: 320 * GB // ranks)
    first = chosen({}, gpus="2xH100")
    assert (first.host_memory, chosen({}, gpus="cpu").host_memory) == (160 * GB, 0)
    monkeypatch.setattr(run_job, "gather_from_ranks", lambda own, *_: [own, [24 * GB, 24 * GB]])
    assert chosen(first.flags, resume=False, gpus="2xH100").host_memory == 24 * GB
    assert chosen(first.flags, gpus="2xH100") == first
    assert chosen(first.flags, gpus="4xH100").host_memory == 24 * GB
    assert chosen(first.flags, gpus="2xH100", host_memory="1GB").host_memory == GB


@pytest.mark.parametrize("flags", [(), ("--lora-r", 4)])
def test_a_bundled_name_can_be_forecast_but_not_trained(command, flags):
    write_records(Path("chats.jsonl"), [{"messages": short_chat()}] * 4)
    run = "train", "qwen3-0.6b", "--layers", 1, "--gpus", "H100", *TRAIN[4:], *flags
    result = command(*run, "--dry-run").succeeded()
    assert "4 documents" in result.stdout and "a token for each byte" in result.stderr
    command(*run).refused("no weights", "--from-scratch")


@pytest.mark.parametrize("runner", ["trainer_compiler.cli import main", "runpy import run_path"])
def test_ctrl_c_during_the_imports_gives_no_traceback(runner):
    interrupt_at_numpy = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "sys.addaudithook(lambda event, about: event == 'import' and about[0] == 'numpy' "
        "and signal.raise_signal(signal.SIGINT))"
    )
    call = "main()" if "main" in runner else f"run_path({str(trainer().folder)!r}, run_name='__main__')"
    script = f"{interrupt_at_numpy}; from {runner}; {call}"
    ended = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (-signal.SIGINT, "")


def test_train_and_eval_see_that_the_data_has_images(command):
    seeing_model(Path("seeing"))
    with_image = {"messages": short_chat(), "images": [data_uri(encoded(photo(20, 30)))]}
    write_records(Path("photos.jsonl"), [with_image])
    write_records(Path("chats.jsonl"), [{"messages": short_chat()}] * 4)
    train = "train", "seeing", *TRAIN[2:], "--max-steps", 1
    assert "--images" not in command(*train, "--dry-run").succeeded().stderr
    assert "--images is on" in command(*train, "--eval-data", "photos.jsonl").succeeded().stderr
    during = metrics(Path("out"))[-1]["eval_loss"]
    after = command("eval", "out/checkpoint-1", "--gpus", "cpu", "--data", "photos.jsonl").succeeded().json
    assert after["eval_loss"] == pytest.approx(during)
    command("train", "--output-dir", "out", "--resume", "--max-steps", 2).succeeded()
    command("eval", "model", "--gpus", "cpu", "--data", "photos.jsonl").refused(
        "photos.jsonl:1", "no vision tower"
    )
