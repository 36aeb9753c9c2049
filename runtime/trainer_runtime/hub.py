"""Turns what a user calls a model, a folder or a Hugging Face hub id, into a folder on this machine."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from trainer_runtime.errors import UserError

# Everything but weights: the config, the shard index, and the tokenizer, template and processor files.
SIDE_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*", "*.md")
WEIGHT_FILES = ("model*.safetensors",)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def model_folder(name_or_path: str | Path, patterns: Sequence[str] | None = None) -> Path:
    """The folder itself, or a hub repository's snapshot that holds at least the files matching `patterns`.

    By default those are the side files and the safetensors weights.
    """
    name = str(name_or_path)
    path = Path(os.path.expanduser(name))
    if is_local(name):
        return path.absolute()
    if os.path.isfile(path):
        raise UserError(f"{name} is a file. Name the model's folder, the one that holds config.json.")
    if not _HUB_ID.fullmatch(name):
        raise UserError(
            f"There is no folder {name!r}. Name a model folder, or a hub id such as Qwen/Qwen3-8B."
        )
    return _download(name, list(SIDE_FILES + WEIGHT_FILES if patterns is None else patterns))


def is_local(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))


def _download(repository: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow to import, and local folders never need it

    missing = f"There is no folder {repository!r} here"
    try:
        return Path(snapshot_download(repository, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        raise UserError(
            f"{repository} is gated. Accept its terms on the Hugging Face hub, "
            "then log in with `hf auth login` or set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"{missing}, and the Hugging Face hub has no such model. "
            "Check the spelling; for a private model, log in with `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # the HTTP library, and so the kinds raised, differ between hub releases
        cause = (str(error.__cause__ or error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"{missing}, and it could not be fetched from the Hugging Face hub ({cause}). "
            "Check the spelling and the network, or download the model elsewhere and name its folder."
        ) from error
