"""Leaves some of a model's checkpoint tensors untrained. Autodiff then drops the work that only they need."""

from __future__ import annotations

import re
from collections.abc import Callable

from trainer_compiler.models import Definition
from trainer_compiler.models.network import StoredTensor
from trainer_compiler.models.policy import Policy
from trainer_compiler.passes.stacked_weights import assign_policies
from trainer_compiler.spec import JobSpec
from trainer_runtime.errors import UserError
from trainer_runtime.program import MTP_PREFIX


def freeze(model: Definition, job: JobSpec, frozen: Callable[[Policy], Policy]) -> Definition:
    """Applies `frozen` to the policy of each tensor that --freeze names, or that --train-only does not."""
    tensors = _frozen_tensors(model, job)
    return assign_policies(model, lambda it, tensor: frozen(it.policy) if tensor in tensors else it.policy)


def _frozen_tensors(model: Definition, job: JobSpec) -> set[StoredTensor]:
    named = model.tensors_by_name()

    def found(flag: str, pattern: str) -> set[StoredTensor]:
        if tensors := {tensor for name, tensor in named.items() if re.search(pattern, name)}:
            return tensors
        raise UserError(
            f"{flag} {pattern!r} is found in the name of no trained tensor. Names look like "
            f"{next(iter(named))} and model.layers.0.mlp.up_proj.weight. A vision tower is never "
            "trained, and the multi-token prediction head only with --train-mtp."
        )

    every = set(named.values())
    # Only a pattern that finds nothing else can freeze what --train-mtp has asked for.
    mtp = {tensor for tensor in every if tensor.name.startswith(MTP_PREFIX)}
    chosen = [found("--train-only", pattern) for pattern in job.train_only]
    frozen = every.difference(mtp, *chosen) if chosen else set()
    for tensors in (found("--freeze", pattern) for pattern in job.freeze):
        frozen |= tensors - mtp or tensors
    if frozen == every:
        raise UserError("--freeze leaves nothing to train. Narrow it, or train adapters with --lora-r 32.")
    if job.model.added_tokens and any(tensor.tag == "vocabulary" for tensor in frozen):
        flag = "--freeze" if job.freeze else "--train-only"
        raise UserError(
            f"--add-tokens must train the embedding and the head, and {flag} freezes them. "
            "Train them, or use tokens that the model has already."
        )
    return frozen
