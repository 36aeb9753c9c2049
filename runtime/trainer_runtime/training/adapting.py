"""What a run, or an evaluation, has to settle when its build trains adapters."""

from __future__ import annotations

from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from trainer_runtime.checkpoints.adapter_sources import describe_other_base, open_adapter
from trainer_runtime.checkpoints.weight_sources import describe_widening, side_folder
from trainer_runtime.data import Row
from trainer_runtime.data.tokenizer import load_tokenizer
from trainer_runtime.engine.options import ADAPTER_LEARNING_RATE
from trainer_runtime.engine.rank_engine import RankEngine
from trainer_runtime.errors import UserError
from trainer_runtime.program import DROPOUT_KEYS, Program
from trainer_runtime.system.flags import flag_for
from trainer_runtime.training.batches import Batch
from trainer_runtime.training.options import TrainingOptions
from trainer_runtime.training.output_folder import OutputFolder
from trainer_runtime.weights.adapter_fit import (
    check_adapts_tower,
    check_evaluates,
    check_trains,
    held_tensors,
)
from trainer_runtime.weights.adapter_names import module_of
from trainer_runtime.weights.adapters import DEFAULT_ALPHA, AdaptedWeights, AdapterChoices
from trainer_runtime.weights.layout import Weights
from trainer_runtime.weights.new_rows import before_growth
from trainer_runtime.weights.stored_adapter import StoredAdapter


def fitting_adapter(program: Program, folder: str | None) -> StoredAdapter | None:
    """Opens the adapter that `--adapter` names, and checks that the build trains it."""
    if folder is None:
        return None
    adapter = open_adapter(Path(folder).expanduser().absolute())
    check_trains(adapter, program.model)
    check_adapts_tower(adapter, program)
    return adapter


def with_evaluated_adapter(base: Weights, program: Program, folder: str | None) -> Weights:
    """The base with the adapter that `--adapter` names, if any. The build need not be one for it."""
    if folder is None:
        return base
    adapter = open_adapter(Path(folder).expanduser().absolute())
    check_evaluates(adapter, program.model)
    check_adapts_tower(adapter, program)
    return AdaptedWeights(base, program.model, AdapterChoices(adapter.alpha), adapter)


def with_adapter_settings(
    program: Program, options: TrainingOptions, from_scratch: bool, output: OutputFolder | None
) -> TrainingOptions:
    """Fills in a LoRA run's alpha and learning rate, and refuses flags that contradict the build."""
    adapter = fitting_adapter(program, options.adapter)
    if not program.model.adapters:
        for name in ("lora_alpha", "text_only_names"):
            if getattr(options, name):
                raise UserError(
                    f"{flag_for(name)} is for adapters, and this trainer has none. "
                    "Leave it out, or build with --lora-r 32."
                )
        return options
    if from_scratch:
        raise UserError(
            "An adapter of random weights would be of no use to anyone. Drop --from-scratch and name a "
            "--model, or build without --lora-r."
        )
    if adapter and output and output.owns(adapter.folder):
        raise UserError(
            f"A run in {output.path} would replace {adapter.folder}, which it starts from. "
            "Choose another --output-dir."
        )
    if adapter and options.lora_alpha not in (None, adapter.alpha):
        raise UserError(
            f"{adapter.folder} has an alpha of {adapter.alpha:g}, and another would change what it has "
            "learnt. Leave out --lora-alpha."
        )
    is_default = "learning_rate" not in options.given
    return replace(
        options,
        lora_alpha=adapter.alpha if adapter else options.lora_alpha or DEFAULT_ALPHA,
        learning_rate=ADAPTER_LEARNING_RATE if is_default else options.learning_rate,
    )


def check_growth(program: Program, base: Path, tokenizer: Path | None, adapter: str | None) -> None:
    """Refuses new rows that no token has, since PEFT grows a base only to the size of the tokenizer."""
    model = program.model
    if not (model.lora and model.lora.resized):
        return
    sizes = [before_growth(model, side_folder(base)).vocab_size]
    if tokenizer and (tokenizer / "tokenizer.json").exists():
        sizes.append(load_tokenizer(tokenizer).size)
    if start := fitting_adapter(program, adapter):
        sizes += [start.vocab_size or 0, *(max(ids) + 1 for ids in start.tokens.values())]
    if model.vocab_size > (size := max(sizes)):
        raise UserError(
            f"This trainer has {model.vocab_size:,} rows for {size:,} tokens, so PEFT could not load its "
            f"adapter. Keep --lora-trainable-token-indices below {size:,}, and leave out --lora-vocab-size. "
            "--add-tokens makes new tokens, and trains their rows."
        )


def with_dropout(engine: RankEngine, seed: int, batch: Batch) -> list[Row]:
    """A rank's rows of an update, each with its keys for dropout, if the build has any.

    They depend on the row's place in the epoch, and not on the rank or the micro-step that it falls to.
    """
    if DROPOUT_KEYS not in engine.program.ports.row_inputs:
        return batch.rows
    job, step, rows = engine.program.job, engine.applied + 1, batch.rows
    places = count(batch.positions.start + job.place_of(engine.rank.index)["data"], job.data_ranks)
    keys = (dropout_keys(seed, step, place, job.seq_len) for place in places)
    return [replace(row, inputs=row.inputs | {DROPOUT_KEYS: it}) for row, it in zip(rows, keys, strict=False)]


def dropout_keys(seed: int, step: int, row: int, tokens: int) -> np.ndarray:
    """A key for each token of a row. None is zero, which would turn dropout off."""
    return np.asarray(np.random.PCG64([seed, step, row]).random_raw(tokens)).astype(np.int32) | 1


def remarks(program: Program, weights: Weights | None, training: bool) -> list[str]:
    """What the user should know of the base and of the adapter that `weights` start from."""
    found = list(filter(None, [describe_widening(program, weights)] if weights else []))
    if any(group.is_in_e4m3 for group in program.frozen):
        found.append(
            "The base's layers are rounded to fp8, for evaluation too. The same adapter on the bf16 base "
            "will have a slightly different loss."
        )
    if isinstance(weights, AdaptedWeights) and (start := weights.start):
        found += filter(None, [describe_other_base(start, weights.base)])
        lora, dropout = program.model.lora, start.config.get("lora_dropout") or 0
        if training and lora and lora.dropout != dropout:
            found.append(
                f"{start.folder} had a lora_dropout of {dropout}, and this build has {lora.dropout:g}."
            )
        merged = start.layout.parts.keys() - held_tensors(start, program.model)
        if program.job.precision != "fp32" and any(map(module_of, merged)):
            found.append(
                f"This build has no place for parts of {start.folder}, so it merges those into the base, "
                "rounded as `export --merge` does. `trainer-compiler eval` builds for the adapter."
            )
    return found
