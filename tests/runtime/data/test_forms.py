"""Every way of writing an example gives the tokens of the plainest way."""

import json
import socket

import pytest

from tests.support.corpora import call, chat, documents, say, short_chat, target_texts, texts, tool, tool_chat
from trainer_runtime.errors import UserError

QUESTION, ANSWER = (message["content"] for message in short_chat())
ARGUMENTS = {"city": "Tromsø", "days": [1, None]}
TOOL = tool("weather", "city")


def sharegpt(*turns, **more):
    return {"conversations": [{"from": role, "value": value} for role, value in turns], **more}


def answering(content, **more):
    return chat(say("user", QUESTION), say("assistant", content, **more))


def using_tool(request, reply=None, **more):
    reply = reply or say("tool", '{"wind": 3}')
    return chat(say("user", QUESTION), request, reply, say("assistant", ANSWER), **({"tools": [TOOL]} | more))


def part(text, kind="text"):
    return {"type": kind, "text": text}


CALLING = say("assistant", "", tool_calls=[call("weather", ARGUMENTS)])
BARE_CALL = {"name": "weather", "arguments": ARGUMENTS}
SPELLINGS = {
    "exchange": [
        answering(ANSWER),
        short_chat(),
        {"Messages": [{"Role": " USER", "Content": QUESTION}, {"role": "Assistant", "content": ANSWER}]},
        {"messages": json.dumps(short_chat())},
        {"messages": {"role": ["user", "assistant"], "content": [QUESTION, ANSWER]}},
        {"conversation": short_chat(), "tools": "[]", "system": ""},
        chat({"type": "human", "content": QUESTION}, {"type": "ai", "content": ANSWER}),
        answering(ANSWER, tool_calls=None, reasoning_content=None, refusal=None, annotations=[], weight=1),
        answering([part(ANSWER[:4]), part(ANSWER[4:], "output_text") | {"image_url": None}]),
        answering([ANSWER]),
        answering(f"<think>\n\n</think>\n\n{ANSWER}"),
        sharegpt(("human", QUESTION), ("gpt", ANSWER)),
        {"contents": [{"role": "user", "parts": [{"text": QUESTION}]}, {"role": "model", "parts": [ANSWER]}]},
        {"instruction": QUESTION, "input": "", "output": ANSWER},
        {"instruction": QUESTION, "input": None, "output": ANSWER, "text": f"Q: {QUESTION} A: {ANSWER}"},
        {"question": QUESTION, "answer": ANSWER},
        {"prompt": QUESTION, "response": ANSWER},
        {"prompt": short_chat()[:1], "completion": short_chat()[1:]},
        {"prompt": QUESTION, "messages": short_chat()},
        {"question": QUESTION, "answer": "12", "messages": short_chat()},
        {"question": QUESTION, "answer": ["12", "twelve"], "messages": short_chat()},
        {
            "messages": [],
            "text": "",
            "prompt": "",
            "completion": "",
            "instruction": QUESTION,
            "output": ANSWER,
        },
    ],
    "system": [
        chat(say("system", "Be brief."), *short_chat()),
        chat(say("developer", [part("Be brief.")]), *short_chat()),
        chat(say("system", "Be brief."), *short_chat(), system="Be brief."),
        sharegpt(("human", QUESTION), ("gpt", ANSWER), system="Be brief."),
        {"system": "Be brief.", "instruction": QUESTION, "output": ANSWER},
    ],
    "alpaca": [
        chat(*short_chat(), say("user", "Double it.\n\n21"), say("assistant", "42")),
        {"instruction": "Double it.", "input": "21", "output": 42, "history": [[QUESTION, ANSWER]]},
        {"instruction": "Double it.", "context": "21", "response": "42", "history": [[QUESTION, ANSWER]]},
    ],
    "reasoning": [
        answering(ANSWER, reasoning_content="Look it up."),
        answering(ANSWER, reasoning="Look it up."),
        answering(ANSWER, thinking="Look it up.", reasoning_content=""),
        answering(f"<think>\nLook it up.\n</think>\n\n{ANSWER}"),
        answering(f" <think>Look it up.</think>{ANSWER}"),
        answering(f"Look it up.\n</think>\n\n{ANSWER}"),
        answering(f"<think>Look it up.</think>{ANSWER}", reasoning_content="Look it up."),
        answering([{"type": "thinking", "thinking": "Look it up."}, part(ANSWER)]),
        answering([{"text": "Look it up.", "thought": True}, {"text": ANSWER}]),
        {"instruction": QUESTION, "reasoning": "Look it up.", "output": ANSWER},
    ],
    "tools": [
        using_tool(CALLING),
        using_tool(CALLING | {"content": None}),
        using_tool(CALLING | {"content": []}),
        using_tool({"role": "assistant", "tool_calls": [call("weather", json.dumps(ARGUMENTS))]}),
        using_tool(say("assistant", "", tool_calls=json.dumps([BARE_CALL]))),
        using_tool(say("assistant", "", tool_calls=[{"name": "weather", "args": ARGUMENTS}])),
        using_tool(say("assistant", None, function_call=BARE_CALL), say("function", '{"wind": 3}')),
        using_tool(say("tool_call", json.dumps(BARE_CALL)), say("tool_response", {"wind": 3})),
        using_tool(
            {"type": "function_call", **BARE_CALL}, {"type": "function_call_output", "output": '{"wind": 3}'}
        ),
        using_tool(CALLING, tools=json.dumps([TOOL])),
        using_tool(CALLING, tools=[json.dumps(TOOL)]),
        using_tool(CALLING, tools=None, functions=[TOOL["function"] | {"strict": None}]),
        using_tool(
            say("assistant", [{"type": "tool_use", "id": "1", "name": "weather", "input": ARGUMENTS}]),
            say("user", [{"type": "tool_result", "tool_use_id": "1", "content": [part('{"wind": 3}')]}]),
        ),
        using_tool(
            {"role": "model", "parts": [{"functionCall": {"name": "weather", "args": ARGUMENTS}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": {"wind": 3}}}]},
            tools=[{"functionDeclarations": [TOOL["function"]]}],
        ),
        sharegpt(
            ("human", QUESTION),
            ("function_call", json.dumps(BARE_CALL)),
            ("observation", '{"wind": 3}'),
            ("gpt", ANSWER),
            tools=json.dumps([TOOL["function"]]),
        ),
    ],
    "no content": [
        answering(""),
        answering(None),
        answering([]),
        chat(short_chat()[0], {"role": "assistant"}),
    ],
}


@pytest.mark.parametrize("kind", SPELLINGS)
def test_spellings_agree(read, model, kind):
    corpus = read(SPELLINGS[kind])
    first, *others = texts(corpus, model)
    assert others == [first] * (len(SPELLINGS[kind]) - 1)
    assert all(document == documents(corpus)[0] for document in documents(corpus))
    assert "None" not in first
    assert first.count("<think>") == first.count("<|im_start|>assistant")


def test_words_and_calls_in_a_row_are_one_turn(read):
    calls = [("gpt", "Wait."), ("function_call", json.dumps(BARE_CALL)), ("function_call", [BARE_CALL])]
    merged = answering("Wait.", tool_calls=[BARE_CALL] * 2)
    first, second = documents(read([sharegpt(("human", QUESTION), *calls), merged]))
    assert first == second


def test_a_completion_is_joined_to_its_prompt_and_ends(read, model):
    corpus = read([{"prompt": "The ferry ", "completion": "left."}])
    assert texts(corpus, model) == ["The ferry left.<|im_end|>"]
    assert target_texts(corpus, model) == [" left.<|im_end|>"]  # the token that spans the seam is a target


def test_turns_can_be_left_out_of_the_loss(read, model):
    def answers(record, **options):
        return [text.split("\n\n")[-1] for text in target_texts(read([record], **options), model)]

    first, second = say("assistant", "One."), say("assistant", "Two.")
    ask = say("user", "Count.")
    assert answers(chat(ask, first, ask, second)) == ["One.<|im_end|>", "Two.<|im_end|>"]
    assert answers(chat(ask, first, ask, second | {"weight": 0})) == ["One.<|im_end|>"]
    assert answers(chat(ask, first | {"train": False}, ask, second)) == ["Two.<|im_end|>"]
    assert answers({"prompt": [ask, first, ask], "completion": [second]}) == ["Two.<|im_end|>"]
    assert answers(chat(ask, first, ask, second), train_on="last") == ["Two.<|im_end|>"]
    everything = read([tool_chat()], train_on="all")
    assert target_texts(everything, model) == texts(everything, model)


def test_fields_can_be_chosen_and_renamed(read):
    record = {"Problem": "1+1=", "solution": "2", "text": "something else"}
    renamed = read([record], data_fields={"prompt": "Problem", "completion": "solution"})
    assert documents(renamed) == documents(read([{"prompt": "1+1=", "completion": "2"}]))
    with pytest.raises(UserError, match=r"none of the fields.*'problem'"):
        read([record], data_fields={"text": "body"})


def test_what_cannot_be_trained_on_is_counted(read):
    useless = [{"text": " "}, {"text": None}, {"input_ids": []}, chat(), chat(say("user", "Anyone?"))]
    more = [answering("No.", weight=0), {"prompt": "a", "completion": ""}]
    counts = read([*useless, *more, answering(ANSWER)]).pack(shuffle=False).counts
    assert (counts.documents, counts.drops) == (
        1,
        {"empty": 3, "no assistant turn or completion to train on": 4},
    )


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"input_ids": [1.0, 2]}, [([1, 2], [1, 2])]),
        ({"input_ids": [0, 99], "text": "ignored"}, [([0, 99], [0, 99])]),
        ({"input_ids": [1, 2, 3], "labels": [-100, 7, 3]}, [([1, 2, 3], [-100, 7, 3])]),
        ({"input_ids": [0, 2, 3, 0], "attention_mask": [0, 1, 1, 0]}, [([2, 3], [2, 3])]),
        ({"input_ids": [1, 2, 3], "completion_mask": [False, False, True]}, [([1, 2, 3], [-100, -100, 3])]),
        ({"input_ids": [1, 2, 3, 4], "seq_lengths": [2, 2]}, [([1, 2], [1, 2]), ([3, 4], [3, 4])]),
        (
            {"input_ids": [1, 2, 0, 3, 4], "seq_lengths": [2, 3], "attention_mask": [1, 1, 0, 1, 1]},
            [([1, 2], [1, 2]), ([3, 4], [3, 4])],
        ),
        ({"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}, [([1, 2], [1, 2]), ([3, 4], [3, 4])]),
    ],
)
def test_ids_are_used_as_given_and_need_no_tokenizer(read, tmp_path, record, expected):
    assert documents(read([record], folder=tmp_path, vocab_size=100)) == expected


IMAGE = {"type": "image_url", "image_url": {"url": "https://example.invalid/cat.png"}}
REFUSED = [
    (chat(say("narrator", "Once.")), "unknown role 'narrator'"),
    (chat(say("\x1b[2J", "Once.")), r"unknown role '\\x1b\[2J'"),
    (chat({"content": "Who?"}), "has no role"),
    (chat({"role": "user", "contnet": "Typo."}), "'contnet' but no 'content'"),
    (chat("Hello"), "a message must be an object"),
    ({"messages": "Hello"}, "'messages' is a string but not valid JSON"),
    (answering([part("See:"), IMAGE]), "an image is a URL"),
    (answering([{"type": "image"}]), "an assistant's turn has an image"),
    (answering([{"type": "input_audio", "input_audio": {}}]), "'input_audio' content"),
    (using_tool(CALLING, say("tool", [IMAGE])), "an image is a URL"),
    (answering("A cat.") | {"images": ["cat.png"]}, "an image, and the model has no vision tower"),
    (answering([{"type": "hologram"}]), "unknown content part 'hologram'"),
    (answering(1.50), "content must be a string"),
    (answering(True), "content must be a string"),
    (answering("Yes.", weight="heavy"), "'weight' is not a number"),
    (answering("<think>Hm"), "never closed"),
    (answering("<think>A</think>Yes.", reasoning_content="B"), "both inline and under its own key"),
    (answering("Yes.", reasoning="A", thinking="B"), "both given, and differ"),
    (answering("", tool_calls=[call("f", "{broken")]), "'arguments' is a string but not valid JSON"),
    (answering("", tool_calls=[call("f", "[1]")]), "'arguments' must be an object"),
    (answering("", tool_calls=[{"arguments": {}}]), "call has no name"),
    (using_tool(CALLING, tools="[{"), "'tools' is a string but not valid JSON"),
    (using_tool(CALLING, tools=[{"description": "?"}]), "tool has no name"),
    (chat(say("system", "A"), *short_chat(), system="B"), "another system message"),
    (answering(ANSWER) | {"text": "Something else."}, "more than one way.*--data-fields"),
    (answering(ANSWER) | sharegpt(("gpt", "Other.")), "two different chats"),
    ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference data"),
    ({"prompt": "a", "completion": "b", "label": False}, "labelled undesirable"),
    (sharegpt(("human", QUESTION), ("function_call", "")), "call has no name"),
    ({"instruction": "Unanswered."}, "has 'instruction', but the other half"),
    ({"prompt": "Unanswered.", "completion": None}, "has 'prompt', but the other half"),
    ({"text": ["a", "b"]}, "'text' must be a string"),
    ({"input_ids": [1, 50_000]}, "outside the vocabulary of 50,000. It is 50000"),
    ({"input_ids": [1, -100]}, "outside the vocabulary"),
    ({"input_ids": [1, 2**32 + 1]}, "outside the vocabulary"),
    ({"input_ids": [1, 2**70]}, "outside any vocabulary"),
    ({"input_ids": [1, 2], "labels": [1, -1]}, "'labels' has an id outside"),
    ({"input_ids": [1, 2], "labels": [2]}, "differ in length"),
    ({"input_ids": [1, 2.5]}, "list of integers. It holds 2.5"),
    ({"input_ids": [1, True]}, "list of integers"),
    ({"input_ids": [[1, 2]]}, "flat list"),
]


@pytest.mark.parametrize(("record", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_malformed_record_is_named_or_skipped_on_request(read, monkeypatch, record, cause):
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("something was fetched"))
    with pytest.raises(UserError, match=f":2: .*{cause}"):
        read([answering(ANSWER), record])
    counts = read([answering(ANSWER), record], skip_bad_records=True).pack(shuffle=False).counts
    assert (counts.documents, list(counts.drops.values())) == (1, [1])


def _mutants(value):
    """`value` with each of its parts, in turn, replaced by each kind of JSON value."""
    yield from (None, True, 3, 2.5, "", "x", "{}", [], [None], [[]], ["x"], [{}], {}, {"x": []})
    if isinstance(value, dict):
        for key in value:
            yield from (value | {key: mutant} for mutant in _mutants(value[key]))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], mutant, *value[at + 1 :]] for mutant in _mutants(item))


def test_no_record_gives_a_traceback_or_vanishes(read):
    ids = dict.fromkeys(["input_ids", "labels", "attention_mask"], (1, 1))
    seeds = [json.loads(json.dumps(ids)), *(record for records in SPELLINGS.values() for record in records)]
    records = [mutant for seed in seeds for mutant in _mutants(seed) if isinstance(mutant, dict)]
    counts = read(records, skip_bad_records=True).pack(shuffle=False).counts
    assert counts.documents + sum(counts.drops.values()) == len(records)
