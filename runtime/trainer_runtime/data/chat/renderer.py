"""Renders a chat with the checkpoint's template, and says which characters are targets."""

import json
import re
import shlex
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache

from trainer_runtime.data.chat.dialect import ANSWER, ASK, Dialect
from trainer_runtime.data.chat.history import Document, History
from trainer_runtime.data.chat.markers import Markers, users_text
from trainer_runtime.data.chat.named_templates import NAMED_TEMPLATES
from trainer_runtime.data.chat.omissions import unread_fields, unshown_tools
from trainer_runtime.data.chat.sandbox import Rendering, Template
from trainer_runtime.data.chat.turns import TurnFinder, assistants
from trainer_runtime.data.escapes import Escapes, first_spelling
from trainer_runtime.data.options import DataOptions
from trainer_runtime.data.problems import BadRecord
from trainer_runtime.data.records.kinds import Chat
from trainer_runtime.data.records.media import without_tower
from trainer_runtime.data.records.messages import IMAGES, TRAINED, WEIGHT, Message
from trainer_runtime.data.tokenizer import Tokenizer
from trainer_runtime.errors import UserError
from trainer_runtime.system.terminal_text import printable, quoted

_ENDED_TWICE = "with an answer that ends in the end-of-turn token, which is trained once and not twice"
_KEPT_AS_TEXT = "with a token of the chat template in a message, where it is kept as text"
_TURN_BY_TURN = "with several documents, so that each answer follows the prompt that a server would make"


@dataclass(frozen=True)
class RenderedChat:
    documents: list[Document]
    tokenizer: Tokenizer  # the one that reads these texts
    warnings: list[str]


class _Format:
    """All that is learnt of one template with one set of variables."""

    def __init__(self, dialect: Dialect, tokenizer: Tokenizer, options: DataOptions) -> None:
        self.dialect, self._tokenizer, self._options = dialect, tokenizer, options
        added = [token.content for token in tokenizer.added_tokens.values() if token.content.strip()]
        self.finder = TurnFinder(dialect, tokenizer.stops.values(), added)

    @cached_property
    def markers(self) -> Markers:
        return Markers.of(self.dialect, self._tokenizer, self._options.split_special_tokens)

    @cached_property
    def history(self) -> History:
        return History(self.finder, self.ending)

    @cached_property
    def ending(self) -> str:
        """The eos that answers need if the template ends them with no token at which a model could stop."""
        if self.finder.ends_with_a_stop or not self._tokenizer.stops:
            return ""
        if self.dialect.source == NAMED_TEMPLATES.get(name := self._options.chat_template or ""):
            tags = dict.fromkeys(re.findall(r"<[^<>\s]+>", self.dialect.render([ASK, ANSWER], []).text))
            raise UserError(
                f"The tokenizer lacks the token that ends a turn in --chat-template {name}, so the model "
                "could not learn to stop. Name another template, or build with "
                f"--add-tokens {shlex.quote(','.join(tags))}."
            )
        return self._tokenizer.stops[self._tokenizer.answer_end[0]]


class ChatRenderer:
    def __init__(self, sources: dict[str, str], tokenizer: Tokenizer, options: DataOptions) -> None:
        self._sources, self._tokenizer, self._options = sources, tokenizer, options
        self._template = cache(lambda name: Template(sources[name], options.template_day))
        self._escapes = cache(lambda markers: Escapes(tokenizer, markers))
        self._formats = lru_cache(64)(self._new_format)

    def _new_format(self, name: str, variables: str) -> _Format:
        given = self._tokenizer.special_tokens | self._options.chat_template_kwargs | json.loads(variables)
        dialect = Dialect(self._template(name), given, "".join(self._tokenizer.image_spellings))
        return _Format(dialect, self._tokenizer, self._options)

    def _format_of(self, chat: Chat) -> _Format:
        return self._formats(self._template_name(chat), json.dumps(chat.variables))

    def _template_name(self, chat: Chat) -> str:
        if chat.tools and "tool_use" in self._sources:
            return "tool_use"
        if "default" in self._sources:
            return "default"
        if self._sources:
            names = printable(", ".join(self._sources))
            raise UserError(f"The model has no default chat template. Choose with --chat-template: {names}.")
        raise UserError(
            "The data holds chats, but the model has no chat template. Name a jinja file or another "
            f"checkpoint's folder with --chat-template, or one of: {', '.join(NAMED_TEMPLATES)}."
        )

    def closing_token(self) -> str | None:
        """The token that ends an assistant's turn in the default template, if any one token does."""
        return self._formats("default", "{}").finder.closing_token if "default" in self._sources else None

    def trains_every_token(self, chat: Chat) -> bool:
        train_on = self._options.train_on
        return train_on == "all" or (train_on == "completion" and chat.prompt_turns is None)

    def render(self, chat: Chat, train_on: str | None = None) -> RenderedChat:
        """Renders the chat. `train_on` takes the place of the option."""
        train_on, has_weights = train_on or self._options.train_on, any(WEIGHT in it for it in chat.messages)
        everything = train_on != "assistant" and self.trains_every_token(chat)
        has_images = any(IMAGES in message for message in chat.messages)
        if has_images and not self._tokenizer.image_ids:
            raise without_tower()
        form = self._format_of(chat)
        warnings = [_ENDED_TWICE] if self._remove_closing_tokens(chat, form) else []
        marks = {index: chat.messages[index].get(TRAINED, True) for index in assistants(chat.messages)}
        trained = [index for index, mark in marks.items() if mark or (everything and mark is None)]
        trained = trained[-1:] if train_on == "last" else trained
        written = chat = replace(chat, messages=list(map(form.dialect.adapt, chat.messages)))
        escapes, is_escaped = self._escapes(form.markers.in_parts), False
        if escapes.first_in(users_text(written)):
            chat = form.markers.escape(written)
            is_escaped, form = chat != written, self._format_of(chat)
            if token := first_spelling(users_text(chat), self._tokenizer.special_spellings):
                warnings.append(f"with the special token {quoted(token)} in a message, read as that token")
        whole = form.dialect.render(chat.messages, chat.tools)
        documents = form.history.documents(chat.messages, chat.tools, whole, trained, everything, has_weights)
        warnings += self._warnings(chat, trained, form, whole, len(documents))
        if has_images:
            documents = [self._with_images(document, chat.messages) for document in documents]
        if not is_escaped:
            return RenderedChat(documents, self._tokenizer, warnings)
        traded = [it._replace(text=escapes.traded(it.text)) for it in documents]
        return RenderedChat(traded, escapes.tokenizer, [*warnings, _KEPT_AS_TEXT])

    def _with_images(self, document: Document, messages: list[Message]) -> Document:
        """Adds the images of the whole chat, or those before the last answer of a turn's own document."""
        written = document.text.count(self._tokenizer.image_spellings[1])
        for shown in messages, messages[: max(document.turns, default=len(messages))]:
            if len(images := tuple(it for message in shown for it in message.get(IMAGES, ()))) == written:
                return document._replace(images=images)
        raise BadRecord(
            "the chat template does not write each of its images once",
            "Use the model's own template, and remove any image token from the messages' text.",
        )

    def _warnings(
        self, chat: Chat, trained: list[int], form: _Format, whole: Rendering, documents: int
    ) -> list[str]:
        messages, tools, warnings = chat.messages, chat.tools, []
        if tools and documents and not form.dialect.writes_tools:
            warnings += unshown_tools(messages, tools, any("tool_calls" in messages[it] for it in trained))
        warnings += unread_fields(messages, trained, whole, form.dialect)
        if documents > 1:
            warnings.append(_TURN_BY_TURN)
        if form.ending:
            warnings.append(f"whose template ends no turn with a token, so {quoted(form.ending)} is added")
        return warnings

    def _remove_closing_tokens(self, chat: Chat, form: _Format) -> bool:
        """Strips the template's own end token from answers that end with it. Returns whether any did."""
        closing = form.finder.closing_token or form.ending
        if self._options.split_special_tokens or not closing:
            return False
        answers = (message for message in chat.messages if message["role"] == "assistant")
        closed = [answer for answer in answers if answer["content"].rstrip().endswith(closing)]
        for answer in closed:
            answer["content"] = answer["content"].rstrip().removesuffix(closing)
        return bool(closed)
