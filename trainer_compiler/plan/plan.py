"""What the planner decides, and the figures that follow from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from trainer_compiler.ir import Graph
from trainer_compiler.ir.graph import Role
from trainer_compiler.models import Definition
from trainer_compiler.passes.lowering import Lowered
from trainer_compiler.passes.offload_state import offload_state
from trainer_compiler.passes.rematerialise import Choice
from trainer_compiler.plan.choose.activations import Activations
from trainer_compiler.plan.choose.estimator import Estimator
from trainer_compiler.plan.choose.solver import Solution
from trainer_compiler.plan.choose.strategy import Strategy
from trainer_compiler.plan.cost import CostModel
from trainer_compiler.plan.memory.arena import Memory
from trainer_compiler.plan.schedule import Schedule, schedule
from trainer_compiler.plan.schedule.timeline import simulate
from trainer_compiler.spec import JobSpec
from trainer_runtime.program import Entry


@dataclass(frozen=True)
class Plan:
    """A whole model's training step and evaluation, in their final order and with their memory laid out."""

    job: JobSpec
    estimator: Estimator  # which can say what other limits would give
    strategy: Strategy
    solution: Solution
    model: Definition
    lowered: Lowered
    activations: Activations
    choices: Mapping[str, Choice]  # by the names of the activations
    training: Schedule

    @cached_property
    def evaluation(self) -> Schedule:
        return self._schedule(self.lowered.evaluation)

    @cached_property
    def forward_only(self) -> dict[Entry, Schedule]:
        """The schedule of each entry point that has no backward pass."""
        schedules: dict[Entry, Schedule] = {"evaluate": self.evaluation}
        if self.lowered.scoring:
            schedules["score"] = self._schedule(self.lowered.scoring)
        if self.estimator.tower:
            schedules.update(self.estimator.tower.schedules.items())
        return schedules

    @cached_property
    def memory(self) -> Memory:
        return Memory([it.storages for it in (self.training, *self.forward_only.values())])

    @property
    def cost(self) -> CostModel:
        return self.estimator.cost

    @property
    def graphs(self) -> dict[str, Graph]:
        """The graph after each pass, in order, followed by the graph that evaluates."""
        return {**self.lowered.after, "schedule": self.training.graph, "evaluation": self.evaluation.graph}

    @property
    def peak_bytes(self) -> int:
        return self.memory.arena_bytes["device"]

    def spare_bytes(self, budget: int) -> int:
        """What the arena leaves of a budget. It is not packed if the bytes live at once are already over."""
        live = int(self.training.storages.live_bytes().max())
        return budget - (live if live > budget else self.peak_bytes)

    def host_bytes(self, role: Role) -> int:
        """The size of the inputs of one role that lie in host memory."""
        return sum(it.size for it in self.training.storages.all if it.arena == "host" and it.role == role)

    @property
    def predicted_seconds(self) -> dict[str, float]:
        """The predicted time of each entry point."""
        timeline = self.training.timeline
        return {
            "micro_step": timeline.update_start,
            "update": timeline.end - timeline.update_start,
            "evaluate": self.evaluation.timeline.end,
        }

    @property
    def step_seconds(self) -> float:
        """The predicted time of an update with its micro-steps."""
        seconds = self.predicted_seconds
        return self.job.accumulation_steps * seconds["micro_step"] + seconds["update"]

    @property
    def contention_seconds(self) -> float:
        """The part of a micro-step that is due to the collectives' links and to NCCL's multiprocessors."""
        rehearsed = simulate(self.training.graph, self.cost, self.training.prefetch_depth, linked=False)
        return self.training.timeline.update_start - rehearsed.update_start

    @property
    def model_flops(self) -> int:
        """The FLOPs of a micro-step, without recomputation."""
        return sum(node.operator.flops(node.input_types) for node in self.lowered.training.nodes)

    @property
    def peak_flops(self) -> float:
        """What an MFU of 100% stands for: each matmul at the peak rate of its own precision."""
        nodes = self.lowered.training.nodes
        as_bf16 = sum(node.operator.flops(node.input_types) / node.operator.peak_multiple for node in nodes)
        return self.job.hardware.peak_flops * (self.model_flops / as_bf16)

    def _schedule(self, graph: Graph) -> Schedule:
        placed = offload_state(graph, self.solution.placement.inputs)
        return schedule(placed, self.cost, self.strategy.prefetch_depth)
