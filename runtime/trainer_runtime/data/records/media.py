"""Reads what a record gives as an image: a path or a file's contents. Other media are refused."""

import base64
import os
import re
from typing import Any
from urllib.parse import unquote

from trainer_runtime.data.formats.binary import Binary
from trainer_runtime.data.formats.json_records import parse_embedded
from trainer_runtime.data.images.decoding import Image, encode_picture
from trainer_runtime.data.problems import BadRecord, wrong_type
from trainer_runtime.data.records.fields import fields_of, take
from trainer_runtime.system.terminal_text import counted, quoted

ImageSource = str | bytes  # a path, or a file's contents

IMAGE_FIELDS = ("images", "image", "image_url")
_OTHER_FIELDS = ("video", "videos", "video_url", "audio", "audios")
_DATA_URI = re.compile(r"data:([^,]*);base64,", re.IGNORECASE)
_BASE64_FILE = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s-]{24,}")  # JPEG, PNG, GIF and WebP
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF.{4}WEBP", re.DOTALL)
_FILE_URI = re.compile(r"file://(localhost)?(?=/)", re.IGNORECASE)
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def refuse_other_media(fields: dict[str, Any]) -> None:
    for name in _OTHER_FIELDS:
        if fields.get(name):
            raise untrained_medium(name)


def untrained_medium(name: str) -> BadRecord:
    return BadRecord(
        f"it holds {quoted(name)} content", "Only text and images are trained on, and nothing is fetched."
    )


def without_tower() -> BadRecord:
    return BadRecord(
        "it has an image, and the model has no vision tower, or no tokenizer for one",
        "Name the folder or hub id of a model that has both, such as Qwen/Qwen3.5-4B.",
    )


def count_mismatch(places: int, images: int) -> BadRecord:
    as_text = " If '<image>' is meant as text, leave out the empty 'images'." * (not images)
    return BadRecord(
        "its images and their placeholders differ in number",
        f"It has {counted(images, 'image')} and {counted(places, 'placeholder')}.{as_text}",
    )


def take_images(fields: dict[str, Any]) -> list[ImageSource] | None:
    """Removes and reads the images of a record or a message. None if it has no list of them, even empty."""
    if fields.keys().isdisjoint(IMAGE_FIELDS):
        return None
    given = {name: fields.pop(name) for name in IMAGE_FIELDS if not _is_blank(fields.get(name))}
    if len(given) > 1 and isinstance(given.get("image_url"), str):  # only where the image came from
        del given["image_url"]
    lists = {name: list(map(read_image, _as_list(value, name))) for name, value in given.items()}
    images: list[ImageSource] | None = take(lists, *IMAGE_FIELDS)
    return images


def take_image_of_part(part: dict[str, Any]) -> ImageSource | None:
    """Removes and reads the image of a content part. None if the part only marks a place."""
    names = ("image", "image_url", "source", "inline_data", "inlinedata", "url", "path", "base64", "value")
    given = {name: part.pop(name) for name in (*names, "file_id") if name in part}
    part.pop("detail", None)
    if value := take(given, *names[:5]):
        return read_image(value)
    return read_image(given) if any(given.values()) else None


def is_embedded_image(text: str) -> bool:
    """Whether a string of a record is the contents of an image, in one of the usual formats."""
    if isinstance(text, Binary):
        return bool(_SIGNATURE.match(text.contents))
    return text.startswith(("data:image/", "/9j/4", "iVBORw0KGgo"))  # or a JPEG or a PNG in base64


def read_image(value: Any) -> ImageSource:
    if isinstance(value, Binary):
        return value.contents
    if isinstance(value, Image):
        return read_image(value.source)
    if isinstance(value, str):
        return _from_text(value)
    if isinstance(value, bytes | os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return _from_object(fields_of(value, "an image"))
    if contents := encode_picture(value):
        return contents
    raise wrong_type("an image", value, "a path, a data URI or a file's bytes")


def _is_blank(value: Any) -> bool:
    return isinstance(value, str | bytes | dict | int | float | None) and not value


def _as_list(value: Any, name: str) -> list[Any]:
    if isinstance(value, str) and re.match(r"""\s*(\[\s*["'{\]]|\{\s*["'])""", value):  # a table's cell
        value = parse_embedded(value, repr(name))
    return [it for it in value if it is not None] if isinstance(value, list | tuple) else [value]


def _from_object(fields: dict[str, Any]) -> ImageSource:
    """Reads the objects of `datasets`, OpenAI, Anthropic and Gemini. Contents win over a path beside them."""
    _check_type(str(fields.get("media_type") or fields.get("mime_type") or fields.get("mimetype") or ""))
    for name in ("bytes", "data", "base64", "path", "url", "value"):
        if value := fields.get(name):
            is_base64 = name in ("bytes", "data", "base64") and type(value) is str
            return _from_base64(value) if is_base64 and not _DATA_URI.match(value) else read_image(value)
    raise BadRecord(
        "an image has neither a path nor its contents", f"It is {quoted(fields)}, and nothing is fetched."
    )


def _from_text(text: str) -> ImageSource:
    stripped = text.strip()
    if header := _DATA_URI.match(stripped):
        _check_type(header[1])
        return _from_base64(stripped[header.end() :])
    if _BASE64_FILE.fullmatch(stripped):
        return _from_base64(stripped)
    if header := _FILE_URI.match(stripped):
        return unquote(stripped[header.end() :])
    if _URL.match(stripped):
        raise BadRecord(
            "an image is a URL, which is never fetched", f"Download {quoted(stripped)}, and give its path."
        )
    return text


def _check_type(media_type: str) -> None:
    if media_type.lower().startswith(("video/", "audio/", "text/", "application/pdf")):
        raise untrained_medium(media_type)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()).rstrip("=") + "==", altchars="-_")
    except ValueError:
        raise BadRecord("an image is not valid base64", "It may have been cut short.") from None
