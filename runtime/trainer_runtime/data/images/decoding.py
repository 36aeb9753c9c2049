"""Checks and decodes images with Pillow, to the very pixels that transformers' processor gives."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer_runtime.data.images.processor import ImageProcessor
from trainer_runtime.data.problems import BadRecord
from trainer_runtime.errors import UserError
from trainer_runtime.system.hub_errors import LFS_POINTER
from trainer_runtime.system.terminal_text import counted, format_size, printable

if TYPE_CHECKING:
    import PIL.Image
    import PIL.ImageFile

MAX_IMAGE_PIXELS = 2**26
MAX_IMAGE_BYTES = 256_000_000
THREADS = min(os.cpu_count() or 1, 8)
# Pillow knows many more, among them one for which it would run Ghostscript on a stranger's file.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_ORIENTATION = 0x0112  # the EXIF tag
_TURNS: dict[object, str] = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}

Source = Path | bytes | memoryview  # a file, or its contents


@dataclass(frozen=True)
class Image:
    """An image that has been decoded once, and so is known to be whole. It holds no pixels."""

    source: Source = field(repr=False)
    digest: bytes = field(repr=False)  # of its file's contents
    width: int  # once it is upright
    height: int
    rows: int  # of tokens
    columns: int
    processor: ImageProcessor = field(repr=False)

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    def as_text(self) -> str:
        """The image as a record gives it: by its path, or as a data URI."""
        if isinstance(self.source, Path):
            return str(self.source)
        media_type = _opened(bytes(self.source)).get_format_mimetype()
        return f"data:{media_type};base64,{base64.b64encode(self.source).decode()}"

    def describe(self) -> str:
        side = self.processor.side
        return (
            f"{_name(self.source)}: {self.width:,} x {self.height:,} pixels, read as "
            f"{self.columns * side:,} x {self.rows * side:,} in {counted(self.tokens, 'token')}"
        )

    def contents(self) -> bytes:
        """Reads its file, which must be as it was when it was checked."""
        try:
            contents = _contents(self.source)
        except BadRecord as problem:
            raise UserError(f"Since the data was checked, {problem.cause}. {problem.advice}") from problem
        if hashlib.sha256(contents).digest() != self.digest:
            raise UserError(f"{_name(self.source)} has changed since the data was checked. Put it back.")
        return contents

    def pixels(self) -> np.ndarray:
        """Decodes and resizes it, to uint8 [height, width, 3]."""
        size = self.columns * self.processor.side, self.rows * self.processor.side
        picture = _as_shown(_opened(self.contents()))
        return np.asarray(picture if picture.size == size else picture.resize(size, self.processor.resample))


def check_image(source: Source, processor: ImageProcessor) -> tuple[Image, list[str]]:
    """Decodes an image to its end. Gives it, and warnings about what the model will not see of it."""
    from PIL.Image import DecompressionBombError, UnidentifiedImageError

    contents, name = _contents(source), _name(source)
    try:
        picture = _opened(contents)
        remarks = _remarks(picture)
        width, height = _as_shown(picture).size
    except DecompressionBombError:
        raise BadRecord(
            f"an image has more than the limit of {MAX_IMAGE_PIXELS:,} pixels", f"Scale {name} down."
        ) from None
    except UnidentifiedImageError:
        is_pointer = contents.startswith(LFS_POINTER)
        raise BadRecord(
            "an image is in no known format",
            f"{name} is a Git LFS pointer. Run `git lfs pull`."
            if is_pointer
            else f"Save {name} as one of {', '.join(_FORMATS)}. Video is not trained on.",
        ) from None
    except MemoryError:  # which says nothing about the file
        raise
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise BadRecord(
            "an image is damaged", f"Copy or download {name} again ({printable(str(error)[:200])})."
        ) from error
    grid = processor.grid(width, height)
    return Image(source, hashlib.sha256(contents).digest(), width, height, *grid, processor), remarks


def encode_picture(picture: Any) -> bytes | None:
    """A lossless file of a Pillow image, or None for any other value."""
    import PIL.Image

    if not isinstance(picture, PIL.Image.Image):
        return None
    file = io.BytesIO()
    try:
        _as_shown(picture).save(file, "PPM")
    except (OSError, ValueError, AssertionError) as error:  # Pillow asserts that a file is still open
        cause = printable(str(error)[:200]) or "its file was closed before its `load()`"
        raise BadRecord("an image is damaged", f"Pillow cannot read it: {cause}.") from error
    return file.getvalue()


def _name(source: Source) -> str:
    return printable(str(source)) if isinstance(source, Path) else "the embedded image"


def _contents(source: Source) -> bytes:
    try:
        size = source.stat().st_size if isinstance(source, Path) else len(source)
        if size > MAX_IMAGE_BYTES:
            raise BadRecord(
                f"an image's file is larger than the limit of {format_size(MAX_IMAGE_BYTES)}",
                f"Scale {_name(source)} down.",
            )
        if not isinstance(source, Path):
            return bytes(source)
        with source.open("rb") as file:
            return file.read(size)
    except PermissionError as error:
        raise BadRecord("an image may not be read", f"Change the permissions of {_name(source)}.") from error
    except OSError as error:  # it may pass, so the cache must not remember the record as a bad one
        raise UserError(f"Cannot read {_name(source)}: {error.strerror}.") from error


def _opened(contents: bytes) -> PIL.ImageFile.ImageFile:
    """Reads only the header, by which a decompression bomb is refused."""
    import PIL.Image  # data without images never waits for it

    picture = PIL.Image.open(io.BytesIO(contents), formats=_FORMATS)
    if picture.width * picture.height > MAX_IMAGE_PIXELS:
        raise PIL.Image.DecompressionBombError
    return picture


def _as_shown(picture: PIL.Image.Image) -> PIL.Image.Image:
    """The picture upright and in RGB, with any transparency over white."""
    import PIL.Image

    picture.load()  # which turns a TIFF
    # `exif_transpose` also rewrites the metadata, and fails on that of some cameras.
    if turn := _TURNS.get(picture.getexif().get(_ORIENTATION)):
        picture = picture.transpose(PIL.Image.Transpose[turn])
    if "A" in picture.getbands() or picture.info.get("transparency") is not None:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _remarks(picture: PIL.Image.Image) -> list[str]:
    remarks = []
    if getattr(picture, "is_animated", False) and picture.format != "MPO":  # a phone's JPEG with a depth map
        remarks.append("with an image of several frames or pages, of which the model sees the first")
    if picture.mode.startswith(("I", "F")) and np.asarray(picture).max() > 255:
        remarks.append(
            "with a grey image of more than 8 bits, in which every value above 255 is white, as it is when "
            "the model is served; scale such images to 8 bits"
        )
    return remarks


# Pillow warns of images that are refused here anyway, and of damage in metadata that it then does without.
warnings.filterwarnings("ignore", r"Image size \(|Corrupt EXIF|Truncated File Read", module=r"PIL\.")
