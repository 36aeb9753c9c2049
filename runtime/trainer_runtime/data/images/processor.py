"""The size to which a checkpoint resizes an image, and the values that its tower expects."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from trainer_runtime.data.problems import BadRecord
from trainer_runtime.data.tokenizer import PROCESSOR_FILES, read_settings
from trainer_runtime.errors import UserError
from trainer_runtime.system.terminal_text import printable

_MOST_OBLONG = 200
# What transformers assumes of a setting that the checkpoint leaves out.
_DEFAULTS: dict[str, Any] = {
    "patch_size": 14,
    "merge_size": 2,
    "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
    "resample": 3,  # Pillow's number for bicubic
    "do_resize": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


@dataclass(frozen=True)
class ImageProcessor:
    token_id: int  # of the placeholder
    side: int  # of the square of pixels that one token stands for
    min_pixels: int
    max_pixels: int
    resample: int
    scale: float
    mean: tuple[float, ...]  # of each channel
    std: tuple[float, ...]

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns of tokens that an image takes."""
        if max(width, height) > _MOST_OBLONG * min(width, height):
            raise BadRecord(
                f"an image is more than {_MOST_OBLONG} times as long as it is wide",
                f"It is {width:,} x {height:,}. Crop it.",
            )
        rows, columns = round(height / self.side), round(width / self.side)
        pixels = rows * columns * self.side**2
        if pixels > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(math.floor(it / shrink / self.side), 1) for it in (height, width))
        elif pixels < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(it * grow / self.side) for it in (height, width))
        return rows, columns


@lru_cache
def levels_of(processor: ImageProcessor) -> np.ndarray:
    """Each channel's normalised value of each byte, as f32 [3, 256], rounded as transformers rounds it."""
    mean, std = (np.array(it, np.float32)[:, None] for it in (processor.mean, processor.std))
    levels: np.ndarray = ((np.arange(256) * processor.scale).astype(np.float32) - mean) / std
    return levels


def check_fits_tower(tokens: int, processor: ImageProcessor, most: int) -> None:
    if tokens > most:
        raise UserError(
            f"An image takes {tokens:,} tokens, and the vision tower has room for {most:,}. "
            f"Give --max-pixels {most * processor.side**2} or fewer."
        )


def load_processor(folder: Path, max_pixels: int | None) -> ImageProcessor:
    """Reads the processor of a checkpoint that has a tower. `max_pixels` takes the place of its own."""
    nested, flat = (read_settings(folder, name) for name in PROCESSOR_FILES)
    if not (given := nested.get("image_processor") or flat):
        raise UserError(
            printable(
                f"{folder} has no preprocessor_config.json, which says how images are resized. Copy the "
                "original model's into the model's folder."
            )
        )
    try:
        return _processor(given, read_settings(folder, "config.json"), max_pixels)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            printable(
                f"The image processor's settings in {folder} cannot be used ({error!r}). Copy the original "
                "model's preprocessor_config.json into the model's folder."
            )
        ) from error


def _processor(given: dict[str, Any], config: dict[str, Any], max_pixels: int | None) -> ImageProcessor:
    settings = _DEFAULTS | {name: it for name, it in given.items() if it is not None}
    for ours, towers in ("patch_size", "patch_size"), ("merge_size", "spatial_merge_size"):
        if settings[ours] != config["vision_config"].get(towers, settings[ours]):
            raise ValueError(f"{ours} is not the vision tower's")
    if not settings["do_resize"]:
        raise ValueError("do_resize is off")
    least = int(settings.get("min_pixels") or settings["size"]["shortest_edge"])
    most = max_pixels or int(settings.get("max_pixels") or settings["size"]["longest_edge"])
    normalised = (settings["image_mean"], settings["image_std"]) if settings["do_normalize"] else (0, 1)
    mean, std = (tuple(map(float, np.broadcast_to(it, 3))) for it in normalised)
    return ImageProcessor(
        token_id=config["image_token_id"],
        side=int(settings["patch_size"] * settings["merge_size"]),
        min_pixels=min(least, most),
        max_pixels=most,
        resample=int(settings["resample"]),
        scale=float(settings["rescale_factor"]) if settings["do_rescale"] else 1.0,
        mean=mean,
        std=std,
    )
