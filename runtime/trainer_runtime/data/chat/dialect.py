"""One chat template with its variables, and the form in which it wants reasoning and tool calls.

Templates declare none of this, so it is learnt by rendering sample messages whose texts we know.
"""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from trainer_runtime.data.chat.sandbox import Rendering, Template
from trainer_runtime.data.problems import BadRecord
from trainer_runtime.data.records.messages import IMAGE_MARK, IMAGES, THINK_BLOCK, TRAINED, WEIGHT, Message

Tools = list[dict[str, Any]]

_CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "Xcall", "arguments": {"key": "Xvalue"}}}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOLS = [{"type": "function", "function": {"name": "Xcall", "description": "A.", "parameters": _PARAMETERS}}]
SYSTEM = {"role": "system", "content": "Xsystem"}
ASK, ASK_AGAIN = {"role": "user", "content": "Xask"}, {"role": "user", "content": "Xagain"}
EARLIER, ANSWER = {"role": "assistant", "content": "Xearlier"}, {"role": "assistant", "content": "Xanswer"}
USE_TOOL = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
REPLY = {"role": "tool", "content": "Xreply", "tool_call_id": _CALL["id"], "name": "Xcall"}
_IMAGE_PART = {"type": "image"}

_END_ON_ITS_OWN_LINE = re.compile(r"\n</think>\n\s*")
# Text that only speaks of the tag has it in quotes, or between words.
_END_ANYWHERE = re.compile(r"""(?<![`'"])</think>(?![`'".,;:)]| [a-z])\s*|(?<=[.!?])</think>(?![`'"])\s*""")


class Dialect:
    def __init__(self, template: Template, variables: dict[str, Any], image_text: str = "") -> None:
        """`image_text` stands for an image, in case the template knows none."""
        self._template, self._variables, self._image_text = template, variables, image_text
        self.source = template.source

    def render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> Rendering:
        shown = (self._with_images(it) if IMAGES in it else it for it in messages)
        return self._render(list(map(_in_parts, shown) if self._needs_parts else shown), tools, prompt)

    def _with_images(self, message: Message) -> Message:
        """The message with a part for each image, or else with the model's tokens for it."""
        message, (first, *others) = dict(message), message["content"].split(IMAGE_MARK)
        del message[IMAGES]
        if not self._writes_images:
            return message | {"content": self._image_text.join([first, *others])}
        parts = [_text_part(first), *(part for text in others for part in (_IMAGE_PART, _text_part(text)))]
        return message | {"content": [part for part in parts if part.get("text") != ""]}

    def _render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> Rendering:
        fixed = {"tools": tools or self._variables.get("tools"), "add_generation_prompt": prompt}
        return self._template.render(messages, {"documents": None, **self._variables, **fixed})

    def render_sample(self, messages: list[Message], tools: Tools, prompt: bool = False) -> Rendering:
        """Renders messages of our own making, with tools if the template cannot do without them."""
        return self.render(messages, tools or (TOOLS if self._needs_tools else []), prompt)

    def adapt(self, message: Message) -> Message:
        """A copy of the message, with its reasoning and tool calls in the form that the template reads."""
        message = {key: value for key, value in message.items() if key not in (TRAINED, WEIGHT)}
        if message["role"] == "assistant" and self.writes_reasoning:
            message = _with_reasoning_apart(message)
        if "tool_calls" in message and self._call_style:
            message = _in_call_style(message, *self._call_style)
        return message

    @cached_property
    def writes_tools(self) -> bool:
        """Whether it shows the tools' definitions. One that refuses the samples is trusted to."""
        for opening in ([SYSTEM], []):
            with suppress(BadRecord):
                return "Xcall" in self.render([*opening, ASK], TOOLS, prompt=True).text
        return True

    @cached_property
    def _writes_images(self) -> bool:
        with suppress(BadRecord):
            question = ASK | {"content": [_IMAGE_PART, _text_part("Xask")]}
            return self._image_text in self.render_sample([question], [], prompt=True).text
        return False

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether it reads content only as a list of parts, as some multimodal models' templates do."""

        def writes(messages: list[Message]) -> bool:
            with suppress(BadRecord):
                return "Xanswer" in self._render(messages, []).text
            return False

        return not writes([ASK, ANSWER]) and writes([_in_parts(ASK), _in_parts(ANSWER)])

    @cached_property
    def _needs_tools(self) -> bool:
        """Whether it fails without tools, as one may that is only used on chats that have them."""

        def renders(tools: Tools) -> bool:
            for opening in ([], [SYSTEM]):
                with suppress(BadRecord):
                    self.render([*opening, ASK, ANSWER], tools)
                    return True
            return False

        return not renders([]) and renders(TOOLS)

    @cached_property
    def writes_reasoning(self) -> bool:
        """Whether it has a place for reasoning, at least in the last turn."""
        with suppress(BadRecord):
            return "Xthought" in self.render_sample([ASK, _with_reasoning(ANSWER, "Xthought")], []).text
        return False

    @cached_property
    def _call_style(self) -> tuple[bool, bool] | None:
        """The first form of tool call that the template prints correctly, if there is one.

        Some templates see a call only beside a null content, and some paste its arguments in as text.
        """
        for style in ((False, False), (False, True), (True, False), (True, True)):
            with suppress(BadRecord):
                text = self.render([ASK, _in_call_style(USE_TOOL, *style), REPLY, ANSWER], TOOLS).text
                if "Xvalue" in text and "{'key'" not in text:
                    return style
        return None


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _in_parts(message: Message) -> Message:
    content = message["content"] or ""
    return message if isinstance(content, list) else {**message, "content": [_text_part(content)]}


def _in_call_style(message: Message, null_content: bool, text_arguments: bool) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = message["tool_calls"]
    return {
        **message,
        "content": message["content"] or (None if null_content else ""),
        "tool_calls": [{**it, "function": as_text(it["function"])} for it in calls]
        if text_arguments
        else calls,
    }


def _with_reasoning_apart(message: Message) -> Message:
    """Moves an inline think block into the reasoning field, or the template would write a second block."""
    content, reasoning = message["content"], message.get("reasoning_content", "")
    if inline := _inline_reasoning(content, has_reasoning=bool(reasoning)):
        thought, words = inline
        if thought and reasoning.strip() not in ("", thought):
            raise BadRecord("a message has reasoning both inline and under its own key", "Keep one of them.")
        content, reasoning = words, reasoning or thought
    elif content.lstrip().startswith("<think>"):
        raise BadRecord("a <think> block is never closed", "Close it with </think>, or remove the record.")
    message = {**message, "content": content}
    return _with_reasoning(message, reasoning) if reasoning else message


def _inline_reasoning(content: str, has_reasoning: bool) -> tuple[str, str] | None:
    """The reasoning at the start of an answer, and the rest."""
    if "</think>" not in content:
        return None
    if block := THINK_BLOCK.match(content):
        return block[1].strip(), content[block.end() :]
    # Where the server's prompt opened the block, a logged answer has only its end.
    end = _END_ON_ITS_OWN_LINE.search(content) or (None if has_reasoning else _END_ANYWHERE.search(content))
    if not end or "<think>" in content[: end.start()]:
        return None
    return content[: end.start()].strip(), content[end.end() :]


def _with_reasoning(message: Message, reasoning: str) -> Message:
    """The message with its reasoning under every key that templates read it from."""
    return {**message, "reasoning_content": reasoning, "reasoning": reasoning, "thinking": reasoning}
