"""The files of a model folder that are not weights, and pass to an export byte for byte."""

from __future__ import annotations

import re
from pathlib import Path
from urllib.parse import quote

from trainer_runtime.system.terminal_text import listed, printable

_TEMPLATE_FOLDER = "additional_chat_templates"
# Exports are often published, and people keep data and notes beside a model. So only known files travel.
_SIDE_FILE = re.compile(
    r"(config|generation_config|configuration|params)\.json"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model(\.v\d\w*)?|[\w.-]+\.tiktoken"
    rf"|chat_template\.(jinja|json)|{_TEMPLATE_FOLDER}/[^/]+\.jinja"
    r"|((video_|audio_)?preprocessor|processor)_config\.json"
    r"|(configuration|modeling|tokenization|(image_|video_)?processing)_\w+\.py"
    r"|(?i:readme|licen[cs]e([-_]\w+)?|notice|use_policy)(\.md|\.txt)?|\.gitattributes"
)
_WEIGHTS = re.compile(r".*\.safetensors(\.index\.json)?")
# Side files are held in memory. The largest tokenizers are some 35 MB.
_MAX_BYTES = 128 << 20
_NAMES_SHOWN = 10


def is_side_file(name: str) -> bool:
    return bool(_SIDE_FILE.fullmatch(name))


def read_side_files(folder: Path) -> dict[str, bytes]:
    """The contents of the side files by relative path. The shard index goes with the weights instead."""
    return {name: path.read_bytes() for name, path in _files(folder).items() if _travels(name, path)}


def describe_left_behind(folder: Path) -> str | None:
    """Names the files of a model's folder that an export does not get, if there are any."""
    left = [
        name
        for name, path in _files(folder).items()
        if not (_travels(name, path) or _WEIGHTS.fullmatch(name))
    ]
    if not left:
        return None
    return printable(
        f"An export takes only known side files, and leaves out {listed(left, _NAMES_SHOWN)}. "
        f"Copy from {folder} any that the trained model needs."
    )


def with_chat_templates(side_files: dict[str, bytes], templates: dict[str, str]) -> dict[str, bytes]:
    """The side files with these templates as jinja files, which override any in tokenizer_config.json."""
    files = {name: it for name, it in side_files.items() if not name.startswith(f"{_TEMPLATE_FOLDER}/")}
    for name, source in templates.items():
        named = f"{_TEMPLATE_FOLDER}/{quote(name, safe='')}.jinja"
        files["chat_template.jinja" if name == "default" else named] = source.encode()
    return files


def _files(folder: Path) -> dict[str, Path]:
    paths = sorted([*folder.iterdir(), *folder.glob(f"{_TEMPLATE_FOLDER}/*")])
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}


def _travels(name: str, path: Path) -> bool:
    return is_side_file(name) and path.stat().st_size <= _MAX_BYTES
