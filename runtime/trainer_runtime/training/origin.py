"""The weights that a run or an engine starts from, with the side files that its export must have."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer_runtime.checkpoints.adapter_sources import (
    adapter_tokenizer_folder,
    open_if_carrying,
    with_adapter_tokenizer,
)
from trainer_runtime.checkpoints.reader import Checkpoint
from trainer_runtime.checkpoints.weight_sources import open_weights, side_folder, source_of
from trainer_runtime.data.vocabulary import EndToken, find_new_tokens
from trainer_runtime.program import Program
from trainer_runtime.training.adapting import fitting_adapter
from trainer_runtime.training.options import TrainingOptions
from trainer_runtime.training.recipe import Recipe, describe_build
from trainer_runtime.weights.adapters import AdaptedWeights, AdapterChoices
from trainer_runtime.weights.byte_tokenizer import byte_tokenizer_files
from trainer_runtime.weights.frozen import PartlyFrozenWeights
from trainer_runtime.weights.layout import Weights
from trainer_runtime.weights.model_card import with_model_card
from trainer_runtime.weights.scratch import RandomWeights
from trainer_runtime.weights.side_files import with_chat_templates
from trainer_runtime.weights.tower import check_tower


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where the starting weights come from. It is pickled for the ranks, so it holds no open files."""

    options: TrainingOptions
    model_folder: Path | None
    model_name: str | None  # as it was typed
    adapter_folder: Path | None  # whose tokenizer the run keeps
    hub_id: str | None  # where the weights come from, if `model_folder` may not hold them yet
    chat_templates: dict[str, str]  # by name, where the user chose others than the model's own
    remembered: dict[str, Any]  # what a resume needs, beside the recipe
    adapter_fingerprint: str | None  # of the --adapter that a resumed run began with
    source_is_own_checkpoint: bool = False  # which holds all that a resumed run needs of its source model
    from_scratch: bool = False
    reads_bytes: bool = False  # it has no tokenizer, and its data holds no token that is not a byte
    end_tokens: tuple[EndToken, ...] = ()  # which the source's side files do not name as eos yet

    def open_weights(self, program: Program) -> Weights:
        """Opens the weights to start from, with the tokenizer and templates that the export must have."""
        if self.model_folder is not None and not self.from_scratch:
            weights = open_weights(self.model_folder, program.model)
        else:
            lender = side_folder(self.model_folder) if self.model_folder else None
            weights = RandomWeights(program.model, self.options.seed, lender)
            if added := program.model.added_tokens:
                weights.side_files = find_new_tokens(lender, added).applied_to(weights.side_files)
        if program.tower:
            check_tower(program.tower, weights)
        if self.reads_bytes:
            weights.side_files |= byte_tokenizer_files()
        if self.adapter_folder:
            weights.side_files = with_adapter_tokenizer(weights.side_files, self.adapter_folder)
            if self.model_folder and (added := program.model.added_tokens):
                theirs = adapter_tokenizer_folder(side_folder(self.model_folder), self.adapter_folder)
                weights.side_files = find_new_tokens(theirs, added).applied_to(weights.side_files)
        if self.chat_templates:
            weights.side_files = with_chat_templates(weights.side_files, self.chat_templates)
        for token in self.end_tokens:
            weights.side_files = token.applied_to(weights.side_files)
        if program.model.adapters:
            weights = self._with_adapter(weights, program)
        elif program.frozen:
            weights = PartlyFrozenWeights(weights, program)
        on_the_hub = self.model_name in self.remembered["model_commits"] and not self.from_scratch
        weights.side_files = with_model_card(weights.side_files, self.model_name if on_the_hub else None)
        return weights

    def _with_adapter(self, base: Weights, program: Program) -> Weights:
        options, folder = self.options, self.model_folder
        assert folder and self.model_name and options.lora_alpha, "start-up has settled these"
        choices = AdapterChoices(
            alpha=options.lora_alpha,
            seed=options.seed,
            base_name=self.model_name,
            base_revision=folder.name if self.hub_id else None,  # a snapshot is named for its commit
            text_only_names=options.text_only_names,
        )
        start = fitting_adapter(program, options.adapter)
        kept = None if start else open_if_carrying(self.adapter_folder)
        return AdaptedWeights(base, program.model, choices, start, kept)

    def describe_weights(self, program: Program, weights: Weights | None) -> Recipe:
        """The part of a recipe that the build and the starting weights decide."""
        source = weights.fingerprint if weights else None
        if weights and isinstance(own := source_of(weights), Checkpoint) and self.source_is_own_checkpoint:
            source = own.manifest.recipe["model_fingerprint"]
        adapter = weights.start if isinstance(weights, AdaptedWeights) else None
        return {
            **describe_build(program),
            **({"model_fingerprint": source} if source else {}),
            "adapter_fingerprint": adapter.sample() if adapter else self.adapter_fingerprint,
        }
