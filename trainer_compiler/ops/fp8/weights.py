"""The E4M3 copy of a group of weights, which each rank makes of its own shard before they are gathered.

It must round differently at each update. Under one fixed rounding, master weights learn to cancel an error
that the exported model does not have. So the group's scale is stretched by a random factor from 1 to 2, which
moves E4M3's grid under the weights. That is as fresh as stochastic rounding, at half its variance.

A group that is a stack of experts has a scale for each, and a shard may hold parts of several.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trainer_compiler.ir import Operator, Type, Whole, Window, require
from trainer_compiler.ops.fp8.quantise import size_obstacle
from trainer_compiler.ops.fp8.scales import rounded, scale_for
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Tensors,
    ceil_div,
    implements,
)
from trainer_compiler.ops.optimizer import RANK_TYPE, SETTINGS_TYPE
from trainer_compiler.ops.pointwise import TRIAL_ELEMENTS
from trainer_runtime.program import SETTINGS, Zero

SEED_TYPE = Type("i64", (1,))
_HEADER, _THREADS, _ELEMENTS = "portable/fp8_weights.cuh", 256, 16


@dataclass(frozen=True)
class _OnShard(Operator):
    stream = "collective"
    prefetched = True

    ranks: int
    experts: int = field(default=1, kw_only=True)
    expert_size: int = field(default=0, kw_only=True)  # in elements; the last also takes the group's padding

    def spans(self, shard: np.ndarray, rank: int) -> list[np.ndarray]:
        """The part of a rank's shard that each scale covers."""
        starts = np.arange(1, self.experts) * self.expert_size - int(rank) % self.ranks * shard.size
        return np.split(shard, np.maximum(starts, 0))


@dataclass(frozen=True)
class ShardScale(_OnShard, name="shard_scale"):
    """(weights [n], rank) -> [ranks * experts]: this shard's scales in its slot, for an all-gather."""

    tried_whole = True

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        shard, rank = inputs
        require(len(shard.shape) == 1 and rank == RANK_TYPE, "takes a shard and the rank")
        return (Type("f32", (self.ranks * self.experts,)),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        shard, (rank,) = inputs
        slots = np.zeros((self.ranks, self.experts), np.float32)
        slots[rank % self.ranks] = [
            scale_for(np.abs(span).max(initial=0)) for span in self.spans(shard, rank)
        ]
        return (slots.reshape(-1),)


@dataclass(frozen=True)
class QuantiseShard(_OnShard, name="quantise_shard"):
    """(weights [n], rank, every shard's scales, settings, seed) -> (E4M3 [n * ranks], scales [experts]).

    It writes this rank's slot only. The scale's factor is drawn from the seed, the step and `salt`, so no
    plan, number of ranks or resume changes it.
    """

    salt: int  # tells the groups apart

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        shard, rank, scales, *draw = inputs
        require(len(shard.shape) == 1 and rank == RANK_TYPE, "takes a shard and the rank")
        require(
            scales.dtype == "f32" and draw == [SETTINGS_TYPE, SEED_TYPE], "takes scales, settings and seed"
        )
        return Type("e4m3", (shard.size * self.ranks,)), Type("f32", (self.experts,))

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        shard, (rank,), scales, settings, (seed,) = inputs
        largest = scales.reshape(-1, self.experts).max(axis=0)
        scales = (largest * stretch(settings, seed, self.salt)).astype(np.float32)
        spans = zip(self.spans(shard.astype(np.float32), rank), scales, strict=True)
        slots = np.full((self.ranks, shard.size), np.nan, np.float32)
        slots[int(rank) % self.ranks] = rounded(
            np.hstack([span * (1 / scale) for span, scale in spans]), "e4m3"
        )
        return slots.reshape(-1), scales

    def traffic(self, inputs: Sequence[Type]) -> int:
        return inputs[0].nbytes + inputs[0].size

    def trial_window(self, whole: Whole) -> Window:
        return Window(replace(self, ranks=1), (whole.inputs[0].leading(TRIAL_ELEMENTS), *whole.inputs[1:]))


def _mix(word: int) -> int:
    """MurmurHash3's finaliser: each of the result's 32 bits depends on all of the word's."""
    word %= 2**32
    word = (word ^ word >> 16) * 0x85EBCA6B % 2**32
    word = (word ^ word >> 13) * 0xC2B2AE35 % 2**32
    return word ^ word >> 16


def stretch(settings: np.ndarray, seed: int, salt: int) -> float:
    """About 2^(draw / 2^16), under which rounding favours no value. In integers, so that a GPU agrees."""
    key = 0
    for word in (int(seed), int(seed) >> 32, int(settings[SETTINGS.index("step")]), salt):
        key = _mix(key + word)
    draw = key >> 16
    return 1 + (draw * (43008 + (22528 * draw >> 16)) >> 9) / 2**23


@implements(ShardScale, QuantiseShard)
class PortableShardKernel(Implementation[ShardScale | QuantiseShard]):
    blocks_per_multiprocessor = 8  # where they stride

    def obstacle(self) -> str | None:
        shard = self.inputs[0]
        if shard.dtype not in ("f32", "bf16") or shard.size % _ELEMENTS:
            return f"takes multiples of {_ELEMENTS} f32 or bf16 values"
        return size_obstacle(self.operator.expert_size)

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        operator, (shard, rank) = self.operator, inputs[:2]
        config = {name: getattr(operator, name) for name in ("ranks", "experts", "expert_size")}
        kernel = Kernel(_HEADER, operator.name, {"elements": _ELEMENTS, **config}, _THREADS)
        blocks = ceil_div(operator.expert_size or shard.size, _THREADS * _ELEMENTS)
        if isinstance(operator, ShardScale) or operator.experts > 1:
            held_experts = ceil_div(operator.experts, operator.ranks)
            blocks = min(
                blocks, ceil_div(self.target.multiprocessors * self.blocks_per_multiprocessor, held_experts)
            )
        grid = blocks, operator.experts
        if isinstance(operator, ShardScale):
            launch = kernel.launch(grid, shard=shard, rank=rank, scales=outputs[0], size=shard.size)
            return [Zero(outputs[0]), launch]
        names = "shard", "rank", "scales", "settings", "seed", "slots", "group_scales"
        tensors = dict(zip(names, (*inputs, *outputs), strict=True))
        return [kernel.launch(grid, **tensors, size=shard.size, salt=operator.salt)]
