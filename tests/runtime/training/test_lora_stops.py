"""An adapter on a base model learns to stop, under PEFT's own defaults."""

import json
import re
import shlex

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from tests.runtime.training.test_end_tokens import END, OLD_END
from tests.support.adapters import causal_lm
from tests.support.corpora import short_chat, write_tokenizer
from tests.support.trainers import LLAMA, metrics, random_tensors, trainer, write_base_model, write_records
from trainer_compiler import api
from trainer_compiler.cli.run_job import job_for_run
from trainer_runtime.api import make_request
from trainer_runtime.training.exporting import export_folder

NEW = "<|over|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}> {{ m.content }}"
    "{{ 'ENDING' if m.role == 'assistant' else '|' }}{% endfor %}{{ 'assistant> ' if add_generation_prompt }}"
)


def base_and_chats(folder, tied=True):
    source, config = write_base_model(
        folder / "base", config=LLAMA | {"tie_word_embeddings": tied, "hidden_size": 32}
    )
    return source, config, write_records(folder / "chats.jsonl", [{"messages": short_chat()}] * 2)


def job_that_train_builds(source, data, output, data_options, options=None, **flags):
    request = make_request(source, data, output, options, data_options, False)
    return job_for_run(str(source), {"gpus": "cpu", "lora_r": 8} | flags, request, api.Hosting())


@pytest.mark.parametrize(("tied", "ending"), [(True, END), (False, NEW)], ids=["tied", "untied and added"])
def test_a_base_learns_to_stop_with_no_flag(tmp_path, tied, ending):
    import peft

    (source, config, data), final = base_and_chats(tmp_path, tied), tmp_path / "out/final"
    tensors = {
        name: np.full_like(it, 1 + 2 * (name == "model.norm.weight")) if "norm" in name else it
        for name, it in random_tensors(config).items()
    }
    safetensors.numpy.save_file(tensors, source / "model.safetensors")
    write_tokenizer(source, eos_token=OLD_END, chat_template=TEMPLATE.replace("ENDING", ending))
    added = {"add_tokens": [NEW]} if ending == NEW else {}
    job = job_that_train_builds(source, data, final.parent, None, **added)
    options = api.TrainingOptions(max_steps=80, learning_rate=0.01, weight_decay=0, save_steps=0)
    built = api.build(job, tmp_path / "trainer", api.Hosting(threads=True))
    built.train(source, data, final.parent, options)

    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    *question, answer = short_chat()
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    export_folder(final, tmp_path / "merged", merge=True)
    for model, stop in [
        (peft.AutoPeftModelForCausalLM.from_pretrained(final, dtype=torch.float32), ending + OLD_END),
        (causal_lm(tmp_path / "merged"), ending),
    ]:
        written = model.generate(
            **prompt, max_new_tokens=40, return_dict_in_generate=True, output_logits=True
        )
        assert (
            tokenizer.decode(written.sequences[0, prompt["input_ids"].shape[1] :]) == answer["content"] + stop
        )
        assert min(logits.softmax(-1).max() for logits in written.logits[-2:]) > 0.9


@pytest.mark.parametrize(
    ("flags", "modules"),
    [
        ({}, ["model.embed_tokens", "lm_head"]),
        ({"lora_target_modules": "q_proj,embed_tokens"}, ["lm_head"]),
        ({"lora_target_modules": "q_proj,lm_head"}, []),
        ({"lora_modules_to_save": "lm_head"}, []),
    ],
    ids=str,
)
def test_rows_are_trained_only_where_nothing_else_can_learn_the_token(tmp_path, flags, modules):
    (source, _, data), chatml = base_and_chats(tmp_path), api.DataOptions(chat_template="chatml")
    job = job_that_train_builds(source, data, tmp_path / "out", chatml, **flags)
    assert list(job.lora.tokens) == modules and "Updates" in api.forecast(
        job, source, data, tmp_path / "out", None, chatml
    )


def test_tokens_are_added_to_an_adapters_tokenizer_or_refused(tmp_path):
    source, _, _ = base_and_chats(tmp_path)
    data = write_records(tmp_path / "texts.jsonl", [{"text": "a <a> b <b>"}] * 2)

    def trained(name, model, adapter=None, **flags):
        options = api.TrainingOptions(max_steps=1, adapter=adapter and str(adapter))
        job = job_that_train_builds(model, data, tmp_path / name, None, options, **flags)
        built = api.build(job, tmp_path / f"for-{name}", api.Hosting(threads=True))
        return job, built.train(model, data, tmp_path / name, options).model

    _, first = trained("first", source, lora_dropout=0.1, lora_modules_to_save="norm")
    job, second = trained("second", source, first, add_tokens=["<a>"])  # --lora-r is typed again too
    added = transformers.AutoTokenizer.from_pretrained(second).get_added_vocab()["<a>"]
    assert job.lora.dropout == 0.1 and added in job.lora.tokens["lm_head"]
    with pytest.raises(api.UserError, match="export --merge"):  # its id would be that of <a>
        trained("third", source, second, add_tokens=["<b>"])
    export_folder(second, tmp_path / "merged", merge=True)
    _, third = trained("third", tmp_path / "merged", add_tokens=["<b>"])
    assert transformers.AutoTokenizer.from_pretrained(third).get_added_vocab()["<b>"] == added + 1


def test_a_chat_model_gets_neither_rows_nor_another_target(tmp_path):
    (source, config, data), output = base_and_chats(tmp_path), tmp_path / "out"
    write_tokenizer(source, eos_token=END)
    (source / "generation_config.json").unlink()
    assert not job_that_train_builds(source, data, output, None).lora.tokens
    for name, flags in {"lora": {"lora_r": 2}, "full": {}}.items():
        trainer(config, seq_len=64, **flags).run(
            "train", model=source, data=data, output_dir=output / name
        ).succeeded()
    assert metrics(output / "lora")[0]["loss"] == pytest.approx(metrics(output / "full")[0]["loss"])


def test_a_package_that_cannot_learn_the_token_is_refused_with_a_build_that_can(tmp_path):
    source, config, data = base_and_chats(tmp_path)
    job = {"model": source, "data": data, "output_dir": tmp_path / "out", "chat_template": "chatml"}
    trainer(config, seq_len=64, freeze="lm_head").run("train", **job).refused(
        END, "without freezing the head"
    )
    refusal = trainer(config, seq_len=64, lora_r=2).run("train", **job).refused(END).stderr
    (ids,) = shlex.split(re.search(r"--lora-trainable-token-indices (\S+),", refusal)[1])
    trainer(config, seq_len=64, lora_r=2, lora_trainable_token_indices=json.loads(f"[{ids}]")).run(
        "train", **job
    ).succeeded()
