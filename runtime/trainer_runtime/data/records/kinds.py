"""The kinds of example that a record can be."""

from dataclasses import dataclass, field
from typing import Any

from trainer_runtime.data.records.media import ImageSource
from trainer_runtime.data.records.messages import Message


@dataclass(frozen=True, kw_only=True)
class Example:
    notes: tuple[str, ...] = ()  # warnings about its record
    weight: float = 1.0  # multiplies the loss of all its targets


@dataclass(frozen=True)
class Text(Example):
    text: str


@dataclass(frozen=True)
class Completion(Example):
    """A prompt and its completion, which are joined as they are, without a template."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Segments(Example):
    """Axolotl's template-free form: texts, each with a weight, that are joined with nothing added."""

    pieces: list[tuple[str, float]]


@dataclass(frozen=True)
class Chat(Example):
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    prompt_turns: int | None = None  # the messages of its prompt, if the record set that apart


@dataclass(frozen=True)
class Tokenized(Example):
    fields: dict[str, Any]
    images: tuple[ImageSource, ...] = ()


@dataclass(frozen=True)
class Prompted(Example):
    """An instruction and its input, which go into the places of a fixed prompt, and their answer."""

    prompt: str
    instruction: str
    input: str
    answer: str


@dataclass(frozen=True)
class Pair(Example):
    """Two answers to one prompt, of which the first is preferred."""

    chosen: Chat | Completion
    rejected: Chat | Completion


@dataclass(frozen=True)
class Untrained(Example):
    """A record that is marked as not to be trained on."""

    cause: str
