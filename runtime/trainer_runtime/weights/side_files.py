"""The files of a model folder that are not weights, and pass to an export byte for byte."""

from __future__ import annotations

import re
from pathlib import Path
from urllib.parse import quote

# Weights in any format would be stale beside the trained ones, and so would another trainer's state.
# Data sets and hidden files may be private, and an export is often published.
_LEFT_BEHIND = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|gguf|onnx|onnx_data|ot|tflite|npz)(\.index\.json)?"
    r"|.*\.(jsonl|parquet|arrow|gz|zst|zip|tar)"
    r"|trainer_state\.json"
    r"|\.(?!gitattributes$).*"
)
_TEMPLATE_FOLDER = "additional_chat_templates"
# Side files are held in memory. The largest tokenizers are some 35 MB; a larger file is a user's own.
_MAX_BYTES = 128 << 20


def read_side_files(folder: Path) -> dict[str, bytes]:
    """Everything but the shard index, which belongs to whoever knows the weights."""
    paths = sorted([*folder.iterdir(), *folder.glob(f"{_TEMPLATE_FOLDER}/*")])
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in paths
        if path.is_file() and not _LEFT_BEHIND.fullmatch(path.name) and path.stat().st_size <= _MAX_BYTES
    }


def with_chat_templates(side_files: dict[str, bytes], templates: dict[str, str]) -> dict[str, bytes]:
    """transformers prefers these files to a template in tokenizer_config.json, which can stay as it is."""
    files = {name: it for name, it in side_files.items() if not name.startswith(f"{_TEMPLATE_FOLDER}/")}
    for name, source in templates.items():
        named = f"{_TEMPLATE_FOLDER}/{quote(name, safe='')}.jinja"
        files["chat_template.jinja" if name == "default" else named] = source.encode()
    return files
