"""Small random checkpoints with a vision tower, and transformers' multimodal class as their oracle."""

from dataclasses import replace

import numpy as np

from tests.support.corpora import backend
from tests.support.models import CONFIGS, MIXTURES, randomise
from tests.support.photos import (
    PROCESSOR,
    VISION_TOKENS,
    add_processor,
    encoded,
    photo,
    write_image_tokenizer,
)
from tests.support.updates import random_row
from trainer_runtime.data import RowImage
from trainer_runtime.data.images.decoding import check_image
from trainer_runtime.data.images.placing import FIRST_IMAGE
from trainer_runtime.data.images.processor import load_processor
from trainer_runtime.program import NO_TARGET

# Heads of 12, and a table of 5 x 5 positions, which some images stretch and others shrink.
TOWER = {
    "depth": 2,
    "hidden_size": 24,
    "intermediate_size": 34,
    "num_heads": 2,
    "patch_size": PROCESSOR["patch_size"],
    "num_position_embeddings": 25,
}
# Of six pairs, the last would be a column's if its section did not end before it.
MROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 2, 1]}
# The true heads, in the smallest tower that every kernel takes.
KERNEL_TOWER = {"depth": 1, "hidden_size": 144, "intermediate_size": 72}
LEVELS = np.tile(np.linspace(-1, 1, 256, dtype=np.float32), (3, 1))


def seeing_model(folder, architecture="qwen3_5", tower=None, dtype="float32", **changes):
    """Saves a random multimodal model with its tokenizer and processor, and returns it."""
    import torch
    import transformers

    tokenizer = backend(write_image_tokenizer(folder))
    text = (CONFIGS | MIXTURES)[architecture] | {"vocab_size": tokenizer.get_vocab_size()}
    text |= {"rope_parameters": dict(MROPE)} | changes
    config = transformers.AutoConfig.for_model(
        architecture,
        text_config=text,
        vision_config=TOWER | {"out_hidden_size": text["hidden_size"]} | (tower or {}),
        tie_word_embeddings=text.get("tie_word_embeddings", False),
        **{name: tokenizer.token_to_id(token) for name, token in VISION_TOKENS.items()},
    )
    torch.manual_seed(0)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32))
    model.model.visual.patch_embed.proj.weight.data *= 0.3
    model.model.visual.requires_grad_(False)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    add_processor(folder, patch_size=config.vision_config.patch_size)
    return model


def model_inputs(folder, messages, pictures):
    """What transformers' tokenizer and processor make of a chat that has `<image>` for each picture."""
    import torch
    from transformers import PreTrainedTokenizerFast, Qwen2VLImageProcessorPil

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    text, inputs = tokenizer.apply_chat_template(messages, tokenize=False), {}
    start, placeholder, end = VISION_TOKENS.values()
    if pictures:
        inputs = dict(Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt"))
        for grid in inputs["image_grid_thw"]:
            text = text.replace("<image>", start + placeholder * (int(grid.prod()) // 4) + end, 1)
    ids = torch.tensor([tokenizer.encode(text)])
    is_image = ids == tokenizer.convert_tokens_to_ids(placeholder)
    return inputs | {"input_ids": ids, "mm_token_type_ids": is_image.int()}


def noise_image(start, rows, columns, side=8):
    """An image of a row, of which each token has `side` pixels a side."""
    shape = rows * side, columns * side, 3
    pixels = np.random.default_rng([start, rows, columns]).integers(256, size=shape, dtype=np.uint8)
    return RowImage(start, rows, columns, pixels.copy, LEVELS)


def row_with_images(seq_len, grids, vocab_size, side=8):
    """One document of random tokens, with images of these rows and columns between them."""
    images, start = [], 1
    for rows, columns in grids:
        images.append(noise_image(start, rows, columns, side))
        start += rows * columns + 2
    rng = np.random.default_rng(0)
    row = random_row(rng, seq_len, [seq_len], vocab_size)
    return replace(row, images=tuple(images), positions=rng.integers(99, size=(3, seq_len), dtype=np.int32))


def with_drawn_images(ids, labels, most):
    """A document as a corpus holds it, with an image of six tokens for each id that is a multiple of 5."""
    is_image = (ids % 5 == 0) & (np.arange(len(ids)) > 0)
    lengths = np.where(is_image, 6, 1)
    lengths[lengths.cumsum() > most] = 0
    marked = np.where(is_image, FIRST_IMAGE + ids, ids), np.where(is_image, NO_TARGET, labels)
    return tuple(np.repeat(it, lengths) for it in marked)


def images_for(folder):
    """`Corpus.images` for such documents, of which some are wide and the others tall."""

    def image(number):
        picture = photo(*(24, 16)[:: (-1) ** number], seed=number)
        return check_image(encoded(picture), load_processor(folder, None))[0]

    return image
