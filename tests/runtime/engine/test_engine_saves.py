"""What the engine writes, how it resumes, and that it gives the bits of `train`."""

import json
import os

import numpy as np
import pytest

from tests.support.engines import bits, open_engine, rollouts
from tests.support.trainers import (
    files,
    metrics,
    random_tensors,
    small_job,
    state_bits,
    trainer,
    write_base_model,
    write_source,
)
from trainer_compiler import api
from trainer_runtime.errors import UserError

CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("source"))


def advance(engine, steps):
    for step in steps:
        engine.forward_backward(rollouts(step), "ppo")
        engine.optim_step(0.01)


@pytest.mark.parametrize("flags", [{"gradient_accumulation_steps": 2}, {"lora_r": 2}])
def test_a_state_resumes_to_the_same_bits(tmp_path, source, flags):
    built, choices = trainer(gpus="2xcpu", **flags), {"lora_alpha": 5} if "lora_r" in flags else {}
    with open_engine(built, source, seed=7, **choices) as engine:
        advance(engine, [0, 1])
        engine.save_state(tmp_path / "half")
        advance(engine, [2, 3])
        unbroken = engine.save_state(tmp_path / "unbroken"), engine.save_weights(tmp_path / "weights")
    with open_engine(built, source, resume=tmp_path / "half") as engine:
        assert engine.step == 2
        advance(engine, [2, 3])
        assert state_bits(engine.save_state(tmp_path / "half")) == state_bits(unbroken[0])
        assert files(engine.save_weights(tmp_path / "again")) == files(unbroken[1])
    exported = files(api.export(tmp_path / "half", tmp_path / "exported"))
    assert exported.items() < files(unbroken[1]).items()


def test_the_reference_outlives_its_folder_and_a_change_of_ranks(tmp_path, source):
    documents, adapter = rollouts(), tmp_path / "adapter"
    with open_engine(trainer(lora_r=2), source) as engine:
        advance(engine, [0])
        engine.save_weights(adapter)
    with open_engine(trainer(lora_r=2), source, adapter=adapter) as engine:
        began = engine.forward(documents)
        advance(engine, [1])
        engine.save_weights(adapter)
        engine.save_state(tmp_path / "state")
    for gpus in ("2xcpu", "cpu"):
        with open_engine(trainer(gpus=gpus, lora_r=2), source, resume=tmp_path / "state") as engine:
            assert bits(engine.forward(documents, reference=True)) == bits(began)
            assert bits(engine.forward(documents)) != bits(began)
            engine.save_state(tmp_path / "state")


def test_another_run_is_not_resumed(tmp_path, source):
    with open_engine(built := trainer(lora_r=2), source) as engine:
        state, weights = engine.save_state(tmp_path / "state"), engine.save_weights(tmp_path / "weights")
    other = write_source(tmp_path / "other", tensors=random_tensors(seed=1))
    for words, package, model, choices in [
        ("other weights", built, other, {}),
        ("another --lora-alpha", built, source, {"lora_alpha": 3}),
        ("another --adapter", built, source, {"adapter": weights}),
        ("another --lora-r", trainer(), source, {}),
        ("no checkpoint to resume", built, source, {"resume": weights}),
    ]:
        with pytest.raises(UserError, match=words):
            open_engine(package, model, **{"resume": state} | choices)
    shard = next(state.glob("shard-*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"x")
    with pytest.raises(UserError, match="not a whole checkpoint"):
        open_engine(built, source, resume=state)


def test_a_save_replaces_only_the_engines_own_files(tmp_path, source):
    (mine := tmp_path / "mine").mkdir()
    (mine / "model.safetensors").write_text("mine")
    with open_engine(trainer(gpus="2xcpu", gradient_accumulation_steps=2), source) as engine:
        state, first = engine.save_state(tmp_path / "state"), files(engine.save_weights(tmp_path / "weights"))
        before = files(tmp_path)
        for folder in (mine, mine / "model.safetensors", mine / "model.safetensors/below", state, source):
            with pytest.raises(UserError, match=folder.name):
                engine.save_weights(folder)
        engine.forward_backward(rollouts())
        with pytest.raises(UserError, match="optim_step"):
            engine.save_state(state)
        assert files(tmp_path) == before

        (tmp_path / "weights/notes.txt").write_text("kept")
        assert not engine.optim_step(0.1).skipped
        second = files(engine.save_weights(tmp_path / "weights"))
    assert second.pop("notes.txt") == b"kept" and second.keys() == first.keys() and second != first
    assert sorted(os.listdir(tmp_path)) == ["mine", "state", "weights"]


def test_a_save_that_fails_leaves_the_last_one(tmp_path, source, monkeypatch):
    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    with open_engine(built := trainer(lora_r=2), source) as engine:
        saves = {engine.save_state: tmp_path / "state", engine.save_weights: tmp_path / "weights"}
        for save, folder in saves.items():
            save(folder)
        before = files(tmp_path)
        advance(engine, [0])
        with monkeypatch.context() as patch:
            patch.setattr("safetensors.serialize_file", full_disk)
            for save, folder in saves.items():
                with pytest.raises(UserError, match="No space left"):
                    save(folder)
        assert files(tmp_path) == before
        engine.save_state(tmp_path / "state")

    (tmp_path / "state").rename(tmp_path / ".state.previous")  # as after a kill between two renames
    assert [engine.can_resume(tmp_path / it) for it in ("state", "weights", "none")] == [True, False, False]
    with open_engine(built, source, resume=tmp_path / "state") as engine:
        assert engine.step == 1
        engine.save_state(tmp_path / "state")
    assert sorted(os.listdir(tmp_path)) == ["state", "weights"]


@pytest.mark.parametrize("gpus", ["cpu", "2xcpu"])
def test_saves_outlive_a_source_that_is_overwritten_in_place(tmp_path, gpus):
    model, out = write_source(tmp_path / "model"), tmp_path / "out"
    built = trainer(gpus=gpus, gradient_accumulation_steps=2, freeze=["mlp"])
    with open_engine(built, model) as engine:
        assert files(engine.save_weights(out / "weights")).items() > files(model).items()
        advance(engine, [0])
        before = files(engine.save_weights(out / "weights")), files(engine.save_state(out / "state"))
        (model / "model.safetensors").write_bytes(b"another model")
        assert files(engine.save_weights(out / "weights")) == before[0]
        assert files(engine.save_state(out / "state")) == before[1]
        with pytest.raises(UserError, match="config"):
            engine.save_state(model / "config.json/below")
        advance(engine, [1])
        unbroken = files(engine.save_weights(out / "weights"))
    write_source(model, tensors=random_tensors(seed=1))
    with pytest.raises(UserError, match="name the checkpoint as the model"):
        open_engine(built, model, resume=out / "state")
    for steps in ([1], []):
        with open_engine(built, out / "state", resume=out / "state") as engine:
            advance(engine, steps)
            engine.save_state(out / "state")
            assert files(engine.save_weights(out / "weights")) == unbroken
    assert sorted(os.listdir(out)) == ["state", "weights"]


def test_the_mean_as_weights_gives_the_bits_of_train(tmp_path):
    job = small_job(tmp_path, rows=4, no_shuffle=True, lr_scheduler_type="constant", warmup_steps=0)
    (built := trainer(gpus="2xcpu")).run("train", **job, save_steps=1).succeeded()
    records = [json.loads(line) for line in job["data"].read_text().splitlines()]
    with open_engine(built, job["model"], resume=job["output_dir"] / "checkpoint-1") as engine:
        documents, line = engine.tokenize(records[2:]), metrics(job["output_dir"])[1]
        weighted = [
            it | {"weights": np.full(len(it["input_ids"]), 1 / line["num_targets"])} for it in documents
        ]
        assert engine.forward_backward(weighted).loss == pytest.approx(line["loss"])
        assert engine.optim_step(job["learning_rate"]).grad_norm == line["grad_norm"]
        assert state_bits(engine.save_state(tmp_path / "state")) == state_bits(
            job["output_dir"] / "checkpoint-2"
        )


def test_a_base_model_that_is_taught_chats_is_saved_to_stop_at_their_end(tmp_path):
    model, config = write_base_model(tmp_path / "base")
    built, options = trainer(config, seq_len=64), api.DataOptions(chat_template="chatml")
    with open_engine(built, model, data_options=options) as engine:
        (document,) = engine.tokenize([CHAT])
        with pytest.raises(UserError, match=r"records\[1\]"):
            engine.tokenize([CHAT, {"messages": 3}])
        engine.save_state(tmp_path / "state")
    with open_engine(built, model, resume=tmp_path / "state", data_options=options) as engine:
        saved = engine.save_weights(tmp_path / "weights")
    stops = json.loads((saved / "generation_config.json").read_text())["eos_token_id"]
    assert len(stops) == 2 and stops[1] in document["labels"]
    assert "im_start" in (saved / "chat_template.jinja").read_text()
