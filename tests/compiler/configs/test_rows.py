"""`--seq-len auto`, `--max-length`, and forecasts for other machines."""

import json
import re
import shutil
from collections import namedtuple
from pathlib import Path

import pytest
import safetensors.numpy

from tests.support.trainers import write_records
from trainer_compiler.emit import nvcc
from trainer_compiler.spec import load_model

FORECAST = "model", "--output-dir", "out", "--dry-run", "--data"


def chats(lengths):
    records = [{"input_ids": [1] * length, "labels": [-100, -100] + [1] * (length - 2)} for length in lengths]
    return write_records(Path("ids.jsonl"), records)


@pytest.mark.parametrize(
    ("lengths", "row", "updates"), [([32] * 1000, 256, 125), ([32] * 100 + [700], 1024, 4), ([4] * 16, 64, 1)]
)
def test_auto_gives_updates_and_drops_no_chat(train, lengths, row, updates):
    result = train(*FORECAST, chats(lengths), "--seq-len", "auto").succeeded()
    assert f"auto is {row:,}," in result.stderr
    assert f"Updates:  {updates};" in result.stdout and " 0 dropped" in result.stdout


def test_auto_counts_chats_in_the_template_of_the_adapter(train):
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    safetensors.numpy.save_file({}, "adapter/adapter_model.safetensors")
    wordy = "{{ 'Listen. ' * 40 }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    Path("adapter/chat_template.jinja").write_text(wordy)
    command = *FORECAST, "chats.jsonl", "--seq-len", "auto", "--lora-r", "2"
    chosen = re.search("auto is .*longest chat.*", train(*command, "--chat-template", "adapter").stderr)[0]
    assert chosen in train(*command, "--adapter", "adapter").stderr  # before the stand-in is refused


def test_a_limit_on_documents_leaves_the_row_as_it_is_and_its_remedy_works(train):
    command = *FORECAST, chats([16, 16, 40]), "--seq-len", "32", "--max-length", "16"
    assert "3 documents in 2 rows of 32" in train(*command, "--overlong", "truncate").succeeded().stdout
    remedy = re.search(r"build or train with (.*), if", train(*command).stderr)[1]
    assert " 0 dropped" in train(*command, *remedy.split()).succeeded().stdout


def test_a_forecast_for_gpus_needs_no_compiler_weights_or_disk(train, monkeypatch):
    Path("model/config.json").write_text(
        json.dumps(load_model("tiny-hybrid").to_config() | {"vocab_size": 512})
    )
    monkeypatch.delattr(nvcc.subprocess, "run")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(0))
    result = train(*FORECAST, "chats.jsonl", "--gpus", "16xB200").succeeded()
    assert "predicted on 16 x B200" in result.stdout and "Too little disk space" in result.stderr
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("keys", "switch"),
    [
        ("model_name_or_path: model\nper_device_train_batch_size: 4\nmax_length: 32\n", "packing"),
        ("base_model: model\nmicro_batch_size: 4\nsequence_len: 32\n", "sample_packing"),
    ],
)
def test_without_packing_a_run_has_the_updates_that_it_had(train, keys, switch):
    command = "--config", "run.yaml", *FORECAST[1:], chats([8] * 160), "--num-train-epochs", "1"
    for packing, updates in [("", 40), (f"{switch}: false", 40), (f"{switch}: true", 10)]:
        Path("run.yaml").write_text(keys + packing)
        result = train(*command).succeeded()
        assert f"Updates:  {updates};" in result.stdout
        assert ("Rows are 25% full" in result.stderr) == (updates == 40)
