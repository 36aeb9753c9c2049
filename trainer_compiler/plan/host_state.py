"""How much optimizer state is worth keeping in host memory, by the solver's linear relaxation."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from trainer_compiler.plan.placement import Placement, Placements
from trainer_compiler.plan.problem import Problem
from trainer_compiler.plan.solver import bound

# Amounts are tried in so many steps through the moments, and as many through the master weights.
_STEPS = 8


@dataclass(frozen=True)
class Estimate:
    placement: Placement
    seconds: float  # of a step; infinite if nothing fits
    host_bytes: int  # of state and parked values together


@dataclass(frozen=True)
class HostStateEstimator:
    """Each byte of state that leaves the card lengthens the update, and frees one in every micro-step.

    So one draft's problem can stand for every placement, with its budget raised by the bytes that leave.
    """

    placements: Placements
    problem: Problem
    drafted: Placement  # that `problem` was measured with
    micro_steps: int
    budget: int

    def estimate(self, placement: Placement, host_memory: int) -> Estimate:
        moved = placement.host_bytes
        solution = bound(self.problem, self.budget + moved - self.drafted.host_bytes, host_memory - moved)
        if solution is None:
            return Estimate(placement, math.inf, moved)
        transfers = self.placements.link_bytes(placement, self.micro_steps) / self.problem.host_rate
        return Estimate(
            placement, self.micro_steps * solution.seconds + transfers, moved + solution.host_bytes
        )

    def best_to_fit(self, host_memory: int) -> Placement:
        """The most is tried first, so that it is chosen if no estimate fits."""
        estimates = (self.estimate(it, host_memory) for it in self.placements.spread(host_memory, _STEPS))
        return min(estimates, key=lambda estimate: estimate.seconds).placement

    def best_from_drafted(self, host_memory: int, worthwhile: float) -> Estimate:
        """Moves more state than the draft does only if that saves the share `worthwhile` of the step."""
        best = drafted = self.estimate(self.drafted, host_memory)
        amounts = (it.host_bytes for it in reversed(self.placements.spread(host_memory, _STEPS)))
        for amount in (amount for amount in amounts if amount > self.drafted.host_bytes):
            further = self.estimate(replace(self.drafted, host_bytes=amount), host_memory)
            if further.seconds >= best.seconds:  # the step is convex in the amount
                break
            best = further
        return best if best.seconds < (1 - worthwhile) * drafted.seconds else drafted
