"""The vision tower's part of a plan: a forward pass for each of a few sizes, which leaves nothing to choose.

A row's images go through the passes that they fill, so a row pays only for those that it has. The passes run
before the row's micro-step, in the memory that its activations will take.
"""

from __future__ import annotations

from functools import cached_property

from trainer_compiler.models import Definition
from trainer_compiler.models.tower import define_tower
from trainer_compiler.ops.launch.column_groups import VECTOR_SIZE
from trainer_compiler.ops.launch.implementation import round_up
from trainer_compiler.passes.groups import Group, lay_out_groups
from trainer_compiler.passes.shard import shard
from trainer_compiler.plan.cost import CostModel
from trainer_compiler.plan.schedule import Schedule, schedule
from trainer_compiler.spec.tower import TowerSpec
from trainer_runtime.program import IMAGE_EMBEDDINGS, TowerEntry

# In tokens. A smaller pass would not fill a GPU, and the models' processor gives no larger image.
SMALLEST_PASS, LARGEST_PASS = 256, 16384


class TowerPlan:
    def __init__(self, spec: TowerSpec, cost: CostModel) -> None:
        self.spec, self._cost = spec, cost
        self._most_tokens = min(round_up(cost.job.seq_len, VECTOR_SIZE), LARGEST_PASS)

    @cached_property
    def groups(self) -> list[Group]:
        return lay_out_groups(self._define(self._most_tokens).parameters, ranks=1)

    @cached_property
    def schedules(self) -> dict[TowerEntry, Schedule]:
        """Largest first, since the others' ports lie in its buffers."""
        sizes = {self._most_tokens: self._largest}
        for power in reversed(range(((self._most_tokens - 1) // SMALLEST_PASS).bit_length())):
            sizes[SMALLEST_PASS << power] = self._schedule(SMALLEST_PASS << power)
        return {TowerEntry(f"tower_{tokens}"): it for tokens, it in sizes.items()}

    @property
    def lasting_bytes(self) -> int:
        """What its weights and its own ports take for good."""
        return sum(it.size for it in self._largest.storages.all if it.lasting and it.name != IMAGE_EMBEDDINGS)

    @property
    def working_bytes(self) -> int:
        """The most that a pass needs beside those."""
        return int(self._largest.storages.live_bytes().max()) - self.lasting_bytes

    @cached_property
    def _largest(self) -> Schedule:
        return self._schedule(self._most_tokens)

    def _define(self, tokens: int) -> Definition:
        return define_tower(self.spec, tokens, self._cost.job.rank_len, self._cost.job.dtype)

    def _schedule(self, tokens: int) -> Schedule:
        tower = self._define(tokens)
        graph = shard(tower.graph, lay_out_groups(tower.parameters, ranks=1), ranks=1).graph
        return schedule(graph, self._cost, prefetch_depth=0)
