"""Finds a job's fastest plan, and its smallest, by unrolling the solver's choices over the whole model."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from functools import cached_property

from trainer_compiler.plan.choose.estimator import WORTHWHILE, Estimator
from trainer_compiler.plan.choose.solver import Solution
from trainer_compiler.plan.choose.strategy import Strategy
from trainer_compiler.plan.plan import Plan
from trainer_compiler.plan.schedule import schedule
from trainer_compiler.spec import JobSpec

# The most plans that are packed for one strategy, and the most strategies that are tried once one has fitted.
MOST_PACKINGS, MOST_RIVALS = 5, 3
# Luck in packing does not bring a plan further below the smallest than this.
_LUCK = 1.01
# An estimate may be too high by this multiple of its doubt, where offloading spares large recomputations.
_OVERESTIMATE = 4


class Planner:
    def __init__(self, job: JobSpec, estimator: Estimator | None = None) -> None:
        """`estimator` may be that of a job which differs only in its limits on memory."""
        self.job, self.estimator = job, estimator or Estimator(job)

    def fastest(self) -> Plan | None:
        """The fastest plan within the job's limits, or None if there is none.

        It unrolls the most promising strategy, and another only if that still promises to be faster.
        """
        budget = self.job.memory_budget
        best, tried, rivals = None, list[Strategy](), MOST_RIVALS
        while rivals and (strategy := self._most_promising(best, tried)):
            tried.append(strategy)
            rivals -= best is not None
            best = self._faster(best, self._fit(strategy, self._to_beat(best, strategy)))
            if best is None and not self.fits(round(_LUCK * budget)):
                return None
        if best is None and self.fits(budget) and self.smallest and self.smallest.peak_bytes <= budget:
            return self.smallest
        return best

    def fits(self, budget: int) -> bool:
        """Whether `smallest` is within this budget. It is unrolled only if its estimate leaves doubt."""
        if not (estimate := self.estimator.smallest(self.job.host_memory)):
            return False
        _, least = estimate
        if -_OVERESTIMATE * least.doubt_bytes <= budget - least.peak_bytes <= least.doubt_bytes:
            return self.smallest is not None and self.smallest.spare_bytes(budget) >= 0
        return least.peak_bytes < budget

    @cached_property
    def smallest(self) -> Plan | None:
        """The plan that needs the least GPU memory, so that any budget of at least its peak gets a plan."""
        least = self.estimator.smallest(self.job.host_memory)
        return self.unroll(*least) if least else None

    def unroll(self, strategy: Strategy, solution: Solution) -> Plan:
        """Lowers the whole model, carries out the solver's choices, and schedules the result."""
        model, lowered, activations = self.estimator.whole(strategy.tiling, strategy.shards_frozen)
        choices = activations.named(solution.choices)
        graph = activations.apply(choices, solution.placement.inputs)
        training = schedule(graph, self.estimator.cost, strategy.prefetch_depth)
        return Plan(
            self.job, self.estimator, strategy, solution, model, lowered, activations, choices, training
        )

    def _most_promising(self, best: Plan | None, tried: list[Strategy]) -> Strategy | None:
        beaten = [it for it in tried if not best or it != best.strategy]
        ranked = self.estimator.ranked(self.job.memory_budget, self.job.host_memory, without=beaten)
        return next(
            (it for it, bound in ranked if it not in tried and bound.seconds < self._to_beat(best, it)), None
        )

    def _to_beat(self, best: Plan | None, strategy: Strategy) -> float:
        """The estimate below which a strategy is worth unrolling. Two that differ only in tiles err alike."""
        if best is None:
            return math.inf
        errs_alike = replace(strategy, tiling=best.strategy.tiling) == best.strategy
        seconds = best.solution.seconds if errs_alike else best.step_seconds
        handicap = self.estimator.handicap
        return (1 - WORTHWHILE) * seconds * handicap(best.strategy) / handicap(strategy)

    def _fit(self, strategy: Strategy, to_beat: float) -> Plan | None:
        """Solves and packs, and corrects the solver's budget by what the packed arena is over or under."""
        solver, budget, host = self.estimator.solver(strategy), self.job.memory_budget, self.job.host_memory
        best: Plan | None = None
        allowed, too_much = budget, sys.maxsize
        for attempt in range(MOST_PACKINGS):
            # Where the solver sees no way, it may still be wrong by a little.
            solution = solver.fastest(allowed, host) or (None if best else solver.smallest(host))
            if solution is None or solution.seconds > to_beat or not _is_cheaper(solution, best):
                break
            if solution.peak_bytes >= min(too_much, _LUCK * max(allowed, budget)):
                break
            plan = self.unroll(strategy, solution)
            if (spare := plan.spare_bytes(budget)) >= 0:
                best = self._faster(best, plan)
            else:
                too_much = solution.peak_bytes
            allowed = min(solution.peak_bytes + spare, too_much) - (budget >> 12 << attempt)
            if best and not _is_cheaper(solver.bound(allowed, host), best):
                break
        return best

    def _faster(self, *plans: Plan | None) -> Plan | None:
        handicap = self.estimator.handicap
        return min(filter(None, plans), key=lambda it: handicap(it.strategy) * it.step_seconds, default=None)


def _is_cheaper(solution: Solution | None, plan: Plan | None) -> bool:
    """Whether a solution is worth unrolling beside a plan that the same solver gave."""
    return solution is not None and (
        plan is None or solution.price < (1 - WORTHWHILE / 2) * plan.solution.price
    )
