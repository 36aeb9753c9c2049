"""What other amounts of memory, on the card and on the host, would buy.

Planning again for each would take too long. These figures come from the planner's linear relaxation at the
plan's own tile sizes, as differences from the plan's predicted step.
"""

from __future__ import annotations

from functools import cache

from trainer_compiler.plan.planner import Plan
from trainer_compiler.plan.solver import Solution, bound
from trainer_compiler.report import Report, Row
from trainer_compiler.report.step import step_seconds

# Where a curve's points lie between its least and its greatest budget. It bends most at the low end.
SPACING, SPARSE_SPACING = (0, 0.04, 0.15, 0.45, 1), (0, 0.15, 1)
# Above this many values to choose for, a solve is no longer a small part of the build.
MANY_ITEMS = 2000
# More host memory is advised only if it saves this share of the step.
WORTH_ADVISING = 0.005


def tradeoffs(plan: Plan) -> Report:
    job, problem = plan.job, plan.draft.analysis.problem

    @cache
    def solve(budget: int | None, host: int) -> Solution | None:
        return bound(problem, budget, host)

    def least(host: int) -> int:
        solution = solve(None, host)
        assert solution is not None, "some amount of memory is always enough"
        return solution.peak_bytes + 1 + solution.peak_bytes // 1000

    own = solve(job.memory_budget, job.host_memory) or solve(least(job.host_memory), job.host_memory)
    assert own is not None

    def point(solution: Solution) -> Row:
        seconds = step_seconds(plan) + job.accumulation_steps * (solution.seconds - own.seconds)
        return {
            "predicted_step_seconds": seconds,
            "predicted_tokens_per_second": job.accumulation_steps * job.ranks * job.seq_len / seconds,
        }

    def curve(host: int, spacing: tuple[float, ...]) -> Row:
        low, high = least(host), _greatest_budget(plan)
        budgets = {round(low + share * (high - low)) for share in spacing if low < high}
        solutions = {budget: solve(budget, host) for budget in budgets}
        solutions[min(job.memory_budget, high)] = solve(job.memory_budget, host)
        points = [{"memory_budget": b} | point(s) for b in sorted(solutions) if (s := solutions[b])]
        return {"host_memory": None if host > job.host_memory else host, "points": points}

    sparse = len(problem.items) > MANY_ITEMS
    curves, more_host = [curve(job.host_memory, SPARSE_SPACING if sparse else SPACING)], None
    plenty = sum(item.nbytes for item in problem.items.values())
    if plenty > job.host_memory and not job.hardware.is_cpu:
        parked = solve(job.memory_budget, plenty)
        if parked and parked.seconds < (1 - WORTH_ADVISING) * own.seconds:
            more_host = {"host_memory": parked.host_bytes} | point(parked)
        if not sparse:
            curves.append(curve(plenty, SPARSE_SPACING))
    return {"with_more_host_memory": more_host, "budget_curves": curves}


def _greatest_budget(plan: Plan) -> int:
    """The card's default budget, or less where that much would keep everything."""
    job, items = plan.job, plan.draft.analysis.problem.items
    absent = sum(
        item.nbytes for name, item in items.items() if item.keepable and plan.choices[name] != "keep"
    )
    card = job.hardware.memory_bytes - job.hardware.reserve_bytes
    return min(max(card, job.memory_budget), plan.peak_bytes + absent)
