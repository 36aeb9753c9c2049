"""Searches placements, tilings, prefetch depths and saved values for the fastest plan within one budget."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from trainer_compiler.plan.draft import Draft, Plan, Shape
from trainer_compiler.plan.effort import SEARCH_NODES
from trainer_compiler.plan.placement import Placement
from trainer_compiler.plan.solver import Solution

if TYPE_CHECKING:
    from trainer_compiler.plan.planner import Planner

# The cost model flatters small tiles, so a tighter or deeper shape must win by this share.
WORTHWHILE = 0.003
# The share of the budget that is left for packing, when choosing how much state must leave the card.
_PACKING_ROOM = 0.02
# Up to this multiple of the budget, only packing can tell whether a solver's choices fit.
_DOUBTFUL = 1.1
# A plan that leaves this share of its budget unused is offered more, so many times.
_WORTH_FILLING, _FILL_ATTEMPTS = 0.02, 2


class Search:
    """It goes on until something fits, and then improves on that for as long as its effort lasts."""

    def __init__(self, planner: Planner, budget: int, host_memory: int) -> None:
        self._planner, self._budget, self._host_memory = planner, budget, host_memory
        self._plans_before: dict[Draft, int] = {}

    def fastest(self) -> Plan | None:
        """It may find nothing close to the least budget."""
        plan = self._with_state_on_the_card() or self._with_state_in_host()
        if plan is None:
            return None
        plan = self._filled(self._deepened(plan))
        rival = self._with_more_state_in_host(plan)
        return rival if rival and rival.step_seconds < (1 - WORTHWHILE) * plan.step_seconds else plan

    def first_fit(self, placement: Placement) -> Plan | None:
        """A roomier draft that was tightened too far may still fit at its least memory, and be faster."""
        missed: list[Draft] = []
        for draft, solution in self._promising(placement):
            if plan := draft.fit(solution, self._budget, self._host_memory):
                rivals = (it.at_least_memory(self._host_memory) for it in missed if self._affords(1, it))
                fitting = [rival for rival in rivals if rival and rival.peak_bytes <= self._budget]
                return min([plan, *fitting], key=_pass_seconds)
            missed += [draft] if solution else []
        return None

    def _draft(self, shape: Shape) -> Draft:
        draft = self._planner.draft(shape)
        self._plans_before.setdefault(draft, draft.plans_made)
        return draft

    def _affords(self, graphs: int, like: Draft) -> bool:
        """Whether it may lower or pack so many more graphs of that draft's size.

        A draft that an earlier search left behind counts too, or the report's plans would not be a build's.
        """
        spent = sum(it.nodes * (1 + it.plans_made - before) for it, before in self._plans_before.items())
        return spent + graphs * like.nodes <= SEARCH_NODES

    def _solve(self, draft: Draft, extra_bytes: int = 0) -> Solution | None:
        return draft.solve(self._budget + extra_bytes, self._host_memory)

    def _with_state_on_the_card(self) -> Plan | None:
        """Sharding frozen weights costs their gathers, and pays if it spares enough recomputation."""
        whole = self.first_fit(Placement())
        if not self._planner.placements.can_shard_frozen or (whole and whole.recomputed_share < WORTHWHILE):
            return whole
        sharded = self.first_fit(Placement(shards_frozen=True))
        return min(filter(None, (whole, sharded)), key=_pass_seconds, default=None)

    def _with_state_in_host(self) -> Plan | None:
        """For a job that does not fit otherwise. It moves as much as gives the shortest step."""
        planner, budget, host_memory = self._planner, self._budget, self._host_memory
        on_card, most = planner.placements.leanest(0), planner.placements.leanest(host_memory)
        if most == on_card or planner.least_estimate(host_memory) > budget:
            return None
        fitting = []
        if planner.least_estimate(host_memory, on_card) <= _DOUBTFUL * budget:  # it may just fit without
            self._draft(planner.tightest(on_card).shape)
            if (lean := planner.leanest_with(host_memory, on_card)).peak_bytes <= budget:
                fitting.append(lean)
        roomiest = self._draft(replace(planner.shapes[0], placement=on_card))
        estimator = planner.host_state_estimator(roomiest, round((1 - _PACKING_ROOM) * budget))
        plans = map(self.first_fit, dict.fromkeys((estimator.best_to_fit(host_memory), most)))
        fitting += islice(filter(None, plans), 1)
        return min(fitting, key=lambda plan: plan.step_seconds, default=None)

    def _with_more_state_in_host(self, plan: Plan) -> Plan | None:
        """Worth planning where the room that it frees spares more recomputation than the update loses."""
        may_move = self._planner.placements.leanest(self._host_memory).host_bytes > 0
        if not may_move or plan.recomputed_share < WORTHWHILE or not self._affords(5, plan.draft):
            return None
        estimator = self._planner.host_state_estimator(plan.draft, self._budget)
        placement = estimator.best_from_drafted(self._host_memory, WORTHWHILE).placement
        rival = self.first_fit(placement) if placement != plan.draft.shape.placement else None
        return rival and self._filled(self._deepened(rival))

    def _ladder(self, placement: Placement, rung: int = 0) -> Iterator[Draft]:
        for shape in self._planner.shapes[rung:]:
            draft = self._draft(replace(shape, placement=placement))
            if draft.launches_too_many:
                return
            yield draft

    def _promising(self, placement: Placement) -> Iterator[tuple[Draft, Solution | None]]:
        """Goes down the ladder while that pays, gives the best rung, and then the tighter ones."""
        best: tuple[int, Draft, Solution] | None = None
        for rung, draft in enumerate(self._ladder(placement)):
            problem = draft.analysis.problem
            if problem.update_bytes > self._budget:
                return
            solution = self._solve(draft)
            if rung == 0 and not solution and self._is_hopeless(placement):
                return
            if best and not (solution and solution.seconds < (1 - WORTHWHILE) * best[2].seconds):
                break
            if solution:
                best = rung, draft, solution
                if solution.seconds < (1 + WORTHWHILE) * problem.base_seconds or not self._affords(2, draft):
                    break
        if best:
            yield best[1], best[2]
            for draft in self._ladder(placement, best[0] + 1):
                yield draft, self._solve(draft)

    def _is_hopeless(self, placement: Placement) -> bool:
        """Where the tightest rung has no solution, those between need not be drafted."""
        return self._solve(self._draft(self._planner.tightest(placement).shape)) is None

    def _deepened(self, plan: Plan) -> Plan:
        """Prefetches further ahead if the compute stream waits for others and that helps."""
        timeline, shape = plan.training.timeline, plan.draft.shape
        if sum(timeline.exposed.values()) < 3 * WORTHWHILE * timeline.end or not self._affords(2, plan.draft):
            return plan
        draft = self._draft(replace(shape, prefetch_depth=shape.prefetch_depth + 1))
        deeper = draft.fit(self._solve(draft), self._budget, self._host_memory)
        return deeper if deeper and _pass_seconds(deeper) < (1 - WORTHWHILE) * timeline.end else plan

    def _filled(self, plan: Plan) -> Plan:
        """Offers the solver what packing left of the budget, since it counts some kept values twice."""
        draft, unused = plan.draft, self._budget - plan.peak_bytes
        if unused < _WORTH_FILLING * self._budget or plan.recomputed_share < WORTHWHILE:
            return plan
        for _ in range(_FILL_ATTEMPTS):
            solution = self._solve(draft, unused) if unused > 0 and self._affords(1, draft) else None
            fuller = draft.realise(solution) if solution else plan
            if fuller.peak_bytes <= self._budget:
                return min(plan, fuller, key=_pass_seconds)
            unused -= fuller.peak_bytes - self._budget
        return plan


def _pass_seconds(plan: Plan) -> float:
    """One micro-step and the update, which is enough to compare plans whose state lies in the same place."""
    return plan.training.timeline.end
