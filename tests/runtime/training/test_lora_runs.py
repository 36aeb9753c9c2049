"""Whole runs with adapters or frozen tensors, and their files, with PEFT and transformers as the judges."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from tests.runtime.weights.test_published_layout import own_layout, shapes_of
from tests.support.adapters import adapted, causal_lm, load_strictly, loss_of
from tests.support.trainers import (
    HYBRID,
    LLAMA,
    assert_same_run,
    files,
    metrics,
    random_tensors,
    small_job,
    state,
    stopping_after,
    stored_tensors,
    trainer,
    write_rows,
    write_source,
)

ADAPTER_FILE = "adapter_model.safetensors"


def test_peft_loads_the_final_adapter_with_either_class_and_gives_our_loss(tmp_path):
    (config, shards, _), rng = own_layout(), np.random.default_rng(0)
    shapes = shapes_of(config)
    tensors = {name: rng.normal(0, 0.3, shapes.get(name, 3)).astype(ml_dtypes.bfloat16) for name in shards}
    source, data = write_source(tmp_path / "source", config, tensors, shards.get), tmp_path / "rows.jsonl"
    built, final = trainer(config, "3xcpu", lora_r=2), tmp_path / "out/final"
    job = {"model": source, "data": write_rows(data, 6)}
    built.run("train", **job, output_dir=final.parent, learning_rate=0.02, lora_alpha=5).succeeded()
    assert {name for name in files(final) if "base_model" not in name} == {
        "README.md",
        "adapter_config.json",
        ADAPTER_FILE,
    }
    assert all(".lora_" in name for _, name in state(tmp_path / "out/checkpoint-2"))

    ours = built.run("eval", **job, adapter=final).succeeded().json["eval_loss"]
    assert ours < built.run("eval", **job).json["eval_loss"] - 0.01
    multimodal = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    assert loss_of(load_strictly(multimodal, final), data) == pytest.approx(ours, rel=1e-5)
    built.run("export", final, output_dir=tmp_path / "text", text_only_names=True).succeeded()
    assert loss_of(load_strictly(causal_lm(source), tmp_path / "text"), data) == pytest.approx(ours, rel=1e-5)
    assert built.run("eval", **job, adapter=tmp_path / "text").json["eval_loss"] == ours

    built.run("export", tmp_path / "out/checkpoint-2", output_dir=tmp_path / "merged", merge=True).succeeded()
    merged, adapter = stored_tensors(tmp_path / "merged"), safetensors.numpy.load_file(final / ADAPTER_FILE)
    assert merged.keys() == tensors.keys() and (tmp_path / "merged/config.json").exists()
    for name, weight in tensors.items():
        a, b = (adapter.get(f"base_model.model.{name[:-6]}lora_{part}.weight") for part in "AB")
        expected = weight if a is None else (weight.astype("f4") + 2.5 * (b @ a)).astype(weight.dtype)
        assert merged[name][0] == shards[name] and merged[name][3] == expected.tobytes(), name


def test_a_new_adapter_starts_as_pefts_does_with_a_rate_that_suits_it(tmp_path):
    built, job = trainer(lora_r=8), small_job(tmp_path, learning_rate=None)
    assert "peak 0.0002," in built.run("train", **job, max_steps=0).succeeded().stderr
    assert (
        "peak 1e-05,"
        in built.run("train", **job | {"learning_rate": 1e-5}, dry_run=True, overwrite_output_dir=True).stdout
    )
    assert json.loads((tmp_path / "out/final/adapter_config.json").read_text())["lora_alpha"] == 32
    for name, values in safetensors.numpy.load_file(tmp_path / "out/final" / ADAPTER_FILE).items():
        bound = values.shape[1] ** -0.5 if "lora_A" in name else 0
        assert values.dtype == np.float32 and 0.8 * bound <= np.abs(values).max() <= bound, name


@pytest.mark.parametrize(
    ("ranks", "flags"), [(1, {"lora_r": 2}), (3, {"lora_r": 2}), (2, {"freeze": "k_proj|embed"})]
)
def test_a_stopped_run_resumes_to_the_same_bits(tmp_path, monkeypatch, ranks, flags):
    built, job = (
        trainer(HYBRID, f"{ranks}xcpu", **flags),
        small_job(tmp_path, HYBRID, threads=True, resume=True),
    )
    built.run("train", **job | {"output_dir": tmp_path / "unbroken"}).succeeded()
    with stopping_after(2, monkeypatch):
        assert built.run("train", **job).status == 143
    if "freeze" in flags:  # its checkpoints hold the frozen tensors too
        shutil.rmtree(job["model"])
    assert "Resuming from" in built.run("train", **job).succeeded().stderr
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")
    assert "already finished" in built.run("train", **job).stderr


@pytest.mark.parametrize("rslora", [False, True])
def test_an_adapter_that_peft_wrote_is_evaluated_and_trained_on(tmp_path, rslora):
    job, theirs = small_job(tmp_path, rows=1), tmp_path / "theirs"
    model = adapted(causal_lm(job["model"]), 3, 20, ["q_proj", "v_proj"], use_rslora=rslora, lora_dropout=0.1)
    model.eval().save_pretrained(theirs)
    expected = loss_of(model, job["data"])

    remedy = "--lora-r 3 --lora-target-modules q_proj,v_proj"
    trainer().run("train", **job, adapter=theirs).refused("without LoRA", remedy)
    trainer(lora_r=2).run("train", **job, adapter=theirs).refused(remedy)
    built = trainer(lora_r=3, lora_target_modules="q_proj,v_proj")
    evaluated = built.run("eval", model=job["model"], data=job["data"], adapter=theirs).succeeded()
    assert evaluated.json["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert "lora_dropout of 0.1" in built.run("train", **job, adapter=theirs).succeeded().stderr
    assert metrics(tmp_path / "out")[0]["loss"] == pytest.approx(expected, rel=1e-5)
    assert loss_of(load_strictly(causal_lm(job["model"]), tmp_path / "out/final"), job["data"]) < expected


def test_another_base_and_other_mistakes_are_refused(tmp_path):
    built, job = trainer(lora_r=2), small_job(tmp_path, rows=2)
    built.run("train", **job).succeeded()
    checkpoint, final, data = tmp_path / "out/checkpoint-2", tmp_path / "out/final", job["data"]
    other = write_source(tmp_path / "other", tensors=random_tensors(seed=1))
    longer, fresh = job | {"resume": True, "max_steps": 4}, job | {"output_dir": tmp_path / "new"}

    built.run("train", **longer | {"model": other}).refused("other weights")
    built.run("train", **longer | {"model": tmp_path / "gone"}).refused("no folder")
    built.run("train", **longer, lora_alpha=4).refused("another --lora-alpha")
    trainer(lora_r=3).run("train", **longer).refused("trains other tensors")
    trainer().run("train", **longer).refused("trains other tensors")
    built.run("eval", model=other, data=data, adapter=checkpoint).refused("other weights")
    assert "other weights" in built.run("eval", model=other, data=data, adapter=final).succeeded().stderr
    built.run("export", checkpoint, output_dir=tmp_path / "m", merge=True, model=other).refused(
        "other weights"
    )
    for adapter in (checkpoint, final):
        built.run("train", **fresh | {"model": adapter}).refused("--adapter", "export --merge")
    built.run("train", **job, adapter=final, overwrite_output_dir=True).refused("would replace")
    built.run("train", **fresh, adapter=other).refused("no LoRA adapter")
    built.run("train", **fresh, adapter=final, lora_alpha=1).refused("alpha of 32")
    built.run("train", **fresh, from_scratch=True).refused("--from-scratch")
    trainer().run("train", **fresh, lora_alpha=8).refused("--lora-r")
    built.run("train", **fresh, lora_dropout=0.05).refused("dropout")
    built.run("train", **fresh, use_dora=True).refused("DoRA")
    assert "unquantised" in built.run("train", **fresh, load_in_4bit=True, dry_run=True).succeeded().stderr
    config = json.loads((final / "adapter_config.json").read_text())
    for change, words in [
        ({"use_dora": True}, "DoRA"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 4}, "r=4"),
    ]:
        (final / "adapter_config.json").write_text(json.dumps(config | change))
        built.run("train", **fresh, adapter=final).refused(words)


def test_a_run_is_resumed_from_no_other_adapter_than_it_began_with(tmp_path):
    built, job = trainer(lora_r=2), small_job(tmp_path, rows=2, save_steps=1)
    built.run("train", **job).succeeded()
    first, second = tmp_path / "out/checkpoint-1", tmp_path / "out/checkpoint-2"
    later = job | {"output_dir": tmp_path / "later", "resume": True}
    built.run("train", **later, adapter=first).succeeded()
    assert "already finished" in built.run("train", **later, adapter=first).succeeded().stderr
    built.run("train", **later, adapter=second).refused("another --adapter", "name it as --adapter")
    assert "Resuming from" in built.run("train", **later, max_steps=3).succeeded().stderr
    built.run("train", **job, resume=True, adapter=tmp_path / "later/final").refused("or from none")


def test_frozen_tensors_keep_their_bits_and_a_later_run_can_train_them(tmp_path):
    job, frozen = small_job(tmp_path, rows=3), ("k_proj", "embed_tokens")
    trainer(freeze=["k_proj", "lm_head"]).run("train", **job).succeeded()
    before, after = stored_tensors(job["model"]), stored_tensors(tmp_path / "out/final")
    assert {name for name in before if before[name] == after[name]} == {
        name for name in before if any(part in name for part in frozen)
    }
    later = job | {"model": tmp_path / "out/checkpoint-3", "output_dir": tmp_path / "later"}
    trainer().run("train", **later).succeeded()
    assert all(tensor != after[name] for name, tensor in stored_tensors(tmp_path / "later/final").items())


def test_the_base_is_held_in_e4m3_only_when_asked_and_evaluation_then_says_so(tmp_path):
    config = LLAMA | {"hidden_size": 32, "intermediate_size": 48}
    job = small_job(tmp_path, config, rows=1, max_steps=8, eval_on_start=True, threads=True)
    losses = {}
    for precision, base, gpus in [("bf16", "bf16", "cpu"), ("fp8", "bf16", "cpu"), ("fp8", "fp8", "2xcpu")]:
        flags = {"base_precision": base} if base == "fp8" else {}
        built, output = (
            trainer(config, gpus, lora_r=4, precision=precision, **flags),
            tmp_path / precision / base,
        )
        said = built.run("train", **job | {"output_dir": output}, eval_data=job["data"]).succeeded().stderr
        has_fp8_base = "e4m3" in {group.weights.dtype for group in built.program.frozen}
        assert has_fp8_base == ("rounded to fp8" in said) == (base == "fp8")
        start, first, *_, end = metrics(output)
        assert (start["eval_loss"] == pytest.approx(first["loss"], rel=1e-6)) == (precision == base)
        assert end["eval_loss"] < 0.9 * start["eval_loss"]
        losses[precision, base] = start["eval_loss"]
    exact = losses["bf16", "bf16"]
    assert losses["fp8", "bf16"] == exact != losses["fp8", "fp8"] == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_it_rehearses_and_checks(precision):
    built = trainer(LLAMA | {"hidden_size": 32, "intermediate_size": 48}, lora_r=4, precision=precision)
    assert built.run("rehearse", steps=1).succeeded().json["grad_norm"] > 0
    built.run("check").succeeded()
