"""The table from checkpoint tensors to flat groups, and what a checkpoint must be to fit the build."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from trainer_compiler.models import Definition
from trainer_compiler.models.network import StoredTensor
from trainer_compiler.passes.groups import Group
from trainer_compiler.passes.lora_modules import size_of
from trainer_compiler.spec import JobSpec
from trainer_compiler.spec.model_sources import IMPLEMENTED
from trainer_runtime.program import CheckpointTensor, Lora, Model, Piece
from trainer_runtime.weights.adapter_names import adapted_modules, original_of
from trainer_runtime.weights.model_config import flatten_config

# Settings that may differ between a build and a checkpoint without changing what is computed.
_FREE = ("architectures", "initializer_range", "max_position_embeddings", "router_aux_loss_coef")


def model_table(job: JobSpec, definition: Definition, groups: Sequence[Group]) -> Model:
    spec = job.model
    must_match = IMPLEMENTED | {k: v for k, v in flatten_config(spec.to_config()).items() if k not in _FREE}
    cut = range(len(spec.layer_types), job.source_layers)
    if cut:
        for key in ("num_hidden_layers", "layer_types"):
            must_match.pop(key, None)
    tensors = {source: tensor for group in groups for source, tensor in checkpoint_tensors(group).items()}
    adapters = tuple(tensor for source, tensor in tensors.items() if source.tag == "adapter")
    base = {tensor.name: tensor for source, tensor in tensors.items() if source.tag != "adapter"}
    for copy in adapters:  # the original of a saved tensor is read from the base, but lies in no group
        if (original := original_of(copy.name)) and original not in definition.ties:
            base.setdefault(original, replace(copy, name=original, group="", pieces=()))
    return Model(
        name=spec.name,
        vocab_size=spec.vocab_size,
        tensors=tuple(base.values()),
        prefixes=dict(definition.prefixes),
        ties=dict(definition.ties),
        untrained=(
            *definition.untrained,
            *([rf"model\.layers\.({'|'.join(map(str, cut))})\..*"] if cut else []),
        ),
        config=spec.to_config(),
        added_tokens=spec.added_tokens,
        must_match=must_match,
        adapters=adapters,
        lora=_lora(job, definition, adapters),
    )


def _lora(job: JobSpec, definition: Definition, adapters: Sequence[CheckpointTensor]) -> Lora | None:
    if not job.lora_r:
        return None
    sizes = {
        module: size_of(module, definition, job) for module in adapted_modules(it.name for it in adapters)
    }
    alphas = {module: size.alpha for module, size in sizes.items() if size.alpha}
    return Lora(job.lora_r, job.lora.dropout, alphas, job.lora.tokens, resized=bool(job.lora.vocab_size))


def checkpoint_tensors(group: Group) -> dict[StoredTensor, CheckpointTensor]:
    """Where each of a group's tensors lies in it."""
    pieces: dict[StoredTensor, list[Piece]] = {}
    for parameter, start in group.starts.items():
        for rows in parameter.rows:
            length = rows.count * rows.width
            pieces.setdefault(rows.source, []).append(Piece(rows.start * rows.width, start, length))
            start += length
    return {
        s: CheckpointTensor(
            s.name, s.shape, group.name, tuple(sorted(p, key=lambda p: p.tensor_start)), s.initialiser
        )
        for s, p in pieces.items()
    }
