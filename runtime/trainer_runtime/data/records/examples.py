"""Tells what form a record has, and reads it as an example: a text, a completion, a chat or token ids.

Each reader removes the fields that it uses, so that those which are left can be named.
"""

import re
from dataclasses import replace
from typing import Any

from trainer_runtime.data.formats.json_records import is_message, parse_embedded
from trainer_runtime.data.problems import BadRecord, wrong_type
from trainer_runtime.data.records.columns import (
    INPUT,
    INSTRUCTION,
    MESSAGES,
    OUTPUT,
    Fields,
    chosen_columns,
    only,
    renamed,
)
from trainer_runtime.data.records.fields import fields_of, keyword, list_of, listed, take, text_of
from trainer_runtime.data.records.images import with_images
from trainer_runtime.data.records.kinds import (
    Chat,
    Completion,
    Example,
    Pair,
    Prompted,
    Segments,
    Text,
    Tokenized,
    Untrained,
)
from trainer_runtime.data.records.marks import (
    is_approval,
    mark_against_training,
    refuse_comparisons,
    refuse_undesirable,
    take_record_weight,
    take_weight,
)
from trainer_runtime.data.records.media import IMAGE_FIELDS, ImageSource, refuse_other_media, take_images
from trainer_runtime.data.records.messages import NOTES, TRAINED, Message, read_messages
from trainer_runtime.data.records.named_formats import PROMPT_FORMATS, PromptFormat
from trainer_runtime.data.records.pairs import read_pair
from trainer_runtime.data.records.token_ids import TOKENIZED_FIELDS
from trainer_runtime.data.records.tools import read_tools
from trainer_runtime.data.records.unused import is_empty, unused_fields, unused_within

_FORMS = (
    "text, messages, conversations, instruction and output, prompt and completion, segments, or input_ids"
)
NO_KNOWN_FORM = "no known form has the fields"
_OTHER_HALF = {
    "prompt": "completion",
    "instruction": "output",
    "completion": "prompt",
    "output": "instruction",
}
_SHAPES_A_PROMPT = ("system", "tools", "history")


def read_example(
    record: Any,
    chosen_fields: dict[str, str],
    named_columns: dict[str, str] | None = None,
    record_format: str | None = None,
    paired: bool = False,
) -> Example:
    """Reads a record as its source's columns and format say, or else in the form that it has.

    `chosen_fields`, if not empty, are the only ones that are read. Both mappings are from our names.
    With `paired`, the record must be preference data.
    """
    if isinstance(record, list) and record and isinstance(record[0], dict):
        record = {"messages": record}
    whole = fields = renamed(fields_of(record, "a record"), named_columns or {})
    if chosen_fields:
        fields = only(whole, chosen_fields)
        if whole and not fields:
            raise BadRecord("it has none of the fields in --data-fields", f"It has {listed(whole)}.")
        taken = set(map(keyword, chosen_fields.values())) - fields.keys()  # as a text, it is no mark
        whole = {name: it for name, it in whole.items() if name not in taken}
    if mark := mark_against_training(whole):
        return Untrained(f"marked by {mark!r} as not to be trained on")
    weight = take_record_weight(fields)
    notes: list[str] = []
    columns = fields
    if (named_columns or record_format) and not paired:
        columns = chosen_columns(fields, named_columns or {}, record_format)
    images = _read_media(fields, columns)
    if not paired:
        refuse_comparisons(fields if record_format == "trl" and not named_columns else columns)
    example: Example
    if paired and weight < 0:
        raise BadRecord("a pair has a negative weight", "Exchange 'chosen' and 'rejected' instead.")
    if paired:
        example, rest = read_pair(_of_a_pair(fields, named_columns or {}, record_format), _read_form)
    elif record_format in PROMPT_FORMATS:
        example, rest = _prompted(columns, PROMPT_FORMATS[record_format])
    else:
        example, rest = _read_form(columns)
    if images:
        rest = {name: it for name, it in rest.items() if name not in IMAGE_FIELDS}
    example = with_images(example, images, rest)
    if not isinstance(example, Text | Pair):  # whose label is its class
        refuse_undesirable(whole, may_be_a_class=bool(chosen_fields or named_columns or record_format))
        left_out = (name for name in _SHAPES_A_PROMPT if name not in columns and fields.get(name))
        notes += (f"with the field {name!r}, which format={record_format} does not read" for name in left_out)
    if unused := [name for name, it in rest.items() if not (is_empty(it) or is_approval(name, it))]:
        used = columns.keys() - rest.keys()
        if isinstance(example, Chat):
            _refuse_answer_apart(example, {name: rest[name] for name in unused}, used)
        absent = tuple(name for name in _optional_fields(example, used) if name not in columns)
        notes += unused_fields(tuple(unused), absent)
    return (
        replace(example, notes=(*example.notes, *notes), weight=weight) if notes or weight != 1 else example
    )


def _read_media(fields: Fields, columns: Fields) -> list[ImageSource] | None:
    """The record's images, which no format leaves out unless it reads plain text."""
    holder = columns if "text" in columns else fields
    refuse_other_media(holder)
    images = take_images(dict(holder))
    if images and isinstance(prompt := columns.get("prompt"), str):  # only a chat has a place for an image
        columns["prompt"] = [{"role": "user", "content": prompt}]
    return images


def _refuse_answer_apart(chat: Chat, unused: Fields, used: set[str]) -> None:
    """Refuses a chat whose calls, or whose last answer, lie in a field that would not be read."""
    if not any("tool_calls" in message for message in chat.messages):
        for name in ("tool_calls", "function_call"):
            if re.match(r"[\[\s]*\{", str(unused.get(name))):  # an object, or JSON in a table's cell
                raise BadRecord(
                    f"its {name!r} is in no message",
                    "Put it in the assistant's message, or name the fields to read with --data-fields.",
                )
    column = next((name for name in MESSAGES if name in used), None)
    answer = next((name for name in ("completion", *OUTPUT) if name in unused), None)
    if column and answer and chat.messages and chat.messages[-1]["role"] != "assistant":
        raise BadRecord(
            f"its chat ends with no answer, and {answer!r} would not be read",
            f"To train on that, add ,field.prompt={column},field.completion={answer} to the name of the "
            "data. If not, name the fields to read with --data-fields.",
        )


def _of_a_pair(fields: Fields, named: dict[str, str], record_format: str | None) -> Fields:
    """The fields of a pair, without any prompt that would stand in for a named column."""
    if record_format not in (None, "trl", "chat_template"):
        raise BadRecord(f"format={record_format} does not read pairs", "Leave it out.")
    prompts = {"prompt", *MESSAGES, *INSTRUCTION}
    hidden = prompts - named.keys() if prompts & named.keys() else set()
    kept = {name: it for name, it in fields.items() if name not in hidden}
    if record_format == "chat_template" and isinstance(prompt := kept.get("prompt"), str):
        kept["prompt"] = [{"role": "user", "content": prompt}]
    return kept


def _prompted(fields: Fields, layout: PromptFormat) -> tuple[Example, Fields]:
    instruction, given, answer = (text_of(fields.get(name), repr(name)) for name in layout.columns)
    prompt = layout.with_input if given else layout.without_input
    return Prompted(prompt, instruction, given, layout.answer_opening + answer), {}


def _optional_fields(example: Example, used: set[str]) -> tuple[str, ...]:
    """The fields that add to an example of this form, and whose absence therefore is no error."""
    if isinstance(example, Tokenized):
        return "labels", "attention_mask"
    if isinstance(example, Text | Segments):
        return ()
    if isinstance(example, Pair):
        return "prompt", "system", "tools"
    if isinstance(example, Completion):
        return ("system",)
    is_alpaca = used.isdisjoint((*MESSAGES, "prompt"))
    return "system", "tools", *(("input", "context", "history", "reasoning") if is_alpaca else ())


def _read_form(fields: Fields) -> tuple[Example, Fields]:
    """The example, and the fields that it did not use."""
    if "input_ids" in fields:
        used = {name: it for name, it in fields.items() if name in TOKENIZED_FIELDS}
        return Tokenized(used), {name: it for name, it in fields.items() if name not in used}
    # Data sets often keep one example in several forms. The richest is read if their answers agree.
    found: list[tuple[Chat | Completion, Fields]] = []
    blank: tuple[Example, Fields] | None = None  # a table fills the columns of other forms with empty values
    for read in (_chat, _completion, _instruction):
        try:
            example = read(rest := dict(fields))
        except BadRecord:
            if not found:
                raise
            continue  # notes on the example that we have, such as a list of right answers
        if example and _is_blank(example):
            blank = example, rest
        elif example:
            found.append((example, rest))
    if not found:
        rest = dict(fields)
        if "text" in fields or not fields:
            return Text(text_of(rest.pop("text", None), "'text'")), rest
        if "segments" in fields:
            return _segments(rest.pop("segments")), rest
        if blank:
            return blank
        raise _unknown_form(fields)
    answer, *others = (_answer(example).strip() for example, _ in found)
    text = str(fields.get("text") or answer)
    if answer in text and all(answer in other or other in answer for other in others):
        return found[0]
    needed = (name for name in fields if name not in found[0][1] or name in IMAGE_FIELDS)
    used = dict.fromkeys([*needed, "system", "tools"])
    raise BadRecord(
        f"the fields {listed(fields)} can be read in more than one way",
        f"Name those to read, as in --data-fields {','.join(used)}.",
    )


def _segments(value: Any) -> Segments:
    pieces, notes = [], []
    for item in list_of(value, "'segments'"):
        segment = fields_of(item, "a segment")
        if segment.get("label") not in (0, 1) or "text" not in segment:
            raise wrong_type("a segment", item, "a 'text' with a 'label' that is true or false")
        weight = take_weight(segment, ("weight",)) * segment.pop("label")
        pieces.append((text_of(segment.pop("text"), "a segment's 'text'"), weight))
        notes += unused_within("a segment", segment)
    return Segments(pieces, notes=tuple(dict.fromkeys(notes)))


def _unknown_form(fields: Fields) -> BadRecord:
    """The advice renames the longest text among the other fields, which is the likeliest to be meant."""
    half = next((name for name in _OTHER_HALF if name in fields), None)
    others = [
        name for name, it in fields.items() if name != half and isinstance(it, str) and name.isidentifier()
    ]
    longest = max(others, key=lambda name: len(fields[name]), default=None)
    if half:
        renaming = (
            f", or name it, as in --data-fields {half},{_OTHER_HALF[half]}={longest}" if longest else ""
        )
        return BadRecord(
            f"it has {half!r}, but the other half of the example is null or missing",
            f"It has {listed(fields)}. Fill it in{renaming}.",
        )
    example = f", as in --data-fields text={longest}" if longest else " with --data-fields"
    return BadRecord(
        f"{NO_KNOWN_FORM} {listed(fields)}",
        f"A record needs {_FORMS}. Give other fields those names{example}.",
    )


def _is_blank(example: Chat | Completion) -> bool:
    if isinstance(example, Completion):
        return not (example.prompt or example.completion)
    return not any(message["content"] or len(message) > 2 for message in example.messages)


def _answer(example: Chat | Completion) -> str:
    if isinstance(example, Completion):
        return example.completion
    return example.messages[-1]["content"] if example.messages else ""


def _chat(fields: Fields) -> Chat | None:
    chats = {name: read_messages(fields[name], repr(name)) for name in MESSAGES if name in fields}
    if not chats:
        return None
    filled = {name: messages for name, messages in chats.items() if messages}
    name = next(iter(filled or chats))
    if any(messages[-1]["content"] != chats[name][-1]["content"] for messages in filled.values()):
        raise BadRecord("it holds two different chats", f"Name the one to read, as in --data-fields {name}.")
    del fields[name]
    return _with_context(chats[name], fields)


def _completion(fields: Fields) -> Chat | Completion | None:
    if "prompt" not in fields or fields.keys().isdisjoint(("completion", "response")):
        return None
    is_raw = "completion" in fields and not fields.get("system")
    prompt = fields.pop("prompt")
    completion = fields.pop("completion" if "completion" in fields else "response")
    if isinstance(prompt, list) or isinstance(completion, list) or is_message(completion):
        context = [{TRAINED: None, **message} for message in _turns(prompt, "user", "'prompt'")]
        answer = _turns(completion, "assistant", "'completion'")
        chat = _with_context(context + answer, fields)
        return replace(chat, prompt_turns=len(chat.messages) - len(answer))
    if is_raw:
        return Completion(text_of(prompt, "'prompt'"), text_of(completion, "'completion'"))
    return _with_context(_exchange(prompt, completion), fields)


def _instruction(fields: Fields) -> Chat | None:
    """Alpaca's form, under any of its usual names."""
    output = next((fields.pop(name) for name in OUTPUT if name in fields), None)
    requests = [fields.pop(name) for name in (*INSTRUCTION, *INPUT) if name in fields]
    if output is None or not requests:
        return None
    texts = dict.fromkeys(text_of(request, "an instruction or its input") for request in requests)
    history = []
    for pair in list_of(fields.pop("history", None), "'history'"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise wrong_type("an item of 'history'", pair, "a question and its answer")
        history += _exchange(*pair)
    last = _exchange("\n\n".join(filter(str.strip, texts)), output)
    if reasoning := text_of(take(fields, "reasoning_content", "reasoning", "thinking"), "reasoning"):
        last[-1]["reasoning_content"] = reasoning
    return _with_context(history + last, fields)


def _turns(value: Any, role: str, what: str) -> list[Message]:
    has_roles = isinstance(value, list) or is_message(value)
    return read_messages(value if has_roles else [{"role": role, "content": value}], what)


def _exchange(question: Any, answer: Any) -> list[Message]:
    return [
        {"role": "user", "content": text_of(question, "a question")},
        {"role": "assistant", "content": text_of(answer, "an answer")},
    ]


def _with_context(messages: list[Message], fields: Fields) -> Chat:
    """Adds what a record says beside its messages: the system prompt, tools and template variables."""
    system = take(fields, "system", "system_prompt", "system_instruction", "systeminstruction")
    if isinstance(system, dict):
        system = system.get("parts", system)
    opening = read_messages([{"role": "system", "content": system}], "'system'") if system else []
    if opening and messages and messages[0]["role"] == "system":
        if messages[0]["content"].strip() != opening[0]["content"].strip():
            raise BadRecord("it has a 'system' field and another system message", "Keep one of them.")
        opening = []
    variables = parse_embedded(fields.pop("chat_template_kwargs", None), "'chat_template_kwargs'") or {}
    if not isinstance(variables, dict):
        raise wrong_type("'chat_template_kwargs'", variables, "an object")
    variables = {name: value for name, value in variables.items() if value is not None}
    messages = opening + messages
    notes = dict.fromkeys(note for message in messages for note in message.pop(NOTES, ()))
    return Chat(messages, read_tools(take(fields, "tools", "functions")), variables, notes=tuple(notes))
