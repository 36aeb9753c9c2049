"""Finds the model that a run starts from, and notes what later tells it from any other."""

from __future__ import annotations

import os
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer_runtime.checkpoints.adapter_sources import adapter_tokenizer_folder, check_takes_tokens
from trainer_runtime.checkpoints.carried import WithCopiedTensors
from trainer_runtime.checkpoints.reader import Checkpoint
from trainer_runtime.checkpoints.weight_sources import (
    is_checkpoint,
    refuse_an_adapter,
    side_folder,
    source_of,
)
from trainer_runtime.data.vocabulary import with_tokens
from trainer_runtime.errors import UserError
from trainer_runtime.hosting import is_main_process
from trainer_runtime.program import Program
from trainer_runtime.rank import Rank
from trainer_runtime.system import durable_files
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.origin import Origin
from trainer_runtime.training.output_folder import OutputFolder
from trainer_runtime.training.run import Run
from trainer_runtime.training.startup import resuming
from trainer_runtime.weights.adapters import AdaptedWeights
from trainer_runtime.weights.hub import SIDE_FILES, is_local, model_folder
from trainer_runtime.weights.layout import Weights
from trainer_runtime.weights.matching import check_config
from trainer_runtime.weights.new_rows import before_growth
from trainer_runtime.weights.pretrained import PretrainedWeights


@dataclass(frozen=True)
class SourceModel:
    """Where `--model` led. A run from scratch without a `--model` has none of these."""

    name: str | None = None  # as the user typed it when the run began, which is what an adapter records
    folder: Path | None = None
    tokenizer_folder: Path | None = None
    hub_id: str | None = None  # set if the weights may have yet to be downloaded
    is_own_checkpoint: bool = False  # one of the run's checkpoints stands in for the model
    hub_commits: dict[str, str] = field(default_factory=dict)  # by hub id

    @property
    def remembered(self) -> dict[str, Any]:
        """What a run stores of its source, so that a resume or a merge finds it from any directory."""
        folder = os.path.realpath(self.folder) if self.folder and not self.hub_id else None
        return {"model_name": self.name, "model_folder": folder, "model_commits": self.hub_commits}


def find_source(
    program: Program,
    model: str | None,
    from_scratch: bool,
    output: OutputFolder,
    resume: bool,
    adapter: str | None = None,
) -> SourceModel:
    """Finds `model` and its tokenizer, which is the `adapter`'s if that has one.

    Of a model on the hub it fetches only the side files: for a resumed run, at the commit it began with.
    """
    if model is None:
        if not from_scratch:
            raise UserError("There are no weights to start from. Name a --model, or pass --from-scratch.")
        return SourceModel()
    earlier = output.remembered() if resume else {}
    commits = earlier.get("model_commits", {})
    # A LoRA run's checkpoints do not hold the base, so they cannot stand in for it.
    folder = _find_folder(model, commits.get(model), output, resume and not program.model.adapters)
    source = describe_source(program, model, folder, adapter, from_scratch)
    if os.path.realpath(folder) == earlier.get("model_folder"):
        source = replace(source, name=earlier["model_name"])
    if output.owns(folder):
        return replace(source, is_own_checkpoint=True, hub_id=None, hub_commits=commits)
    return replace(source, hub_commits=source.hub_commits or commits)


def describe_source(
    program: Program, model: str, folder: Path, adapter: str | None, from_scratch: bool = False
) -> SourceModel:
    """Checks the config in `folder`, to which the name `model` has led, and finds the tokenizer."""
    refuse_an_adapter(folder)
    side_files, on_the_hub = side_folder(folder), not is_local(model)
    if not from_scratch:
        check_config(before_growth(program.model, side_files), side_files)
    tokenizer = None if from_scratch and not any(side_files.glob("tokenizer*")) else side_files
    check_takes_tokens(side_files, adapter, program.model.added_tokens)
    tokenizer = adapter_tokenizer_folder(tokenizer, adapter) if tokenizer else None
    return SourceModel(
        name=model,
        folder=folder,
        tokenizer_folder=with_tokens(tokenizer, program.model.added_tokens),
        hub_id=model if on_the_hub and not from_scratch else None,
        hub_commits={model: folder.name} if on_the_hub else {},  # a snapshot is named for its commit
    )


def describe_provenance(rank: Rank, run: Origin, weights: Weights) -> dict[str, Any]:
    """What checkpoints record of the source: a checksum of its weights.

    Every rank calls it, after loading, which has read most of them.
    """
    source = source_of(weights)
    if isinstance(source, Checkpoint) and run.source_is_own_checkpoint:
        return {key: it for key, it in source.manifest.recipe.items() if key == "model_checksum"}
    if not isinstance(source, PretrainedWeights):  # the fingerprint of any other kind covers every value
        return {}
    checksum = f"{source.checksum(rank):x}"
    if isinstance(weights, AdaptedWeights):
        weights.record_checksum(checksum)
    return {"model_checksum": checksum}


def detach(rank: Rank, run: Run, weights: Weights, resources: ExitStack) -> Weights:
    """Makes a run whose weights are loaded independent of its source's files, which others may overwrite.

    Every rank calls it. The tensors that are not trained are copied into the output folder, until
    `resources` is closed. Files of the hub's cache, and the run's own checkpoints, are never overwritten.
    """
    if run.hub_id or run.source_is_own_checkpoint:
        return weights
    source = source_of(weights)
    if weights.layout.carried:
        folder = durable_files.unfinished(run.output.path / "carried")
        if rank.index == 0:
            resources.callback(durable_files.remove, folder)
        weights = WithCopiedTensors(rank, weights, folder)
    if isinstance(source, PretrainedWeights):
        source.check_unchanged()
    return weights


def _find_folder(model: str, commit: str | None, output: OutputFolder, resume: bool) -> Path:
    own_checkpoint = resuming.newest_readable(output) if resume else None
    try:
        folder = model_folder(model, SIDE_FILES, commit)
    except UserError as error:
        if own_checkpoint is None:
            raise
        Console(is_main_process()).warn(f"{error} The checkpoint holds all that this run needs of it.")
        return own_checkpoint
    if not output.owns(folder):
        return folder
    if own_checkpoint is None or not is_checkpoint(folder):
        raise UserError(
            f"A run in {output.path} would replace {folder}, which it starts from. "
            "Choose another --output-dir."
        )
    return own_checkpoint
