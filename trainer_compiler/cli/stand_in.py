"""A model folder for a spec, so that a run can be forecast before there is a checkpoint."""

from __future__ import annotations

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from tokenizers import Tokenizer

from trainer_compiler.spec import load_model
from trainer_runtime.data import find_templates
from trainer_runtime.hosting import is_main_process
from trainer_runtime.system.terminal_text import printable
from trainer_runtime.training.logs.console import Console
from trainer_runtime.weights.byte_tokenizer import byte_tokenizer_files

_IMAGE_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}
_IMAGE_SIZE = {"shortest_edge": 256**2, "longest_edge": 4096**2}  # in pixels, as Qwen3.5's processor has it


def write_stand_in(source: str) -> str:
    """Writes the spec's config, a tokenizer of bytes and a ChatML template, and says what that means.

    A spec with a vision tower also gets an image processor. The folder lasts as long as the command.
    """
    Console(is_main_process()).say(
        f"{printable(source)} has no tokenizer, so this forecast counts a token for each byte of text, "
        "which is about four times too many. For exact counts, name its folder or hub id."
    )
    tokenizer = Tokenizer.from_buffer(byte_tokenizer_files()["tokenizer.json"])
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    model = load_model(source)
    template = find_templates(None, "qwen3_5" if model.delta_net else "chatml")["default"]
    settings = {"eos_token": "<|im_end|>", "chat_template": template}
    folder = Path(click.get_current_context().with_resource(TemporaryDirectory()), Path(source).name)
    folder.mkdir()
    config = model.to_config() | {"seq_len": model.seq_len}
    if model.vision:
        tokenizer.add_special_tokens([*_IMAGE_TOKENS.values()])
        config |= {name: tokenizer.token_to_id(token) for name, token in _IMAGE_TOKENS.items()}
        tower = config["vision_config"] = model.vision.get("vision_config")
        sizes = {"patch_size": tower.get("patch_size", 16), "merge_size": tower.get("spatial_merge_size", 2)}
        (folder / "preprocessor_config.json").write_text(json.dumps(sizes | {"size": _IMAGE_SIZE}))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
