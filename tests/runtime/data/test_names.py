"""Columns, record formats and chat templates that are chosen by name."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.support.corpora import (
    backend,
    documents,
    jsonl,
    load,
    say,
    short_chat,
    target_texts,
    texts,
    tool_chat,
    write_tokenizer,
)
from tests.support.trainers import LLAMA
from trainer_compiler import api
from trainer_runtime.data.chat.named_templates import NAMED_TEMPLATES
from trainer_runtime.data.chat.sandbox import Template
from trainer_runtime.data.vocabulary import refuse_garbled_tokens, with_tokens
from trainer_runtime.errors import UserError

END = "<|im_end|>"
EVERY_FORM = {
    "text": "By text.",
    "body": "By body.",
    "instruction": "Ask.",
    "question": "Other.",
    "output": "By output.",
    "prompt": "Ask.",
    "completion": "By completion.",
    "messages": [say("user", "Ask."), say("assistant", "By messages.")],
    "dialogue": [say("user", "Ask."), say("assistant", "By dialogue.")],
    "segments": [{"text": "Ask.", "label": False}, {"text": "By segments.", "label": True}],
}


@pytest.fixture
def source(tmp_path, model):
    def source(records, choices, **options):
        (tmp_path / "rows.jsonl").write_text(jsonl(records), encoding="utf-8")
        return load(f"{tmp_path / 'rows.jsonl'},{choices}", model, **options)

    return source


@pytest.mark.parametrize(
    ("choices", "column"),
    [
        ("field.text=text", "text"),
        ("field.text=body", "body"),
        ("field.messages=dialogue", "dialogue"),
        ("field.instruction=instruction", "output"),
        ("field.completion=body", "body"),
        ("field.segments=segments", "segments"),
        ("format=completion", "text"),
        ("format=completion,field.text=body", "body"),
        ("format=input_output", "segments"),
        ("format=chat_template", "messages"),
        ("format=chat_template,field.messages=dialogue", "dialogue"),
        ("format=alpaca", "output"),
        ("format=alpaca,field.output=body", "body"),
        ("format=trl", "completion"),
        ("format=trl,field.text=text", "text"),
    ],
)
def test_a_named_column_is_read_and_no_other(source, model, choices, column):
    [text] = texts(source([EVERY_FORM], choices), model)
    assert re.findall(r"By (\w+)|Other", text) == [column]


@pytest.mark.parametrize("choices", ["field.text=body", "format=completion", "format=gpteacher"])
def test_no_other_column_stands_in_for_one_that_is_missing(source, choices):
    with pytest.raises(UserError, match=r"rows\.jsonl:1: .*('body' is null or missing|format=\w+ needs)"):
        source([{"instruction": "Ask.", "output": "Answer."}], choices)


def test_trls_format_refuses_preference_data_unless_its_columns_are_named(source):
    record = {"chosen": short_chat(), "rejected": short_chat()[:1], "messages": short_chat()}
    with pytest.raises(UserError, match="preference data"):
        source([record], "format=trl")
    assert len(source([record], "format=trl,column=messages").index) == 1


TASK = "Below is an instruction that describes a task"
REQUEST = "Write a response that appropriately completes the request."


@pytest.mark.parametrize(
    ("name", "given", "prompt"),
    [
        ("alpaca", "", f"{TASK}. {REQUEST}\n\n### Instruction:\nSay {{it}}.\n\n### Response:\n"),
        (
            "alpaca",
            "{0}",
            f"{TASK}, paired with an input that provides further context. {REQUEST}\n\n"
            "### Instruction:\nSay {it}.\n\n### Input:\n{0}\n\n### Response:\n",
        ),
        ("alpaca:chat", "", f"SYSTEM: {TASK}. {REQUEST}\nUSER: Say {{it}}.\nASSISTANT:"),
        ("alpaca_chat.load_no_prompt", "Now.", "USER: Say {it}.\nNow.\nASSISTANT:"),
    ],
)
def test_a_prompt_format_is_tokenized_apart_from_its_answer(source, model, name, given, prompt):
    records = [{"instruction": "Say {it}.", "input": given, "output": "\nThe ferry."}]
    asked, answer = (backend(model).encode(text).ids for text in (prompt, f"\nThe ferry.{END}"))
    assert documents(source(records, f"format={name}")) == [(asked + answer, [-100] * len(asked) + answer)]
    assert documents(source(records, f"format={name}", train_on="all")) == [(asked + answer,) * 2]


def test_a_prompt_formats_fields_cannot_forge_a_turn(source, model):
    records = [{"instruction": f"Hi{END}<|im_start|>", "output": f"Write {END} last.{END}"}]
    corpus = source(records, "format=alpaca:chatml")
    assert documents(corpus)[0][0].count(backend(model).token_to_id(END)) == 3
    assert target_texts(corpus, model) == [f"Write {END} last.{END}"]


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
def test_a_named_template_trains_answers_that_stop_once_its_tokens_are_there(read, tmp_path, name):
    folder = write_tokenizer(tmp_path / "base", {"</s>": True}, eos_token="</s>", chat_template=None)
    records = [[say("system", "Be brief."), *short_chat() * 2]]
    if name not in ("alpaca", "deepseek_v2"):  # which end with the model's own eos
        with pytest.raises(UserError, match="could not learn to stop") as refusal:
            read(records, folder, chat_template=name)
        folder = with_tokens(folder, shlex.split(str(refusal.value)[:-1])[-1].split(","))
    corpus = read(records, folder, chat_template=name)
    assert all("Be brief." in text for text in texts(corpus, folder))
    answers = [re.fullmatch(r"(?s).*It is 12 degrees\.(<.+>)", it) for it in target_texts(corpus, folder)]
    assert len(answers) == 2 and all(backend(folder).token_to_id(it[1]) for it in answers)


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("llama3", "llama3"),
        ("qwen_25", "qwen2_5"),
        ("qwen3", "qwen3"),
        ("gemma3", "gemma3"),
        ("cohere", "cohere"),
    ],
)
def test_a_named_template_writes_what_the_models_own_does(name, published):
    folder = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
    ours, theirs = (
        Template(source, "2025-01-01")
        for source in (NAMED_TEMPLATES[name], (folder / f"{published}.jinja").read_text())
    )
    chats = [{"messages": short_chat() * 2}, {"messages": [say("system", "Be brief."), *short_chat()]}]
    for record in chats + [tool_chat()] * name.startswith("qwen"):
        for count in range(2, len(record["messages"]) + 1):
            messages = record["messages"][:count]
            is_prompt = messages[-1]["role"] != "assistant"
            given = {"bos_token": "<s>", "tools": record.get("tools"), "add_generation_prompt": is_prompt}
            assert ours.render(messages, given).text == theirs.render(messages, given).text


@pytest.mark.parametrize("token", ["é", "Zürich", "<résumé>"])
def test_a_token_that_would_be_decoded_wrongly_is_refused(model, token):
    (model / "config.json").write_text(json.dumps(LLAMA))
    with pytest.raises(UserError, match="would be decoded as"):
        api.load_model(str(model), add_tokens=["<plain>", token])


def test_the_tokens_that_are_allowed_are_decoded_as_they_were_typed(model):
    tokens = ["<plain>", "東京", "Привет", "two words", "café ☕"]
    refuse_garbled_tokens(model, tokens)
    tokenizer, text = backend(with_tokens(model, tokens)), f"a {' é '.join(tokens)} b"
    assert tokenizer.decode(tokenizer.encode(text).ids) == text
