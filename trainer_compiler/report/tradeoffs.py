"""What other amounts of memory, on the GPU and on the host, would buy.

Each figure is the plan that a build with those limits gets. Only where such plans would take many times as
long as the build does the solver's estimate stand in, and the point then says so.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from trainer_compiler.plan.amounts import rounded_up
from trainer_compiler.plan.choose.solver import Solution
from trainer_compiler.plan.plan import Plan
from trainer_compiler.plan.planner import Planner
from trainer_compiler.report import Report, Row

# Where a curve's points lie between its least and its greatest budget. It bends most at the low end.
SPACING, SPARSE_SPACING = (0, 0.25, 1), (0, 1)
# By the nodes in its step: a larger job gets one sparse curve, and a yet larger one gets estimates.
MOST_NODES_FOR_DETAIL, MOST_NODES_FOR_PLANS = 1000, 4500
# More memory is advised, or drawn, only if it saves this share of the step.
WORTH_ADVISING = 0.005
# A budget within this multiple of the least is the low end of a sparse curve.
_NEAR = 1.05
# For what packing wastes.
_CLEARANCE = 1.025
# A job that needs less than this share of its budget has no choice to make.
_NEGLIGIBLE = 0.1
NO_TRADEOFFS: Report = {"with_more_host_memory": None, "budget_curves": []}
_SECONDS = "predicted_step_seconds"


def tradeoffs(plan: Plan, also_at: Iterable[int] = ()) -> Report:
    """The report's curves and its advice on host memory. `also_at` are budgets that the curve must show."""
    job = plan.job
    if plan.peak_bytes < _NEGLIGIBLE * job.memory_budget:
        return NO_TRADEOFFS
    own = _own_curve(plan, also_at)
    curves, advice = [{"host_memory": job.host_memory, "points": own}], None
    if not job.hardware.is_cpu and (usual := job.hardware.host_bytes) > job.host_memory:
        advice = _with_more_host_memory(plan, usual)
        if _is_detailed(plan) and (points := _curve_above(plan, own, usual)):
            curves.append({"host_memory": usual, "points": points})
    return {"with_more_host_memory": advice, "budget_curves": curves}


def _own_curve(plan: Plan, also_at: Iterable[int]) -> list[Row]:
    """The curve at the job's own host memory, without budgets that buy nothing over a smaller one."""
    job, host = plan.job, plan.job.host_memory
    low, high = _least_budget(plan, host), max(job.hardware.default_budget(job.ranks), job.memory_budget)
    if roomy := _estimate(plan, high, host):
        high = min(high, rounded_up(round(_CLEARANCE * roomy.peak_bytes), 3))
    shares = SPACING if _is_detailed(plan) else SPARSE_SPACING[job.memory_budget < _NEAR * low :]
    spread = (min(high, rounded_up(low + round(share * (high - low)), 3)) for share in shares if low < high)
    wanted = {budget for budget in (job.memory_budget, *also_at) if budget <= high}
    points: list[Row] = []
    for budget in sorted({*spread, *wanted}):
        if point := _point(plan, budget, host):
            if budget == job.memory_budget:
                points = [it for it in points if it[_SECONDS] >= point[_SECONDS]]
            if budget in wanted or not points or point[_SECONDS] <= points[-1][_SECONDS]:
                points.append(point)
    return points


def _curve_above(plan: Plan, own: list[Row], host: int) -> list[Row]:
    """The curve with more host memory, from its least budget for as long as that helps."""
    low = _least_budget(plan, host)
    points = [_point(plan, low, host)] if own and low < 0.98 * own[0]["memory_budget"] else []
    for without in own:
        points.append(_gain(plan, without, host))
        if not points[-1]:
            break
    return [point for point in points if point]


def _with_more_host_memory(plan: Plan, most: int) -> Row | None:
    """What the solver would use of all that a usual node offers, where that pays."""
    job = plan.job
    ample = _estimate(plan, job.memory_budget, most)
    host = min(rounded_up(ample.host_bytes, 2), most) if ample else 0
    point = (
        _gain(plan, _row(plan, job.memory_budget, plan.step_seconds), host)
        if host > job.host_memory
        else None
    )
    return point and {"host_memory": host} | point


def _gain(plan: Plan, without: Row, host: int) -> Row | None:
    """The point at the same budget with this much host memory, if it is faster."""
    point = _point(plan, without["memory_budget"], host)
    return point if point and point[_SECONDS] < (1 - WORTH_ADVISING) * without[_SECONDS] else None


def _point(plan: Plan, budget: int, host: int) -> Row | None:
    if (budget, host) == (plan.job.memory_budget, plan.job.host_memory):
        return _row(plan, budget, plan.step_seconds)
    if len(plan.training.graph.nodes) <= MOST_NODES_FOR_PLANS:
        other = Planner(replace(plan.job, memory_budget=budget, host_memory=host), plan.estimator).fastest()
        return _row(plan, budget, other.step_seconds) if other else None
    if not (estimate := _estimate(plan, budget, host)):
        return None
    # The solver errs at other limits much as it did at the plan's own.
    return _row(plan, budget, estimate.seconds * plan.step_seconds / plan.solution.seconds) | {
        "estimated": True
    }


def _is_detailed(plan: Plan) -> bool:
    return len(plan.training.graph.nodes) <= MOST_NODES_FOR_DETAIL


def _row(plan: Plan, budget: int, seconds: float) -> Row:
    tokens = plan.job.accumulation_steps * plan.job.data_ranks * plan.job.seq_len
    return {"memory_budget": budget, _SECONDS: seconds, "predicted_tokens_per_second": tokens / seconds}


def _estimate(plan: Plan, budget: int, host: int) -> Solution | None:
    return next((it for _, it in plan.estimator.ranked(budget, host) if it.peak_bytes <= budget + 1), None)


def _least_budget(plan: Plan, host: int) -> int:
    """What the roomiest tiles need with full activation checkpointing. Below it, estimates are too rough."""
    estimator = plan.estimator
    return rounded_up(round(_CLEARANCE * estimator.checkpointed_bytes(estimator.tilings[0], host)), 3)
