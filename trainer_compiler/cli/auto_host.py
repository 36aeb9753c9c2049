"""Host memory for a job that the GPU alone cannot hold, when no flag says how much."""

from __future__ import annotations

from dataclasses import replace

from trainer_compiler.plan.amounts import rounded_up
from trainer_compiler.spec import JobSpec
from trainer_runtime.devices.host_memory import spare_host_memory

# Of the free memory, which a job may pin if it does not fit with less.
_MOST_PINNED_SHARE = 0.95
# For the weights that are on their way, and for larger tiles.
_ROOM_TO_SPARE = 1.15


def most_host_memory(job: JobSpec) -> int:
    """The most that this machine can pin for each of the job's GPUs."""
    ranks = min(job.ranks, job.hardware.gpus_per_node)
    return 0 if job.hardware.is_cpu else spare_host_memory(ranks, pinned_share=_MOST_PINNED_SHARE)


def with_enough_host_memory(job: JobSpec, least: int) -> JobSpec:
    """Lowers the job's host memory to `least`, or to what it needs if that is more."""
    if job.host_memory <= least:
        return job
    needed = rounded_up(round(_ROOM_TO_SPARE * missing_bytes(replace(job, host_memory=0))), 2)
    return replace(job, host_memory=min(job.host_memory, max(least, needed)))


def missing_bytes(job: JobSpec) -> int:
    """About how much GPU memory the job lacks for a brisk step.

    To keep starts quick, it is 0 without an estimate where weights and state leave half of the GPU free.
    """
    if job.hardware.is_cpu:
        return 0
    from trainer_compiler.plan.choose.estimator import Estimator  # with SciPy, which is slow to import

    estimator = Estimator(job)
    if 2 * estimator.least_state_bytes(0) < job.memory_budget:
        return 0
    return max(0, estimator.checkpointed_bytes(estimator.tilings[-1], job.host_memory) - job.memory_budget)
