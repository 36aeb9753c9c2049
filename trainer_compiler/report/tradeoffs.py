"""What other amounts of memory, on the card and on the host, would buy.

Each figure is the plan that a build with those flags gets. The planner's linear relaxation, which is quick,
only chooses which of them are worth planning.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

import numpy as np

from trainer_compiler.plan.amounts import rounded_up
from trainer_compiler.plan.draft import Plan
from trainer_compiler.plan.planner import Planner
from trainer_compiler.plan.solver import bound
from trainer_compiler.report import Report, Row

# Where a curve's points lie between its least and its greatest budget. It bends most at the low end.
SPACING, SPARSE_SPACING = (0, 0.12, 0.4, 1), (0, 1)
# Above this many values to choose for, a plan is no longer a small part of the build.
MANY_ITEMS = 1200
# More memory is advised, or drawn, only if it saves this share of the step.
WORTH_ADVISING = 0.005
# For what packing wastes.
_CLEARANCE = 1.025
# A job that needs less than this share of its budget has no choice to make.
_NEGLIGIBLE = 0.1
# Emitting and checking a Program takes as long as packing it so many times, and a node more for each launch.
_EMITTING = 3
_SPEED = "predicted_tokens_per_second"


def tradeoffs(plan: Plan, also_at: Iterable[int] = ()) -> Report:
    """`also_at` are budgets that must be on the curve, if they have a plan."""
    job, card = plan.job, plan.job.hardware
    if plan.peak_bytes < _NEGLIGIBLE * job.memory_budget:
        return {"with_more_host_memory": None, "budget_curves": [], "cut_short": []}

    builds, sparse = _OtherBuilds(plan), len(plan.draft.analysis.problem.items) > MANY_ITEMS
    # The advice comes first, in case the planner's effort runs out.
    host = builds.useful_host_memory()
    more_host = builds.gain_from(host, job.memory_budget) if host else None
    unplanned = ["with_more_host_memory"] if builds.is_cut_short else []
    own = builds.curve(SPARSE_SPACING if sparse else SPACING, {job.memory_budget, *also_at})
    curves = [{"host_memory": job.host_memory, "points": own}]
    may_park_more = not card.is_cpu and card.host_bytes > job.host_memory
    if own and may_park_more and not sparse and (points := builds.curve_above(own, card.host_bytes)):
        curves.append({"host_memory": card.host_bytes, "points": points})
    return {
        "with_more_host_memory": more_host and {"host_memory": host} | more_host,
        "budget_curves": curves,
        "cut_short": [*unplanned, "budget_curves"] if builds.is_cut_short else [],
    }


class _OtherBuilds:
    """Plans one job at other limits. A point is a budget with its predicted step and speed."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._job = plan, plan.job
        self._planner = plan.planner or Planner(plan.job, plan.draft.cost.timings)
        self._point = cache(self._plan_point)
        self.is_cut_short = False

    def curve(self, spacing: Iterable[float], wanted: set[int]) -> list[Row]:
        """With the job's own host memory. A budget that buys nothing over a smaller one is left out."""
        host = self._job.host_memory
        low, high = self._least_budget(host), _greatest_budget(self._plan)
        spread = (rounded_up(low + round(share * (high - low)), 3) for share in spacing if low < high)
        budgets = {min(budget, high) for budget in spread} | {budget for budget in wanted if budget <= high}
        # Roomy budgets are the quickest to plan, so they are the last to go if effort runs out.
        in_turn = sorted(budgets, key=lambda budget: (budget not in wanted, -budget))
        points: list[Row] = []
        for budget, point in sorted({budget: self._point(budget, host) for budget in in_turn}.items()):
            if point and (budget in wanted or not points or point[_SPEED] >= points[-1][_SPEED]):
                points.append(point)
        return points

    def curve_above(self, own: list[Row], host: int) -> list[Row]:
        """With more host memory, up to the greatest budget at which that helps."""
        budgets = [point["memory_budget"] for point in own]
        lowest = self._least_budget(host)
        below = self._point(lowest, host) if lowest < 0.98 * budgets[0] else None
        top = next(filter(None, (self.gain_from(host, budget) for budget in reversed(budgets))), None)
        points = [point for point in (below, top) if point]
        # In between, a point is planned only where the straight line would not clear the first curve.
        for without in own:
            budget, known = without["memory_budget"], [point["memory_budget"] for point in points]
            if top and budget < top["memory_budget"]:
                drawn = np.interp(budget, known, [point[_SPEED] for point in points], left=0)
                if drawn < without[_SPEED]:
                    if not (point := self.gain_from(host, budget)):  # so the line starts above this budget
                        points = [other for other in points if other["memory_budget"] > budget]
                    points = sorted(filter(None, [*points, point]), key=lambda point: point["memory_budget"])
        return points

    def useful_host_memory(self) -> int | None:
        """What the relaxation would use if it had all that a usual node offers, where that pays."""
        job, draft, usual = self._job, self._plan.draft, self._job.hardware.host_bytes
        if job.hardware.is_cpu or job.host_memory >= usual:
            return None
        estimator = self._planner.host_state_estimator(draft, job.memory_budget)
        without = estimator.estimate(draft.shape.placement, job.host_memory)
        best = estimator.best_from_drafted(usual, WORTH_ADVISING)
        if best.seconds >= (1 - WORTH_ADVISING) * without.seconds:
            return None
        host = min(rounded_up(best.host_bytes, 2), usual)
        return host if host > job.host_memory else None

    def gain_from(self, host: int, budget: int) -> Row | None:
        """The point with this much host memory, if it is faster than with the job's."""
        more, less = self._point(budget, host), self._point(budget, self._job.host_memory)
        return more if more and less and (1 - WORTH_ADVISING) * more[_SPEED] > less[_SPEED] else None

    def _plan_point(self, budget: int, host: int) -> Row | None:
        job = self._job
        is_own = (budget, host) == (job.memory_budget, job.host_memory)
        plan = self._plan if is_own else self._search(budget, host)
        if plan is None:
            return None
        seconds, tokens = plan.step_seconds, job.accumulation_steps * job.data_ranks * job.seq_len
        return {"memory_budget": budget, "predicted_step_seconds": seconds, _SPEED: tokens / seconds}

    def _search(self, budget: int, host: int) -> Plan | None:
        emitting = _EMITTING * len(self._plan.training.graph.nodes) + self._plan.draft.launches
        with self._planner.effort.while_it_lasts(reserved=emitting):
            return self._planner.search(budget, host)
        self.is_cut_short = True
        return None

    def _least_budget(self, host: int) -> int:
        """What the roomiest tiles need if every layer's input is kept or parked, and a little more.

        Below that the planner must drop inputs or shrink tiles, and a search takes many times as long.
        """
        problem = self._planner.roomiest.analysis.problem
        relaxed = bound(problem, None, host)
        assert relaxed is not None, "some amount of memory is always enough"
        inputs = [item for item in problem.items.values() if item.crosses]
        with_inputs = max(
            block.backward_bytes + sum(item.nbytes for item in inputs if item.home < index)
            for index, block in enumerate(problem.blocks)
        )
        return rounded_up(round(_CLEARANCE * max(relaxed.peak_bytes, with_inputs - host)), 3)


def _greatest_budget(plan: Plan) -> int:
    """The card's default budget, or less where that much would keep everything."""
    job, card, items = plan.job, plan.job.hardware, plan.draft.analysis.problem.items
    absent = sum(
        item.nbytes for name, item in items.items() if item.keepable and plan.choices[name] != "keep"
    )
    usual = card.default_budget(job.ranks)
    return min(max(usual, job.memory_budget), rounded_up(round(1.01 * (plan.peak_bytes + absent)), 3))
