"""What is exported behaves, in PEFT and transformers, as it was trained, and gives nothing private away."""

import json
import re
import shutil
from itertools import count

import numpy as np
import pytest
import transformers
from safetensors import safe_open

from tests.runtime.training.test_end_tokens import END, OLD_END, eos_in_transformers
from tests.runtime.weights.test_published_layout import own_layout, shapes_of
from tests.support.adapters import adapted, assert_merged, causal_lm, loss_of
from tests.support.corpora import short_chat, write_tokenizer
from tests.support.shared import ROOT
from tests.support.trainers import (
    HYBRID,
    LLAMA,
    files,
    random_tensors,
    small_job,
    stopping_after,
    trainer,
    write_base_model,
    write_records,
    write_rows,
    write_source,
)
from trainer_runtime.data import find_templates
from trainer_runtime.errors import UserError
from trainer_runtime.system import durable_files
from trainer_runtime.training.exporting import export_folder
from trainer_runtime.training.loop import Loop
from trainer_runtime.weights.model_card import with_model_card

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}> {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}|{% endfor %}{{ 'assistant> ' if add_generation_prompt }}"
)


def adapter_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def test_every_loader_applies_a_multimodal_models_adapter_or_raises(tmp_path):
    import peft

    (config, shards, _), rng = own_layout(), np.random.default_rng(0)
    shapes = shapes_of(config)
    tensors = {name: rng.normal(0, 0.3, shapes.get(name, 3)).astype("f4") for name in shards}
    named = config | {"architectures": ["Qwen3_5ForConditionalGeneration"]}
    base, data = write_source(tmp_path / "base", named, tensors), write_rows(tmp_path / "rows.jsonl", 3)
    built, final, text = trainer(config, lora_r=2), tmp_path / "out/final", tmp_path / "text"
    job = {"model": base, "data": data, "output_dir": final.parent, "eval_data": data}
    ours = built.run("train", **job, learning_rate=0.02).succeeded().json["eval_loss"]
    export_folder(final, text, text_only_names=True)
    assert loss_of(causal_lm(base), data) > ours + 0.01

    classes = transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM
    for folder, (right, wrong) in {final: classes, text: classes[::-1]}.items():
        assert isinstance(adapter_config(folder)["target_modules"], list)  # SGLang takes no pattern
        for model in (
            peft.AutoPeftModelForCausalLM.from_pretrained(folder),
            peft.PeftModel.from_pretrained(right.from_pretrained(base), folder),
            right.from_pretrained(folder),
        ):
            assert loss_of(model, data) == pytest.approx(ours, rel=1e-5)
        with pytest.raises(ValueError, match="Target modules"):
            peft.PeftModel.from_pretrained(wrong.from_pretrained(base), folder)
        with pytest.raises(ValueError, match="Target modules"):
            wrong.from_pretrained(folder)

    expected = adapter_config(final)
    leaves = sorted({path.rpartition(".")[2] for path in expected["target_modules"]})
    short_names = {"target_modules": leaves, "task_type": "CAUSAL_LM", "auto_mapping": None}
    (final / "adapter_config.json").write_text(json.dumps(expected | short_names))
    export_folder(final, tmp_path / "mended")
    mended = adapter_config(tmp_path / "mended")
    assert (
        sorted(mended.pop("target_modules")) == sorted(expected.pop("target_modules")) and mended == expected
    )


@pytest.fixture
def chat_job(tmp_path):
    """A base model, with chats to train it on."""
    source, config = write_base_model(tmp_path / "source")
    data = write_records(tmp_path / "chats.jsonl", [{"messages": short_chat()}] * 2)
    return config, {"model": source, "data": data, "output_dir": tmp_path / "out"}


@pytest.mark.parametrize("base_layout", ["chat_template.jinja", "tokenizer_config.json"])
@pytest.mark.parametrize("adapter_layout", ["chat_template.jinja", "tokenizer_config.json", None])
def test_an_adapters_template_and_eos_hold(chat_job, tmp_path, monkeypatch, base_layout, adapter_layout):
    config, job = chat_job
    base, theirs, final = job["model"], tmp_path / "theirs", tmp_path / "out/final"
    adapted(causal_lm(base), 2, 4, ["q_proj"]).save_pretrained(theirs)
    expected = TEMPLATE if adapter_layout else "base " + TEMPLATE
    for folder, layout, template, eos in [
        (base, base_layout, "base " + TEMPLATE, OLD_END),
        (theirs, adapter_layout, TEMPLATE, END),
    ]:
        write_tokenizer(folder, eos_token=eos, chat_template=template if "json" in str(layout) else None)
        if layout == "chat_template.jinja":
            (folder / layout).write_text(template)
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": OLD_END}))

    built, inputs = trainer(config, seq_len=64, lora_r=2, lora_target_modules="q_proj"), {"data": job["data"]}
    told = {"chat_template": expected, "eos_token": END}
    export_folder(theirs, merged := tmp_path / "merged", merge=True)
    ours = built.run("eval", model=base, adapter=theirs, **inputs).succeeded().json
    assert ours == built.run("eval", model=base, adapter=theirs, **inputs, **told).succeeded().json
    with stopping_after(1, monkeypatch):
        stopped = built.run("train", **job, adapter=theirs, max_steps=2)
    assert stopped.status == 143
    shutil.rmtree(theirs)
    built.run("train", **job, resume=True).succeeded()
    assert eos_in_transformers(merged) == (END, [OLD_END, END], [OLD_END, END])
    assert transformers.AutoTokenizer.from_pretrained(final).eos_token == END
    assert find_templates(final, None) == find_templates(merged, None) == {"default": expected}


@pytest.mark.parametrize("change", [np.s_[:], np.s_[-1, -1]], ids=["everywhere", "one value"])
def test_a_merge_into_a_changed_base_is_refused_unless_it_is_named(tmp_path, change, capsys):
    job, merged, tensors = small_job(tmp_path, rows=1), tmp_path / "merged", random_tensors()
    trainer(lora_r=2).run("train", **job).succeeded()
    tensors["model.embed_tokens.weight"][change] += 1
    write_source(job["model"], tensors=tensors)
    for name in ("final", "checkpoint-1"):
        with pytest.raises(UserError, match=r"other weights.*--model"):
            export_folder(job["output_dir"] / name, merged, merge=True)
    assert not merged.exists()
    export_folder(job["output_dir"] / "final", merged, merge=True, base_name=str(job["model"]))
    assert "other weights" in capsys.readouterr().err and (merged / "model.safetensors").exists()


def test_a_checkpoint_with_frozen_tensors_serves_as_the_base_of_a_merge(tmp_path):
    job = small_job(tmp_path, rows=1)
    write_source(job["model"], tensors=random_tensors(dtype=np.float32))
    trainer(freeze="mlp").run("train", **job).succeeded()
    later = job | {"model": tmp_path / "out/checkpoint-1", "output_dir": tmp_path / "later"}
    trainer(lora_r=2).run("train", **later).succeeded()
    export_folder(tmp_path / "later/final", tmp_path / "merged", merge=True)
    assert_merged(tmp_path / "merged", tmp_path / "out/final", tmp_path / "later/final", scale=32 / 2)


def test_an_adapter_names_its_base_as_typed_and_is_resumed_and_merged_from_elsewhere(tmp_path, monkeypatch):
    built, job = trainer(lora_r=2), small_job(tmp_path / "private-project", rows=2)
    (job["model"] / "README.md").write_text("---\nlicense: mit\n---\n# The base, in private-project")
    (job["model"] / "config.json").write_text(json.dumps(LLAMA | {"_name_or_path": str(job["model"])}))
    monkeypatch.chdir(job["model"].parent)
    with stopping_after(1, monkeypatch):
        assert built.run("train", **job | {"model": "source"}).status == 143
    monkeypatch.chdir(tmp_path)
    built.run("train", **job, resume=True).succeeded()
    final = job["output_dir"] / "final"
    assert adapter_config(final)["base_model_name_or_path"] == "source"
    export_folder(final, merged := tmp_path / "merged", merge=True)
    for folder in (final, merged):
        assert not any(b"private-project" in contents for contents in files(folder).values())
        assert "license: mit" in (folder / "README.md").read_text()
    with pytest.raises(UserError, match=r"source\. There is no such folder.* with --model"):
        export_folder(shutil.copytree(final, tmp_path / "published"), tmp_path / "x", merge=True)


def test_a_fine_tune_has_a_card_of_its_own_with_no_private_path(tmp_path):
    job = small_job(tmp_path, rows=1)
    (job["model"] / "README.md").write_text("---\nlicense: mit\n---\n# The base\nIt scores 99%.")
    trainer().run("train", **job).succeeded()
    card = (job["output_dir"] / "final/README.md").read_text()
    assert "99%" not in card and "license: mit" in card and tmp_path.name not in card


def test_the_model_card_names_a_base_on_the_hub_and_keeps_its_licence():
    from huggingface_hub import ModelCard

    theirs = (
        b"\xef\xbb\xbf---\r\nlicense: other\r\nlicense_name: qwen\r\nbase_model: a/b\r\n---\r\nlicense: no"
    )
    ours = with_model_card({"README.md": theirs, "readme.txt": b"", "LICENSE": b"terms"}, "Qwen/Qwen3-8B")
    assert ours.keys() == {"README.md", "LICENSE"} and with_model_card(ours, "Qwen/Qwen3-8B") == ours
    data = ModelCard(ours["README.md"].decode()).data
    assert (data.base_model, data.license, data.license_name) == ("Qwen/Qwen3-8B", "other", "qwen")


@pytest.mark.parametrize(("gpus", "kept_bytes"), [("cpu", None), ("2xcpu", 100)])
def test_a_source_that_is_overwritten_during_a_run_changes_nothing(tmp_path, monkeypatch, gpus, kept_bytes):
    built, job = trainer(gpus=gpus, freeze="mlp"), small_job(tmp_path, rows=4, save_steps=1, threads=True)
    built.run("train", **job | {"output_dir": tmp_path / "undisturbed"}).succeeded()
    other, agree = files(write_source(tmp_path / "other", tensors=random_tensors(seed=1))), Loop._agree

    def overwrite(loop):
        (job["model"] / "model.safetensors").write_bytes(other["model.safetensors"][:kept_bytes])
        return agree(loop)

    monkeypatch.setattr(Loop, "_agree", overwrite)
    built.run("train", **job).succeeded()
    export_folder(max(job["output_dir"].glob("checkpoint-*")), tmp_path / "exported")
    assert (
        files(tmp_path / "out/final") == files(tmp_path / "exported") == files(tmp_path / "undisturbed/final")
    )
    assert not list(job["output_dir"].glob(".*.unfinished"))


def test_a_source_that_is_overwritten_while_it_loads_is_refused(tmp_path, monkeypatch):
    from trainer_runtime.checkpoints import weight_sources

    job, fill = small_job(tmp_path, rows=1), weight_sources.fill_masters
    other = files(write_source(tmp_path / "other", tensors=random_tensors(seed=1)))["model.safetensors"]
    overwrite = (job["model"] / "model.safetensors").write_bytes
    monkeypatch.setattr(
        weight_sources, "fill_masters", lambda *arguments: overwrite(other) and fill(*arguments)
    )
    trainer().run("train", **job).refused("changed while it was being read")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("exists", [False, True], ids=["a new folder", "an empty folder"])
def test_an_export_that_is_killed_at_any_point_can_be_run_again(tmp_path, monkeypatch, exists):
    job, rename = small_job(tmp_path, rows=1), durable_files.rename
    trainer().run("train", **job).succeeded()
    for renames in count():
        destination, allowed = tmp_path / f"export-{renames}", [rename] * renames

        def dying(old, new, allowed=allowed):
            if not allowed:
                patch.setattr(durable_files, "remove", lambda path: None)  # a killed process tidies nothing
                raise Killed
            allowed.pop()(old, new)

        if exists:
            destination.mkdir()
        try:
            with monkeypatch.context() as patch:
                patch.setattr(durable_files, "rename", dying)
                export_folder(tmp_path / "out/checkpoint-1", destination)
            break
        except Killed:
            assert not (destination / "config.json").exists()
        export_folder(tmp_path / "out/checkpoint-1", destination)
        assert files(destination) == files(tmp_path / "out/final")
    export_folder(tmp_path / "out/final", tmp_path / "copy")
    assert files(tmp_path / "copy") == files(tmp_path / "out/final")
    assert renames >= (3 if exists else 1) and not list(tmp_path.rglob("*.unfinished"))


def test_the_manuals_targets_for_sglang_leave_out_only_what_it_cannot_load(tmp_path):
    page = (ROOT / "docs/serving.md").read_text(encoding="utf-8")
    (targets,) = re.findall(r"^--lora-target-modules (\S+)$", page, re.MULTILINE)
    base, data = write_source(tmp_path / "base", HYBRID), write_rows(tmp_path / "rows.jsonl", 1)

    def modules(output, **flags):
        built = trainer(HYBRID, lora_r=2, **flags)
        built.run("train", model=base, data=data, output_dir=output).succeeded()
        with safe_open(output / "final/adapter_model.safetensors", "numpy") as adapter:
            return {name.split(".")[-3] for name in adapter.keys()}  # noqa: SIM118

    usual, for_sglang = modules(tmp_path / "usual"), modules(tmp_path / "sglang", lora_target_modules=targets)
    assert for_sglang == set(targets.split(","))
    assert usual - for_sglang == {"in_proj_qkv", "in_proj_z"}
