"""Gives each trained turn the context in which a server would have the model write it.

Some templates write a turn otherwise once it is history: Qwen3's removes its reasoning, and Mistral's moves
the system prompt to the last question. One rendering of the chat then cannot train every turn.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from os.path import commonprefix
from typing import NamedTuple

from trainer_runtime.data.chat.dialect import ANSWER, ASK, REPLY, SYSTEM, TOOLS, USE_TOOL, Tools
from trainer_runtime.data.chat.omissions import lost_from_answer, refuse_lost_prompt, shows_everything
from trainer_runtime.data.chat.sandbox import Rendering
from trainer_runtime.data.chat.turns import TurnFinder, Turns, UnreadableTurns, assistants
from trainer_runtime.data.problems import BadRecord
from trainer_runtime.data.records.media import ImageSource
from trainer_runtime.data.records.messages import Message
from trainer_runtime.data.tokenizer import CharacterRange

# Each turn's document holds the chat before it, so their size grows as the square of the chat's.
_MOST_TURNS = 1024
_MOST_CHARACTERS = 2**29


class Document(NamedTuple):
    text: str
    targets: list[CharacterRange]
    turns: Turns  # where its answers lie
    images: tuple[ImageSource, ...] = ()


@dataclass
class View:
    """The text of one document, where its answers lie, and which of them it trains."""

    text: str
    turns: Turns
    trained: list[int] = field(default_factory=list)


class _Shape(NamedTuple):
    """What decides whether a template rewrites a chat's history."""

    has_system: bool
    has_tools: bool
    has_calls: bool
    has_history: bool
    reasons: frozenset[bool]  # whether some answers have reasoning, and whether some have none


class History:
    """Renders a chat as the documents that show each trained turn as a server would.

    `ending` is added to each answer, for a template that ends them with no token to stop at.
    """

    def __init__(self, finder: TurnFinder, ending: str) -> None:
        self._finder, self._dialect, self._ending = finder, finder.dialect, ending
        self._keeps = cache(self._keeps_a_sample)

    def documents(
        self,
        messages: list[Message],
        tools: Tools,
        whole: Rendering,
        trained: list[int],
        everything: bool,
        has_weights: bool,
    ) -> list[Document]:
        """The documents that train these answers, and with `everything` the other roles' messages too."""
        untrained = sorted(set(assistants(messages)).difference(trained))
        needs_turns = not everything or bool(untrained) or has_weights
        is_complete = shows_everything(messages, set(trained), whole)
        if is_complete and self._is_kept(messages, tools):
            turns = self._finder.find(messages, tools, whole) if needs_turns else {}
            views = [View(whole.text, turns, trained)]
        else:
            try:
                views = self._views(messages, tools, whole, trained)
            except UnreadableTurns:
                if needs_turns or not is_complete:
                    raise
                views = [View(whole.text + self._ending, {}, trained)]
        if everything:
            return _with_every_token(views, untrained, messages[-1]["role"] != "assistant")
        spans = ([span for at in it.trained for span in it.turns.get(at, ())] for it in views)
        return [Document(it.text, its, it.turns) for it, its in zip(views, spans, strict=True) if its]

    def _is_kept(self, messages: list[Message], tools: Tools) -> bool:
        """Whether one rendering of such a chat shows every turn as it is generated, as a sample tells."""
        answers = [message for message in messages if message["role"] == "assistant"]
        shape = _Shape(
            has_system=messages[0]["role"] == "system",
            has_tools=bool(tools),
            has_calls=any("tool_calls" in it for it in answers),
            has_history=len(answers) > 1 or messages[-1]["role"] != "assistant",
            reasons=frozenset("reasoning_content" in it for it in answers),
        )
        return self._keeps(shape)

    def _keeps_a_sample(self, shape: _Shape) -> bool:
        sample: list[Message] = [SYSTEM] * shape.has_system
        tools = TOOLS * shape.has_tools
        for reasons in sorted(shape.reasons) * (4 if shape.has_history else 1):
            thought: Message = {"reasoning_content": "Xthought"} if reasons else {}
            calling: list[Message] = [USE_TOOL | thought, REPLY] if shape.has_calls else []
            sample += [ASK, *calling, ANSWER | thought]
        sample = list(map(self._dialect.adapt, sample))
        with suppress(BadRecord):
            whole = self._dialect.render(sample, tools)
            return len(self._views(sample, tools, whole, assistants(sample))) == 1
        return False

    def _views(
        self, messages: list[Message], tools: Tools, whole: Rendering, trained: list[int]
    ) -> list[View]:
        """The fewest documents that show each trained turn as it is generated. The last is the whole chat."""
        if len(trained) > _MOST_TURNS or len(trained) * len(whole.text) > _MOST_CHARACTERS:
            raise BadRecord(
                "it is too long to be trained turn by turn, as this chat template needs",
                f"The limits are {_MOST_TURNS:,} answers, and {_MOST_CHARACTERS:,} for the answers times the "
                "characters. Split it, or use --train-on last.",
            )
        views = [View(whole.text, self._finder.find(messages, tools, whole))]
        for index in reversed(trained):
            own, latest = self._as_generated(messages[: index + 1], tools), views[-1]
            if own is None:  # no server could ask for it, as for a greeting before the first question
                if problem := lost_from_answer(messages[index], latest.text):
                    raise problem
            elif index not in latest.turns or not latest.text.startswith(own.text[: own.turns[index][-1][1]]):
                views.append(own)
            views[-1].trained.insert(0, index)
        return views[::-1]

    def _as_generated(self, messages: list[Message], tools: Tools) -> View | None:
        """The prompt that a server makes for the last message, and that message. None if it makes none."""
        index, answer = len(messages) - 1, messages[-1]
        try:
            prompt = self._dialect.render(messages[:-1], tools, prompt=True)
            through = self._dialect.render(messages, tools)
        except BadRecord:
            return None
        view = View(through.text, self._finder.find(messages, tools, through))
        if index not in view.turns or not index:
            return None
        start = view.turns[index][0][0]
        shared = len(
            prompt.text if view.text.startswith(prompt.text) else commonprefix([prompt.text, view.text])  # noqa: RUF071
        )
        if problem := lost_from_answer(answer, view.text[min(start, shared) :]):
            raise problem
        if shared < len(prompt.text) and index in through.written:
            begins = through.written[index][0][0]
            if shared < len(view.text[:begins].rstrip()):  # the history is another one in the prompt
                header = view.text[begins:start]
                before = (
                    prompt if prompt.text.endswith(header) else self._dialect.render(messages[:-1], tools)
                )
                view = self._after(before, "" if before is prompt else header, view, messages, tools)
            elif (
                shared >= start
                and prompt.text.rstrip().endswith("</think>")
                and "</think>" not in view.text[start:]
            ):
                # Only the prompt has the empty reasoning.
                view = self._after(prompt, "", view, messages, tools)
        refuse_lost_prompt(messages, tools, view.text, self._dialect)
        if self._ending:
            start, end = view.turns[index].pop()
            view.text = view.text[:end] + self._ending
            view.turns[index].append((start, len(view.text)))
        return view

    def _after(
        self, before: Rendering, header: str, view: View, messages: list[Message], tools: Tools
    ) -> View:
        """The last turn of `view`, after another rendering of the messages before it."""
        index = len(messages) - 1
        start = view.turns[index][0][0]
        shift = len(before.text) + len(header) - start
        moved = {index: [(first + shift, last + shift) for first, last in view.turns[index]]}
        earlier = self._finder.find(messages[:-1], tools, before)
        return View(before.text + header + view.text[start:], earlier | moved)


def _with_every_token(views: list[View], untrained: list[int], ends_unanswered: bool) -> list[Document]:
    """Documents that each train what follows the last answer of the one before, but not `untrained` ones."""
    documents, done = [], -1
    for view in views:
        if view.trained or ends_unanswered or len(views) == 1:
            seen = view.turns[done][-1][1] if done in view.turns else 0
            unwanted = sorted(span for at in untrained if at > done for span in view.turns.get(at, ()))
            bounds = [seen, *(bound for span in unwanted for bound in span), len(view.text)]
            targets = [span for span in zip(bounds[::2], bounds[1::2], strict=True) if span[0] < span[1]]
            documents.append(Document(view.text, targets, view.turns))
            done = max(view.trained, default=done)
    return documents
