"""Puts the images that a record lists beside its messages in their places."""

import re
from dataclasses import replace
from typing import Any

from trainer_runtime.data.escapes import strings_in
from trainer_runtime.data.problems import BadRecord
from trainer_runtime.data.records.kinds import Chat, Completion, Example, Pair, Tokenized
from trainer_runtime.data.records.media import ImageSource, count_mismatch, is_embedded_image
from trainer_runtime.data.records.messages import IMAGES, Message, with_placeholders_marked
from trainer_runtime.system.terminal_text import printable, quoted

_SUFFIX = r"\.(jpe?g|png|webp|gif|bmp|tiff?|avif)"
_FILE_NAME = re.compile(f"{_SUFFIX}$", re.IGNORECASE)
_INLINE_PATH = re.compile(f"<img>[^<>]*{_SUFFIX}</img>", re.IGNORECASE)  # as Qwen-VL and ms-swift write one
_ANY_PLACEHOLDER = re.compile(r"<image([ _]?\d+)?>")
_PATH_FIELD = re.compile(r"file_names?|(image|img)s?_?(path|file)?s?")  # the first is an image folder's
_NO_IMAGE = "with '<image>' in a prompt and no 'images', so it is kept as text"


def with_images(example: Example, images: list[ImageSource] | None, unused: dict[str, Any]) -> Example:
    """The example with the record's images. `unused` are the record's fields that were not read."""
    if images is None and isinstance(example, Completion):
        _refuse_unread_images([example.prompt], unused)
    if isinstance(example, Chat):
        return _chat_with(example, images, unused)
    if isinstance(example, Pair) and isinstance(example.chosen, Chat) and isinstance(example.rejected, Chat):
        chosen, rejected = (_chat_with(it, images, unused) for it in (example.chosen, example.rejected))
        answers = (message for it in (chosen, rejected) for message in it.messages[it.prompt_turns :])
        if unused.get("rejected_images") or any(IMAGES in message for message in answers):
            raise BadRecord("an answer of the pair has images of its own", "Only the prompt may have images.")
        notes = tuple(dict.fromkeys(example.notes + chosen.notes))
        return replace(example, chosen=chosen, rejected=rejected, notes=notes)
    if images and isinstance(example, Tokenized):
        return replace(example, images=tuple(images))
    if images:
        raise BadRecord(
            "it has an 'image' or 'images', and is not a chat",
            "Write it as 'messages', or as a 'prompt' and a 'completion'. To train on its text alone, name "
            "the fields to read with --data-fields.",
        )
    return example


def _chat_with(chat: Chat, images: list[ImageSource] | None, unused: dict[str, Any]) -> Chat:
    messages = chat.messages
    if not any(IMAGES in it for it in messages):  # beside typed parts, `<image>` is only text
        if images is None:
            return _without_images(chat, unused)
        messages = [it if it["role"] == "assistant" else with_placeholders_marked(it) for it in messages]
        first = next((at for at, it in enumerate(messages) if it["role"] == "user"), None)
        if first is not None and not any(IMAGES in it for it in messages):  # as in TRL and ms-swift
            if images and any("<image>" in it["content"] for it in messages):
                raise BadRecord(
                    "its only '<image>' is in an assistant's turn",
                    "Put one in a user's message for each image.",
                )
            messages[first] = with_placeholders_marked(messages[first], leading=len(images))
    given = [source for it in messages for source in it.get(IMAGES, ())]
    if images and given == images:  # the record repeats what its parts say
        return chat
    if given.count(None) != len(images := images or []):
        raise count_mismatch(given.count(None), len(images))
    left = iter(images)

    def filled(message: Message) -> Message:
        return message | {IMAGES: [next(left) if it is None else it for it in message[IMAGES]]}

    return replace(chat, messages=[filled(it) if IMAGES in it else it for it in messages])


def _without_images(chat: Chat, unused: dict[str, Any]) -> Chat:
    prompts = [it["content"] for it in chat.messages if it["role"] == "user"]
    _refuse_unread_images(prompts, unused)
    return replace(chat, notes=(*chat.notes, _NO_IMAGE)) if any("<image>" in it for it in prompts) else chat


def _refuse_unread_images(prompts: list[str], unused: dict[str, Any]) -> None:
    """Refuses a record that would teach the model to answer about an image that it is not shown."""
    if tag := next(filter(None, map(_INLINE_PATH.search, prompts)), None):
        raise BadRecord(
            "it names an image in <img> tags",
            f"Write <image> in place of {quoted(tag[0])}, and put the path in 'images'. "
            'If it is meant as text, add "images": [].',
        )
    has_placeholder = any(map(_ANY_PLACEHOLDER.search, prompts))
    for name, value in unused.items():
        is_path = has_placeholder or _PATH_FIELD.fullmatch(name)
        if any(is_embedded_image(it) or (is_path and _FILE_NAME.search(it)) for it in strings_in(value)):
            raise BadRecord(
                f"it has no 'images', but has an image in {quoted(name)}",
                f"To train on that, add ,field.images={printable(name)} to the name of the data. If not, "
                "name the fields to read with --data-fields.",
            )
