"""A job's model, with what the job trains: all of it, all but some tensors, or adapters alone."""

from __future__ import annotations

from dataclasses import replace

from trainer_compiler.models import Definition, define
from trainer_compiler.models.policy import Policy
from trainer_compiler.objectives import objective_of
from trainer_compiler.passes.fp8.weights import choose_fp8_weights
from trainer_compiler.passes.fp8_checkpoint import cut_apart, find_quantised, keep_in_fp8
from trainer_compiler.passes.freeze import freeze
from trainer_compiler.passes.frozen_tower import refuse_training
from trainer_compiler.passes.lora import add_adapters
from trainer_compiler.spec import JobSpec


def define_trainable(job: JobSpec) -> Definition:
    """Defines the job's model. Frozen weights are whole, as kernels read them; the planner may shard them."""
    if job.tower:
        targets = {"--lora-target-modules": job.lora.target_modules, "--train-only": job.train_only}
        refuse_training(job.tower, targets | {"--lora-modules-to-save": job.lora.modules_to_save})
    model = define(job.model, job.rank_len, job.dtype, objective_of(job), job.tower)
    model = choose_fp8_weights(model, job) if job.uses_fp8 else model

    def frozen(policy: Policy) -> Policy:
        dtype = "e4m3" if policy.fp8 and job.has_fp8_base else job.dtype
        return replace(policy, trained=False, dtype=dtype, sharded=False)

    if job.lora_r:
        quantised = find_quantised(model, job)
        return keep_in_fp8(add_adapters(cut_apart(model, quantised), job, frozen), quantised)
    return freeze(model, job, frozen) if job.freeze or job.train_only else model
