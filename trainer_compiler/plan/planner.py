"""Finds a job's fastest plan, and the least memory that it can do with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from trainer_compiler.passes.trainable import define_trainable
from trainer_compiler.plan.amounts import rounded_up
from trainer_compiler.plan.cost import CostModel
from trainer_compiler.plan.draft import Draft, Plan, Shape, shapes_for
from trainer_compiler.plan.effort import Effort
from trainer_compiler.plan.host_state import HostStateEstimator
from trainer_compiler.plan.limits import MOST_NODES, require_few_layers
from trainer_compiler.plan.placement import Placement, Placements
from trainer_compiler.plan.search import Search
from trainer_compiler.plan.solver import any_within, leanest
from trainer_compiler.spec import JobSpec

_BUDGET_DIGITS = 4
# In a larger graph, the solver can take a minute to find nothing so near the least memory.
_MOST_NODES_FOR_A_RIVAL = 10_000


class Planner:
    def __init__(
        self, job: JobSpec, timings: Mapping[str, float] | None = None, effort: Effort | None = None
    ) -> None:
        require_few_layers(job)
        self.job, self.cost, self.effort = job, CostModel(job, timings), effort or Effort()
        self.model = define_trainable(job)
        self.shapes = list(dict.fromkeys(shapes_for(job.rank_len)))
        self._drafts: dict[Shape, Draft] = {}

    @cached_property
    def placements(self) -> Placements:
        return Placements(self.model, self.job.ranks)

    def draft(self, shape: Shape) -> Draft:
        if shape not in self._drafts:
            shallower = self._drafts.get(replace(shape, prefetch_depth=shape.prefetch_depth - 1))
            model = shallower.model if shallower else self.placements.apply(shape.placement)
            lowered = shallower.lowered if shallower else None
            self._drafts[shape] = Draft(self.job, model, self.cost, shape, self.effort, lowered)
        return self._drafts[shape]

    @property
    def roomiest(self) -> Draft:
        """With all state on the card. The limits on a job's size apply to this draft."""
        return self.draft(self.shapes[0])

    def fastest(self) -> Plan | None:
        """None if nothing fits, or the job is beyond a limit."""
        budget = self.job.memory_budget
        if self.is_too_large or self.is_too_long:
            return None
        plan = self.search(budget, self.job.host_memory)
        if plan is None:
            plan = self.leanest if self.leanest.peak_bytes <= budget else self.smallest
        return replace(plan, planner=self) if plan.peak_bytes <= budget else None

    def search(self, budget: int, host_memory: int) -> Plan | None:
        """What a build with these limits would choose. It may find nothing close to the least budget."""
        return Search(self, budget, host_memory).fastest()

    def host_state_estimator(self, draft: Draft, budget: int) -> HostStateEstimator:
        problem, placement = draft.analysis.problem, draft.shape.placement
        return HostStateEstimator(self.placements, problem, placement, self.job.accumulation_steps, budget)

    def least_estimate(self, host_memory: int, placement: Placement | None = None) -> int:
        """The solver's least budget, which takes no new draft to find, and knows nothing of packing."""
        moved = (placement or self.placements.leanest(host_memory)).host_bytes
        problem = self.tightest(self.placements.leanest(0)).analysis.problem
        self.effort.spend(len(problem.items))
        return leanest(problem, host_memory - moved).peak_bytes - moved

    @property
    def is_too_large(self) -> bool:
        return self.roomiest.nodes > MOST_NODES

    @property
    def leanest_builds(self) -> bool:
        """Whether `leanest` fits, in a job within the limits. Its tight shape mostly shows that already."""
        draft = self.leanest.draft
        if self.leanest.peak_bytes > self.job.memory_budget or draft.launches_too_many:
            return False
        return draft.nodes <= MOST_NODES or not self.is_too_large

    @property
    def is_too_long(self) -> bool:
        """Whether even the roomiest shape, which launches the fewest kernels, launches too many."""
        return self.roomiest.launches_too_many

    @cached_property
    def leanest(self) -> Plan:
        """Any budget of at least its `peak_bytes` gets a plan. It is quick to find, and nearly the least."""
        return self.leanest_with(self.job.host_memory)

    def leanest_with(self, host_memory: int, placement: Placement | None = None) -> Plan:
        placement = placement or self.placements.leanest(host_memory)
        draft = self.tightest(placement)
        return draft.realise(leanest(draft.analysis.problem, host_memory - placement.host_bytes))

    def tightest(self, placement: Placement) -> Draft:
        drafts = (self.draft(replace(shape, placement=placement)) for shape in reversed(self.shapes))
        within_limit = (draft for draft in drafts if not draft.launches_too_many)
        return next(within_limit, None) or self.draft(replace(self.shapes[0], placement=placement))

    @cached_property
    def smallest(self) -> Plan:
        """A plan such that a budget 1% below its peak gets none.

        Packing wastes more of one plan than of another, so the leanest choices need not make the smallest
        arena. The fastest choices in as little memory often pack better. From the better of those two, this
        searches as a build would, at ever lower budgets.
        """
        best, host_memory = self.leanest, self.job.host_memory
        problem, placement = best.draft.analysis.problem, best.draft.shape.placement
        percent, host = 1, host_memory - placement.host_bytes
        least = leanest(problem, host).peak_bytes * 1002 // 1000
        if best.draft.nodes <= _MOST_NODES_FOR_A_RIVAL and (rival := any_within(problem, least, host)):
            best = min(best, best.draft.realise(rival), key=lambda plan: plan.peak_bytes)
        while True:
            budget = rounded_up(best.peak_bytes, _BUDGET_DIGITS) * (100 - percent) // 100
            plan = Search(self, budget, host_memory).first_fit(placement)
            if plan is None and percent == 1:
                return best
            best, percent = (plan, min(2 * percent, 16)) if plan else (best, 1)

    @property
    def least_budget(self) -> int:
        return rounded_up(self.smallest.peak_bytes, _BUDGET_DIGITS)
