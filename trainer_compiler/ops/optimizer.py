"""What happens to a rank's shards: casting for the gather, the gradient norm, clipping and AdamW."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trainer_compiler.ir import Operator, Type, Whole, Window, require
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Tensors,
    ceil_div,
    implements,
)
from trainer_compiler.ops.pointwise import TRIAL_ELEMENTS
from trainer_runtime.program import OUTCOME, SETTINGS
from trainer_runtime.tensor import DType

HEADER = "portable/optimizer.cuh"
SUMS_HEADER = "portable/sums.cuh"
RANK_TYPE, SETTINGS_TYPE = Type("i32", (1,)), Type("f64", (len(SETTINGS),))
# What torch's clip_grad_norm_ adds to the norm before it divides.
CLIP_EPSILON = 1e-6
# References take this many elements at a time, so that their temporaries stay in the processor's cache.
BLOCK = 1 << 15


class Coefficients(NamedTuple):
    """What Commit tells AdamW. All zero for an update that is not applied."""

    applied: float
    gradient_scale: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    second_moment_correction: float  # multiplies the moment's square root
    epsilon: float
    step_size: float
    decay_factor: float


COEFFICIENTS_TYPE = Type("f32", (len(Coefficients._fields),))


@dataclass(frozen=True)
class CastShard(Operator, name="cast_shard"):
    """(master [n], rank) -> [n * ranks]. It writes this rank's slot only: an all-gather fills the others."""

    stream = "collective"
    prefetched = True

    dtype: DType
    ranks: int

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        master, rank = inputs
        require(len(master.shape) == 1 and rank == RANK_TYPE, "takes a shard and the rank")
        return (Type(self.dtype, (master.size * self.ranks,)),)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        master, (rank,) = inputs
        if self.ranks == 1:
            return (master,)
        slots = np.full((self.ranks, master.size), np.nan, master.dtype)
        slots[rank] = master
        return (slots.reshape(-1),)

    def traffic(self, inputs: Sequence[Type]) -> int:
        return sum(type.nbytes for type in inputs) + self.infer(inputs)[0].nbytes // self.ranks

    def trial_window(self, whole: Whole) -> Window:
        return Window(replace(self, ranks=1), [tensor.leading(TRIAL_ELEMENTS) for tensor in whole.inputs])


@dataclass(frozen=True)
class Sum(Operator, name="sum"):
    """(x[, total [1]]) -> total + the sum of x or of its squares, added up in f64."""

    operands = ("x", "total")
    tried_whole = True
    must_overwrite = ((0, 1),)

    squares: bool

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, *total = inputs
        result = Type(x.dtype, (1,))
        require(_is_wide_vector(x) and total in ([], [result]), "takes a wide vector and its total so far")
        return (result,)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, *total = inputs
        result = float(total[0][0]) if total else 0.0
        with np.errstate(over="ignore", invalid="ignore"):  # Commit deals with a sum that is not finite
            for start in range(0, x.size, BLOCK):
                block = x[start : start + BLOCK].astype(np.float64)
                result += float(block @ block if self.squares else block.sum())
            return (np.array([result], x.dtype),)


@dataclass(frozen=True)
class Commit(Operator, name="commit"):
    """(totals [2], settings) -> (outcome, coefficients): whether and how the update is applied.

    The totals are the update's token losses and its squared gradients, each summed over all ranks.
    """

    operands = ("totals", "settings")

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require(list(inputs) == [Type("f32", (2,)), SETTINGS_TYPE], "takes two totals and the settings")
        return Type("f32", (len(OUTCOME),)), COEFFICIENTS_TYPE

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        losses, squares = inputs[0].tolist()
        settings = dict(zip(SETTINGS, inputs[1].tolist(), strict=True))
        return _decide(settings, losses, squares, settings["num_targets"], scale=1.0, is_allowed=True)


@dataclass(frozen=True)
class CommitApart(Operator, name="commit_apart"):
    """(totals [3], settings, the model's coefficients) -> Commit's outputs, for a block that learns apart.

    The third total counts the block's targets. Its gradients are those of the losses' sum, so the norm and
    the coefficients make them the mean's. It applies no update that the model skips.
    """

    operands = ("totals", "settings", "model_coefficients")

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        wanted = [Type("f32", (3,)), SETTINGS_TYPE, COEFFICIENTS_TYPE]
        require(list(inputs) == wanted, "takes three totals, the settings and the model's coefficients")
        return Type("f32", (len(OUTCOME),)), COEFFICIENTS_TYPE

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        losses, squares, count = inputs[0].tolist()
        settings, model = dict(zip(SETTINGS, inputs[1].tolist(), strict=True)), Coefficients(*inputs[2])
        return _decide(settings, losses, squares, count, 1 / max(count, 1), is_allowed=bool(model.applied))


@dataclass(frozen=True)
class AdamW(Operator, name="adam_w"):
    """(master, first moment, second moment, gradient, coefficients, rank) -> the first three, updated.

    The first `decayed` elements of the whole group, over all ranks, take weight decay.
    """

    operands = ("master", "first_moment", "second_moment", "gradient", "coefficients", "rank")
    must_overwrite = ((0, 0), (1, 1), (2, 2))

    decayed: int

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        *shards, coefficients, rank = inputs
        require(shards == [shards[0]] * 4 and _is_wide_vector(shards[0]), "takes four shards of one type")
        require((coefficients, rank) == (COEFFICIENTS_TYPE, RANK_TYPE), "takes coefficients and the rank")
        return shards[:3]

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        *state, gradient, values, (rank,) = inputs
        coefficients = Coefficients(*values.tolist())
        if not coefficients.applied:
            return state
        updated = [np.empty_like(array) for array in state]
        for start in range(0, gradient.size, BLOCK):
            block = slice(start, start + BLOCK)
            for new, old in zip(updated, state, strict=True):
                new[block] = old[block]
            master, first, second = (array[block] for array in updated)
            master[: max(0, self.decayed - int(rank) * gradient.size - start)] *= coefficients.decay_factor
            _adam_step(master, first, second, gradient[block], coefficients)
        return updated

    def trial_window(self, whole: Whole) -> Window:
        return Window(self, [tensor.leading(TRIAL_ELEMENTS) for tensor in whole.inputs])


def _is_wide_vector(x: Type) -> bool:
    return len(x.shape) == 1 and x == x.widened()


def _decide(
    settings: dict[str, float], losses: float, squares: float, count: float, scale: float, is_allowed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The outcome and the coefficients for `count` targets, whose gradient is to be multiplied by `scale`."""
    loss, norm = losses / count if count > 0 else 0.0, scale * math.sqrt(squares)
    applied = is_allowed and count > 0 and math.isfinite(loss) and math.isfinite(norm)
    coefficients = _coefficients(settings, norm, scale) if applied else np.zeros(COEFFICIENTS_TYPE.shape)
    return np.array([loss, norm, applied], np.float32), np.array(coefficients, np.float32)


def _coefficients(settings: dict[str, float], norm: float, scale: float) -> Coefficients:
    beta1, beta2, step = settings["adam_beta1"], settings["adam_beta2"], settings["step"]
    limit = settings["max_grad_norm"]
    return Coefficients(
        applied=1.0,
        gradient_scale=scale * (min(1.0, limit / (norm + CLIP_EPSILON)) if limit > 0 else 1.0),
        one_minus_beta1=1 - beta1,
        beta2=beta2,
        one_minus_beta2=1 - beta2,
        second_moment_correction=1 / math.sqrt(1 - beta2**step),
        epsilon=settings["adam_epsilon"],
        step_size=settings["learning_rate"] / (1 - beta1**step),
        decay_factor=1 - settings["learning_rate"] * settings["weight_decay"],
    )


def _adam_step(
    master: np.ndarray, first: np.ndarray, second: np.ndarray, gradient: np.ndarray, c: Coefficients
) -> None:
    clipped = gradient * c.gradient_scale
    first += (clipped - first) * c.one_minus_beta1
    second *= c.beta2
    second += clipped * clipped * c.one_minus_beta2
    denominator = np.sqrt(second) * c.second_moment_correction + c.epsilon
    if c.epsilon == 0:
        denominator[denominator == 0] = np.inf  # padding, which must stay zero
    master -= first / denominator * c.step_size


def _shard_obstacle(shard: Type, elements: int, dtypes: Sequence[DType] = ("f32",)) -> str | None:
    if shard.dtype not in dtypes:
        return f"takes {' or '.join(dtypes)}, not {shard.dtype}"
    return f"a shard of {shard.size} is not a multiple of {elements}" if shard.size % elements else None


@implements(CastShard)
class PortableCastShard(Implementation[CastShard]):
    elements = 8  # of each thread

    def obstacle(self) -> str | None:
        return _shard_obstacle(self.inputs[0], self.elements, ("f32", "bf16", "e4m3"))

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        master, rank = inputs
        kernel = Kernel(HEADER, "cast_shard", {"elements": self.elements}, threads=256)
        threads = master.size // self.elements
        return [kernel.launch_threads(threads, master=master, rank=rank, slots=outputs[0], size=master.size)]


@implements(Sum)
class PortableSum(Implementation[Sum]):
    threads = 256
    depth = 16  # loads that a thread has in flight
    max_blocks = 1024

    @property
    def blocks(self) -> int:
        return min(self.max_blocks, ceil_div(self.inputs[0].size, self.threads * self.depth))

    def obstacle(self) -> str | None:
        return _shard_obstacle(self.inputs[0], 1)

    def workspace(self) -> Sequence[Type]:
        return (Type("f64", (self.blocks,)),)

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (x, *total), (partials,) = inputs, workspace
        tiles = Kernel(
            SUMS_HEADER, "sum_tiles", {"squares": self.operator.squares, "depth": self.depth}, self.threads
        )
        finish = Kernel(SUMS_HEADER, "sum_partials", {"accumulate": bool(total)}, self.threads)
        return [
            tiles.launch(self.blocks, x=x, partials=partials, size=x.size),
            finish.launch(1, partials=partials, total=outputs[0], count=self.blocks),
        ]


@implements(Commit, CommitApart)
class PortableCommit(Implementation[Operator]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        given, (outcome, coefficients) = self.operator.named(inputs), outputs
        kernel = Kernel(HEADER, self.operator.name, {"clip_epsilon": CLIP_EPSILON}, threads=32)
        return [kernel.launch(1, **given, outcome=outcome, coefficients=coefficients)]


@implements(AdamW)
class PortableAdamW(Implementation[AdamW]):
    elements = 4  # of each thread

    def obstacle(self) -> str | None:
        return _shard_obstacle(self.inputs[0], self.elements)

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        kernel, size = Kernel(HEADER, "adamw", {"elements": self.elements}, threads=256), inputs[0].size
        threads, tensors = size // self.elements, self.operator.named(inputs)
        return [kernel.launch_threads(threads, **tensors, size=size, decayed=self.operator.decayed)]
