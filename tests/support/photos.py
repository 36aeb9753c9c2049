"""Small photographs, and the side files of a model that sees them."""

import base64
import io
import json

import numpy as np
import PIL.Image

from tests.support.corpora import backend, write_tokenizer

VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}
# A token is 8 x 8 pixels, and an image has from 2 to 48 of them.
PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "patch_size": 4,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "size": {"shortest_edge": 128, "longest_edge": 3072},
    "image_mean": [0.5, 0.4, 0.3],
    "image_std": [0.5, 0.25, 0.3],
}


def photo(width, height, seed=0, mode="RGB"):
    noise = np.random.default_rng([width, height, seed]).integers(0, 256, (height, width, 4), np.uint8)
    return PIL.Image.fromarray(noise).convert(mode)


def encoded(picture, format="PNG", **settings):
    file = io.BytesIO()
    picture.save(file, format, **settings)
    return file.getvalue()


def data_uri(contents, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(contents).decode()}"


def write_image_tokenizer(folder):
    """A small tokenizer with the tokens of images, whose template knows only text."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *VISION_TOKENS.values()]
    added = dict.fromkeys(special, True) | dict.fromkeys(["<think>", "</think>"], False)
    return add_processor(write_tokenizer(folder, added))


def add_processor(folder, **settings):
    """Adds a processor beside a tokenizer, and names its tokens of images in config.json."""
    path, tokenizer = folder / "config.json", backend(folder)
    config = {"vision_config": {"patch_size": 4}} | (json.loads(path.read_text()) if path.exists() else {})
    config |= {name: tokenizer.token_to_id(token) for name, token in VISION_TOKENS.items()}
    path.write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR | settings))
    return folder
