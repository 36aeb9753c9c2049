"""Adapters that PEFT wrote, with more than plain LoRA, are evaluated, trained on and merged."""

import json
import shlex
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from tests.support.adapters import adapted, causal_lm, load_strictly, loss_of
from tests.support.fp8_checkpoints import quantise_folder
from tests.support.models import build_package
from tests.support.reports import run_compiler
from tests.support.trainers import (
    HYBRID,
    LLAMA,
    MIXTURE,
    Trainer,
    assert_same_run,
    metrics,
    random_tensors,
    small_job,
    stopping_after,
    trainer,
    write_rows,
    write_source,
)
from trainer_compiler import pipeline
from trainer_compiler.cli.build_options import adapter_keywords, for_evaluation, job_from_keywords
from trainer_runtime.checkpoints.adapter_sources import open_adapter
from trainer_runtime.errors import UserError
from trainer_runtime.training.exporting import export_folder
from trainer_runtime.weights.adapter_fit import check_evaluates
from trainer_runtime.weights.model_config import flatten_config

TARGETS, VOCABULARY = ["q_proj", "v_proj"], ["embed_tokens", "lm_head"]
UNTIED = LLAMA | {"tie_word_embeddings": False}
# The settings of each adapter, and the size that it gives the vocabulary of 50.
ADAPTERS = {
    "patterns": ({"rank_pattern": {"layers.0.self_attn.q_proj": 5}, "alpha_pattern": {"v_proj": 9}}, None),
    "saved": ({"modules_to_save": [*VOCABULARY, "input_layernorm"]}, None),
    "saved and tied": ({"modules_to_save": VOCABULARY, "ensure_weight_tying": True}, None),
    "adapted": ({"targets": TARGETS + VOCABULARY}, None),
    "grown": ({}, 53),
    "grown and saved": ({"modules_to_save": VOCABULARY}, 53),
    "grown, with rows": ({"trainable_token_indices": [3, 50, 52]}, 53),
    "experts": (
        {"targets": ["q_proj", "gate_proj", "up_proj", "down_proj"]},
        None,
    ),  # which PEFT gives patterns
    "routers": ({"targets": "all-linear", "alpha_pattern": {"layers.1.mlp.gate.weight": 20}}, None),
    "shrunk": ({"targets": [*TARGETS, "lm_head"]}, 49),
}
QUICK = [
    ("patterns", False),
    ("saved", True),
    ("adapted", True),
    ("grown, with rows", False),
    ("grown and saved", False),
    ("routers", False),
]


def written_by_peft(folder, config, name, **more):
    job, (settings, size) = small_job(folder, config, rows=2, save_steps=1, threads=True), ADAPTERS[name]
    write_source(job["model"], config, random_tensors(config, np.float32))
    job["data"] = write_rows(folder / "rows.jsonl", 2)
    base = causal_lm(job["model"])
    if size:
        base.resize_token_embeddings(size, mean_resizing=False)
    model = adapted(base, 3, 7, **{"targets": TARGETS} | settings | more)
    model.save_pretrained(folder / "theirs")
    return job, folder / "theirs", loss_of(model, job["data"])


def check_whole_life(config, job, theirs, expected, monkeypatch, load_base):
    """Evaluates, merges, and trains through a stop. PEFT and a merge then give the trained adapter's loss."""
    import peft

    built, folder = trainer(config, **open_adapter(theirs).build_keywords), theirs.parent
    data, final = job["data"], job["output_dir"] / "final"

    def evaluated(adapter):
        return built.run("eval", model=job["model"], data=data, adapter=adapter).succeeded().json["eval_loss"]

    def merged(adapter, name):
        export_folder(adapter, folder / name, merge=True)
        return loss_of(causal_lm(folder / name), data)

    assert [evaluated(theirs), merged(theirs, "merged")] == pytest.approx([expected] * 2, rel=1e-5)
    built.run("train", **job | {"output_dir": folder / "unbroken"}, adapter=theirs).succeeded()
    with stopping_after(1, monkeypatch):
        assert built.run("train", **job, adapter=theirs).status == 143
    shutil.rmtree(theirs)
    built.run("train", **job, resume=True).succeeded()
    assert_same_run(job["output_dir"], folder / "unbroken")
    after = loss_of(peft.PeftModel.from_pretrained(load_base(), final), data)
    ours = [
        evaluated(final),
        merged(final, "trained"),
        merged(final.parent / "checkpoint-2", "of-checkpoint"),
    ]
    assert after < expected and ours == pytest.approx([after] * 3, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "tied"),
    [
        pytest.param(name, tied, marks=[] if (name, tied) in QUICK else pytest.mark.slow)
        for name in ADAPTERS
        for tied in (False, True)
        if tied or name != "saved and tied"
    ],
)
def test_an_adapter_is_evaluated_merged_and_trained_on(tmp_path, monkeypatch, name, tied):
    config = (MIXTURE if name in ("experts", "routers") else LLAMA) | {"tie_word_embeddings": tied}
    job, theirs, expected = written_by_peft(tmp_path, config, name)

    def load_base():
        base = causal_lm(job["model"])
        base.resize_token_embeddings(ADAPTERS[name][1], mean_resizing=False)
        return base

    check_whole_life(config, job, theirs, expected, monkeypatch, load_base)


@pytest.mark.parametrize("name", ["patterns", "saved", "adapted"])
@pytest.mark.parametrize(
    "flags", [{"lora_r": 3, "lora_target_modules": "q_proj,v_proj"}, {}], ids=["lora", "full"]
)
def test_any_package_evaluates_an_adapter(tmp_path, name, flags):
    job, theirs, expected = written_by_peft(tmp_path, UNTIED, name)
    result = trainer(UNTIED, **flags).run("eval", model=job["model"], data=job["data"], adapter=theirs)
    assert result.succeeded().json["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["patterns", "saved", "grown, with rows"])
def test_a_package_for_another_adapter_names_the_flags_that_train_it(tmp_path, capsys, name):
    job, theirs, expected = written_by_peft(tmp_path, LLAMA, name)
    refusal = trainer(lora_r=3).run("train", **job, adapter=theirs).refused("build it again with").stderr
    flags = shlex.split(refusal.rpartition(" again with ")[2].rstrip(".\n"))
    status, _, said = run_compiler(
        capsys, "build", job["model"], "--gpus=cpu", "--seq-len=16", *flags, "-o", tmp_path / "new"
    )
    assert not status, said
    Trainer(tmp_path / "new").run("train", **job, adapter=theirs, gradient_accumulation_steps=2).succeeded()
    assert metrics(job["output_dir"])[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_saved_router_takes_over_from_its_adapter(tmp_path):
    job, theirs, expected = written_by_peft(tmp_path, MIXTURE, "routers")
    built = trainer(MIXTURE, **adapter_keywords(theirs), lora_modules_to_save="layers.0.mlp.gate")
    result = built.run("train", **job, adapter=theirs, eval_data=job["data"], gradient_accumulation_steps=2)
    served = loss_of(load_strictly(causal_lm(job["model"]), job["output_dir"] / "final"), job["data"])
    assert metrics(job["output_dir"])[0]["loss"] == pytest.approx(expected, rel=1e-5)
    assert result.succeeded().json["eval_loss"] == pytest.approx(served, rel=1e-5)


def test_an_adapter_of_routers_alone_is_evaluated_and_not_trained_on(tmp_path):
    job, theirs, expected = written_by_peft(tmp_path, MIXTURE, "routers", targets=["gate"])
    result = trainer(MIXTURE).run("eval", model=job["model"], data=job["data"], adapter=theirs)
    assert result.succeeded().json["eval_loss"] == pytest.approx(expected, rel=1e-5)
    trainer(MIXTURE).run("train", **job, adapter=theirs).refused("only routers", "export --merge")


@pytest.mark.parametrize(("name", "rows"), [("patterns", [3, 5]), ("grown", [3, 50, 51, 52])])
def test_rows_beside_an_adapter_on_a_tied_head_are_evaluated_and_merged(tmp_path, capsys, name, rows):
    job, theirs, expected = written_by_peft(
        tmp_path, LLAMA, name, targets=[*TARGETS, "lm_head"], trainable_token_indices=rows
    )
    flags, merged = ["--gpus=cpu", "--seq-len=16", "--data", job["data"]], tmp_path / "merged"
    status, printed, said = run_compiler(capsys, "eval", theirs, *flags)
    assert not status, said
    export_folder(theirs, merged, merge=True)
    ours = [json.loads(printed)["eval_loss"], loss_of(causal_lm(merged), job["data"])]
    assert ours == pytest.approx([expected] * 2, rel=1e-5)
    with pytest.raises(UserError, match="export --merge"):
        trainer(LLAMA, **adapter_keywords(theirs))
    built = Trainer(build_package(merged, tmp_path / "trainer", "cpu", seq_len=16, lora_r=3))
    built.run("train", **job | {"model": merged}, gradient_accumulation_steps=2).succeeded()
    assert metrics(job["output_dir"])[0]["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj", "_proj"]},
        {"target_modules": r".*\.q_proj"},
        {"target_modules": r".*\.[qv]_proj"},
        {"target_modules": "all-linear"},
        {"target_modules": None},
        {"exclude_modules": ["layers.1.self_attn.v_proj"]},
        {"exclude_modules": ".*mlp.*"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [0, 1]},
        {"target_parameters": ["gate_up_proj", "down_proj"]},
        {"target_parameters": ["gate.weight", "down_proj"]},
    ],
    ids=str,
)
def test_an_adapter_is_refused_just_where_peft_would_ignore_some_matrices(tmp_path, change):
    import peft

    (key,) = change
    model, name = (MIXTURE, "routers") if key == "target_parameters" else (LLAMA, "patterns")
    job, theirs, expected = written_by_peft(tmp_path, model | {"num_hidden_layers": 2}, name)
    config = theirs / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    served = loss_of(peft.PeftModel.from_pretrained(causal_lm(job["model"]), theirs), job["data"])
    if served == expected:
        assert open_adapter(theirs).sizes
    else:
        with pytest.raises(UserError, match=f"its {key} leaves out"):
            open_adapter(theirs)


def test_a_row_that_no_token_has_is_refused_before_training(tmp_path):
    job, _, _ = written_by_peft(tmp_path, LLAMA, "patterns")
    built = trainer(lora_r=3, lora_trainable_token_indices=[50])
    built.run("train", **job).refused("51 rows for 50 tokens", "--add-tokens")
    assert not job["output_dir"].exists()


def test_nothing_is_merged_into_the_kept_values_of_an_fp8_checkpoint(tmp_path):
    job, theirs, _ = written_by_peft(tmp_path, UNTIED, "patterns")
    quantise_folder(job["model"])
    built = Trainer(build_package(job["model"], tmp_path / "trainer", "cpu", seq_len=16, lora_r=3))
    built.run("eval", model=job["model"], data=job["data"], adapter=theirs).refused("--lora-rank-pattern")


def test_eval_builds_no_state_for_saved_modules(tmp_path):
    job, theirs, _ = written_by_peft(tmp_path, UNTIED, "saved")
    evaluated = for_evaluation(
        job_from_keywords(str(job["model"]), adapter_keywords(theirs) | {"gpus": "cpu"})
    )
    model = pipeline.compile_job(evaluated).program.model
    check_evaluates(open_adapter(theirs), model)
    assert all(".lora_" in tensor.name for tensor in model.adapters)


def test_an_adapter_that_also_wraps_the_vision_tower_keeps_those_tensors(tmp_path, monkeypatch):
    import peft

    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 12}
    text = {key: value for key, value in HYBRID.items() if key != "model_type"} | {"initializer_range": 0.3}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision | {"num_position_embeddings": 4}
    )
    torch.manual_seed(0)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(base := tmp_path / "base")

    def load_base():
        return transformers.AutoModelForImageTextToText.from_pretrained(base)

    model = adapted(load_base(), 3, 7, "all-linear", rank_pattern={"qkv": 2}, modules_to_save=["merger.norm"])
    model.save_pretrained(theirs := tmp_path / "theirs")
    before = safetensors.numpy.load_file(theirs / "adapter_model.safetensors")
    job = small_job(tmp_path, HYBRID, rows=2, save_steps=1, threads=True) | {"model": base}
    settings = flatten_config(json.loads((base / "config.json").read_text()))
    check_whole_life(settings, job, theirs, loss_of(model, job["data"]), monkeypatch, load_base)

    final = job["output_dir"] / "final"
    after = safetensors.numpy.load_file(final / "adapter_model.safetensors")
    assert before.keys() == after.keys()
    assert all(np.array_equal(before[name], after[name]) == ("visual" in name) for name in before)
    expected = peft.PeftModel.from_pretrained(load_base(), final).merge_and_unload().state_dict()
    for name, values in safetensors.numpy.load_file(tmp_path / "trained/model.safetensors").items():
        np.testing.assert_allclose(values, expected[name].numpy(), atol=1e-6, err_msg=name)
    export_folder(final, tmp_path / "text", text_only_names=True)
    text_only = peft.PeftModel.from_pretrained(causal_lm(base), tmp_path / "text")
    assert loss_of(text_only, job["data"]) == pytest.approx(
        loss_of(causal_lm(tmp_path / "trained"), job["data"])
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rank_pattern": {"q_proj(": 2}}, "regular expressions"),
        ({"rank_pattern": {}}, "at r=3 needs"),
        ({"alpha_pattern": {"v_proj": "9"}}, "a number above 0"),
        ({"modules_to_save": "lm_head"}, "a list of names"),
        ({"trainable_token_indices": {"up_proj": [1]}}, "embed_tokens or lm_head"),
        ({"trainable_token_indices": [1]}, "lacks model.embed_tokens.token_adapter"),
    ],
)
def test_a_config_that_does_not_describe_its_tensors_is_refused(tmp_path, change, words):
    _, theirs, _ = written_by_peft(tmp_path, LLAMA, "patterns")
    config = theirs / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=words):
        export_folder(theirs, tmp_path / "merged", merge=True)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("lm_head.weight", "lm_head.modules_to_save.weight", "lacks lm_head.weight"),
        ("model.layers.0.self_attn", "_orig_mod.model.layers.0.self_attn", "belongs to no projection"),
    ],
)
def test_tensors_under_other_names_are_not_passed_over(tmp_path, old, new, words):
    job, theirs, _ = written_by_peft(tmp_path, UNTIED, "saved")
    tensors = safetensors.numpy.load_file(file := theirs / "adapter_model.safetensors")
    safetensors.numpy.save_file({name.replace(old, new): it for name, it in tensors.items()}, file)
    trainer(UNTIED).run("eval", model=job["model"], data=job["data"], adapter=theirs).refused(words)
    with pytest.raises(UserError, match=words):
        export_folder(theirs, tmp_path / "merged", merge=True)
