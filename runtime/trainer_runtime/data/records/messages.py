"""Brings the messages of every dialect to one form.

A message has `role` and `content`, a string. An assistant's may have `reasoning_content` and `tool_calls`.
Fields that we do not know stay, for the template.
"""

import json
import re
from typing import Any

from trainer_runtime.data.formats.json_records import parse_embedded
from trainer_runtime.data.problems import BadRecord
from trainer_runtime.data.records.fields import fields_of, keyword, list_of, take, text_of
from trainer_runtime.data.records.marks import part_of_a_turn, take_part_mark, take_turn_mark
from trainer_runtime.data.records.media import (
    IMAGE_FIELDS,
    ImageSource,
    count_mismatch,
    refuse_other_media,
    take_image_of_part,
    take_images,
    untrained_medium,
)
from trainer_runtime.data.records.tools import read_call
from trainer_runtime.data.records.unused import unused_within
from trainer_runtime.system.terminal_text import quoted

Message = dict[str, Any]

# False on a turn that is marked against training, and None on one that is part of a record's prompt.
# True only on another role's turn that asks to be trained.
TRAINED = "train"
# On an assistant's turn, a weight that is neither 0 nor 1.
WEIGHT = "weight"
# Warnings about a message, which its chat takes over. No field has this key, as theirs are in lower case.
NOTES = "Notes"
# On a message with images, one for each IMAGE_MARK in its content. None is one that the record's list has.
IMAGES = "Images"
IMAGE_MARK = "\ufdd1"  # Unicode keeps this for a program's own use
_PLACEHOLDER = re.compile(r"<image>|<\|vision_start\|><\|image_pad\|><\|vision_end\|>")
THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)

_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "call": ("function_call", "tool_call"),
    "tool": (
        "tool",
        "observation",
        "function",
        "function_response",
        "function_call_output",
        "tool_response",
        "tool_result",
        "ipython",
    ),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")
_ROLE_FIELDS = ("role", "from", "speaker")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")
_IMAGE_PARTS = ("image", "image_url", "input_image", "inline_data", "inlinedata")
_MEDIA = ("image", "video", "audio", "file", "document", "inline_data", "inlinedata")


def with_placeholders_marked(message: Message, leading: int = 0) -> Message:
    """The message with a mark for each `<image>` or, if it has none, with `leading` marks before its text."""
    content, count = _PLACEHOLDER.subn(IMAGE_MARK, message["content"])
    if not count:
        content, count = IMAGE_MARK * leading + content, leading
    return message | {"content": content, IMAGES: [None] * count} if count else message


def read_messages(value: Any, what: str) -> list[Message]:
    value = parse_embedded(value, what)
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        value = _transposed(value, what)
    messages: list[Message] = []
    for item in list_of(value, what):
        fields = fields_of(item, "a message")
        if "human" in fields and fields.keys().isdisjoint(_ROLE_FIELDS):  # an exchange, as ms-swift has them
            messages += _read_message("user", {"content": fields.pop("human")})
            if answer := take(fields, "assistant", "gpt"):
                messages += _read_message("assistant", fields | {"content": answer})
            else:
                _note(messages[-1], unused_within("an exchange", fields))
            continue
        role = _read_role(take(fields, *_ROLE_FIELDS) or fields.pop("type", None))
        if role == "call":
            _add_calls(messages, fields)
        else:
            messages += _read_message(role, fields)
    return messages


def _add_calls(messages: list[Message], fields: dict[str, Any]) -> None:
    """Joins tool calls to the assistant's words before them, since the two are one turn."""
    weight = take_turn_mark(fields, is_assistant=True)
    reasoning = text_of(take(fields, *_REASONING_FIELDS), "reasoning")
    written = take(fields, "content", "value", "tool_calls")
    if isinstance(written, str) and not reasoning and (block := THINK_BLOCK.match(written)):
        reasoning, written = block[1].strip(), written[block.end() :]  # as LlamaFactory has it
    parts = _Parts()
    parts.add_calls(written or [fields])
    if not messages or messages[-1]["role"] != "assistant":
        messages += _read_message("assistant", {} if weight is None else {WEIGHT: weight})
    turn = messages[-1]
    if weight not in (None, turn.get(WEIGHT, turn.get(TRAINED, True))):
        raise BadRecord(
            "a tool call is not marked for training as the rest of its turn is", "Mark them alike."
        )
    if parts.untrained_by and turn.get(TRAINED, True):
        raise part_of_a_turn(parts.untrained_by)
    turn.setdefault("tool_calls", []).extend(parts.calls)
    if reasoning and turn.setdefault("reasoning_content", reasoning) != reasoning:
        raise BadRecord("a message has two different reasonings", "Keep one of them.")
    _note(turn, parts.notes + (unused_within("a tool call", fields | {"name": None}) if written else []))


def _note(message: Message, warnings: list[str]) -> None:
    if warnings:
        message.setdefault(NOTES, []).extend(warnings)


def _transposed(columns: dict[str, list[Any]], what: str) -> list[dict[str, Any]]:
    if len({len(column) for column in columns.values()}) > 1:
        raise BadRecord(f"the lists in {what} differ in length", "Write a list of messages instead.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _read_role(name: Any) -> str:
    if name is None:
        raise BadRecord("a message has no role", "Give each message a 'role' and a 'content'.")
    role = _ROLES.get(keyword(name).replace("-", "_")) if isinstance(name, str) else None
    if role is None:
        raise BadRecord(f"unknown role {quoted(name)}", "Use system, user, assistant or tool.")
    return role


def _read_message(role: str, fields: dict[str, Any]) -> list[Message]:
    """One message in our form; or several, if a user's message held the replies of tools."""
    refuse_other_media(fields)
    images = take_images(fields)
    content = take(fields, "content", "value", "text", "parts", "refusal", "output")
    parts = _Parts()
    parts.add_calls(take(fields, "tool_calls", "function_call"))
    parts.add_content(_reply_text(content) if role == "tool" else content)
    stated, calls = text_of(take(fields, *_REASONING_FIELDS), "reasoning"), parts.calls
    if stated and parts.reasoning and stated.strip() != parts.reasoning.strip():
        raise BadRecord("a message has two different reasonings", "Keep one of them.")
    reasoning = stated or parts.reasoning
    if role != "assistant" and (calls or reasoning):
        raise BadRecord(f"a {role} message has tool calls or reasoning", "Only an assistant's may.")
    weight = take_turn_mark(fields, is_assistant=role == "assistant")
    if role == "assistant" and parts.untrained_by and weight != 0:
        raise part_of_a_turn(parts.untrained_by)
    if not parts.text and content is None and not (calls or reasoning):
        _refuse_stray_text(fields)
    message: Message = {"role": role, "content": parts.text, **fields}
    if images or parts.images:
        message = _with_images(message, parts.images, images or [])
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    if weight == 0 or (weight and role != "assistant"):
        message[TRAINED] = bool(weight)
    elif weight not in (None, 1):
        message[WEIGHT] = weight
    messages = parts.replies if parts.replies and not parts.text and not calls else [*parts.replies, message]
    _note(messages[-1], parts.notes)
    return messages


def _with_images(message: Message, of_parts: list[ImageSource | None], listed: list[ImageSource]) -> Message:
    """Adds the images of the message's parts, or else those that it lists beside its content."""
    if message["role"] == "assistant":
        raise BadRecord("an assistant's turn has an image", "The model writes only text. Move the image.")
    marked = message | {IMAGES: of_parts} if of_parts else with_placeholders_marked(message, len(listed))
    if listed and marked[IMAGES] != [None] * len(listed):
        raise count_mismatch(marked[IMAGES].count(None), len(listed))
    return marked | {IMAGES: listed or of_parts}


def _refuse_stray_text(fields: dict[str, Any]) -> None:
    """Refuses a message without content that has text under another key, which is likely misspelt."""
    for key, value in fields.items():
        if value and isinstance(value, str) and key != "name" and not key.endswith("id"):
            raise BadRecord(f"a message has {quoted(key)} but no 'content'", "Rename the field.")


def _reply_text(content: Any) -> Any:
    """A tool's reply, which may be any JSON value, as text. Lists of content parts are left as they are."""
    parts = content if isinstance(content, list) else [content]
    if content is None or isinstance(content, str) or (parts and all(map(_is_part, parts))):
        return content
    return json.dumps(content, ensure_ascii=False)


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = str(value.get("type"))
    is_media = kind.removeprefix("input_").removesuffix("_url") in _MEDIA
    return is_media or kind in (*_TEXT_PARTS, "tool_result") or "functionResponse" in value


class _Parts:
    """A message's content and calls, by kind. OpenAI's, Anthropic's and Gemini's parts are understood."""

    def __init__(self) -> None:
        self.text = self.reasoning = ""
        self.calls: list[dict[str, Any]] = []
        self.replies: list[Message] = []
        self.images: list[ImageSource | None] = []
        self.notes: list[str] = []
        self.untrained_by = ""  # a mark against training, if a part or a call has one

    def add_calls(self, value: Any) -> None:
        for call, rest in map(read_call, list_of(value, "a tool call")):
            self.calls.append(call)
            self.untrained_by = take_part_mark(rest) or self.untrained_by
            self.notes += unused_within("a tool call", rest)

    def add_content(self, content: Any) -> None:
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, dict):
                self._add(fields_of(part, "a content part"))
            else:
                self.text += text_of(part, "a message's content")

    def _add(self, part: dict[str, Any]) -> None:
        refuse_other_media(part)
        self.untrained_by = take_part_mark(part) or self.untrained_by
        kind = keyword(str(part.get("type") or ("text" if "text" in part else next(iter(part), "text"))))
        is_thought = isinstance(part.get("thought"), bool) and part.pop("thought")
        if kind in _IMAGE_PARTS or any(map(part.get, IMAGE_FIELDS)):
            images: Any = take_images(part) if part.get("images") else [take_image_of_part(part)]
            self.images += images
            self.text += IMAGE_MARK * len(images) + text_of(part.pop("text", None), "a text part")
        elif kind in _REASONING_PARTS or is_thought:
            self.reasoning += text_of(
                take(part, "thinking", "reasoning", "text", "content", "value"), "reasoning"
            )
        elif kind in _TEXT_PARTS:
            self.text += text_of(take(part, "text", "content", "value", "refusal"), "a text part")
        elif kind in ("tool_use", "tool_call", "function_call", "functioncall"):
            inner = take(part, kind, "value")
            self.add_calls(inner or part)
            part = part if inner else {}
        elif kind in ("tool_result", "function_response", "functionresponse"):
            part = fields_of(part.get(kind, part), "a tool's reply")
            labels = {"tool_call_id": take(part, "tool_use_id", "tool_call_id"), "name": take(part, "name")}
            fields = {**labels, "content": take(part, "content", "response", "value", "output")}
            self.replies += _read_message("tool", fields_of(fields, "a tool's reply"))
        elif any(medium in kind for medium in _MEDIA):
            raise untrained_medium(kind)
        else:
            raise BadRecord(f"unknown content part {quoted(kind)}", "Make it a part of type 'text'.")
        self.notes += unused_within("a content part", part)
