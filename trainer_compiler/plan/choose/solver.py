"""Chooses what to keep, offload or recompute, by the mixed-integer program that docs/planner.md sets out."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

from trainer_compiler.passes.rematerialise import Choice
from trainer_compiler.plan.choose.activations import Block
from trainer_compiler.plan.choose.linear_program import Linear, LinearProgram, Search, total
from trainer_compiler.plan.choose.placement import Placement
from trainer_compiler.plan.choose.problem import TRANSFER_PRICE, Problem, Profile
from trainer_compiler.plan.choose.variables import BlockVariables, FrozenVariables, StateVariables
from trainer_compiler.plan.cost import DUPLEX_COST
from trainer_compiler.plan.schedule.prefetch import streamed_ahead

# The share of the host link that a plan may count on.
LINK_USE = 0.9
# The share of recomputation that is counted on to hide collectives, whose rate is the least certain.
HIDING = 0.5
# Lest memory be used for no gain, a byte is charged this share of the time that it takes to cross the link.
MEMORY_PRICE = 0.001
# Streamed weights are charged this share of their time on the link, since they leave it little slack.
STREAMING_PRICE = 0.15
# The size of the state is exact. The rest of an estimate is well within this share, and within the bytes of
# offloaded state that pass through the GPU, which the sample does not show.
DOUBTFUL_SHARE = 0.15
# When memory is minimised, time only breaks ties.
TIE_BREAK = 1e-3


class Race(NamedTuple):
    """The seconds of some fetches and of the work that hides them. The step waits for the difference."""

    fetching: Linear
    working: Linear


@dataclass(frozen=True)
class Solution:
    placement: Placement
    choices: list[list[Choice]]  # for each block's activations, in order
    seconds: float  # of an update with its micro-steps
    saving_seconds: float  # the part of that which goes into saving memory
    price: float  # what the solver minimised: the seconds, with less trust in overlap
    peak_bytes: int
    doubt_bytes: int  # the packed arena is within so much of that
    host_bytes: int
    waiting_seconds: float = 0.0  # the part of `saving_seconds` that is spent waiting for streamed weights


class Solver:
    """One problem's program, which is built once and then solved for any limits."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self._program = problem, LinearProgram()
        self._unit = max(profile.backward_bytes for profile in problem.profiles)
        runs = {
            tie: BlockVariables(problem.profiles[tie], self._program) for tie in dict.fromkeys(problem.ties)
        }
        self._blocks = [runs[tie] for tie in problem.ties]
        self._counts = Counter(self._blocks)
        self._state = StateVariables(problem, self._blocks, self._program)
        self._frozen = FrozenVariables(problem, self._blocks, self._program)
        self._limit_memory()
        self._price_time()

    def fastest(self, budget: int, host_memory: int) -> Solution | None:
        """The choices with the shortest step within these limits."""
        return self._solve(self._price, budget, host_memory, "wide")

    def smallest(self, host_memory: int) -> Solution | None:
        """The choices that need the least GPU memory, however slow."""
        return self._solve(self._size, math.inf, host_memory, "narrow")

    def bound(self, budget: int, host_memory: int) -> Solution | None:
        """A quick and slightly optimistic `fastest`, in which a value may be kept in part."""
        return self._solve(self._price, budget, host_memory, "relaxed")

    def checkpointed_bytes(self, host_memory: int) -> int:
        """About the least GPU memory in which as few inputs of blocks are dropped as can be."""
        dropped = total(it for block in self._counts for it in block.outputs_dropped)
        objective = self._size + len(self._blocks) * self._unit * dropped
        least = self._solve(objective, math.inf, host_memory, "relaxed")
        assert least, "some amount of memory is always enough"
        return least.peak_bytes

    def _limit_memory(self) -> None:
        problem, program, state = self.problem, self._program, self._state
        self._peak, self._host, room = (program.real(self._unit) for _ in range(3))
        self._offloaded = total(
            n * (it.own_offloaded + it.output_offloaded) for it, n in self._counts.items()
        )
        self._host_state = state.offloaded_bytes + self._frozen.host_bytes
        program.require(problem.state_bytes - self._host_state + room, self._peak)
        program.require(self._host_state + self._offloaded, self._host)
        self._fit_blocks(room)
        program.require(problem.tower_bytes, room)

        # The update frees each group's gradients as it goes.
        program.require(problem.update_bytes + problem.gradient_bytes, room)
        for groups, staged in zip(problem.trained, state.staged_bytes, strict=True):
            gradients = max(0, problem.gradient_bytes - groups.bytes_before)
            program.require(problem.update_bytes + gradients + staged, room)

        # A dropped residual is remade from the one before it, so that one must be there.
        for first, second in dict.fromkeys(pairwise(self._blocks)):
            for pair in product(first.outputs_dropped, second.outputs_dropped):
                program.require(total(pair), 1)

    def _fit_blocks(self, room: Linear) -> None:
        """Requires each block's passes to fit beside what the others have left, and what is in flight."""
        problem, program = self.problem, self._program
        link, gradients = LINK_USE * problem.host_rate, problem.gradient_bytes
        kept = backlog = arriving = total(())
        previous = BlockVariables(Profile(Block()), program)
        for number, (profile, block) in enumerate(zip(problem.profiles, self._blocks, strict=True)):
            gradients -= profile.gradient_bytes
            free = room - kept - previous.output_bytes
            own = block.own_kept + block.own_offloaded
            weights = self._masters_ahead(number, 1) + self._frozen.forward_bytes(number)
            program.require(profile.forward_bytes + own + backlog + weights, free)
            if seconds := profile.compute_seconds["backward"]:
                # The block below has its offloaded activations fetched meanwhile.
                program.require(arriving, link * seconds)
                early = (
                    problem.prefetches * arriving + self._masters_ahead(number, -1) + previous.remade_bytes
                )
                below = self._blocks[max(0, number - 1 - problem.prefetch_depth) : number]
                early += total(it.regathered_bytes for it in below) + self._frozen.backward_bytes(number)
                for prefetched, peak in block.backward_bytes.items():
                    # Weights that are kept are not prefetched as well.
                    spared = total(
                        size * it.weights_held for size, it in zip(prefetched, reversed(below), strict=False)
                    )
                    program.require(peak - spared + gradients + early, free)

            # The link drains what is offloaded as the forward pass runs, and is done before the head.
            leaving = previous.output_offloaded + block.own_offloaded
            waiting = program.real(self._unit, math.inf if number < len(self._blocks) - 2 else 0)
            program.require(backlog + leaving - link * profile.compute_seconds["forward"], waiting)
            kept += previous.output_kept + block.own_kept + profile.block.scale_bytes
            backlog, arriving, previous = waiting, leaving, block

    def _masters_ahead(self, number: int, direction: int) -> Linear:
        """The offloaded master weights that are on the GPU while a block runs."""
        distances = range(1, self.problem.prefetch_depth + 1) or (0,)
        return total(self._state.fetched_bytes[number + direction * distance] for distance in distances)

    def _price_time(self) -> None:
        problem, counts = self.problem, self._counts.items()
        self._recomputing = total(count * block.recompute_seconds for block, count in counts)
        self._gathering = total(count * block.gather_seconds for block, count in counts)
        exposed = self._program.real(problem.base_seconds)
        hidden = problem.prefetches * (problem.compute_seconds("backward") + HIDING * self._recomputing)
        self._program.require(problem.collective_seconds("backward") + self._gathering - hidden, exposed)
        kept = total(count * (block.own_kept + block.output_kept) for block, count in counts)
        nudges = (TRANSFER_PRICE * self._offloaded + MEMORY_PRICE * (kept + self._peak)) / problem.host_rate
        self._races = [*self._forward_races(), *self._backward_races()]
        waits = [self._program.real(problem.base_seconds) for _ in self._races]
        for (fetching, working), wait in zip(self._races, waits, strict=True):
            self._program.require(fetching - working, wait)
        streaming = total(waits) + STREAMING_PRICE * self._frozen.host_bytes / problem.host_rate
        micro_step = self._recomputing + exposed + streaming + nudges
        self._price = problem.base_seconds + self._state.seconds + problem.micro_steps * micro_step
        if problem.frozen:  # offloaded state crosses the link both ways at once, unlike streamed weights
            self._price += DUPLEX_COST * self._state.offloaded_bytes / problem.host_rate
        self._size = self._peak + TIE_BREAK * self._unit / problem.base_seconds * self._price

    def _forward_races(self) -> Iterator[Race]:
        """The forward pass's fetches of streamed weights, each with the work that hides it.

        Nothing hides the fetch of the embedding. The layers hide their own, and then the head's.
        """
        problem = self.problem
        if not problem.frozen:
            return
        embedding, *layers, head = (it / problem.host_rate for it in self._frozen.fetched_bytes)
        seconds = [problem.prefetches * it.compute_seconds["forward"] for it in problem.profiles[:-1]]
        masters = problem.prefetches * self._state.master_bytes / problem.host_rate
        # Only the layers just before the head can hide its fetch.
        whole = sum(it.shard_bytes for it in problem.frozen if any(len(seconds) in n for n in it.groups))
        before = sum(seconds[-streamed_ahead(problem.prefetch_depth) :])
        hidden = head * min(1, before * problem.host_rate / max(whole, 1))
        yield Race(embedding, total(()))
        leaving = problem.prefetches * DUPLEX_COST * self._offloaded / problem.host_rate
        yield Race(total([*layers, masters, leaving, hidden]), total(seconds))
        yield Race(head, hidden)

    def _backward_races(self) -> Iterator[Race]:
        """The backward pass's fetches, each with the work that hides it.

        Each layer hides a layer's share of the streamed weights, and the activations of the one below.
        """
        problem = self.problem
        layers = [n for n, it in enumerate(problem.profiles[:-1]) if n and it.compute_seconds["backward"]]
        weights = total(self._frozen.fetched_bytes[number] for number in layers)
        pairs = Counter((self._blocks[n - 1], self._blocks[n]) for n in layers if problem.frozen)
        for (below, block), count in pairs.items():
            others = below.own_offloaded + below.output_offloaded + self._state.master_bytes / len(layers)
            arriving = weights / len(layers) + problem.prefetches * others / LINK_USE
            working = problem.prefetches * (block.backward_seconds + block.recompute_seconds)
            yield Race(count * arriving / problem.host_rate, count * working)

    def _solve(self, objective: Linear, budget: float, host_memory: int, search: Search) -> Solution | None:
        limits = (self._peak, budget), (self._host, host_memory)
        if (point := self._program.minimise(objective, limits, search)) is None:
            return None
        problem, state = self.problem, round(self._host_state.at(point))
        peak = round(self._peak.at(point))
        staged = max((it.at(point) for it in self._state.staged_bytes), default=0)
        staged += max(self._frozen.backward_bytes(it).at(point) for it in range(len(self._blocks)))
        choices = {block: block.choices(point) for block in self._counts}
        added = problem.added_seconds(self._recomputing.at(point), self._gathering.at(point))
        waiting = problem.micro_steps * sum(max(0, (a - b).at(point)) for a, b in self._races)
        added += self._state.seconds.at(point) + waiting
        return Solution(
            placement=Placement(*self._state.offloaded(point), self._frozen.streamed(point)),
            choices=[choices[block] for block in self._blocks],
            seconds=problem.base_seconds + added,
            saving_seconds=added - problem.added_seconds(0, 0),
            price=self._price.at(point),
            peak_bytes=peak,
            doubt_bytes=round(DOUBTFUL_SHARE * (peak - problem.state_bytes + state) + staged),
            host_bytes=state + round(self._offloaded.at(point)),
            waiting_seconds=waiting,
        )
