"""A resumed run takes what it is not given from itself, and is never passed off as another."""

import dataclasses
import json
import shutil

import pytest
import safetensors.numpy

from tests.support.trainers import (
    LLAMA,
    assert_same_run,
    files,
    metrics,
    random_tensors,
    small_job,
    stopping_after,
    trainer,
    write_base_model,
    write_records,
    write_rows,
    write_source,
)
from trainer_compiler import api

TWO_LAYERS = LLAMA | {"num_hidden_layers": 2}
TEMPLATE = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"


def required(job):
    return {name: job[name] for name in ("model", "data", "output_dir")} | {"resume": True}


def recipe(job):
    return json.loads((job["output_dir"] / "trainer_run.json").read_text())["recipe"]


def stop_at(step, built, job, monkeypatch):
    """Stops a run, and returns the folder of the same run unbroken."""
    unbroken = job["output_dir"].with_name("unbroken")
    built.run("train", **job | {"output_dir": unbroken}).succeeded()
    with stopping_after(step, monkeypatch):
        assert built.run("train", **job).status == 143
    return unbroken


@pytest.mark.parametrize("lost", [None, "trainer_run.json"])
def test_every_setting_comes_from_the_run(tmp_path, monkeypatch, lost):
    job = small_job(tmp_path, max_steps=9, seed=3, data_seed=5, weight_decay=0, warmup_steps=2, max_length=12)
    job |= {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": '{"min_lr_rate": 0.5}'}
    job |= {"eval_fraction": 2, "eval_steps": 0.3, "gradient_accumulation_steps": 3, "overlong": "truncate"}
    built = trainer(gradient_accumulation_steps=2)
    unbroken = stop_at(2, built, job, monkeypatch)
    if lost:
        (job["output_dir"] / lost).unlink()
    assert "--max-steps 9" in built.run("train", **required(job)).succeeded().stderr
    assert_same_run(job["output_dir"], unbroken)


def test_a_bare_resume_makes_the_updates_that_were_asked_for_and_not_one_epochs(tmp_path, monkeypatch):
    job = small_job(tmp_path, rows=2, max_steps=5)
    unbroken = stop_at(3, trainer(), job, monkeypatch)
    assert trainer().run("train", **required(job)).succeeded().json["step"] == 5
    assert_same_run(job["output_dir"], unbroken)


def test_python_tells_a_default_that_was_given_from_one_that_was_not(tmp_path):
    job, built = small_job(tmp_path), api.load(trainer().folder)
    inputs = job["model"], job["data"], job["output_dir"]
    built.train(
        *inputs, api.TrainingOptions(learning_rate=0.01, weight_decay=0.5, adam_beta1=0.5, max_steps=1)
    )
    built.train(*inputs, api.TrainingOptions(resume=True, max_steps=2, weight_decay=0.1, adam_beta1=None))
    assert recipe(job).items() >= {"learning_rate": 0.01, "weight_decay": 0.1, "adam_beta1": 0.5}.items()


def test_a_given_option_displaces_the_stored_one_that_would_override_it(tmp_path):
    job = small_job(tmp_path, max_steps=2)
    trainer().run("train", **job).succeeded()
    assert trainer().run("train", **required(job), num_train_epochs=1).succeeded().json["step"] == 12


def test_fewer_ranks_accumulate_to_the_same_rows_per_update(tmp_path):
    job = small_job(tmp_path, max_steps=1)
    trainer(gpus="2xcpu", gradient_accumulation_steps=2).run("train", **job).succeeded()
    trainer(gradient_accumulation_steps=2).run("train", **required(job), max_steps=2).succeeded()
    assert recipe(job)["rows_per_update"] == 4


def test_a_run_that_saved_nothing_lends_its_settings_only_to_itself(tmp_path, monkeypatch):
    job = small_job(tmp_path, learning_rate=None, max_steps=2)
    with stopping_after(0, monkeypatch):
        trainer().run("train", **job)
    other = required(job) | {"data": write_rows(tmp_path / "other.jsonl", 5), "dry_run": True}
    assert "Updates:  5;" in trainer().run("train", **other).succeeded().stdout
    trainer(lora_r=2).run("train", **required(job)).succeeded()
    assert recipe(job).items() >= {"max_steps": 2, "learning_rate": 2e-4}.items()


def test_held_out_files_are_found_from_another_folder(tmp_path, monkeypatch):
    job = small_job(tmp_path, max_steps=1, eval_data=write_rows(tmp_path / "held.jsonl", 2, seed=1).name)
    monkeypatch.chdir(tmp_path)
    trainer().run("train", **job).succeeded()
    monkeypatch.chdir(job["model"])
    trainer().run("train", **required(job), max_steps=2).succeeded()
    assert [line["step"] for line in metrics(job["output_dir"]) if "eval_loss" in line] == [1, 2]


def test_a_streamed_run_reads_the_same_records_again_and_is_not_stretched_over_them(tmp_path, monkeypatch):
    job = small_job(tmp_path, max_steps=3)
    write_rows(job["data"], 5000)
    job["data"] = f"{job['data']},stream=true"
    unbroken = stop_at(1, trainer(), job, monkeypatch)
    trainer().run("train", **required(job), max_steps=2000).refused("streamed 1,000", "new run")
    trainer().run("train", **required(job), max_steps=50, dry_run=True).succeeded()
    assert "5,000 documents" not in trainer().run("train", **required(job)).succeeded().stderr
    assert_same_run(job["output_dir"], unbroken)


def test_the_data_seed_orders_the_rows(tmp_path):
    def order(name, **seeds):
        trainer().run("train", **small_job(tmp_path, output_dir=tmp_path / name), **seeds).succeeded()
        return [line["num_tokens"] for line in metrics(tmp_path / name)]

    assert order("a", seed=1, data_seed=2) == order("b", seed=2) != order("c", seed=1)
    job = small_job(tmp_path, output_dir=tmp_path / "c", resume=True)
    trainer().run("train", **job, data_seed=2).refused("--data-seed")
    assert "already finished" in trainer().run("train", **job, data_seed=1).succeeded().stderr


@pytest.fixture
def chats(tmp_path):
    """A model's config, and a run on chats whose template is a file."""
    model, config = write_base_model(tmp_path / "model")
    turns = [
        [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": f"No. {n}"}] for n in range(9)
    ]
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    data = write_records(tmp_path / "chats.jsonl", [{"messages": it} for it in turns])
    job = {"model": model, "data": data, "output_dir": tmp_path / "out", "max_steps": 3}
    return config, job | {"chat_template": tmp_path / "template.jinja"}


def test_a_run_keeps_its_template_and_its_date(chats, monkeypatch):
    config, job = chats
    job["chat_template"].write_text("{{ strftime_now('%d') }}" + TEMPLATE)
    with monkeypatch.context() as patch:
        patch.setattr(api.DataOptions, "template_day", property(lambda it: it.template_date or "2020-02-29"))
        unbroken = stop_at(1, trainer(config, seq_len=32), job, monkeypatch)
    job["chat_template"].unlink()
    assert "--template-date 2020-02-29" in trainer(config, seq_len=32).run("train", **required(job)).stderr
    assert_same_run(job["output_dir"], unbroken)


def test_the_adapter_that_a_run_began_with_may_be_gone(chats, tmp_path, monkeypatch):
    (config, job), first = chats, tmp_path / "first"
    built = trainer(config, seq_len=32, lora_r=2)
    job["chat_template"].write_text(TEMPLATE.replace("<|im_end|>", "<|endoftext|>"))
    built.run("train", **job | {"output_dir": first}, lora_alpha=8).succeeded()
    job |= {"adapter": first / "final", "chat_template": None}
    unbroken = stop_at(1, built, job, monkeypatch)
    adapter = shutil.move(first / "final", tmp_path / "moved")
    with stopping_after(2, monkeypatch):
        assert built.run("train", **required(job)).status == 143
    built.run("train", **required(job), adapter=unbroken / "final").refused("another --adapter")
    built.run("train", **required(job), adapter=adapter, dry_run=True).succeeded()
    built.run("train", **required(job)).succeeded()
    assert_same_run(job["output_dir"], unbroken)


@pytest.mark.parametrize("save_steps", [None, 0])
@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"layers": 1}, {}, "--layers (1, not none)"),
        ({"lora_r": 2}, {"lora_r": 4}, "--lora-r (2, not 4)"),
        ({"lora_r": 2}, {"lora_r": 2, "lora_target_modules": "q_proj"}, "other tensors"),
        ({"freeze": "mlp"}, {}, "other tensors"),
        ({}, {"config": TWO_LAYERS | {"rope_theta": 500.0}}, "another rope_theta"),
    ],
    ids=["layers", "rank", "targets", "frozen", "config"],
)
def test_a_finished_run_is_not_taken_for_another_builds(tmp_path, first, second, words, save_steps):
    job = small_job(tmp_path, TWO_LAYERS, max_steps=1, resume=True, save_steps=save_steps)
    trainer(TWO_LAYERS, **first).run("train", **job).succeeded()
    second = {"config": TWO_LAYERS} | second
    write_source(
        job["model"], second["config"], safetensors.numpy.load_file(job["model"] / "model.safetensors")
    )
    trainer(**second).run("train", **job).refused(words)


def test_a_finished_run_is_not_taken_for_that_of_a_source_with_one_other_value(tmp_path):
    job, tensors = small_job(tmp_path, max_steps=1, resume=True), random_tensors()
    trainer(gpus="2xcpu").run("train", **job).succeeded()
    assert "already finished" in trainer().run("train", **job).succeeded().stderr
    tensors["model.embed_tokens.weight"][-1, -1] += 1
    write_source(job["model"], LLAMA, tensors)
    trainer().run("train", **job).refused("other weights")


def test_a_runs_output_folder_stands_for_its_newest_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job, lora = small_job(tmp_path, max_steps=2), trainer(lora_r=2)
    with stopping_after(0, monkeypatch):
        trainer().run("train", **job)
    later = job | {"model": "out", "output_dir": tmp_path / "lora"}
    lora.run("train", **later).refused("no weights yet")
    with stopping_after(1, monkeypatch):
        trainer().run("train", **job, resume=True)
    lora.run("train", **later).succeeded()
    adapter = json.loads((tmp_path / "lora/final/adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == "out/checkpoint-1"
    for name, output in ("lora", "from-run"), ("lora/final", "from-final"):
        lora.run("train", **later | {"output_dir": output}, adapter=name).succeeded()
    assert metrics(tmp_path / "from-run") == metrics(tmp_path / "from-final") != metrics(tmp_path / "lora")


def test_a_finished_run_records_no_setting_that_it_never_used(tmp_path):
    job = small_job(tmp_path, max_steps=2, resume=True)
    trainer().run("train", **job).succeeded()
    before, other = files(job["output_dir"]), job | {"learning_rate": 7e-5}
    trainer().run("train", **other).refused("no update is left", "learning_rate was 0.01")
    assert "already finished" in trainer(gpus="2xcpu").run("train", **job).succeeded().stderr
    assert files(job["output_dir"]) == before

    shutil.rmtree(job["output_dir"] / "final")
    assert "No update is left" in trainer().run("train", **other).succeeded().stderr
    assert files(job["output_dir"]) == before


def test_new_settings_are_recorded_by_the_first_update_that_uses_them(tmp_path, monkeypatch):
    job = small_job(tmp_path, resume=True)
    for step, rate, recorded in [(2, 0.01, 0.01), (2, 0.5, 0.01), (3, 0.02, 0.02)]:
        with stopping_after(step, monkeypatch):
            trainer().run("train", **job | {"learning_rate": rate})
        assert recipe(job)["learning_rate"] == recorded


def test_values_from_python_are_read_as_flags_are():
    options = api.TrainingOptions(overwrite_output_dir="false", weight_decay=None, eval_data=None, seed="7")
    assert options == api.TrainingOptions(seed=7) and options.given == {"overwrite_output_dir", "seed"}
    assert dataclasses.replace(options, resume=True).given == options.given | {"resume"}
    for mistake in (
        {"resume": "perhaps"},
        {"keep_best": [False]},
        {"max_steps": True},
        {"learning_rate": "x"},
    ):
        with pytest.raises(api.UserError, match=next(iter(mistake))):
            api.TrainingOptions(**mistake)
