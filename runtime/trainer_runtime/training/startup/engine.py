"""Opens an engine on a model, with the checks and the loading that a run's start has."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer_runtime.checkpoints.carried import WithPrivateShare
from trainer_runtime.checkpoints.loading import load_checkpoint
from trainer_runtime.checkpoints.manifest import MANIFEST_FILE, Manifest, read_manifest
from trainer_runtime.checkpoints.reader import Checkpoint
from trainer_runtime.checkpoints.weight_sources import load_frozen, load_weights, source_of
from trainer_runtime.data import DataOptions, find_templates
from trainer_runtime.data.tokenizer import load_tokenizer
from trainer_runtime.data.tokens.in_memory import RecordTokenizer
from trainer_runtime.data.vocabulary import EndToken, with_eos
from trainer_runtime.engine.client import Engine
from trainer_runtime.engine.publishing import whole_save
from trainer_runtime.engine.worker import Start
from trainer_runtime.errors import UserError
from trainer_runtime.hosting import Hosting, is_main_process
from trainer_runtime.package import Package
from trainer_runtime.program import NO_TARGET, Program
from trainer_runtime.rank import Rank
from trainer_runtime.training import adapting
from trainer_runtime.training.logs.console import Console
from trainer_runtime.training.options import TrainingOptions
from trainer_runtime.training.origin import Origin
from trainer_runtime.training.recipe import Recipe, describe_build, differences
from trainer_runtime.training.startup import source_model
from trainer_runtime.training.startup.end_tokens import check_can_learn_to_stop, closing_stop, find_end_tokens
from trainer_runtime.training.startup.source_model import SourceModel
from trainer_runtime.weights.adapters import AdaptedWeights
from trainer_runtime.weights.hub import SIDE_FILES, download_weights, model_folder
from trainer_runtime.weights.layout import Weights
from trainer_runtime.weights.pretrained import PretrainedWeights

# What a resumed engine takes from its checkpoint, unless it is given.
_INHERITED = ("seed", "lora_alpha", "text_only_names")
# An engine has no position in any data, so it may resume with other rows.
_FREE = ("seq_len", "share_prefixes")
_SOURCE = ("model_fingerprint", "model_checksum")


def open_engine(
    package: Package,
    hosting: Hosting,
    model: str,
    options: TrainingOptions,
    data_options: DataOptions,
    resume: Path | None,
) -> Engine:
    """Starts the ranks, and returns once they hold the model. A mistake is refused before they start."""
    program, stored = package.program, None
    if resume:
        stored = _read_checkpoint(resume := whole_save(resume))
        _check_same_run(resume, stored.recipe, describe_build(program))
        options = options.giving(**{it: stored.recipe[it] for it in _INHERITED if it not in options.given})
    notes = stored.remembered if stored else {}
    options = adapting.with_adapter_settings(program, options, from_scratch=False, output=None)
    adapter = options.adapter or (str(resume) if notes.get("has_reference") else None)
    folder = model_folder(model, SIDE_FILES, notes.get("model_commits", {}).get(model))
    source = source_model.describe_source(program, model, folder, adapter)
    if source.hub_id:
        download_weights(source.hub_id, folder)
    template = data_options.chat_template
    is_own_checkpoint = resume is not None and folder.resolve() == resume.resolve()
    origin = Origin(
        options=options,
        model_folder=folder,
        model_name=model,
        adapter_folder=Path(adapter) if adapter else None,
        hub_id=source.hub_id,
        chat_templates=find_templates(source.tokenizer_folder, template) if template else {},
        remembered=source.remembered | (notes if is_own_checkpoint else {}),
        source_is_own_checkpoint=is_own_checkpoint,
        adapter_fingerprint=stored.recipe["adapter_fingerprint"] if stored and adapter else None,
    )
    weights = origin.open_weights(program)
    recipe = origin.describe_weights(program, weights) | {name: getattr(options, name) for name in _INHERITED}
    if resume and stored:
        _check_same_run(resume, stored.recipe, recipe)
    for remark in adapting.remarks(program, weights, training=True):
        Console(is_main_process()).warn(remark)

    end_tokens = [EndToken(**token) for token in notes.get("end_tokens", ())]
    tokenizer = _Tokenizer(program, source, data_options, end_tokens)
    fingerprint = hashlib.sha256(json.dumps([recipe, stored and stored.fingerprint]).encode()).hexdigest()
    load = partial(_load, origin, recipe, resume)
    return Engine(package, hosting, load, tokenizer, fingerprint, options.router_aux_loss_coef or 0.0)


class _Tokenizer:
    """Tokenizes records, and notes the end tokens that they teach, which the saved model must stop at."""

    def __init__(
        self, program: Program, source: SourceModel, options: DataOptions, end_tokens: Sequence[EndToken]
    ) -> None:
        self._program, self._source, self._options = program, source, options
        self.end_tokens = end_tokens
        self._is_known = np.zeros(program.model.vocab_size, bool)  # the ids that cannot be a new end token

    @cached_property
    def _records(self) -> RecordTokenizer:
        folder = with_eos(self._source.tokenizer_folder, self._options.eos_token)
        if folder and (folder / "tokenizer.json").exists():
            special = list(load_tokenizer(folder).added_tokens)
            self._is_known = ~np.isin(np.arange(len(self._is_known)), special)
        model = self._program.model
        stop = closing_stop(folder, self._options, self._source.folder) if model.lora else ()
        return RecordTokenizer(folder, model.vocab_size, self._options, closing_stop=stop)

    def __call__(self, records: Iterable[Mapping[str, Any]]) -> list[dict[str, np.ndarray]]:
        documents = self._records(records)
        # Plain text has labels from its first token on, and teaches no ending of answers.
        labels = np.concatenate([[NO_TARGET], *(it["labels"] for it in documents if it["labels"][0] < 0)])
        folder, options, labels = self._source.tokenizer_folder, self._options, labels[labels >= 0]
        if not self._is_known[labels].all() or (options.eos_token and not self.end_tokens):
            new = [
                token for token in find_end_tokens(labels, folder, options) if token not in self.end_tokens
            ]
            check_can_learn_to_stop(self._program, new, folder, self._source.folder)
            self.end_tokens, self._is_known[labels] = [*self.end_tokens, *new], True
        return documents


def _read_checkpoint(folder: Path) -> Manifest:
    if not (folder / MANIFEST_FILE).exists():
        raise UserError(
            f"There is no checkpoint to resume in {folder}. Name a folder that `save_state` wrote, or a "
            "checkpoint-N of `train`. What `save_weights` wrote is given as the model, or as `adapter`."
        )
    return read_manifest(folder)


def _check_same_run(folder: Path, before: Recipe, now: Recipe) -> None:
    if found := differences(before, {name: it for name, it in now.items() if name not in _FREE}):
        remedy = "Give it the same again."
        if not before["lora_r"] and any(now.get(key, before.get(key)) != before.get(key) for key in _SOURCE):
            remedy += " If that model is gone, name the checkpoint as the model too."
        raise UserError(f"Cannot resume {folder}: that run {found[0]}. {remedy}")


def _load(origin: Origin, recipe: Recipe, resume: Path | None, rank: Rank) -> Start:
    weights: Weights = origin.open_weights(rank.program)
    (load_frozen if resume else load_weights)(rank, weights)
    recipe = recipe | source_model.describe_provenance(rank, origin, weights)
    reference = weights.reference if isinstance(weights, AdaptedWeights) else None
    applied = 0
    if resume:
        checkpoint = Checkpoint(resume)
        _check_same_run(resume, checkpoint.manifest.recipe, recipe)
        load_checkpoint(rank, resume)
        applied = checkpoint.manifest.progress["applied"]
        if checkpoint.manifest.remembered.get("has_reference"):
            reference = partial(checkpoint.read, part="reference")
    source = source_of(weights)
    if weights.layout.carried and not origin.hub_id:  # others may overwrite a folder, but not the hub's cache
        weights = WithPrivateShare(rank, weights)
    if isinstance(source, PretrainedWeights):
        source.check_unchanged()
    needed = None if origin.source_is_own_checkpoint else origin.model_folder
    return Start(weights, origin.options.seed, applied, reference, recipe, origin.remembered, needed)
