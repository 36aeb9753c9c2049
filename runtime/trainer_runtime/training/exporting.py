"""The `export` command. It works from stored files alone, with no package, Program or GPU."""

from __future__ import annotations

from pathlib import Path

from trainer_runtime.checkpoints.adapter_sources import (
    adapter_tokenizer_folder,
    describe_other_base,
    is_adapter,
    open_adapter,
    with_adapter_tokenizer,
)
from trainer_runtime.checkpoints.manifest import read_manifest
from trainer_runtime.checkpoints.reader import Checkpoint, verify
from trainer_runtime.checkpoints.weight_sources import is_checkpoint, refuse_an_adapter, side_folder
from trainer_runtime.data.tokenizer import load_tokenizer
from trainer_runtime.data.vocabulary import EndToken
from trainer_runtime.errors import UserError
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.output_folder import OutputFolder
from trainer_runtime.weights.cut_builds import describe_cut
from trainer_runtime.weights.export import check_destination, publish_model
from trainer_runtime.weights.hub import is_local, model_folder
from trainer_runtime.weights.layout import CONFIG_FILE, Weights
from trainer_runtime.weights.merging import MergedWeights
from trainer_runtime.weights.model_card import has_model_card, with_model_card
from trainer_runtime.weights.model_config import read_config
from trainer_runtime.weights.peft_format import BASE_CONFIG_FILE
from trainer_runtime.weights.pretrained import PretrainedWeights
from trainer_runtime.weights.side_files import describe_left_behind
from trainer_runtime.weights.stored_adapter import StoredAdapter


def export_folder(
    source: Path,
    destination: Path,
    *,
    merge: bool = False,
    base_name: str | None = None,
    text_only_names: bool = False,
) -> None:
    """Writes a checkpoint, a final/ or an adapter as a Hugging Face or PEFT folder.

    With `merge` it adds an adapter into its own base, or into the model `base_name`.
    """
    if merge and text_only_names:
        raise UserError("A merged model has its base's names. Drop --text-only-names, or --merge.")
    if base_name and not merge:
        raise UserError("--model names the base of a merge. Add --merge, or leave it out.")
    check_destination(destination)
    publish_model(_merged(source, base_name) if merge else _as_stored(source, text_only_names), destination)
    if is_checkpoint(source):
        _warn(describe_cut(read_manifest(source).recipe["cut_to_layers"]))
        _warn(None if is_adapter(source) else describe_left_behind(side_folder(source)))


def _as_stored(folder: Path, text_only_names: bool) -> Weights:
    weights: Weights
    if text_only_names or is_adapter(folder):
        weights = open_adapter(folder).renamed(text_only_names)
    elif is_checkpoint(folder) or OutputFolder(folder.resolve().parent).owns(folder):
        weights = _open_whole_model(folder)
    else:
        raise UserError(f"{folder} is no result of `train`. Name a checkpoint-N, a final/ or an adapter.")
    if weights.fingerprint and not has_model_card(weights.side_files):  # another tool's adapter keeps its own
        weights.side_files = with_model_card(weights.side_files, None)
    return weights


def _merged(folder: Path, base_name: str | None) -> Weights:
    adapter = open_adapter(folder)
    remedy = "Name it with --model."
    name, base_folder = (base_name, model_folder(base_name)) if base_name else find_base(adapter, remedy)
    base = _open_whole_model(base_folder)
    difference = describe_other_base(adapter, base, read_all=True)
    if difference and not base_name:
        raise UserError(f"{difference} Name the base to merge into with --model.")
    _warn(difference)

    files = with_adapter_tokenizer(base.side_files, folder)
    if BASE_CONFIG_FILE in adapter.side_files and not difference:
        files[CONFIG_FILE] = adapter.side_files[BASE_CONFIG_FILE]
    if "tokenizer.json" in files:  # generation goes by the configs, which may not know the adapter's eos
        tokenizer = load_tokenizer(adapter_tokenizer_folder(side_folder(base_folder), folder))
        for number in tokenizer.answer_end:
            files = EndToken(tokenizer.stops[number], number, ends_documents=False).applied_to(files)
    return MergedWeights(base, adapter, with_model_card(files, None if is_local(name) else name))


def find_base(adapter: StoredAdapter, remedy: str) -> tuple[str, Path]:
    """The name and the folder of an adapter's base. Its run knows where a relative name led.

    `remedy` says how the calling command is given a base that cannot be found.
    """
    name, run = adapter.base_name, OutputFolder(adapter.folder.resolve().parent).remembered()
    if not name:
        raise UserError(f"{adapter.folder} does not say which model it adapts. {remedy}")
    if run.get("model_name") == name and is_local(run.get("model_folder") or ""):
        name = run["model_folder"]
    missing = f"Cannot find the adapter's base, {name}."
    if adapter.fingerprint and not adapter.base_revision and not is_local(name):  # not a hub id
        raise UserError(f"{missing} There is no such folder here. {remedy}")
    try:
        return name, model_folder(name, commit=adapter.base_revision)
    except UserError as error:
        raise UserError(f"{missing} {error} {remedy}") from error


def _open_whole_model(folder: Path) -> Weights:
    refuse_an_adapter(folder)
    if not is_checkpoint(folder):
        read_config(folder / CONFIG_FILE)
        return PretrainedWeights(folder)
    verify(folder)
    return Checkpoint(folder)


def _warn(text: str | None) -> None:
    if text:
        Console(speaks=True).warn(text)
