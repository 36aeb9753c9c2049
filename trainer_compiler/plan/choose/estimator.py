"""Estimates a job's step and memory under any limits, without lowering the whole model."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial

from trainer_compiler.models import Definition
from trainer_compiler.passes.groups import Group, lay_out_groups
from trainer_compiler.passes.lowering import Lowered
from trainer_compiler.passes.trainable import define_trainable
from trainer_compiler.plan.choose.activations import Activations
from trainer_compiler.plan.choose.periods import Periods
from trainer_compiler.plan.choose.placement import equal_blocks, shard_bytes, shard_frozen, state_bytes
from trainer_compiler.plan.choose.problem import measure
from trainer_compiler.plan.choose.solver import Solution, Solver
from trainer_compiler.plan.choose.strategy import Strategy, Tiling, tilings_for
from trainer_compiler.plan.cost import CostModel
from trainer_compiler.plan.tower import TowerPlan
from trainer_compiler.spec import JobSpec

# In a micro-step. Attention's backward pass launches kernels in proportion to the square of the row's length.
MOST_LAUNCHES = 100_000
# A smaller share of the step is not worth seeking, nor worth a step towards smaller tiles, which the cost
# model flatters.
WORTHWHILE = 0.002
# Up to this multiple of a budget, only packing can tell whether an estimate fits.
DOUBT = 1.02

Estimate = tuple[Strategy, Solution]


class Estimator:
    """Lowers a sample of the model's blocks for each strategy that it is asked about, and remembers it."""

    def __init__(self, job: JobSpec, timings: Mapping[str, float] | None = None) -> None:
        self._job, self.cost, self.model = job, CostModel(job, timings), define_trainable(job)
        self.tilings = list(dict.fromkeys(tilings_for(job.rank_len)))
        may_shard = job.ranks > 1 and not all(it.policy.trained for it in self.model.parameters)
        self.shardings = [False, True] if may_shard else [False]  # of the frozen weights
        self.tower = TowerPlan(job.tower, self.cost) if job.tower else None
        self._periods = Periods.of(self.model)
        self.solver, self.smallest = cache(self._solver), cache(self._smallest)
        self._bound = cache(self._relax)
        self._sample = cache(partial(self._lower, self._periods.sample(self.model)))
        self._groups, self.whole = cache(self._lay_out_groups), cache(partial(self._lower, self.model))

    def ranked(self, budget: int, host_memory: int, without: Collection[Strategy] = ()) -> list[Estimate]:
        """The strategies that may fit these limits, fastest first, with the solver's bound for each."""
        if self.least_state_bytes(host_memory) > budget:
            return []
        candidates = self._candidates(budget, host_memory, without)
        return sorted(candidates, key=lambda it: self.handicap(it[0]) * it[1].seconds)

    def handicap(self, strategy: Strategy) -> float:
        """What the strategy's predicted time is multiplied by, to compare it with another's."""
        return 1 + WORTHWHILE * (self.tilings.index(strategy.tiling) + (strategy.prefetch_depth > 1))

    def least_state_bytes(self, host_memory: int) -> int:
        """What no plan can do with less than. It takes no lowering to know."""
        groups = self._groups(self.shardings[-1])
        movable = sum(len(it.policy.state) * shard_bytes(it, self._job.ranks) for it in groups)
        tower = self.tower.lasting_bytes if self.tower else 0
        return state_bytes(groups, self._job) + tower - min(movable, host_memory)

    def checkpointed_bytes(self, tiling: Tiling, host_memory: int) -> int:
        """About the least GPU memory in which every block's input is held. Below it, steps lengthen fast."""
        return self.solver(Strategy(tiling, 1, self.shardings[-1])).checkpointed_bytes(host_memory)

    def _smallest(self, host_memory: int) -> Estimate | None:
        """The choices that need the least GPU memory. None if every tiling launches too many kernels."""
        for tiling in reversed(self.tilings):
            strategy = Strategy(tiling, 0, self.shardings[-1])
            if (solver := self.solver(strategy)).problem.launches > MOST_LAUNCHES:
                continue
            found = [(strategy, solver.smallest(host_memory))]
            # Without prefetching, offloaded master weights arrive while their own block needs the room.
            if found[0][1] is None or found[0][1].placement.masters:
                ahead = replace(strategy, prefetch_depth=1)
                found.append((ahead, self.solver(ahead).smallest(host_memory)))
            return min(
                ((it, least) for it, least in found if least), key=lambda it: it[1].peak_bytes, default=None
            )
        return None

    def _candidates(self, budget: int, host_memory: int, without: Collection[Strategy]) -> Iterator[Estimate]:
        """Estimates strategies from roomy to tight, until smaller tiles cost more time than they save."""
        for shards_frozen in self.shardings:
            shortest = math.inf
            for tiling in self.tilings:
                strategies = (it for it in self._depths(tiling, shards_frozen) if it not in without)
                found = [(it, bound) for it in strategies if (bound := self._bound(it, budget, host_memory))]
                yield from found
                if not found:
                    if not without and self._is_hopeless(shards_frozen, budget, host_memory):
                        break
                    continue
                best = min((bound for _, bound in found), key=lambda it: it.seconds)
                if best.saving_seconds < WORTHWHILE * best.seconds or DOUBT * best.peak_bytes < budget:
                    return
                shortest = min(shortest, best.seconds)
                if best.seconds - best.saving_seconds > shortest:
                    break

    def _is_hopeless(self, shards_frozen: bool, budget: int, host_memory: int) -> bool:
        """Whether even the tightest tiles are over the budget, so that the others need not be lowered."""
        tightest = (Strategy(self.tilings[-1], depth, shards_frozen) for depth in (0, 1))
        return not any(self._bound(strategy, budget, host_memory) for strategy in tightest)

    def _depths(self, tiling: Tiling, shards_frozen: bool) -> Iterator[Strategy]:
        """Prefetching goes deeper where the compute stream waits, and stops only as a last resort."""
        usual = Strategy(tiling, 1, shards_frozen)
        if (problem := self.solver(usual).problem).launches <= MOST_LAUNCHES:
            yield usual
            if problem.waiting_share > 4 * WORTHWHILE:
                yield Strategy(tiling, 2, shards_frozen)
            if tiling == self.tilings[-1]:
                yield Strategy(tiling, 0, shards_frozen)

    def _relax(self, strategy: Strategy, budget: int, host_memory: int) -> Solution | None:
        solver = self.solver(strategy)
        return solver.bound(budget, host_memory) or solver.bound(round(DOUBT * budget), host_memory)

    def _solver(self, strategy: Strategy) -> Solver:
        _, _, sample = self._sample(strategy.tiling, strategy.shards_frozen)
        groups = self._groups(strategy.shards_frozen)
        frozen = equal_blocks(self.model, groups, self._periods, self._job.ranks)
        problem = measure(sample, strategy.prefetch_depth, self._periods, groups, frozen, self.cost)
        if self.tower:
            state = problem.state_bytes + self.tower.lasting_bytes
            problem = replace(problem, state_bytes=state, tower_bytes=self.tower.working_bytes)
        return Solver(problem)

    def _lower(
        self, model: Definition, tiling: Tiling, shards_frozen: bool
    ) -> tuple[Definition, Lowered, Activations]:
        model = shard_frozen(model) if shards_frozen else model
        lowered = tiling.lower(model, self._job)
        return model, lowered, Activations(lowered.training, self.cost)

    def _lay_out_groups(self, shards_frozen: bool) -> list[Group]:
        model = shard_frozen(self.model) if shards_frozen else self.model
        return lay_out_groups(model.parameters, self._job.ranks)
