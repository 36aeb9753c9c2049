"""States the planner's problem for the whole model as plain numbers, measured on a sample of its blocks.

The sample is scheduled with full activation checkpointing, which keeps only each block's input. So its peak
in a block is that block's working set, and whatever else is kept or in flight adds to it. The budget is
enforced later, on the packed arena, so these numbers must be close but need not be exact.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from trainer_compiler.models.policy import TRAINED
from trainer_compiler.passes.groups import Group
from trainer_compiler.plan.choose.activations import Activations, Block
from trainer_compiler.plan.choose.periods import Periods
from trainer_compiler.plan.choose.placement import EqualBlocks, EqualGroups, equal_groups, state_bytes
from trainer_compiler.plan.cost import CostModel
from trainer_compiler.plan.memory.storage import live_bytes, stored_bytes
from trainer_compiler.plan.schedule import Schedule, schedule
from trainer_compiler.plan.schedule.stages import stages

# A hidden transfer is nearly free. It is charged this share of its time, so that none is made for no gain.
TRANSFER_PRICE = 0.02


class Peak(NamedTuple):
    """A moment of a block's backward pass at which more bytes are live than at any before it."""

    live: int
    absent: dict[str, int]  # its activations that are yet to be recomputed, and so would add to that if held
    prefetched: tuple[int, ...] = ()  # the part that is gathered weights of each block below, nearest first


@dataclass
class Profile:
    """A block, with its memory and time under full activation checkpointing."""

    block: Block
    # Its peaks leave out the state, and what other blocks have left behind.
    forward_bytes: int = 0
    backward_peaks: list[Peak] = field(default_factory=list)
    gradient_bytes: int = 0  # what its backward pass leaves for the update
    # The work of each phase, on the compute stream and on the collective stream.
    compute_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    collective_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    elapsed_seconds: float = 0.0  # of all its phases in the simulation
    waiting_seconds: float = 0.0  # the part of that for which the compute stream is idle
    launches: int = 0  # without recomputation

    @property
    def backward_bytes(self) -> int:
        return self.backward_peaks[-1].live if self.backward_peaks else 0


@dataclass(frozen=True)
class Problem:
    profiles: Sequence[Profile]  # for each block of the model
    ties: Sequence[int]  # for each block, the first that makes the same choices
    trained: Sequence[EqualGroups]
    frozen: Sequence[EqualBlocks]
    prefetch_depth: int
    state_bytes: int  # before any is offloaded
    update_bytes: int  # the update's peak, less the state and the gradients
    update_seconds: float
    micro_steps: int
    host_rate: float
    tower_bytes: int = 0  # that the vision tower works in, before each micro-step

    @property
    def prefetches(self) -> bool:
        """Whether one block's transfers overlap another's work."""
        return self.prefetch_depth > 0

    @property
    def gradient_bytes(self) -> int:
        return sum(profile.gradient_bytes for profile in self.profiles)

    @property
    def launches(self) -> int:
        return sum(profile.launches for profile in self.profiles)

    @property
    def waiting_share(self) -> float:
        waiting = sum(profile.waiting_seconds for profile in self.profiles)
        return waiting / sum(profile.elapsed_seconds for profile in self.profiles)

    @cached_property
    def base_seconds(self) -> float:
        """The simulated step, less what its own activation checkpointing added."""
        simulated = self.micro_steps * sum(profile.elapsed_seconds for profile in self.profiles)
        added = self.added_seconds(self.compute_seconds("recompute"), self.collective_seconds("recompute"))
        return simulated - added + self.update_seconds

    def added_seconds(self, recomputing: float, gathering: float) -> float:
        """What a step gains from so much recomputation in each micro-step, and from waiting in backward."""
        hidden = self.prefetches * (self.compute_seconds("backward") + recomputing)
        exposed = max(0.0, self.collective_seconds("backward") + gathering - hidden)
        return self.micro_steps * (recomputing + exposed)

    def fetch_seconds(self, nbytes: int, phase: str) -> float:
        """What a step gains if this phase fetches so many bytes for one block, while another block runs."""
        transfer, hidden = nbytes / self.host_rate, self.compute_seconds(phase) / len(self.profiles)
        return self.micro_steps * max(TRANSFER_PRICE * transfer, transfer - self.prefetches * hidden)

    def compute_seconds(self, phase: str) -> float:
        return sum(profile.compute_seconds[phase] for profile in self.profiles)

    def collective_seconds(self, phase: str) -> float:
        return sum(profile.collective_seconds[phase] for profile in self.profiles)


def measure(
    sample: Activations,
    depth: int,
    periods: Periods,
    groups: Sequence[Group],
    frozen: Sequence[EqualBlocks],
    cost: CostModel,
) -> Problem:
    """The problem of the whole model, whose weights are `groups` and whose sampled blocks are `sample`."""
    job = cost.job
    checkpointed = sample.apply({name: "keep" if it.is_residual else "recompute" for name, it in sample})
    trial = schedule(checkpointed, cost, depth)
    profiles = [Profile(block) for block in sample.blocks]
    _measure_time(trial, sample, profiles, cost)
    update_bytes = _measure_memory(trial, sample, profiles, depth)

    trained = equal_groups(groups, periods, job.ranks)
    masters = sum(len(it.blocks) * it.shard_bytes for it in trained)
    sampled_masters = sum(it.size for it in trial.storages.all if it.role == "state") / len(TRAINED.state)
    by_block = dict(zip(periods.sampled, profiles, strict=True))
    return Problem(
        profiles=[by_block[stand_in] for stand_in in periods.stand_ins],
        ties=periods.ties(),
        trained=trained,
        frozen=frozen,
        prefetch_depth=depth,
        state_bytes=state_bytes(groups, job),
        update_bytes=update_bytes,
        update_seconds=(trial.timeline.end - trial.timeline.update_start) * masters / sampled_masters,
        micro_steps=job.accumulation_steps,
        host_rate=cost.host_rate,
    )


def _measure_time(trial: Schedule, sample: Activations, profiles: Sequence[Profile], cost: CostModel) -> None:
    nodes, timeline = trial.graph.nodes, trial.timeline
    spans = np.diff([0.0, *timeline.issues[1:], timeline.end]).tolist()
    for index, (node, (phase, scope)) in enumerate(zip(nodes, stages(nodes), strict=True)):
        stream = node.operator.stream
        if phase != "update":
            profile, busy = profiles[sample.number(scope)], timeline.ends[index] - timeline.starts[index]
            profile.elapsed_seconds += spans[index]
            profile.waiting_seconds += spans[index] - busy * (stream == "compute")
        if node.phase == "update" or stream is None:
            continue
        profile, selection = profiles[sample.number(node.scope)], cost.select(node)
        if stream == "collective":
            profile.collective_seconds[node.phase] += selection.seconds
            profile.compute_seconds[node.phase] += cost.interference(node)
        elif stream in ("compute", "exchange"):
            profile.compute_seconds[node.phase] += selection.seconds
        if node.phase != "recompute":
            profile.launches += selection.implementation.launches if selection.implementation else 1


def _measure_memory(trial: Schedule, sample: Activations, profiles: Sequence[Profile], depth: int) -> int:
    """Fills in the blocks' bytes, and returns the update's. Peaks note `depth` lower blocks' weights."""
    nodes = trial.graph.nodes
    working = [it for it in trial.storages.all if it.arena == "device" and it.kind != "state"]
    for storage in working:
        first, last = nodes[storage.first], nodes[storage.last]
        if not storage.lasting and (first.phase, last.phase) == ("backward", "update"):
            profiles[sample.number(first.scope)].gradient_bytes += storage.size
    gradients = [profile.gradient_bytes for profile in profiles]
    saved_below = list(accumulate((block.checkpoint_bytes for block in sample.blocks), initial=0))
    absent = [{n: it.nbytes for n, it in b.activations.items() if not it.is_residual} for b in sample.blocks]

    update_bytes, in_use = 0, live_bytes(working, len(nodes)).tolist()
    for node, (phase, scope), live in zip(nodes, stages(nodes), in_use, strict=True):
        if phase == "update":
            update_bytes = max(update_bytes, live - sum(gradients))
            continue
        for value in node.outputs if node.phase == "recompute" else ():
            if value.name in (own := absent[sample.number(node.scope)]):
                own[value.name] = max(0, own[value.name] - stored_bytes(value.type))
        number = sample.number(scope)
        profile, live = profiles[number], live - saved_below[number]
        if phase == "forward":
            profile.forward_bytes = max(profile.forward_bytes, live)
        elif (live := live - sum(gradients[number + 1 :])) > profile.backward_bytes:
            prefetched = tuple(
                sum(size - absent[below][name] for name, size in sample.blocks[below].weight_bytes.items())
                for below in reversed(range(max(0, number - depth), number))
            )
            profile.backward_peaks.append(Peak(live, dict(absent[number]), prefetched))
    return update_bytes
