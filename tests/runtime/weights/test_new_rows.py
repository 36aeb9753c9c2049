"""`--add-tokens`, from the build to what transformers loads."""

import json

import numpy as np
import pytest
import safetensors.numpy

from tests.support.corpora import say
from tests.support.reports import run_compiler
from tests.support.trainers import (
    HYBRID,
    LLAMA,
    Result,
    Trainer,
    assert_same_run,
    stopping_after,
    write_base_model,
    write_records,
)
from trainer_compiler.spec import load_model
from trainer_runtime.data.tokenizer import load_tokenizer

TOKENS = ["<turn>", "</turn,end>"]
TEMPLATE = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</turn,end>{% endfor %}"
CHAT = [say("user", "Is it cold?"), say("assistant", "It is.")]


@pytest.fixture
def start(tmp_path, capsys):
    def start(config=LLAMA, spare_rows=0, gpus="cpu"):
        source, _ = write_base_model(tmp_path / "source", spare_rows, config)
        flags = "--gpus", gpus, "--seq-len", "48", "--add-tokens", r"<turn>,</turn\,end>,<think>"
        Result(*run_compiler(capsys, "build", source, *flags, "-o", tmp_path / "trainer")).succeeded()
        data = write_records(tmp_path / "chats.jsonl", [{"messages": CHAT}] * 6)
        job = {"model": source, "data": data, "chat_template": TEMPLATE, "output_dir": tmp_path / "out"}
        return Trainer(tmp_path / "trainer"), job

    return start


def tensors(folder):
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    return {name: values.astype(np.float32) for name, values in stored.items()}


@pytest.mark.parametrize(
    ("config", "spare_rows", "gpus"), [(LLAMA, 0, "3xcpu"), (HYBRID, 1, "cpu"), (LLAMA, 5, "cpu")]
)
def test_new_rows_start_from_their_pieces_and_old_ones_are_untouched(start, config, spare_rows, gpus):
    built, job = start(config, spare_rows, gpus)
    built.run("train", **job, max_steps=0).succeeded()
    final, old = job["output_dir"] / "final", load_tokenizer(job["model"])
    before, after = tensors(job["model"]), tensors(final)
    rows = json.loads((final / "config.json").read_text())["vocab_size"]
    assert rows == (old.size + 5 if spare_rows == 5 else -(-(old.size + 2) // 64) * 64)
    for name in {"model.embed_tokens.weight", "lm_head.weight"} & set(before):
        assert len(after[name]) == rows and np.array_equal(after[name][: old.size], before[name][: old.size])
        means = [before[name][pieces].mean(0) for pieces in old.encode(TOKENS)]
        np.testing.assert_allclose(after[name][old.size : old.size + 2], means, rtol=2**-8)  # bf16's rounding
        last = before[name][-1] if spare_rows == 5 else before[name].mean(0)
        np.testing.assert_allclose(after[name][-1], last, rtol=2**-8)


def test_transformers_loads_the_export_with_our_tokens_loss_and_eos(start):
    import torch
    import transformers

    built, job = start()
    built.run("train", **job, learning_rate=0.01).succeeded()
    final = job["output_dir"] / "final"
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    model = transformers.AutoModelForCausalLM.from_pretrained(final, dtype=torch.float32)
    ids = tokenizer.apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    first, last = ids[0, [0, -1]].tolist()
    assert tokenizer.convert_ids_to_tokens([first, last]) == TOKENS
    assert last == tokenizer.eos_token_id and last in model.generation_config.eos_token_id
    ours = built.run("eval", model=final, data=job["data"], train_on="all").succeeded().json["eval_loss"]
    assert ours == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


def test_a_run_with_added_tokens_resumes_to_the_same_bits(start, tmp_path, monkeypatch):
    built, job = start()
    built.run("train", **job | {"output_dir": tmp_path / "unbroken"}).succeeded()
    with stopping_after(1, monkeypatch):
        assert built.run("train", **job).status == 143
    built.run("train", **job, resume=True).succeeded()
    assert_same_run(job["output_dir"], tmp_path / "unbroken")


def test_a_model_from_scratch_gets_the_tokens_too(start):
    built, job = start()
    built.run("train", **job, from_scratch=True, max_steps=0).succeeded()
    assert load_tokenizer(job["output_dir"] / "final").find("<turn>") is not None


def test_tokens_that_the_model_has_change_nothing(tmp_path):
    source, _ = write_base_model(tmp_path / "source")
    assert load_model(str(source), ["<think>"]) == load_model(str(source))


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["a,,b"], "blank"), (["<a>", "--freeze", "embed"], "--freeze")],
)
def test_what_cannot_work_is_refused(capsys, flags, words):
    Result(*run_compiler(capsys, "build", "tiny-hybrid", "--gpus", "cpu", "--add-tokens", *flags)).refused(
        words
    )
