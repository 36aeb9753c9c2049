"""Turns an example into what the tokenizer must do for it, and into warnings about it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np

from trainer_runtime.data.chat.renderer import ChatRenderer, RenderedChat
from trainer_runtime.data.escapes import Escapes, escaped, first_spelling
from trainer_runtime.data.options import DataOptions
from trainer_runtime.data.problems import BadRecord
from trainer_runtime.data.records.key_order import lost_nulls, restore_key_order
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
from trainer_runtime.data.records.media import count_mismatch, without_tower
from trainer_runtime.data.records.messages import IMAGES, TRAINED, WEIGHT
from trainer_runtime.data.records.named_formats import PROMPT_FORMATS
from trainer_runtime.data.records.token_ids import read_tokenized
from trainer_runtime.data.tokenizer import Tokenizer, load_tokenizer
from trainer_runtime.data.tokens.control_tokens import ControlTokens
from trainer_runtime.data.tokens.long_text import cut_into_parts
from trainer_runtime.data.tokens.tokenized import Document, Notice, count_targets
from trainer_runtime.data.tokens.tokenizing import NO_TARGETS, AnswerJob, Item, MaskedJob, TextJob

_MOST_WARNINGS = 40
_UNPADDED = "whose tools or calls lost their nulls, which Arrow adds for the keys of other records"
_REORDERED = f"{_UNPADDED}, and whose key order is a guess; JSON strings would keep both"


class JobMaker:
    """Turns examples into the tokenizer's jobs. `file` and `line` say where an example came from."""

    def __init__(
        self, tokenizer_folder: Path | None, templates: dict[str, str], vocab_size: int, options: DataOptions
    ) -> None:
        self._folder, self._templates = tokenizer_folder, templates
        self._vocab_size, self._options = vocab_size, options
        self._warnings: set[str] = set()

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """The tokenizer, which is loaded at the first text, as ids need none."""
        return load_tokenizer(self._folder)

    @cached_property
    def _escapes(self) -> Escapes:
        return Escapes(self._tokenizer, self._tokenizer.named_spellings | self._prompt_markers)

    @cached_property
    def _prompt_markers(self) -> frozenset[str]:
        """The tokens that the prompt formats write."""
        prompts = "".join(it.with_input for it in PROMPT_FORMATS.values())
        added = (token.content for token in self._tokenizer.added_tokens.values())
        return frozenset(it for it in added if it.startswith("<") and it in prompts)

    @cached_property
    def _text_tokenizer(self) -> Tokenizer:
        return self._tokenizer.reading_as_text(()) if self._options.split_special_tokens else self._tokenizer

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self._tokenizer, as_text=self._options.split_special_tokens)

    @cached_property
    def _chats(self) -> ChatRenderer:
        return ChatRenderer(self._templates, self._tokenizer, self._options)

    def items(self, file: int, line: int, example: Example) -> Iterator[Item]:
        """The tokenizer's jobs and the notices for one example. A bad example raises before it yields any."""
        match example:
            case Text(text) if not _whole_characters(text).strip():
                yield Notice(file, line, "empty")
            case Text(text):
                yield from self.warn(file, line, self.control_tokens.warnings(text))
                yield from self.text_jobs(file, line, [text])
            case Completion():
                yield from self._completion_items(file, line, example)
            case Prompted():
                yield self._prompted_job(file, line, example)
            case Untrained(cause):
                yield Notice(file, line, cause)
            case Segments():
                yield self._segments_job(file, line, example)
            case Chat():
                yield from self._chat_items(file, line, example)
            case Pair():
                yield from self._pair_items(file, line, example)
            case Tokenized():
                yield from self._documents(file, line, example)

    def text_jobs(self, file: int, line: int, blocks: Iterable[str]) -> Iterator[Item]:
        for part in cut_into_parts(blocks, self._text_tokenizer):
            yield TextJob(file, line, part, self._text_tokenizer)

    def warn(self, file: int, line: int, warnings: Iterable[str]) -> Iterator[Notice]:
        """A notice for each warning.

        Warnings quote field names, so beyond a limit new kinds are counted as one.
        """
        for warning in warnings:
            if len(self._warnings) < _MOST_WARNINGS:
                self._warnings.add(warning)
            cause = warning if warning in self._warnings else "with other warnings"
            yield Notice(file, line, cause, dropped=False)

    def _completion_items(self, file: int, line: int, example: Completion) -> Iterator[Item]:
        text = _whole_characters(example.prompt + example.completion)
        if not example.completion:
            yield Notice(file, line, NO_TARGETS)
            return
        yield from self.warn(file, line, self.control_tokens.warnings(text))
        start = 0 if self._options.train_on == "all" else len(example.prompt)
        yield MaskedJob(file, line, text, [(start, len(text))], self._text_tokenizer, is_chat=False)

    def _prompted_job(self, file: int, line: int, example: Prompted) -> MaskedJob:
        """Fills in the prompt. It is tokenized apart from the answer, as by a server and by Axolotl."""
        tokenizer, markers = self._tokenizer, self._tokenizer.named_spellings | self._prompt_markers
        ends = (tokenizer.stops[it] for it in tokenizer.answer_end)
        ending = next((it for it in ends if example.answer.rstrip().endswith(it)), None)  # is added again
        fields = [
            example.instruction,
            example.input,
            example.answer.rstrip().removesuffix(ending) if ending else example.answer,
        ]
        markers |= tokenizer.special_spellings if self._options.split_special_tokens else set()
        is_escaped = first_spelling(fields, markers) is not None
        instruction, given, answer = escaped(fields, markers) if is_escaped else fields
        prompt = example.prompt.format(instruction=instruction, input=given)
        text = _whole_characters(prompt + answer)
        if is_escaped:
            text, tokenizer = self._escapes.traded(text), self._escapes.tokenizer
        start = 0 if self._options.train_on == "all" else len(prompt)
        return MaskedJob(file, line, text, [(start, len(text))], tokenizer, is_chat=False, cut=len(prompt))

    def _segments_job(self, file: int, line: int, example: Segments) -> MaskedJob:
        """Joins the segments. They stand in for a template, so their special tokens are meant as such."""
        text = _whole_characters("".join(piece for piece, _ in example.pieces))
        ends = accumulate(len(piece) for piece, _ in example.pieces)
        pieces = zip(example.pieces, ends, strict=True)
        spans = {(end - len(piece), end): weight for (piece, weight), end in pieces if weight and piece}
        weighted = [(span, weight) for span, weight in spans.items() if weight != 1]
        return MaskedJob(file, line, text, list(spans), self._tokenizer, is_chat=True, weighted=weighted)

    def _chat_items(self, file: int, line: int, chat: Chat) -> Iterator[Item]:
        answers = [message for message in chat.messages if message["role"] == "assistant"]
        if not (chat.messages if self._chats.trains_every_token(chat) else answers):
            yield Notice(file, line, NO_TARGETS)
            return
        if any(it.get(TRAINED) for it in chat.messages) and not self._chats.trains_every_token(chat):
            raise BadRecord(
                "a mark asks to train a turn that is not the assistant's",
                "--train-on all trains every turn. Or remove the mark, or write the example as 'segments'.",
            )
        rendered = self._render(chat)
        yield from self.warn(file, line, rendered.warnings)
        if not rendered.documents:
            yield Notice(file, line, NO_TARGETS)
        weights = {index: it[WEIGHT] for index, it in enumerate(chat.messages) if WEIGHT in it}
        for number, (text, targets, turns, images) in enumerate(rendered.documents):
            weighted = [(span, weight) for index, weight in weights.items() for span in turns.get(index, ())]
            job = MaskedJob(file, line, text, targets, rendered.tokenizer, is_chat=True, same_chat=number > 0)
            yield replace(job, weighted=weighted, images=images) if weighted or images else job

    def _render(self, chat: Chat, train_on: str | None = None) -> RenderedChat:
        answers, warnings = (it for it in chat.messages if it["role"] == "assistant"), []
        if not all(
            it["content"].strip() or "tool_calls" in it or "reasoning_content" in it for it in answers
        ):
            warnings.append("with an empty assistant turn")
        if lost_nulls(chat):
            warnings.append(_REORDERED if restore_key_order(chat) else _UNPADDED)
        rendered = self._chats.render(chat, train_on)
        for document in rendered.documents:
            _whole_characters(document.text)
        return replace(rendered, warnings=rendered.warnings + warnings)

    def _pair_items(self, file: int, line: int, pair: Pair) -> Iterator[Item]:
        warnings: list[str] = []
        (prompt, chosen), (_, rejected) = (
            self._answer_texts(it, warnings) for it in (pair.chosen, pair.rejected)
        )
        if chosen == rejected:
            warnings.append("whose two answers are the same, and so teach nothing")
        yield from self.warn(file, line, dict.fromkeys(warnings))
        messages = pair.chosen.messages if isinstance(pair.chosen, Chat) else []
        images = [image for message in messages for image in message.get(IMAGES, ())]
        for is_rejected in (False, True):
            yield AnswerJob(file, line, (prompt, chosen, rejected), bool(messages), is_rejected, images)

    def _answer_texts(self, example: Chat | Completion, warnings: list[str]) -> list[tuple[Tokenizer, str]]:
        """The prompt, and the prompt with its answer, each with its tokenizer. Adds to `warnings`."""
        if isinstance(example, Completion):
            text = _whole_characters(example.prompt + example.completion)
            if not text:
                raise BadRecord("its prompt and an answer are empty", "Fill them in.")
            warnings += self.control_tokens.warnings(text)
            return [(self._text_tokenizer, example.prompt), (self._text_tokenizer, text)]
        rendered = self._render(example, "assistant")
        if len(rendered.documents) != 1:
            raise BadRecord(
                "the chat template does not write an answer's turns as one text",
                "It rewrites earlier turns. Move all but the last turn into the prompt.",
            )
        warnings += rendered.warnings
        text, targets, *_ = rendered.documents[0]
        return [(rendered.tokenizer, text[: targets[0][0]]), (rendered.tokenizer, text)]

    def _documents(self, file: int, line: int, example: Tokenized) -> Iterator[Item]:
        documents = [
            Document(file, line, tokens, labels, weights=weights, target_ids=target_ids)
            for tokens, labels, weights, target_ids in read_tokenized(example.fields, self._vocab_size)
        ]
        for it in self._with_images(documents, example) if example.images else documents:
            if not len(it.tokens):
                yield Notice(file, line, "empty")
                continue
            if not count_targets(it.tokens if it.labels is None else it.labels):
                yield Notice(file, line, "without a target, kept as given", dropped=False)
            yield it

    def _with_images(self, documents: list[Document], example: Tokenized) -> list[Document]:
        """Gives each run of placeholders, however long it is, the next of the record's images."""
        if not self._tokenizer.image_ids:
            raise without_tower()
        token, taken, placed = self._tokenizer.image_ids[1], 0, []
        for document in documents:
            repeats = (document.tokens == token) & (np.append(-1, document.tokens)[:-1] == token)
            document = document.taking(~repeats)
            places = np.flatnonzero(document.tokens == token)
            images, taken = example.images[taken : taken + len(places)], taken + len(places)
            if len(images) == len(places):
                placed.append(document.with_images(places, images) if images else document)
        if taken != len(example.images):
            raise count_mismatch(taken, len(example.images))
        return placed


def _whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(
            "the text is not valid Unicode",
            f"It holds {text[error.start]!a}, half of a character, as when an emoji is cut. Remove it.",
        ) from None
    return text
