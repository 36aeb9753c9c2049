"""The keep, recompute or park choice as a mixed-integer program. docs/planner.md has its constraints."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from trainer_compiler.passes.rematerialise import Choice
from trainer_compiler.plan.linear_program import CLOSE, FAIR, LinearProgram, Terms
from trainer_compiler.plan.problem import Problem

# When memory is minimised, time only breaks ties.
LEAN_TIME_WEIGHT = 1e-3
# The relaxation drops a part of every residual, which no plan can, so its bound on memory is looser.
LEAN_CLOSE = 0.1
# The share of the host link that a plan may count on.
LINK_USE = 0.9
# Recomputing while collectives are the bottleneck is not quite free: their rate is the least certain.
HIDDEN = 0.5
# Parking is nearly free, and keeping more so. These prices, per byte and as shares of the time that the
# byte takes to cross the link, stop the solver from doing either for no gain.
PARK_PRICE, KEEP_PRICE = 0.02, 0.001


@dataclass(frozen=True)
class Solution:
    choices: dict[str, Choice]
    seconds: float
    peak_bytes: int
    host_bytes: int


# By host bytes. A search asks for these again and again, and they are forgotten with their problem.
_LEANEST: WeakKeyDictionary[Problem, dict[int, Solution]] = WeakKeyDictionary()


def fastest(problem: Problem, budget: int, host_bytes: int) -> Solution | None:
    """The choice with the shortest predicted step within the budget, or None if no choice fits."""
    return _Formulation(problem, host_bytes).solve(budget)


def any_within(problem: Problem, budget: int, host_bytes: int) -> Solution | None:
    """Like `fastest`, but content with the first good choice, which near the least budget is far quicker."""
    return _Formulation(problem, host_bytes).solve(budget, close=LEAN_CLOSE)


def bound(problem: Problem, budget: int | None, host_bytes: int) -> Solution | None:
    """A quick, optimistic estimate in which values may be kept in part. No budget minimises memory."""
    return _Formulation(problem, host_bytes).solve(budget, whole=False)


def leanest(problem: Problem, host_bytes: int) -> Solution:
    """The choice that needs the least memory on the card, however slow."""
    known = _LEANEST.setdefault(problem, {})
    if host_bytes not in known:
        solution = _Formulation(problem, host_bytes).solve(None)
        assert solution is not None, "keeping everything is always a solution"
        known[host_bytes] = solution
    return known[host_bytes]


class _Formulation(LinearProgram):
    """Bytes are in thousandths of the largest working set, and time in thousandths of the step."""

    def __init__(self, problem: Problem, host_bytes: int) -> None:
        super().__init__()
        self.problem, self.host_bytes = problem, host_bytes
        self.byte = 1000 / max(block.backward_bytes for block in problem.blocks)
        self.second = 1000 / problem.base_seconds

        link_time = self.second / problem.host_rate
        items = problem.items.items()
        self.keep = {n: self.variable(KEEP_PRICE * i.nbytes * link_time, i.keepable) for n, i in items}
        self.park = {
            n: self.variable(PARK_PRICE * i.nbytes * link_time, i.parkable and i.nbytes <= host_bytes)
            for n, i in items
        }
        self.binaries = len(self.prices)
        # Whole numbers in any best solution, once the choices above are.
        self.rerun = {n: self.variable(step.seconds * self.second, 1) for n, step in problem.steps.items()}
        # Held at 1, it carries the rest of the step, so that the solver's gap is a share of the whole.
        self.rest = self.variable(problem.base_seconds * self.second, 1)
        self.floors[self.rest] = 1
        self.peak = self.variable()
        self._require_values()
        self._charge_exposed_collectives()
        self._limit_memory()
        self.rows.append((self._bytes(self.park, problem.items), host_bytes * self.byte))

    def solve(self, budget: int | None, whole: bool = True, close: float = CLOSE) -> Solution | None:
        prices = np.array(self.prices)
        if budget is None:
            objective = prices * LEAN_TIME_WEIGHT + (np.arange(len(prices)) == self.peak)
        else:
            objective, self.limits[self.peak] = prices, budget * self.byte
        x = self.relax(objective)
        if x is not None and whole:
            x = self.minimise(
                objective,
                x,
                LEAN_CLOSE if budget is None else close,
                is_hopeless=lambda: budget is not None and budget < self._least_memory(),
                # The bound on memory is too loose to say whether a whole search would find less.
                fair=math.inf if budget is None else max(FAIR, close),
            )
        if x is None:
            return None
        chosen = x > 0.5
        choices: dict[str, Choice] = {
            name: "keep" if chosen[self.keep[name]] else "park" if chosen[self.park[name]] else "recompute"
            for name in self.problem.items
        }
        seconds = prices[self.binaries :] @ x[self.binaries :] / self.second
        parked = sum(item.nbytes * x[self.park[name]] for name, item in self.problem.items.items())
        return Solution(choices, float(seconds), round(x[self.peak] / self.byte), round(parked))

    def _least_memory(self) -> int:
        return leanest(self.problem, self.host_bytes).peak_bytes

    def _bytes(self, variables: dict[str, int], names: Iterable[str]) -> Terms:
        return [(variables[name], self.problem.items[name].nbytes * self.byte) for name in names]

    def _held(self, name: str, weight: float) -> Terms:
        return [(self.keep[name], weight), (self.park[name], weight)]

    def _require_values(self) -> None:
        """What backward reads, and what a rerun step reads, is kept, parked or itself rerun."""

        def absent(name: str) -> Terms:
            return [*self._held(name, -1), (self.rerun[self.problem.items[name].producer], -1)]

        for name, item in self.problem.items.items():
            self.rows.append((self._held(name, 1), 1))
            if item.needed or item.crosses:
                self.rows.append((absent(name), -1))
        for name, step in self.problem.steps.items():
            self.rows += [([(self.rerun[name], 1), *absent(read)], 0) for read in sorted(step.inputs)]

    def _charge_exposed_collectives(self) -> None:
        """Gathering weights again is hidden only while backward computes for longer than it communicates."""
        steps = self.problem.steps.items()
        excess = [
            (self.rerun[n], (step.collective_seconds - HIDDEN * step.seconds) * self.second)
            for n, step in steps
        ]
        self.rows.append(([*excess, (self.variable(1), -1)], self.problem.collective_slack * self.second))

    def _limit_memory(self) -> None:
        problem = self.problem
        own: dict[int, list[str]] = defaultdict(list)
        inputs: dict[int, list[str]] = defaultdict(list)
        for name, item in problem.items.items():
            (inputs if item.crosses else own)[item.home].append(name)
        link = LINK_USE * problem.host_rate * self.byte
        self.rows.append(([(self.peak, -1)], -problem.update_bytes * self.byte))
        below: Terms = []  # the bytes that earlier blocks keep
        backlog: Terms = []  # the bytes that they have parked and that have yet to leave the card
        for index, block in enumerate(problem.blocks):
            here, before = own[index] + inputs[index], own[index - 1] + inputs[index - 1]
            held = [*below, *self._bytes(self.keep, own[index]), *self._bytes(self.park, own[index])]
            self.rows.append(([*held, *backlog, (self.peak, -1)], -block.forward_bytes * self.byte))

            # The block that comes next in backward is fetched during this one.
            arriving = self._bytes(self.park, before)
            self.rows.append((arriving, link * block.backward_seconds))
            remade: Terms = []
            most = 0.0
            for name in inputs[index] + inputs[index + 1]:
                extra = problem.blocks[problem.items[name].home].rebuild_bytes * self.byte
                remade, most = remade + self._held(name, -extra), most + extra
            terms = [*held, *arriving, *remade, (self.peak, -1)]
            self.rows.append((terms, -block.backward_bytes * self.byte - most))
            # A dropped input is remade from the one before it, so that one must be there.
            for first in inputs[index - 1]:
                self.rows += [
                    (self._held(first, -1) + self._held(second, -1), -1) for second in inputs[index]
                ]

            kept, waiting = (
                self.variable(),
                self.variable(limit=np.inf if index < len(problem.blocks) - 2 else 0),
            )
            self.rows.append(([*below, *self._bytes(self.keep, here), (kept, -1)], 0))
            leaving = [*backlog, *self._bytes(self.park, here), (waiting, -1)]
            self.rows.append((leaving, link * block.forward_seconds))
            below, backlog = [(kept, 1)], [(waiting, 1)]
