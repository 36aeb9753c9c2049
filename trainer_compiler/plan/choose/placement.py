"""Where frozen weights and optimizer state live between steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from trainer_compiler.models import Definition
from trainer_compiler.models.policy import TRAINED
from trainer_compiler.ops.launch.implementation import round_up
from trainer_compiler.passes.groups import Group
from trainer_compiler.plan.choose.periods import Periods
from trainer_compiler.plan.memory.storage import BUFFER_ALIGNMENT
from trainer_compiler.spec import JobSpec
from trainer_runtime.tensor import ITEM_BYTES


@dataclass(frozen=True)
class Placement:
    """The groups, by name, that keep something in host memory."""

    moments: frozenset[str] = frozenset()
    masters: frozenset[str] = frozenset()
    streamed: frozenset[str] = frozenset()  # frozen weights, which every pass fetches

    @property
    def inputs(self) -> set[str]:
        """The graph inputs that lie in host memory."""
        master, *moments = TRAINED.state
        groups = dict.fromkeys(moments, self.moments) | {master: self.masters, "frozen": self.streamed}
        return {f"{state}/{name}" for state, names in groups.items() for name in names}


@dataclass(frozen=True)
class EqualGroups:
    """Trained groups of one size, any number of which may have their optimizer state offloaded."""

    blocks: dict[str, int]  # of each group, by its name
    shard_bytes: int
    bytes_before: int  # the shards of the groups that are updated before any of these


@dataclass(frozen=True)
class EqualBlocks:
    """Blocks with equally many bytes of frozen weights, any number of which may be streamed."""

    groups: dict[tuple[int, ...], list[str]]  # by the blocks that read them, which are two for a tied weight
    shard_bytes: int


def shard_frozen(model: Definition) -> Definition:
    """The model with its frozen weights sharded, as its trained ones are."""
    parameters = (replace(it, policy=replace(it.policy, sharded=True)) for it in model.parameters)
    return replace(model, parameters=tuple(parameters))


def shard_bytes(group: Group, ranks: int) -> int:
    """What one rank holds of a group's weights, or of one of their moments."""
    return round_up(group.size // group.shards(ranks) * ITEM_BYTES[group.policy.dtype], BUFFER_ALIGNMENT)


def state_bytes(groups: Iterable[Group], job: JobSpec) -> int:
    """What lasts from step to step on one rank: weights, moments and accumulated gradients."""
    return sum(
        (len(it.policy.state) + (it.policy.trained and job.accumulates)) * shard_bytes(it, job.ranks)
        for it in groups
    )


def equal_groups(groups: Sequence[Group], periods: Periods, ranks: int) -> list[EqualGroups]:
    """Sorts the trained groups by size."""
    by_size: dict[int, EqualGroups] = {}
    before = 0
    for group in (group for group in groups if group.policy.trained):
        size, block = shard_bytes(group, ranks), periods.number(next(iter(group.starts)).scope)
        by_size.setdefault(size, EqualGroups({}, size, before)).blocks[group.name] = block
        before += size
    return list(by_size.values())


def equal_blocks(
    model: Definition, groups: Sequence[Group], periods: Periods, ranks: int
) -> list[EqualBlocks]:
    """Sorts the layers by the size of their frozen weights. The embedding and the head each stand alone."""
    by_readers: dict[tuple[int, ...], list[Group]] = defaultdict(list)
    for group in (group for group in groups if not group.policy.trained):
        readers = (node for it in group.starts for node in model.graph.consumers[it.value])
        by_readers[tuple(sorted({periods.number(node.scope) for node in readers}))].append(group)
    by_size: dict[tuple[int, ...], EqualBlocks] = {}
    for blocks, own in by_readers.items():
        size = sum(shard_bytes(group, ranks) for group in own)
        key = size, *(it for it in blocks if it in (0, len(periods.stand_ins) - 1))
        by_size.setdefault(key, EqualBlocks({}, size)).groups[blocks] = [group.name for group in own]
    return list(by_size.values())
