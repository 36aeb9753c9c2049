"""The example configs dry-run, and the commands of the tutorial and the Python guide run as they are printed.

A local folder wins over a hub id, so a stand-in of that name takes the place of each model.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.corpora import PROSE, say, short_chat, smollm2_tokenizer, tool_chat, write_tokenizer
from tests.support.photos import add_processor, photo, write_image_tokenizer
from tests.support.reports import run_compiler
from tests.support.shared import ROOT
from tests.support.trainers import LLAMA, random_tensors, write_records, write_source
from trainer_compiler.spec import load_model

EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "layers", [["--layers", "4"], pytest.param([], marks=pytest.mark.slow)], ids=["cut", "whole"]
)
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_dry_runs(example, layers, capsys):
    settings = yaml.safe_load(example.read_text())
    model = Path(settings["model"])
    model.mkdir(parents=True)
    config = load_model(model.name.removesuffix("-Base")).to_config()
    (write_tokenizer(model) / "config.json").write_text(json.dumps(config))
    if "max_pixels" in settings:
        tower = {"patch_size": 16, "out_hidden_size": config["hidden_size"]}
        nested = {"model_type": "qwen3_5", "text_config": config, "vision_config": tower}
        (write_image_tokenizer(model) / "config.json").write_text(json.dumps(nested))
        add_processor(model, patch_size=16)
        photo(640, 480).save("photo.jpg")
        write_records(Path("photos.jsonl"), [{"messages": short_chat(), "images": ["photo.jpg"]}] * 20)
    write_records(Path("chats.jsonl"), [{"messages": short_chat()}] * 20)
    write_records(Path("traces.jsonl"), [tool_chat()] * 4)
    write_records(
        Path("pairs.jsonl"),
        [{"chosen": short_chat(), "rejected": [short_chat()[0], say("assistant", "No.")]}] * 20,
    )
    Path("domain").mkdir()
    for name in ("domain/a.jsonl", "general.jsonl", "domain_test.jsonl", "general_test.jsonl"):
        write_records(Path(name), [{"text": PROSE}] * 4)

    status, stdout, stderr = run_compiler(capsys, "train", "--config", example, "--dry-run", *layers)
    assert status == 0, stderr
    assert f"on {settings['gpus']}" in stdout and " 0 dropped" in stdout and "is read as" not in stderr


def write_stand_in():
    config = LLAMA | {"vocab_size": 49152, "eos_token_id": 2}
    shutil.copytree(smollm2_tokenizer(), SMALL_MODEL)
    write_source(Path(SMALL_MODEL), config, random_tensors(config))


def follow(page):
    """Saves the files that a page says to save, and runs its commands up to the first for a GPU."""
    tools = Path(sys.executable).parent
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    blocks = r"(?:Save this as `(\S+)`[^`]*)?```(\w*)\n(.*?)```"
    for name, language, text in re.findall(blocks, page.read_text().partition("## A real job")[0], re.DOTALL):
        if name:
            Path(name).write_text(text)
        elif language == "sh" and "pip install" not in text:
            done = subprocess.run(["bash", "-ec", text], env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            yield done.stdout


def test_the_commands_of_the_tutorial_run():
    write_stand_in()
    shown, trained, scored, _ = follow(ROOT / "docs/tutorial.md")
    assert "[[The spare key is in drawer 417.<|im_end|>]]" in shown and json.loads(trained)["step"] == 12
    before, after = map(json.loads, scored.splitlines())
    assert after["eval_loss"] < before["eval_loss"]


@pytest.mark.slow
def test_the_tutorial_ends_in_a_model_that_answers():
    *_, answers = follow(ROOT / "docs/tutorial.md")
    assert answers.splitlines()[-1] == "The spare key is in drawer 417."


def test_the_program_in_the_python_guide_runs(capsys):
    write_stand_in()
    for name in ("chats.jsonl", "held_out.jsonl"):
        write_records(Path(name), [{"messages": short_chat()}] * 4)
    program = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1]
    exec(program, {"__name__": "__main__"})
    assert Path("out/final/config.json").exists() and "eval_loss" in capsys.readouterr().out
