"""The variables of the solver's program: a block's activations, and the places of weights and state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np

from trainer_compiler.passes.rematerialise import Choice
from trainer_compiler.plan.choose.linear_program import Linear, LinearProgram, total
from trainer_compiler.plan.choose.problem import Peak, Problem, Profile
from trainer_compiler.plan.schedule.prefetch import streamed_ahead


class BlockVariables:
    """Whether each of a block's activations is kept or offloaded. Its counterparts in a run share them."""

    def __init__(self, profile: Profile, program: LinearProgram) -> None:
        activations, recomputations = profile.block.activations, profile.block.recomputations
        self._keep = keep = {name: program.integer(it.keepable) for name, it in activations.items()}
        self._offload = offload = {name: program.integer(it.offloadable) for name, it in activations.items()}
        held = {name: keep[name] + offload[name] for name in activations}
        # Whole numbers in any best solution, once the choices above are.
        rerun = {name: program.real(most=1) for name in recomputations}

        # What backward reads, and what a rerun node reads, is held or is itself made again.
        for name, it in activations.items():
            program.require(held[name], 1)
            if it.needed or it.is_residual:
                program.require(1, held[name] + it.recomputable * rerun[it.producer])
        for name, recomputation in recomputations.items():
            for read in sorted(recomputation.inputs):
                program.require(rerun[name], held[read] + rerun[activations[read].producer])
        self.recompute_seconds = total(it.seconds * rerun[name] for name, it in recomputations.items())
        self.backward_seconds = profile.compute_seconds["backward"]
        self.gather_seconds = total(
            it.collective_seconds * rerun[name] for name, it in recomputations.items()
        )

        # Its output is fetched with the next block's own activations, so the two are counted apart.
        own = {name: it.nbytes for name, it in activations.items() if not it.is_residual}
        output = {name: it.nbytes for name, it in activations.items() if it.is_residual}
        self.own_kept, self.own_offloaded = _bytes(own, keep), _bytes(own, offload)
        self.output_kept, self.output_offloaded = _bytes(output, keep), _bytes(output, offload)
        self.output_bytes = sum(output.values())
        self.outputs_dropped = [1 - held[name] for name in output]
        # Remaking a dropped output brings back the block's activations a block before they are due, and its
        # weights earlier still.
        dropped = total(self.outputs_dropped)
        others = [it for it in activations.values() if it.keepable and not it.is_residual]
        self.remade_bytes = dropped * sum(it.nbytes for it in others if it.needed and not it.is_weights)
        self.regathered_bytes = dropped * sum(it.nbytes for it in others if it.is_weights)

        # The share of the weights which backward reads that are not gathered, or fetched, again for it.
        weights = profile.block.weight_bytes
        self.weights_held = _bytes(weights, held) / sum(weights.values()) if weights else total([1])
        self.masters_spared = self.weights_held * (not profile.block.casts_in_backward)

        # Its backward pass's peak, for each amount of other blocks' weights that has been prefetched by then.
        amounts = dict.fromkeys(peak.prefetched for peak in profile.backward_peaks or [Peak(0, {})])
        self.backward_bytes = {it: program.real(max(profile.backward_bytes, 1)) for it in amounts}
        for live, absent, prefetched in profile.backward_peaks:
            program.require(live + _bytes(absent, held), self.backward_bytes[prefetched])

    def choices(self, point: np.ndarray) -> list[Choice]:
        return [
            "keep" if keep.at(point) > 0.5 else "offload" if offload.at(point) > 0.5 else "recompute"
            for keep, offload in zip(self._keep.values(), self._offload.values(), strict=True)
        ]


class StateVariables:
    """How many groups of each size have their moments offloaded, and how many their master weights too."""

    def __init__(self, problem: Problem, blocks: Sequence[BlockVariables], program: LinearProgram) -> None:
        self._trained, self._blocks = problem.trained, blocks
        self._moments = [program.integer(len(groups.blocks)) for groups in problem.trained]
        self._masters = [program.integer(len(groups.blocks)) for groups in problem.trained]
        self.offloaded_bytes = self.master_bytes = self.seconds = total(())
        self.staged_bytes: list[Linear] = []  # on the GPU, while groups of each size are updated
        self.fetched_bytes: dict[int, Linear] = defaultdict(lambda: total(()))  # each block's master weights
        for groups, moments, masters in zip(problem.trained, self._moments, self._masters, strict=True):
            count, offloaded = len(groups.blocks), groups.shard_bytes * (2 * moments + masters)
            self.offloaded_bytes += offloaded
            self.master_bytes += groups.shard_bytes * masters
            # Each update brings all offloaded state over the link, and each pass the master weights again.
            fetched_twice = program.real()
            program.require(
                masters - total(blocks[it].masters_spared for it in groups.blocks.values()), fetched_twice
            )
            self.seconds += offloaded / problem.host_rate
            self.seconds += masters * problem.fetch_seconds(groups.shard_bytes, "forward")
            self.seconds += fetched_twice * problem.fetch_seconds(groups.shard_bytes, "backward")
            # One group is being updated, one is leaving, and others are arriving.
            self.staged_bytes.append(min(1, (problem.prefetch_depth + 2) / count) * offloaded)
            any_masters = program.integer(1)
            program.require(masters, count * any_masters)
            program.require(count * any_masters, moments)  # moments go first: only the update needs them
            for block in groups.blocks.values():
                self.fetched_bytes[block] += groups.shard_bytes * any_masters

    def offloaded(self, point: np.ndarray) -> tuple[frozenset[str], frozenset[str]]:
        """The groups whose moments are offloaded, and those whose master weights are."""
        moments: list[str] = []
        masters: list[str] = []
        for groups, *counts in zip(self._trained, self._moments, self._masters, strict=True):
            # Those that backward need not fetch go first.
            held = {name: self._blocks[it].masters_spared.at(point) for name, it in groups.blocks.items()}
            names = sorted(held, key=lambda name: -round(held[name], 3))
            for chosen, count in zip((moments, masters), counts, strict=True):
                chosen += names[: round(count.at(point))]
        return frozenset(moments), frozenset(masters)


class FrozenVariables:
    """How many blocks of each size stream their frozen weights from the host.

    Those are spread evenly, so each block is priced as if it fetched that share of its weights.
    """

    def __init__(self, problem: Problem, blocks: Sequence[BlockVariables], program: LinearProgram) -> None:
        self._frozen, self._ahead = problem.frozen, streamed_ahead(problem.prefetch_depth)
        self._counts = [program.integer(len(it.groups)) for it in problem.frozen]
        self.host_bytes = total(it.shard_bytes * n for it, n in zip(self._frozen, self._counts, strict=True))
        # For each block: what a pass fetches on average, and the room that it takes if it does fetch.
        self.fetched_bytes, self._room = [total(())] * len(blocks), [total(())] * len(blocks)
        self._remade_room = [total(())] * len(blocks)  # the same, if the block's output is dropped
        for equal, count in zip(self._frozen, self._counts, strict=True):
            size, any_streamed = equal.shard_bytes, program.integer(1, coarse=True)
            program.require(count, len(equal.groups) * any_streamed)
            remade: dict[BlockVariables, Linear] = defaultdict(program.real)
            for number in chain(*equal.groups):
                self.fetched_bytes[number] += size / len(equal.groups) * count
                self._room[number] += size * any_streamed
                self._remade_room[number] += size * remade[blocks[number]]
            for block, both in remade.items():
                for dropped in block.outputs_dropped:
                    program.require(any_streamed + dropped - 1, both)
        # Fetching ahead skips the layers that are not streamed, so each layer stands for the largest that is.
        largest = program.real(max(it.shard_bytes for it in self._frozen)) if self._frozen else total(())
        for number in range(1, len(blocks) - 1) if self._frozen and self._ahead else ():
            program.require(self._room[number], largest)
            self._room[number] = largest
        # The embedding is too large to fetch again for one look-up.
        program.require(self._remade_room[0], 0)

    def forward_bytes(self, number: int) -> Linear:
        """The streamed weights that are on the GPU in a block's forward pass."""
        return total([*self._room[number:], *self._room[-2:0:-1]][: 1 + self._ahead])

    def backward_bytes(self, number: int) -> Linear:
        """The same in its backward pass, which may first remake its input from the block below."""
        return total(self._room[number:0:-1][: 1 + self._ahead]) + self._remade_room[number - 1]

    def streamed(self, point: np.ndarray) -> frozenset[str]:
        """The groups that are streamed. The first blocks stay, since nothing runs that could hide a fetch."""
        names: list[str] = []
        for equal, count in zip(self._frozen, self._counts, strict=True):
            chosen, every = round(count.at(point)), len(equal.groups)
            for index, groups in enumerate(equal.groups.values()):
                names += groups * ((index + 1) * chosen // every - index * chosen // every)
        return frozenset(names)


def _bytes(sizes: dict[str, int], chosen: dict[str, Linear]) -> Linear:
    return total(size * chosen[name] for name, size in sizes.items())
