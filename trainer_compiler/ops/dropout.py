"""An adapter's first matmul with dropout on its input, and the two matmuls of its gradient.

Each token has a key. An element's mask depends only on that key, its column and the matmul's `site` in its
block, so it is the same in every tiling and recomputation. Where the first key is zero, nothing is dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, Whole, Window, require, wide
from trainer_compiler.ops.launch.column_groups import require_aligned, vector_obstacle
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Tensors,
    ceil_div,
    implements,
    round_up,
)
from trainer_runtime.program import TRIAL_TOKENS

# As in portable/dropout.cuh.
_HEADER, _THREADS, _LONG, _SHORT, _STAGES = "portable/dropout.cuh", 128, 128, 64, 3
_STRIDE, _DRAWS = 0x9E3779B9, 1 << 15
_PAIRS_PER_SITE = 1 << 20
_MOST_RANKS = 128  # that a block takes at once


def _scrambled(words: np.ndarray) -> np.ndarray:
    """Twice multiplies by one of Philox's constants, and folds the product's two halves together."""
    for factor in 0xD2511F53, 0xCD9E8D57:
        product = words.astype(np.uint64) * np.uint64(factor)
        words = (product ^ product >> np.uint64(32)).astype(np.uint32)
    return words


@dataclass(frozen=True)
class NextDropoutKeys(Operator, name="next_dropout_keys"):
    """(keys [T]) -> the next block's keys. Layers thus get masks of their own from identical nodes."""

    bits: int = 32

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (keys,) = inputs
        require(keys == Type("i32", (keys.size,)), "takes a key for each token")
        return (keys,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        (keys,) = inputs
        drawn = _scrambled(keys.astype(np.uint32)) >> np.uint32(32 - self.bits)
        return (np.where(keys, drawn.astype(np.int32) | 1, 0),)


@dataclass(frozen=True)
class _Dropped(Operator):
    may_overwrite = ((0, 3),)

    rate: float
    site: int

    @property
    def threshold(self) -> int:
        """The least draw, of 15 bits, that is kept."""
        return round(self.rate * _DRAWS)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.rate)

    def mask(self, keys: np.ndarray, width: int) -> np.ndarray:
        """What each element is multiplied by: 0, or `gain`. Two neighbours take the halves of one draw."""
        if not keys[0]:
            return np.ones((len(keys), width), np.float32)
        pairs = np.arange(ceil_div(width, 2), dtype=np.uint32) + np.uint32(self.site * _PAIRS_PER_SITE)
        draws = _scrambled(keys.astype(np.uint32)[:, None] + pairs * np.uint32(_STRIDE)).view(np.uint16)
        return (draws[:, :width] % _DRAWS >= self.threshold) * np.float32(self.gain)

    def check(self, left: Type, right: Type, keys: Type) -> None:
        require(len(left.shape) == len(right.shape) == 2 and left.dtype == right.dtype, "takes two matrices")
        require(keys == Type("i32", left.shape[:1]), "takes a key for each token")

    def trial_window(self, whole: Whole) -> Window:
        uncut = ("a", "addend") if isinstance(self, DroppedWeightGrad) else ("a",)
        named = self.named(whole.inputs).items()
        return Window(self, [it if name in uncut else it.leading(TRIAL_TOKENS) for name, it in named])


@dataclass(frozen=True)
class DroppedLinear(_Dropped, name="dropped_linear"):
    """(x [T, K], a [R, K], keys [T]) -> (mask * x) @ a.T, [T, R]."""

    operands = ("x", "a", "keys")

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, a, keys = inputs
        self.check(x, a, keys)
        require(x.shape[1] == a.shape[1], "takes an A as wide as x")
        return (Type(x.dtype, (x.shape[0], a.shape[0])),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, a, keys = inputs
        return (self.mask(keys, x.shape[1]) * x @ a.T,)

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        x, a, keys = node.inputs
        da = builder(DroppedWeightGrad(self.rate, self.site), x, dy, keys, name="weight_gradient")
        return builder(DroppedInputGrad(self.rate, self.site), dy, a, keys, name="input_gradient"), da, None

    def flops(self, inputs: Sequence[Type]) -> int:
        return 2 * inputs[0].size * inputs[1].shape[0]


@dataclass(frozen=True)
class DroppedWeightGrad(_Dropped, name="dropped_weight_grad"):
    """(x [T, K], dy [T, R], keys [T][, addend]) -> dy.T @ (mask * x), [R, K], plus the addend."""

    operands = ("x", "dy", "keys", "addend")

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, dy, keys, *addend = inputs
        self.check(x, dy, keys)
        result = Type(wide(x.dtype), (dy.shape[1], x.shape[1]))
        require(x.shape[0] == dy.shape[0] and addend in ([], [result]), "takes a gradient for each token")
        return (result,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, dy, keys, *addend = inputs
        return (sum(addend, dy.T @ (self.mask(keys, x.shape[1]) * x)),)

    def flops(self, inputs: Sequence[Type]) -> int:
        return 2 * inputs[0].size * inputs[1].shape[1]


@dataclass(frozen=True)
class DroppedInputGrad(_Dropped, name="dropped_input_grad"):
    """(dy [T, R], a [R, K], keys [T][, addend]) -> mask * (dy @ a), [T, K], plus the addend."""

    operands = ("dy", "a", "keys", "addend")

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        dy, a, keys, *addend = inputs
        self.check(dy, a, keys)
        result = Type(dy.dtype, (dy.shape[0], a.shape[1]))
        require(dy.shape[1] == a.shape[0] and addend in ([], [result]), "takes a gradient for each row of A")
        return (result,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        dy, a, keys, *addend = inputs
        return (sum(addend, self.mask(keys, a.shape[1]) * (dy @ a)),)

    def flops(self, inputs: Sequence[Type]) -> int:
        return 2 * inputs[0].shape[0] * inputs[1].size


@implements(NextDropoutKeys)
class PortableNextDropoutKeys(Implementation[NextDropoutKeys]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        kernel = Kernel(_HEADER, "next_dropout_keys", {"bits": self.operator.bits}, threads=256)
        tokens = inputs[0].size
        return [kernel.launch_threads(tokens, keys=inputs[0], next=outputs[0], tokens=tokens)]


def _ranks_at_once(rank: int) -> int:
    return round_up(ceil_div(rank, ceil_div(rank, _MOST_RANKS)), 16)


@implements(DroppedLinear, DroppedWeightGrad)
class PortableDroppedSums(Implementation[DroppedLinear | DroppedWeightGrad]):
    """Reads x once. The sum is cut into parts, so that every multiprocessor has work."""

    blocks_per_multiprocessor = 2

    @property
    def _over_tokens(self) -> bool:
        return isinstance(self.operator, DroppedWeightGrad)

    @property
    def _sizes(self) -> tuple[int, int, int]:
        """The lengths of x's axis that is kept and of the one that is summed, and the rank."""
        kept, depth = self.inputs[0].shape[:: -1 if self._over_tokens else 1]
        return kept, depth, self.inputs[1].shape[self._over_tokens]

    @property
    def _schedule(self) -> tuple[tuple[int, int, int], int]:
        """The grid, and the steps that each block takes."""
        kept, depth, rank = self._sizes
        tiles, rank_tiles = ceil_div(kept, _LONG), ceil_div(rank, _ranks_at_once(rank))
        parts = max(1, self.blocks_per_multiprocessor * self.target.multiprocessors // (tiles * rank_tiles))
        steps = max(ceil_div(depth, parts * _SHORT), _STAGES + 1)
        return (tiles, rank_tiles, ceil_div(depth, steps * _SHORT)), steps

    def obstacle(self) -> str | None:
        return vector_obstacle(self.inputs[0], self.inputs[0].shape[1])

    def workspace(self) -> Sequence[Type]:
        (tiles, rank_tiles, parts), _ = self._schedule
        return (Type("f32", (parts * tiles * _LONG, rank_tiles * _ranks_at_once(self._sizes[2]))),)

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (x, thin, keys, *addend), (out,), (parts,), operator = inputs, outputs, workspace, self.operator
        require_aligned(x)
        (kept, _, rank), (grid, steps) = self._sizes, self._schedule
        config, ranks = {"over_tokens": self._over_tokens, "rank": rank}, _ranks_at_once(rank)
        shared_bytes = _STAGES * 2 * _SHORT * (_LONG + ranks)
        sums = Kernel(
            _HEADER, "dropped_sums", config | {"ranks": ranks}, _THREADS, shared_bytes, min_blocks=2
        )
        finish = Kernel(_HEADER, "finish_dropped_sums", config | {"add": bool(addend)}, threads=256)
        sizes = {"tokens": x.shape[0], "width": x.shape[1], "steps": steps}
        draws = {"site": operator.site * _PAIRS_PER_SITE, "threshold": operator.threshold}
        tensors = {"parts": parts, "keys": keys, "addend": (*addend, out)[0], "out": out}
        return [
            sums.launch(grid, x=x, thin=thin, keys=keys, parts=parts, **sizes, **draws),
            finish.launch_threads(out.size, **tensors, kept=kept, count=grid[2], gain=operator.gain),
        ]


@implements(DroppedInputGrad)
class PortableDroppedInputGrad(Implementation[DroppedInputGrad]):
    def obstacle(self) -> str | None:
        return vector_obstacle(self.inputs[1], self.inputs[1].shape[1])

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (dy, a, keys, *addend), (dx,), operator = inputs, outputs, self.operator
        require_aligned(a, dx, *addend)
        (tokens, width), ranks = dx.shape, _ranks_at_once(a.shape[0])
        shared_bytes = 2 * (_SHORT * _LONG + ranks * (_LONG + _SHORT))
        config = {"rank": a.shape[0], "ranks": ranks, "add": bool(addend)}
        kernel = Kernel(_HEADER, "dropped_input_grad", config, _THREADS, shared_bytes, min_blocks=4)
        draws = {"site": operator.site * _PAIRS_PER_SITE, "threshold": operator.threshold}
        grid = ceil_div(width, _LONG), ceil_div(tokens, _SHORT)
        tensors = {"dy": dy, "a": a, "keys": keys, "addend": (*addend, dx)[0], "dx": dx}
        return [kernel.launch(grid, **tensors, tokens=tokens, width=width, **draws, gain=operator.gain)]
