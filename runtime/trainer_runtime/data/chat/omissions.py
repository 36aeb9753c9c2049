"""Finds what a template left out of a chat. Templates ignore in silence whatever they do not know."""

import json
import re
from collections import Counter
from collections.abc import Collection

from trainer_runtime.data.chat.dialect import Dialect, Tools
from trainer_runtime.data.chat.sandbox import Rendering
from trainer_runtime.data.escapes import strings_in
from trainer_runtime.data.problems import BadRecord
from trainer_runtime.data.records.messages import IMAGE_MARK, IMAGES, Message
from trainer_runtime.data.records.unused import is_bookkeeping, is_empty
from trainer_runtime.system.terminal_text import quoted

_KNOWN_FIELDS = ("role", "content", "tool_calls", "reasoning_content", "reasoning", "thinking", IMAGES)
_CALLS = re.compile(r"(?i)(tool|function)[-_ ]?(call|use|invocation)s?")
_NOT_A_LETTER = re.compile(r"\W+")
_ANOTHER = "Name a --chat-template that writes {}, such as {}"
_NO_TOOLS = f"{_ANOTHER.format('tools', 'qwen_25')}, or describe them in the system message"


def shows_everything(messages: list[Message], trained: Collection[int], rendering: Rendering) -> bool:
    """Whether every trained answer, and every other role's message, is written in full."""
    for index, message in enumerate(messages):
        own = rendering.text_of(index)
        if message["role"] != "assistant":
            if not (_holds(own, message["content"]) or _holds(rendering.text, message["content"])):
                return False
        elif index in trained and lost_from_answer(message, own):
            return False
    return True


def lost_from_answer(message: Message, text: str) -> BadRecord | None:
    """The refusal for a trained answer of which `text` lacks a part."""
    words, reasoning = message["content"] or "", message.get("reasoning_content", "")
    if "</think>" in words:
        inline, _, words = words.rpartition("</think>")
        reasoning += inline.strip().removeprefix("<think>")
    if "tool_calls" in message and not _holds_calls(text.replace(words.strip(), "", 1), message):
        remedy = _ANOTHER.format("calls", "qwen_25")
        if len(message["tool_calls"]) > 1 or words:
            remedy += "; or, if this one writes a lone call, give each call and the text a turn of its own"
        return _left_out("a tool call", remedy)
    if not _holds(text, reasoning):
        return _left_out(
            "an answer's reasoning",
            f"{_ANOTHER.format('it', 'qwen3')}; or write it in the answer as <think>...</think>, which "
            "--chat-template chatml keeps; or remove it",
        )
    if not _holds(text, words):
        remedy = (
            "Give the text a turn of its own" if "tool_calls" in message else _ANOTHER.format("it", "chatml")
        )
        return _left_out("an answer's text", remedy)
    return None


def refuse_lost_prompt(messages: list[Message], tools: Tools, text: str, dialect: Dialect) -> None:
    """Refuses the last message, an answer, if `text` lacks the system message or what it replies to.

    A template may shorten older turns as it likes, and reword any, as when it takes out a `/no_think`.
    """
    previous = max((at for at, it in enumerate(messages[:-1]) if it["role"] == "assistant"), default=-1)
    for index, message in enumerate(messages[:-1]):
        if (index > previous or message["role"] == "system") and not _holds(text, message["content"]):
            probe = [*messages[:index], message | {"content": "Xprobe"}, *messages[index + 1 : -1]]
            if "Xprobe" not in dialect.render(probe, tools, prompt=True).text:
                raise _left_out(f"a {message['role']} message", _ANOTHER.format("it", "chatml"))


def unshown_tools(messages: list[Message], tools: Tools, trains_calls: bool) -> list[str]:
    """For a template that writes no tools, a warning unless the prompts name them.

    A model cannot learn to call a tool that it is not shown, so such a chat is refused.
    """
    prompts = "".join(it["content"] for it in messages if it["role"] in ("system", "user"))
    if all(tool["function"]["name"] in prompts for tool in tools if "function" in tool):
        return []
    if trains_calls:
        raise _left_out("the tools' definitions", _NO_TOOLS)
    return ["with tools that are never called, and that the chat template does not show"]


def unread_fields(
    messages: list[Message], trained: Collection[int], rendering: Rendering, dialect: Dialect
) -> list[str]:
    """A warning for each field of a message that the template makes no use of.

    A trained answer is refused if such a field holds its calls, or all that it says.
    """
    unread = [
        (index, name)
        for index, message in enumerate(messages)
        for name, value in message.items()
        if not (name in _KNOWN_FIELDS or is_empty(value) or is_bookkeeping(name))
        and not (name == "name" and message["role"] == "tool")  # the call has said it
        and (
            name not in dialect.source
            or (isinstance(value, str) and not _holds(rendering.text_of(index), value))
        )
    ]
    for index, name in unread:
        if index in trained and messages[index]["role"] == "assistant" and _is_said(messages[index], name):
            raise _left_out(
                f"an answer's {quoted(name)}",
                "Put its calls in 'tool_calls' and its text in 'content', or remove the field",
            )
    return [
        f"with {quoted(name)} in a message, which the chat template does not use; "
        "move what must be trained on into the content"
        for name in dict.fromkeys(name for _, name in unread)
    ]


def _is_said(answer: Message, name: str) -> bool:
    """Whether a field that we do not know is a part of the answer, and not a remark on it."""
    value = answer[name]
    if name == "name" or not isinstance(value, str | list | dict):
        return False
    names = [name, *(key for key in value if value[key])] if isinstance(value, dict) else [name]
    is_silent = not ((answer["content"] or "").strip() or "tool_calls" in answer)
    return is_silent or ("tool_calls" not in answer and any(map(_CALLS.fullmatch, names)))


def _holds(text: str, words: str) -> bool:
    """Whether `text` has these words, but for white space, punctuation and JSON's escapes."""
    if (words := words.strip()) in text or json.dumps(words, ensure_ascii=False)[1:-1] in text:
        return True
    if IMAGE_MARK in words:
        return all(_holds(text, piece) for piece in words.split(IMAGE_MARK))
    forms = (words, json.dumps(words, ensure_ascii=False), json.dumps(words))
    letters = _letters(text)
    return any(it and it in letters for it in map(_letters, forms))


def _letters(text: str) -> str:
    return _NOT_A_LETTER.sub("", text).lower()


def _holds_calls(text: str, message: Message) -> bool:
    functions = [call["function"] for call in message["tool_calls"]]
    names = Counter(it["name"] for it in functions)
    arguments = [json.loads(it) if isinstance(it := each["arguments"], str) else it for each in functions]
    return all(text.count(name) >= count for name, count in names.items()) and all(
        _holds(text, it) for it in strings_in(arguments)
    )


def _left_out(what: str, remedy: str) -> BadRecord:
    return BadRecord(f"the chat template leaves out {what}", f"{remedy}.")
