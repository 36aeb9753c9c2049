"""Tells what a template left out of a chat. Templates ignore in silence whatever they do not know."""

import json

from trainer_runtime.data.chat.dialect import Dialect, Tools
from trainer_runtime.data.chat.sandbox import Rendering
from trainer_runtime.data.records.messages import Message
from trainer_runtime.data.records.unused import is_bookkeeping, is_empty
from trainer_runtime.system.terminal_text import quoted

_SNIPPET = 32
_KNOWN_FIELDS = ("role", "content", "tool_calls", "reasoning_content", "reasoning", "thinking")
_REMEDIES = {
    "tool definitions": "name a --chat-template that writes tools, or put them in the system message",
    "tool calls": "name a --chat-template that writes them, or put them in the content",
    "tool calls beside text": "put the text in a turn of its own, or name another --chat-template",
    "all but one of a turn's tool calls": "give each call a turn of its own, or name another --chat-template",
    "earlier turns' reasoning": "that reasoning is not trained unless a record ends with its turn",
    "reasoning": "it is not trained: write it inline as <think>...</think>, and use --chat-template chatml",
    "a message": "name a --chat-template that writes it, such as chatml",
}


def left_out(messages: list[Message], tools: Tools, rendering: Rendering, dialect: Dialect) -> list[str]:
    """A warning for each kind of thing that `messages` and `tools` hold and `rendering` does not."""
    names = [tool["function"]["name"] for tool in tools if "function" in tool]
    missing = ["tool definitions"] if any(_is_missing(name, rendering.text) for name in names) else []
    fields = []
    last_question = max((at for at, it in enumerate(messages) if it["role"] == "user"), default=-1)
    position = 0  # messages are mostly written in order, so a long chat need not be searched from its start
    for index, message in enumerate(messages):
        # Where it is known, only the message's own text is searched, lest other words stand in for its own.
        spans = rendering.written.get(index)
        text = "".join(rendering.text[start:end] for start, end in spans) if spans else rendering.text
        reasoning, words = _reasoning_and_words(message)
        if _is_missing(reasoning, text):
            is_earlier = index < last_question and dialect.writes_reasoning
            missing.append("earlier turns' reasoning" if is_earlier else "reasoning")
        if "a message" not in missing:
            if (found := _find(words, rendering.text, position)) >= 0:
                position = found
            elif _is_missing(words, rendering.text):
                missing.append("a message")
        if "tool_calls" in message:
            missing += _lost_calls(message, dialect)
        fields += _unread_fields(message, text, dialect)
    return [
        *(f"with {it} that the chat template leaves out; {_REMEDIES[it]}" for it in dict.fromkeys(missing)),
        *(
            f"with {quoted(name)} in a message, which the chat template does not use; "
            "move what must be trained on into the content"
            for name in dict.fromkeys(fields)
        ),
    ]


def _find(words: str, text: str, start: int) -> int:
    """Where the last characters of `words` occur in `text`, as written or escaped as JSON; or -1."""
    end = words.strip()[-_SNIPPET:]
    found = text.find(end, start)
    return found if found >= 0 else text.find(json.dumps(end, ensure_ascii=False)[1:-1], start)


def _is_missing(words: str, text: str) -> bool:
    return _find(words, text, 0) < 0


def _reasoning_and_words(message: Message) -> tuple[str, str]:
    content = message["content"] or ""
    if message["role"] != "assistant" or "</think>" not in content:
        return message.get("reasoning_content", ""), content
    inline, _, words = content.rpartition("</think>")
    return message.get("reasoning_content") or inline.strip().removeprefix("<think>"), words


def _lost_calls(message: Message, dialect: Dialect) -> list[str]:
    if not dialect.writes_calls:
        return ["tool calls"]
    if message["content"] and not dialect.writes_calls_beside_text:
        return ["tool calls beside text"]
    several = len(message["tool_calls"]) > 1
    return ["all but one of a turn's tool calls"] if several and not dialect.writes_several_calls else []


def _unread_fields(message: Message, text: str, dialect: Dialect) -> list[str]:
    return [
        name
        for name, value in message.items()
        if not (name in _KNOWN_FIELDS or is_empty(value) or is_bookkeeping(name))
        and not (name == "name" and message["role"] == "tool")  # the call has said it
        and (not dialect.mentions(name) or (isinstance(value, str) and _is_missing(value, text)))
    ]
