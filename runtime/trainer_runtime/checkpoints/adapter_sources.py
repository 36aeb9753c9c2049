"""What `--adapter` names: a PEFT folder or a LoRA run's checkpoint, with the tokenizer that it brings."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from trainer_runtime.checkpoints.manifest import CARRIED_PREFIX
from trainer_runtime.checkpoints.reader import Checkpoint, verify
from trainer_runtime.checkpoints.weight_sources import is_checkpoint, side_folder
from trainer_runtime.data import find_templates
from trainer_runtime.data.tokenizer import read_settings
from trainer_runtime.data.vocabulary import Files, edited_copy, find_new_tokens, read_tokenizer_files
from trainer_runtime.errors import UserError
from trainer_runtime.weights.adapters import shared_with_an_adapter
from trainer_runtime.weights.layout import Weights
from trainer_runtime.weights.peft_format import ADAPTER_CONFIG_FILE, program_name
from trainer_runtime.weights.pretrained import PretrainedWeights
from trainer_runtime.weights.side_files import read_side_files, with_chat_templates
from trainer_runtime.weights.stored_adapter import StoredAdapter
from trainer_runtime.weights.tensor_files import TensorFile

_TOKENIZER_SETTINGS = "tokenizer_config.json"


def is_adapter(folder: Path) -> bool:
    return (side_folder(folder) / ADAPTER_CONFIG_FILE).is_file()


def open_adapter(folder: Path, verified: bool = True) -> StoredAdapter:
    """Opens an adapter. Unless a checkpoint is to be `verified`, this reads only headers and side files."""
    if not is_adapter(folder):
        raise UserError(
            f"{folder} is no LoRA adapter: it holds no {ADAPTER_CONFIG_FILE}. Name a folder that PEFT saved, "
            "or the final/ or a checkpoint-N of a run that was built with --lora-r."
        )
    if not is_checkpoint(folder):
        return StoredAdapter.from_peft_folder(folder)
    if verified:
        verify(folder)
    checkpoint, config = Checkpoint(folder), read_settings(side_folder(folder), ADAPTER_CONFIG_FILE)
    files = map(TensorFile, _carried_files(folder))
    carried = {program_name(name, config) or name: (file, name) for file in files for name in file.tensors}
    adapter = StoredAdapter(
        folder, config, checkpoint.layout, checkpoint.side_files, checkpoint.read, carried
    )
    adapter.checksum = checkpoint.manifest.recipe.get("model_checksum", "")
    return adapter


def open_if_carrying(folder: Path | None) -> StoredAdapter | None:
    """Opens a LoRA run's checkpoint for the tensors that it only carries, if it is one that has any."""
    if not (folder and is_checkpoint(folder) and (files := _carried_files(folder))):
        return None
    verify(folder, names=[file.name for file in files])
    return open_adapter(folder, verified=False)


def _carried_files(checkpoint: Path) -> list[Path]:
    return sorted(checkpoint.glob(f"{CARRIED_PREFIX}*"))


def describe_other_base(adapter: StoredAdapter, base: Weights, read_all: bool = False) -> str | None:
    """Says so if an adapter was trained on other weights. A checkpoint, which never travels, is refused.

    It compares the start of each tensor, or with `read_all` every byte.
    """
    is_same = adapter.fingerprint in ("", base.fingerprint)
    if is_same and read_all and adapter.checksum and isinstance(base, PretrainedWeights):
        is_same = adapter.checksum == f"{base.checksum():x}"
    if is_same:
        return None
    difference = f"{adapter.folder} was trained on {adapter.base_name}, and this base has other weights."
    if is_checkpoint(adapter.folder):
        raise UserError(f"{difference} Give its own base as --model, or first export it as a PEFT folder.")
    return difference


def with_adapter_tokenizer(
    side_files: Files, adapter: Path, read: Callable[[Path], Files] = read_side_files
) -> Files:
    """A base's side files, with whatever tokenizer, special tokens and chat templates the adapter has."""
    folder, files = side_folder(adapter), dict(side_files)
    theirs = shared_with_an_adapter(read(folder))
    if _TOKENIZER_SETTINGS in theirs:
        files.pop("special_tokens_map.json", None)  # it would override the adapter's settings
    if templates := find_templates(folder, None):
        return with_chat_templates(files | theirs, templates)
    settings = read_settings(folder, _TOKENIZER_SETTINGS)
    if settings and (template := json.loads(files.get(_TOKENIZER_SETTINGS, b"{}")).get("chat_template")):
        theirs[_TOKENIZER_SETTINGS] = json.dumps(settings | {"chat_template": template}, indent=2).encode()
    return files | theirs


def adapter_tokenizer_folder(base: Path, adapter: str | Path | None) -> Path:
    """A folder with the tokenizer that reads data for a base and its adapter: `base`, or a cached copy."""
    if adapter is None:
        return base
    folder = Path(adapter).expanduser()
    return edited_copy(base, lambda files: with_adapter_tokenizer(files, folder, read_tokenizer_files))


def check_takes_tokens(base: Path, adapter: str | Path | None, texts: Sequence[str]) -> None:
    """Checks that an adapter has room for `--add-tokens`, at the ids for which the build has rows."""
    if not (adapter and texts):
        return
    built = find_new_tokens(base, texts).ids
    rows = open_adapter(Path(adapter).expanduser(), verified=False).vocab_size
    for text, number in find_new_tokens(adapter_tokenizer_folder(base, adapter), texts).ids.items():
        if built.get(text) != number or (rows and number >= rows):
            raise UserError(
                f"{adapter} has a vocabulary of its own, which cannot take {text!r} from --add-tokens. "
                "Merge it with `export --merge`, and give the result as the model, without --adapter."
            )
