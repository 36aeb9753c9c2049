"""Readies an export to be published: it gets a model card of its own, and names no private path."""

from __future__ import annotations

import re

from trainer_runtime.weights.layout import CONFIG_FILE
from trainer_runtime.weights.peft_format import ADAPTER_CONFIG_FILE

CARD_FILE = "README.md"
_ANY_README = re.compile(r"(?i:readme)(\.md|\.txt)?")
_FRONT_MATTER = re.compile(r"\A\ufeff?---\s*\n(.*?)\n---", re.DOTALL)
_LICENSE_LINE = re.compile(r"^license(?:_name|_link)?: *[\w'\"].*?(?=\r?$)", re.MULTILINE)
# Older releases of transformers note in a config where its files lay. Loading does not need that.
_NOTED_PATH = re.compile(rb'("(?:_?name_or_path|\w+_file)"\s*:\s*)"(?:/|[A-Za-z]:\\)(?:[^"\\]|\\.)*"')
_OUR_TAG = "tags: [trainer-compiler]"


def with_model_card(side_files: dict[str, bytes], hub_id: str | None) -> dict[str, bytes]:
    """Replaces a source's README with a card of the trained model, which keeps the source's licence.

    Cards are published, so only a base on the hub is named, and never a folder or the data. For the
    same reason, absolute paths that the source's configs have noted are blanked.
    """
    is_adapter = ADAPTER_CONFIG_FILE in side_files
    sees = b'"vision_config"' in side_files.get(CONFIG_FILE, b"")  # the text-only class drops the tower
    kind, library, loader = (
        ("LoRA adapter", "peft", "AutoPeftModelForCausalLM")
        if is_adapter
        else ("model", "transformers", "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM")
    )
    origin = f"It is a fine-tune of [{hub_id}](https://huggingface.co/{hub_id}). " if hub_id else ""
    lines = [
        "---",
        *([f'base_model: "{hub_id}"'] if hub_id else []),
        *_LICENSE_LINE.findall(_front_matter(side_files)),
        f"library_name: {library}",
        f"pipeline_tag: {'image-text-to-text' if sees else 'text-generation'}",
        _OUR_TAG,
        "---",
        "",
        f"# A trained {kind}",
        "",
        f"{origin}Its files were written by trainer-compiler. Load it like this:",
        "",
        "```python",
        f"from {library} import {loader}",
        "",
        f'model = {loader}.from_pretrained("THIS_FOLDER_OR_REPOSITORY")',
        "```",
        "",
    ]
    others = {
        name: _NOTED_PATH.sub(rb'\1""', contents) if name.endswith("config.json") else contents
        for name, contents in side_files.items()
        if not _ANY_README.fullmatch(name)
    }
    return others | {CARD_FILE: "\n".join(lines).encode()}


def has_model_card(side_files: dict[str, bytes]) -> bool:
    """Whether the README is one that `with_model_card` wrote."""
    return _OUR_TAG in _front_matter(side_files)


def _front_matter(side_files: dict[str, bytes]) -> str:
    found = _FRONT_MATTER.match(side_files.get(CARD_FILE, b"").decode(errors="replace"))
    return found[1] if found else ""
