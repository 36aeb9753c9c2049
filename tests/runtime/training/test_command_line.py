import errno
import json
import os
import re
import subprocess
import sys

import click
import pytest

from tests.support.trainers import metrics, small_job, trainer, write_records
from trainer_runtime.errors import UserError
from trainer_runtime.system.commands import run_command
from trainer_runtime.weights.pretrained import PretrainedWeights


@pytest.fixture
def job(tmp_path):
    return small_job(tmp_path)


def recipe(job):
    return json.loads((job["output_dir"] / "trainer_run.json").read_text())["recipe"]


def test_the_defaults(job):
    del job["learning_rate"]
    trainer().run("train", **job).succeeded()
    assert (
        recipe(job).items()
        >= {
            "learning_rate": 1e-5,
            "adam_beta1": 0.9,
            "adam_beta2": 0.95,
            "adam_epsilon": 1e-8,
            "weight_decay": 0.1,
            "max_grad_norm": 1.0,
            "lr_scheduler_type": "cosine",
            "warmup_ratio": 0.05,
            "num_train_epochs": 1,
            "seed": 42,
        }.items()
    )


def test_flags_may_have_underscores_and_other_tools_names(job):
    flags = [
        "--max_steps=2",
        "--lr_scheduler_type",
        "Constant_with_warmup",
        "--no_shuffle",
        "--report_to",
        "none",
    ]
    trainer().run("train", *flags, "--model_name_or_path", job.pop("model"), **job).succeeded()
    assert (
        recipe(job).items() >= {"max_steps": 2, "lr_scheduler_type": "constant", "no_shuffle": True}.items()
    )


def test_a_dry_run_forecasts_and_neither_loads_nor_writes(job, monkeypatch):
    monkeypatch.delattr(PretrainedWeights, "read_into")
    result = trainer(gpus="2xcpu").run("train", **job, num_train_epochs=4, dry_run=True).succeeded()
    for pattern in ("in 12 rows", r"Updates: +24\b", r"Time: +\S+ s predicted", r"Disk: +\S+ kB needed"):
        assert re.search(pattern, result.stdout), result.stdout
    assert not result.stderr and not job["output_dir"].exists()


def test_the_forecast_counts_no_more_checkpoints_than_updates(job):
    def disk_needed(**flags):
        result = trainer().run("train", **job, **flags, save_total_limit=0, dry_run=True).succeeded()
        return re.search(r"Disk: +(.*) needed", result.stdout)[1]

    assert disk_needed(save_minutes=1e-9) == disk_needed(save_steps=1)


def test_the_row_length_suggested_for_a_short_run_gives_enough_updates(job):
    write_records(job["data"], [{"input_ids": [1, 2, 3, 4]}] * 200)
    warning = trainer(seq_len=128).run("train", **job, dry_run=True).succeeded().stderr
    suggested = int(re.search(r"only 7 updates.*--seq-len (\d+)", warning)[1])
    assert "Warning" not in trainer(seq_len=suggested).run("train", **job, dry_run=True).succeeded().stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"model": None}, "--from-scratch"),
        ({"model": "./no/such/model"}, "no folder './no/such/model'"),
        ({"data": "absent.jsonl"}, "absent.jsonl"),
        ({"output_dir": ""}, "--output-dir"),
        ({"output_dir": "/dev/null/out"}, "/dev/null is not a folder"),
        ({"learning_rate": "nan"}, "--learning-rate"),
        ({"learning_rate": -1}, "--learning-rate"),
        ({"adam_beta2": 1}, "--adam-beta2"),
        ({"warmup_ratio": 5}, "--warmup-ratio"),
        ({"num_train_epochs": "inf"}, "--num-train-epochs"),
        ({"lr_scheduler_type": "cosin"}, "cosine"),
        ({"report_to": "mlflow"}, "tensorboard"),
        ({"gradient_accumulation_steps": 4}, "Build it again with --gradient-accumulation-steps 4"),
        ({"eval_steps": 2}, "--eval-data"),
        ({"eval_fraction": 0.1, "eval_data": "x"}, "only one"),
        ({"config": "absent.yaml"}, "absent.yaml"),
        ({"config": "~no-such-user/run.yaml"}, "Cannot read ~no-such-user/run.yaml"),
    ],
    ids=str,
)
def test_a_mistake_gets_one_message_and_leaves_nothing(job, flags, words):
    trainer().run("train", **job | flags).refused(words)
    assert not job["output_dir"].exists()


YAML = "learning_rate: 2e-3\nmax-steps:\xa02\nno_shuffle: true\nwarmup_steps:\nseed: 010\nreport_to: []\n"
JSON = '{\n\t"learning_rate": 0.002, "max-steps": 2.0, "no_shuffle": true, "warmup_steps": null, "seed": 10}'
TOML = "learning_rate = 2e-3\nmax-steps = 2\nno_shuffle = true\nseed = 10\n"


@pytest.mark.parametrize("text", [YAML, JSON, TOML], ids=["yaml", "json", "toml"])
@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_gives_flags_and_the_command_line_wins(job, tmp_path, text, encoding, line_end):
    del job["learning_rate"]
    (tmp_path / "run.txt").write_bytes(text.replace("\n", line_end).encode(encoding))
    trainer().run("train", **job, max_steps=1, config=tmp_path / "run.txt").succeeded()
    expected = {"learning_rate": 0.002, "max_steps": 1, "no_shuffle": True, "warmup_steps": None, "seed": 10}
    assert recipe(job).items() >= expected.items()


def test_a_config_file_may_hold_the_whole_run(job, tmp_path):
    (tmp_path / "run.yaml").write_text(
        f"model_name_or_path: {job['model']}\ndata: [{job['data']}]\neval_data: {job['data']}\n"
        f"output_dir: {job['output_dir']}\nchat_template_kwargs:\n  enable_thinking: false\nresume: no\n"
    )
    trainer().run("train", config=tmp_path / "run.yaml").succeeded()
    assert "eval_loss" in metrics(job["output_dir"])[-1]
    trainer().run("train", config=tmp_path / "run.yaml").refused("already holds a run")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lerning_rate: 1", "nearest is 'learning_rate'"),
        ("per_device_train_batch_size: 4", "gradient_accumulation_steps"),
        ("seed: 1\nseed: 2", "twice"),
        ('{"max_steps": 1, "max-steps": 2}', "twice"),
        ('{"max_steps": 1.5}', "'max_steps'"),
        ('{"max_steps": true}', "'max_steps'"),
        ("learning_rate: 1,5e-5", "'learning_rate'"),
        ("seed: [1, 2]", "one value"),
        ("data:\n  - path: x.jsonl", "plain value"),
        ("resume: perhaps", "'resume'"),
        ("seed: 1\n  oops: 2", "line 2"),
        ('{"seed": 1,\n', "line"),
        ("- seed", "name: value"),
        ("", "sets nothing"),
        ("// mine\n{}", "YAML"),
        ("seed: &a [*a]", "aliases"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "aliases"),
        ("chat_template_kwargs: {a: !!python/name:os.getcwd }", "python/name"),
        ("seed: " + "[" * 200, "nested"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_config_file_is_named_with_the_cause(job, tmp_path, text, words):
    (tmp_path / "run.yaml").write_text(text)
    trainer().run("train", **job, config=tmp_path / "run.yaml").refused("run.yaml", words)


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UserError("Do this."), 1, "Error: Do this.\n"),
        (KeyboardInterrupt(), 130, "Interrupted.\n"),
        (OSError(errno.ENOSPC, "No space", "/out"), 1, "Error: No space: /out. Free some space, or write to"),
    ],
)
def test_how_a_command_ends(capsys, error, status, message):
    @click.command()
    def failing():
        raise error

    with pytest.raises(SystemExit) as ending:
        run_command(failing, "failing", [])
    assert ending.value.code == status and message in capsys.readouterr().err


def test_a_reader_that_has_gone_costs_neither_the_run_nor_a_traceback(job):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, trainer().folder, "train"]
    command += [f"--{name}={value}" for name, value in job.items()]
    assert (
        b"Traceback"
        not in subprocess.run([*command, "--dry-run"], stdout=write_end, stderr=subprocess.PIPE).stderr
    )
    subprocess.run(command, stdout=write_end, stderr=write_end)
    os.close(write_end)
    assert (job["output_dir"] / "final").is_dir()
