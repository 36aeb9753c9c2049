"""Finds, in a rendered chat, what the model itself writes: from the generation prompt to the end of turn.

How a template opens and closes a turn is learnt by rendering small sample chats, whose texts we know. The
same samples test each way of finding turns, so a template that none can read is refused, not mis-masked.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from itertools import takewhile

from trainer_runtime.data.chat.dialect import (
    ANSWER,
    ASK,
    ASK_AGAIN,
    EARLIER,
    REPLY,
    SYSTEM,
    TOOLS,
    USE_TOOL,
    Dialect,
    Tools,
)
from trainer_runtime.data.chat.sandbox import Rendering
from trainer_runtime.data.escapes import any_of
from trainer_runtime.data.problems import BadRecord
from trainer_runtime.data.records.messages import Message
from trainer_runtime.data.tokenizer import CharacterRange

Turns = dict[int, list[CharacterRange]]  # by the index of the assistant's message
Method = Callable[[list[Message], Tools, Rendering], Turns]

# A header and a turn agree in whole markers and words: `<think>` and `<tool_call>` share nothing.
_UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)

_TURNS_BY_WHOLE_PREFIX = 16
_MOST_SLOW_TURNS = 128  # each renders the whole chat before it

# What may come before an assistant's turn, by the role of the last message.
_BEFORE: dict[str | None, list[Message]] = {
    None: [],
    "system": [SYSTEM],
    "user": [ASK],
    "assistant": [ASK, EARLIER],
    "tool": [ASK, USE_TOOL, REPLY],
}


class UnreadableTurns(BadRecord):
    def __init__(self) -> None:
        super().__init__(
            "the assistant's turns cannot be told apart in what the chat template writes",
            "Give --chat-template a copy that wraps them in {% generation %} tags, or use --train-on all.",
        )


class TurnFinder:
    """Finds the assistant's turns in the text that one template writes.

    `stops` are the model's eos tokens. `markers` are the other tokens that a turn might end with.
    """

    def __init__(self, dialect: Dialect, stops: Collection[str], markers: Collection[str] = ()) -> None:
        self.dialect = dialect
        self._render = dialect.render_sample
        self._stops, self._markers = frozenset(stops), frozenset(markers)
        self._headers: dict[str | None, str] = {}
        self._methods: dict[bool, Method] = {}

    def find(self, messages: list[Message], tools: Tools, rendering: Rendering) -> Turns:
        with_tools = any(message["role"] == "tool" for message in messages)
        if with_tools not in self._methods:
            self._methods[with_tools] = self._choose_method(with_tools)
        return self._methods[with_tools](messages, tools, rendering)

    @cached_property
    def closing_token(self) -> str | None:
        """The token at which a model that was trained on this template has finished its answer."""
        closing = self._after_answer or ""
        found = any_of(self._stops).search(closing) or any_of(self._markers).search(closing)
        return found[0] if found else None

    @cached_property
    def ends_with_a_stop(self) -> bool:
        return self._after_answer is None or self.closing_token is not None

    @cached_property
    def _exchange(self) -> Rendering | None:
        """A sample of one question and its answer, unless the template refuses it."""
        with suppress(BadRecord):
            return self._render([*self._opening, ASK, ANSWER], [])
        return None

    @property
    def _after_answer(self) -> str | None:
        return self._exchange.text.partition("Xanswer")[2] if self._exchange else None

    @cached_property
    def _stop(self) -> re.Pattern[str]:
        return any_of(self._stops.union(filter(None, [self.closing_token])))

    @cached_property
    def _opening(self) -> list[Message]:
        """What every sample starts with: some templates insist on a system message."""
        with suppress(BadRecord):
            self._render([ASK, ANSWER], [])
            return []
        return [SYSTEM]

    def _choose_method(self, with_tools: bool) -> Method:
        tool_use = [self.dialect.adapt(USE_TOOL), REPLY] if with_tools else []
        sample = [*self._opening, ASK, EARLIER, ASK_AGAIN, *tool_use, ANSWER]
        tools = TOOLS if with_tools else []
        try:
            rendering = self._render(sample, tools)
        except BadRecord:
            if with_tools:  # it wants them in some other shape
                return self._choose_method(False)
            return self._by_what_the_chat_shows
        expected = ["Xearlier", "Xanswer"] if "Xearlier" in rendering.text else ["Xanswer"]
        for method in (self._by_markers, self._by_loops, self._by_prefixes):
            with suppress(BadRecord):
                turns = method(sample, tools, rendering).values()
                found = " ".join(rendering.text[start:end] for spans in turns for start, end in spans)
                if re.findall("Xask|Xearlier|Xagain|Xreply|Xanswer", found) == expected:
                    return method
        raise UnreadableTurns()

    def _by_what_the_chat_shows(self, messages: list[Message], tools: Tools, rendering: Rendering) -> Turns:
        """Finds the turns when the template refuses our samples: by its tags, or else by prefixes."""
        return (self._by_markers if rendering.marked else self._by_prefixes)(messages, tools, rendering)

    def _by_markers(self, messages: list[Message], tools: Tools, rendering: Rendering) -> Turns:
        """Finds the turns by the template's generation tags, and extends them to their end token."""
        turns: Turns = {}
        in_order = iter(assistants(messages))
        for owner, (start, end) in rendering.marked:
            if not self._markers_hold_the_stop(rendering):
                end = self._past_stop(rendering.text, end)
            turns.setdefault(next(in_order, -1) if owner is None else owner, []).append((start, end))
        return turns

    def _markers_hold_the_stop(self, of_the_chat: Rendering) -> bool:
        rendering = self._exchange or of_the_chat
        return any(self._stop.search(rendering.text, *span) for _, span in rendering.marked)

    def _by_loops(self, messages: list[Message], tools: Tools, rendering: Rendering) -> Turns:
        turns: Turns = {}
        for index in assistants(messages):
            if spans := list(rendering.written.get(index, ())):
                start, end = spans[0]
                header = self._header(messages[index - 1]["role"] if index else None)
                spans[0] = (start + _agreement(header, rendering.text[start : start + 2 * len(header)]), end)
                spans[-1] = (spans[-1][0], self._end_of_turn(rendering.text, *spans[-1]))
                turns[index] = spans
        return turns

    def _by_prefixes(self, messages: list[Message], tools: Tools, rendering: Rendering) -> Turns:
        """Finds the turns by two renderings each, for templates that copy messages or use a variable."""
        turns: Turns = {}
        text, answers = rendering.text, assistants(messages)
        end, slow_turns = 0, 0
        for number, index in enumerate(answers):
            found = None
            if number >= _TURNS_BY_WHOLE_PREFIX:
                window = [*messages[: answers[0]], *messages[answers[number - 1] : index + 1]]
                with suppress(BadRecord):
                    known = self._render(window[: answers[0] + 1], tools).text
                    found = self._last_turn(window, tools, known, text, end)
            if not found and (slow_turns := slow_turns + 1) > _MOST_SLOW_TURNS:
                raise BadRecord(
                    f"it has more than the limit of {_MOST_SLOW_TURNS} answers for this chat template",
                    "Split it, or give --chat-template a copy that writes each message within its loop.",
                )
            if not (found := found or self._last_turn(messages[: index + 1], tools, "", text, 0)):
                raise UnreadableTurns()
            start, end = found
            turns[index] = [(start, self._end_of_turn(text, start, end))]
        return turns

    def _last_turn(
        self, messages: list[Message], tools: Tools, known: str, text: str, position: int
    ) -> CharacterRange | None:
        """Where the last message lies in `text`, if all that is written after `known` is there at `position`.

        A long chat is thus read through a window of its opening and two turns, in linear time.
        """
        before = self._render(messages[:-1], tools).text
        through = self._render(messages, tools).text
        if not all(
            it.startswith(known) and text.startswith(it[len(known) :], position) for it in (before, through)
        ):
            return None
        prompt = self._render(messages[:-1], tools, prompt=True).text
        start = len(before) + _agreement(prompt[len(before) :], through[len(before) :])
        return position + start - len(known), position + len(through) - len(known)

    def _header(self, previous_role: str | None) -> str:
        """The start of a turn that a server writes for the model."""
        if previous_role not in self._headers:
            try:
                self._headers[previous_role] = self._learn_header(_BEFORE[previous_role])
            except BadRecord:
                if previous_role == "user":
                    raise
                self._headers[previous_role] = self._header("user")
        return self._headers[previous_role]

    def _learn_header(self, before: list[Message]) -> str:
        tools = TOOLS if REPLY in before else []
        opening = [] if SYSTEM in before else self._opening
        before = [*opening, *map(self.dialect.adapt, before)]
        after = [] if ASK in before else [ASK]  # some templates insist on a question
        rendering = self._render([*before, ANSWER, *after], tools)
        if len(before) not in rendering.written:
            raise UnreadableTurns()
        start = rendering.written[len(before)][0][0]
        lead_in = rendering.text[start:].partition("Xanswer")[0]
        if not before:  # with no message, a template skips what it writes before the first
            return lead_in
        with suppress(BadRecord):
            prompt = self._render(before, tools, prompt=True).text
            if prompt.startswith(rendering.text[:start]) and prompt != self._render(before, tools).text:
                header = prompt[start:]
                if not header or header[: _agreement(header, lead_in)].strip():
                    return header
        return lead_in

    @cached_property
    def _closings(self) -> list[str]:
        """What follows the words of an earlier turn, and of the last one."""
        sample = [*self._opening, ASK, EARLIER, ASK_AGAIN, ANSWER]
        try:
            rendering = self._render(sample, [])
        except BadRecord:
            return [self._after_answer or ""]
        if not all(index in rendering.written for index in assistants(sample)):
            return [rendering.text.partition("Xanswer")[2]]
        turns = (rendering.text[slice(*rendering.written[index][-1])] for index in assistants(sample))
        return [re.split("Xearlier|Xanswer", turn)[-1] for turn in turns]

    def _end_of_turn(self, text: str, start: int, end: int) -> int:
        """Where the targets of the turn in `text[start:end]` end.

        Generation stops at the end-of-turn token, so what separates it from the next turn is left out.
        """
        for closing in self._closings:
            if (stop := self._stop.search(closing)) and text.endswith(closing, start, end):
                return end - len(closing) + stop.end()
        words_end = start + len(text[start:end].rstrip())
        if any(stop.end() == words_end for stop in self._stop.finditer(text, start, words_end)):
            return words_end
        if (past_stop := self._past_stop(text, end)) > end:  # the next turn's opening serves as the stop
            return past_stop
        return words_end if any(map(str.strip, self._closings)) else end

    def _past_stop(self, text: str, position: int) -> int:
        following = text[position : position + 8]
        stop = self._stop.match(text, position + len(following) - len(following.lstrip()))
        return stop.end() if stop else position


def assistants(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def _agreement(header: str, turn: str) -> int:
    """How many characters of `turn` are `header`'s."""
    if turn.startswith(header):
        return len(header)
    pairs = zip(_UNIT.findall(header), _UNIT.findall(turn), strict=False)
    return sum(len(unit) for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
