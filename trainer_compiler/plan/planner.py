"""Searches tilings, prefetch depths and saved values for the fastest schedule that fits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile

from trainer_compiler.ir import Graph
from trainer_compiler.models import Definition
from trainer_compiler.models.network import LOSS, MLP
from trainer_compiler.ops.launch.implementation import ceil_div, round_up
from trainer_compiler.passes.lowering import Lowered, lower
from trainer_compiler.passes.rematerialise import Choice
from trainer_compiler.passes.trainable import define_trainable
from trainer_compiler.plan.amounts import rounded_up
from trainer_compiler.plan.cost import CostModel
from trainer_compiler.plan.host_state import HostStateEstimator
from trainer_compiler.plan.limits import MOST_LAUNCHES, count_launches, require_few_layers
from trainer_compiler.plan.placement import Placement, Placements
from trainer_compiler.plan.problem import Analysis
from trainer_compiler.plan.schedule import Memory, Schedule, schedule
from trainer_compiler.plan.solver import Solution, any_within, fastest, leanest
from trainer_compiler.spec import JobSpec

# From roomy to tight: tokens in a tile of the head, tiles of the MLP, bytes of workspace, prefetch depth.
LADDER = (
    (4096, 1, 2_500_000_000, 1),
    (2048, 2, 2_500_000_000, 1),
    (1024, 4, 1_250_000_000, 1),
    (512, 4, 600_000_000, 0),
)
MOST_HEAD_TILES = 64
SMALLEST_MLP_TILE = 1024
TILE_MULTIPLE = 128
# The cost model flatters small tiles, so a tighter or deeper shape must win by this share.
WORTHWHILE = 0.003
FIT_ATTEMPTS = 5
_BUDGET_DIGITS = 4
# The share of the budget that is left for packing, when choosing how much state must leave the card.
_PACKING_ROOM = 0.02
# Up to this multiple of the budget, only packing can tell whether a solver's choices fit.
_DOUBTFUL = 1.1
# A plan that leaves this share of its budget unused is offered more, so many times.
_WORTH_FILLING, _FILL_ATTEMPTS = 0.02, 2


@dataclass(frozen=True)
class Shape:
    head_tile: int  # tokens
    mlp_tile: int
    workspace_bytes: int  # for an operator that can use more to go faster
    prefetch_depth: int
    placement: Placement = field(default_factory=Placement)


class Draft:
    """A job lowered at one choice of tile sizes, before the solver says what to keep or recompute."""

    def __init__(self, job: JobSpec, model: Definition, cost: CostModel, shape: Shape) -> None:
        self.job, self.model, self.cost, self.shape = job, model, cost, shape
        # Fusion is priced by predictions alone: a tuned time against an untuned one would decide by noise.
        tiles, price = {LOSS: shape.head_tile, MLP: shape.mlp_tile}, CostModel(job).seconds
        self.lowered: Lowered = lower(model, job, tiles, shape.workspace_bytes, price)
        self.analysis = Analysis(self.lowered.training, cost, shape.prefetch_depth)
        self._solutions: dict[tuple[int, int], Solution | None] = {}

    @cached_property
    def evaluation(self) -> Schedule:
        return schedule(self.lowered.evaluation, self.cost, self.shape.prefetch_depth)

    @cached_property
    def launches(self) -> int:
        return count_launches(self.lowered.training, self.cost)

    def solve(self, budget: int, host_memory: int | None = None) -> Solution | None:
        host = self.job.host_memory if host_memory is None else host_memory
        host -= self.shape.placement.host_bytes
        if (budget, host) not in self._solutions:
            self._solutions[budget, host] = fastest(self.analysis.problem, budget, host)
        return self._solutions[budget, host]

    def realise(self, solution: Solution) -> Plan:
        training = schedule(self.analysis.apply(solution.choices), self.cost, self.shape.prefetch_depth)
        return Plan(self, solution.choices, training, Memory([training, self.evaluation]))

    def at_least_memory(self, host_memory: int) -> Plan | None:
        """The fastest choices within about the least memory that the solver knows for this draft."""
        least = leanest(self.analysis.problem, host_memory - self.shape.placement.host_bytes).peak_bytes
        solution = self.solve(least + (least >> 10), host_memory)
        return self.realise(solution) if solution else None

    def fit(
        self, solution: Solution | None, limit: int | None = None, host_memory: int | None = None
    ) -> Plan | None:
        """Tightens the solver's budget until the packed arena is within `limit`, or else the job's budget."""
        budget = limit = self.job.memory_budget if limit is None else limit
        for attempt in range(FIT_ATTEMPTS):
            if solution is None:
                break
            plan = self.realise(solution)
            excess = plan.peak_bytes - limit
            if excess <= 0:
                return plan
            budget = min(budget, solution.peak_bytes) - excess - (budget >> 10 << attempt)
            solution = self.solve(budget, host_memory)
        return None


@dataclass(frozen=True)
class Plan:
    draft: Draft
    choices: Mapping[str, Choice]  # by the names of `draft.analysis.problem.items`
    training: Schedule
    memory: Memory
    planner: Planner | None = field(default=None, compare=False)  # whose drafts can plan for other budgets

    @property
    def job(self) -> JobSpec:
        return self.draft.job

    @property
    def graphs(self) -> dict[str, Graph]:
        """The graph after each pass, in order, followed by the graph that evaluates."""
        final = {"schedule": self.training.graph, "evaluation": self.draft.evaluation.graph}
        return {**self.draft.lowered.after, **final}

    @property
    def peak_bytes(self) -> int:
        return self.memory.arena_bytes["device"]

    @property
    def predicted_seconds(self) -> dict[str, float]:
        """The predicted time of each entry point."""
        timeline = self.training.timeline
        return {
            "micro_step": timeline.update_start,
            "update": timeline.end - timeline.update_start,
            "evaluate": self.draft.evaluation.timeline.end,
        }

    @property
    def step_seconds(self) -> float:
        """The predicted time of an update with its micro-steps."""
        seconds = self.predicted_seconds
        return self.job.accumulation_steps * seconds["micro_step"] + seconds["update"]

    @property
    def contention_seconds(self) -> float:
        """The part of a micro-step that is due to the multiprocessors that NCCL holds."""
        timeline = self.training.timeline
        return timeline.update_start - (self.training.rehearsed or timeline).update_start

    @property
    def recomputed_share(self) -> float:
        """The part of the predicted time that goes into remaking or fetching values for backward."""
        nodes = (node for node in self.training.graph.nodes if node.phase == "recompute")
        return sum(map(self.draft.cost.seconds, nodes)) / self.training.timeline.end

    @property
    def model_flops(self) -> int:
        """The FLOPs of a micro-step, without recomputation."""
        return sum(node.operator.flops(node.input_types) for node in self.draft.lowered.training.nodes)

    @property
    def peak_flops(self) -> float:
        """What an MFU of 100% stands for: each product at the peak rate of its own precision."""
        nodes = self.draft.lowered.training.nodes
        as_bf16 = sum(node.operator.flops(node.input_types) / node.operator.peak_multiple for node in nodes)
        return self.job.hardware.peak_flops * (self.model_flops / as_bf16)


class Planner:
    def __init__(self, job: JobSpec, timings: Mapping[str, float] | None = None) -> None:
        require_few_layers(job)
        self.job, self.cost = job, CostModel(job, timings)
        self.model = define_trainable(job)
        self.shapes = list(dict.fromkeys(_shapes(job.rank_len)))
        self._drafts: dict[Shape, Draft] = {}

    @cached_property
    def placements(self) -> Placements:
        return Placements(self.model, self.job.ranks)

    def draft(self, shape: Shape) -> Draft:
        if shape not in self._drafts:
            self._drafts[shape] = Draft(self.job, self.placements.apply(shape.placement), self.cost, shape)
        return self._drafts[shape]

    def fastest(self) -> Plan | None:
        """None if nothing fits, or the row is too long."""
        budget = self.job.memory_budget
        if self.is_too_long:
            return None
        plan = self.search(budget, self.job.host_memory)
        if plan is None:
            plan = self.leanest if self.leanest.peak_bytes <= budget else self.smallest
        return replace(plan, planner=self) if plan.peak_bytes <= budget else None

    def search(self, budget: int, host_memory: int) -> Plan | None:
        """What a build with these limits would choose. It may find nothing close to the least budget."""
        plan = self._with_state_on_the_card(budget, host_memory)
        plan = plan or self._with_state_in_host(budget, host_memory)
        if plan is None:
            return None
        plan = self._refined(plan, budget, host_memory)
        rival = self._with_more_state_in_host(plan, budget, host_memory)
        return rival if rival and rival.step_seconds < (1 - WORTHWHILE) * plan.step_seconds else plan

    def host_state_estimator(self, draft: Draft, budget: int) -> HostStateEstimator:
        problem, placement = draft.analysis.problem, draft.shape.placement
        return HostStateEstimator(self.placements, problem, placement, self.job.accumulation_steps, budget)

    def _refined(self, plan: Plan, budget: int, host_memory: int) -> Plan:
        return _filled(self._deepened(plan, budget, host_memory), budget, host_memory)

    def _with_more_state_in_host(self, plan: Plan, budget: int, host_memory: int) -> Plan | None:
        """Worth planning where the room that it frees spares more recomputation than the update loses."""
        placement = plan.draft.shape.placement
        if plan.recomputed_share < WORTHWHILE or self.placements.leanest(host_memory).host_bytes == 0:
            return None
        best = self.host_state_estimator(plan.draft, budget).best_from_drafted(host_memory, WORTHWHILE)
        rival = self._first_fit(budget, host_memory, best.placement) if best.placement != placement else None
        return rival and self._refined(rival, budget, host_memory)

    def _with_state_on_the_card(self, budget: int, host_memory: int) -> Plan | None:
        """Sharding frozen weights costs their gathers, and pays if it spares enough recomputation."""
        whole = self._first_fit(budget, host_memory, Placement())
        if not self.placements.can_shard_frozen or (whole and whole.recomputed_share < WORTHWHILE):
            return whole
        sharded = self._first_fit(budget, host_memory, Placement(shards_frozen=True))
        return min(filter(None, (whole, sharded)), key=lambda plan: plan.training.timeline.end, default=None)

    def _with_state_in_host(self, budget: int, host_memory: int) -> Plan | None:
        """For a job that does not fit otherwise. It moves as much as gives the shortest step."""
        on_card, most = self.placements.leanest(0), self.placements.leanest(host_memory)
        if most == on_card or self.least_estimate(host_memory) > budget:
            return None
        if self.least_estimate(host_memory, on_card) <= _DOUBTFUL * budget:  # it may only just fit without
            lean = self._leanest(host_memory, on_card)
            lean = lean if lean.peak_bytes <= budget else self._smallest(lean, host_memory)
            if lean.peak_bytes <= budget:
                return lean
        roomiest = self.draft(replace(self.shapes[0], placement=on_card))
        estimator = self.host_state_estimator(roomiest, round((1 - _PACKING_ROOM) * budget))
        best = estimator.best_to_fit(host_memory)
        plans = (self._first_fit(budget, host_memory, it) for it in dict.fromkeys((best, most)))
        return next(filter(None, plans), None)

    def least_estimate(self, host_memory: int, placement: Placement | None = None) -> int:
        """The solver's least budget, which takes no new draft to find, and knows nothing of packing."""
        moved = (placement or self.placements.leanest(host_memory)).host_bytes
        problem = self._tightest(self.placements.leanest(0)).analysis.problem
        return leanest(problem, host_memory - moved).peak_bytes - moved

    @property
    def is_too_long(self) -> bool:
        """Whether even the roomiest shape, which launches the fewest kernels, launches too many."""
        return self.draft(self.shapes[0]).launches > MOST_LAUNCHES

    @cached_property
    def leanest(self) -> Plan:
        """Any budget of at least its `peak_bytes` gets a plan. It is quick to find, and nearly the least."""
        return self.leanest_with(self.job.host_memory)

    def leanest_with(self, host_memory: int) -> Plan:
        return self._leanest(host_memory, self.placements.leanest(host_memory))

    def _leanest(self, host_memory: int, placement: Placement) -> Plan:
        draft = self._tightest(placement)
        return draft.realise(leanest(draft.analysis.problem, host_memory - placement.host_bytes))

    def _tightest(self, placement: Placement) -> Draft:
        drafts = (self.draft(replace(shape, placement=placement)) for shape in reversed(self.shapes))
        within_limit = (draft for draft in drafts if draft.launches <= MOST_LAUNCHES)
        return next(within_limit, None) or self.draft(replace(self.shapes[0], placement=placement))

    @cached_property
    def smallest(self) -> Plan:
        """A plan such that a budget 1% below its peak gets none."""
        return self._smallest(self.leanest, self.job.host_memory)

    def _smallest(self, best: Plan, host_memory: int) -> Plan:
        """Improves on a leanest plan, with the same placement.

        Packing wastes more of one plan than of another, so the leanest choices need not make the smallest
        arena. The fastest choices in as little memory often pack better. From the better of those two, this
        searches as a build would, at ever lower budgets.
        """
        problem, placement = best.draft.analysis.problem, best.draft.shape.placement
        percent, host = 1, host_memory - placement.host_bytes
        if rival := any_within(problem, leanest(problem, host).peak_bytes * 1002 // 1000, host):
            best = min(best, best.draft.realise(rival), key=lambda plan: plan.peak_bytes)
        while True:
            budget = rounded_up(best.peak_bytes, _BUDGET_DIGITS) * (100 - percent) // 100
            plan = self._first_fit(budget, host_memory, placement)
            if plan is None and percent == 1:
                return best
            best, percent = (plan, min(2 * percent, 16)) if plan else (best, 1)

    @property
    def least_budget(self) -> int:
        return rounded_up(self.smallest.peak_bytes, _BUDGET_DIGITS)

    def _first_fit(self, budget: int, host_memory: int, placement: Placement) -> Plan | None:
        """A roomier draft that was tightened too far may still fit at its least memory, and be faster."""
        missed: list[Draft] = []
        for draft, solution in self._promising(budget, host_memory, placement):
            if plan := draft.fit(solution, budget, host_memory):
                rivals = (roomier.at_least_memory(host_memory) for roomier in missed)
                fitting = [rival for rival in rivals if rival and rival.peak_bytes <= budget]
                return min([plan, *fitting], key=lambda plan: plan.training.timeline.end)
            missed += [draft] if solution else []
        return None

    def _drafts_from(self, rung: int, placement: Placement) -> Iterator[Draft]:
        drafts = (self.draft(replace(shape, placement=placement)) for shape in self.shapes[rung:])
        return takewhile(lambda draft: draft.launches <= MOST_LAUNCHES, drafts)

    def _promising(
        self, budget: int, host_memory: int, placement: Placement
    ) -> Iterator[tuple[Draft, Solution | None]]:
        """Goes down the ladder while that pays, gives the best rung, and then the tighter ones."""
        best: tuple[int, Solution] | None = None
        for rung, draft in enumerate(self._drafts_from(0, placement)):
            problem = draft.analysis.problem
            if problem.update_bytes > budget:
                return
            solution = draft.solve(budget, host_memory)
            if best and not (solution and solution.seconds < (1 - WORTHWHILE) * best[1].seconds):
                break
            if solution:
                best = rung, solution
                if solution.seconds < (1 + WORTHWHILE) * problem.base_seconds:
                    break
        if best:
            yield self.draft(replace(self.shapes[best[0]], placement=placement)), best[1]
            for draft in self._drafts_from(best[0] + 1, placement):
                yield draft, draft.solve(budget, host_memory)

    def _deepened(self, plan: Plan, budget: int, host_memory: int) -> Plan:
        """Prefetches further ahead if the compute stream waits for others and that helps."""
        timeline, shape = plan.training.timeline, plan.draft.shape
        if sum(timeline.exposed.values()) < 3 * WORTHWHILE * timeline.end:
            return plan
        draft = self.draft(replace(shape, prefetch_depth=shape.prefetch_depth + 1))
        deeper = draft.fit(draft.solve(budget, host_memory), budget, host_memory)
        return deeper if deeper and deeper.training.timeline.end < (1 - WORTHWHILE) * timeline.end else plan


def _filled(plan: Plan, budget: int, host_memory: int) -> Plan:
    """Offers the solver what the packed arena left of the budget, since it counts some kept values twice."""
    draft, unused = plan.draft, budget - plan.peak_bytes
    if unused < _WORTH_FILLING * budget or plan.recomputed_share < WORTHWHILE:
        return plan
    for _ in range(_FILL_ATTEMPTS):
        solution = draft.solve(budget + unused, host_memory) if unused > 0 else None
        fuller = draft.realise(solution) if solution else plan
        if fuller.peak_bytes <= budget:
            return min(plan, fuller, key=lambda it: it.training.timeline.end)
        unused -= fuller.peak_bytes - budget
    return plan


def _shapes(tokens: int) -> Iterator[Shape]:
    def evened(most: int) -> int:
        return min(tokens, round_up(ceil_div(tokens, ceil_div(tokens, most)), TILE_MULTIPLE))

    for head_tile, mlp_tiles, workspace_bytes, depth in LADDER:
        head = evened(max(head_tile, ceil_div(tokens, MOST_HEAD_TILES)))
        yield Shape(head, evened(max(SMALLEST_MLP_TILE, ceil_div(tokens, mlp_tiles))), workspace_bytes, depth)
