"""Opens and loads what `--model` names: a Hugging Face folder or a training checkpoint."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from trainer_runtime.checkpoints.loading import load_checkpoint
from trainer_runtime.checkpoints.manifest import MANIFEST_FILE, SIDE_FOLDER
from trainer_runtime.checkpoints.reader import Checkpoint, verify_together
from trainer_runtime.data.vocabulary import find_new_tokens
from trainer_runtime.errors import UserError
from trainer_runtime.program import Model, Program
from trainer_runtime.rank import Rank
from trainer_runtime.weights.adapter_names import ROW_FOR_EACH_TOKEN
from trainer_runtime.weights.adapters import AdaptedWeights, AdapterChoices
from trainer_runtime.weights.fp8_checkpoints import SCALE_SUFFIX
from trainer_runtime.weights.frozen import PartlyFrozenWeights, fill_frozen
from trainer_runtime.weights.layout import CONFIG_FILE, Weights
from trainer_runtime.weights.new_rows import WithNewRows, before_growth
from trainer_runtime.weights.peft_format import ADAPTER_CONFIG_FILE
from trainer_runtime.weights.pretrained import PretrainedWeights
from trainer_runtime.weights.shards import fill_masters
from trainer_runtime.weights.tower import fill_tower


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).exists() and not (folder / CONFIG_FILE).exists()


def side_folder(folder: Path) -> Path:
    """Where the config and the tokenizer are."""
    return folder / SIDE_FOLDER if is_checkpoint(folder) else folder


def refuse_an_adapter(folder: Path) -> None:
    side_files = side_folder(folder)
    if (side_files / ADAPTER_CONFIG_FILE).exists() and not (side_files / CONFIG_FILE).exists():
        raise UserError(
            f"{folder} holds a LoRA adapter, and no whole model. Give its base as the model and this folder "
            "as --adapter, or make a whole model of the two with `export --merge`."
        )


def source_of(weights: Weights) -> Weights:
    """The model's own folder or checkpoint, whatever part of it a build trains."""
    if isinstance(weights, AdaptedWeights | PartlyFrozenWeights):
        weights = weights.base
    return weights.base if isinstance(weights, WithNewRows) else weights


def describe_widening(program: Program, weights: Weights) -> str | None:
    """Says so if the source is an FP8 checkpoint that the build does not keep as it is stored."""
    source = source_of(weights)
    is_kept = any(tensor.name.endswith(SCALE_SUFFIX) for tensor in program.model.tensors)
    if is_kept or not (isinstance(source, PretrainedWeights) and source.scales):
        return None
    said = "The model is an FP8 checkpoint, and this build widens its weights as it loads them."
    if program.model.adapters:
        return f"{said} A build from that checkpoint keeps them in fp8, in half the memory."
    return f"{said} A model that is trained from it is saved in bf16."


def read_into(weights: Weights, name: str, start: int, out: np.ndarray) -> None:
    """Fills a vector from a tensor: straight from the model's files, where nothing changes it on the way."""
    holder = weights.holder_of(name) if isinstance(weights, AdaptedWeights) else weights
    holder = holder.base if isinstance(holder, PartlyFrozenWeights) else holder
    holder = holder.base if isinstance(holder, WithNewRows) and name not in ROW_FOR_EACH_TOKEN else holder
    if isinstance(holder, PretrainedWeights):
        holder.read_into(name, start, out)
    else:
        out[...] = weights.read(name, start, start + out.size)


def open_weights(folder: Path, model: Model) -> Weights:
    """Opens a model and checks it against `model`, reading little more than headers."""
    refuse_an_adapter(folder)
    stored = before_growth(model, side_folder(folder))
    weights = _open_stored(folder, stored)
    if not model.added_tokens:  # an adapter may still have another vocabulary
        return (
            weights
            if stored.vocab_size == model.vocab_size
            else WithNewRows(weights, stored.vocab_size, model, {})
        )
    new = find_new_tokens(side_folder(folder), model.added_tokens)
    if new.size > model.vocab_size:
        raise UserError(
            f"With --add-tokens, the tokenizer of {folder} has {new.size:,} tokens, and this trainer has "
            f"rows for {model.vocab_size:,}. Build it again from that folder."
        )
    if new.pieces or stored.vocab_size < model.vocab_size:
        weights = WithNewRows(weights, stored.vocab_size, model, new.pieces)
    weights.side_files = new.applied_to(weights.side_files)
    return weights


def _open_stored(folder: Path, model: Model) -> Weights:
    if not is_checkpoint(folder):
        return PretrainedWeights(folder, model)
    checkpoint = Checkpoint(folder)
    checkpoint.check_fits(model)
    return checkpoint


def load_weights(rank: Rank, weights: Weights | Path) -> None:
    """Fills this rank's master weights and frozen ones. Every rank calls it."""
    program = rank.program
    if isinstance(weights, Path):
        weights = open_weights(weights, program.model)
    if program.model.adapters and not isinstance(weights, AdaptedWeights):
        weights = AdaptedWeights(weights, program.model, AdapterChoices())
    if (
        isinstance(weights, Checkpoint)
        and weights.layout == weights.manifest.layout
        and not program.has_frozen
    ):
        load_checkpoint(rank, weights.folder, ["master"])
    else:
        load_frozen(rank, weights)
        fill_masters(rank, partial(read_into, weights))


def load_frozen(rank: Rank, weights: Weights) -> None:
    """Fills what no update changes, which a resumed run too takes from its source."""
    program = rank.program
    if isinstance(source := source_of(weights), Checkpoint):
        verify_together(rank, source.folder)
    if program.frozen:
        fill_frozen(rank, partial(read_into, weights))
    if program.tower:
        changes = [weights.changed] if isinstance(weights, AdaptedWeights) else []
        fill_tower(rank, program.tower, source, *changes)
    if isinstance(weights, AdaptedWeights):
        for port, values in weights.port_values(program.ports):
            rank.write(port, values)
