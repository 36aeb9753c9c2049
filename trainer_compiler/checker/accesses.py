"""What an instruction reads and writes, and exactly which bytes a tensor is."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from trainer_runtime.program import Compute, Instruction, Work
from trainer_runtime.tensor import Tensor

# A tensor's bytes: the first, then the number of runs, their length and their spacing.
Runs = tuple[int, int, int, int]


class InvalidProgram(Exception):
    """A Program breaks an invariant. That is a fault of the compiler, never of its user."""


def reads(instruction: Instruction) -> Sequence[Tensor]:
    if isinstance(instruction, Compute):
        return instruction.inputs
    return (instruction.source,) if isinstance(instruction, Work) else ()


def results(instruction: Instruction) -> Sequence[Tensor]:
    if isinstance(instruction, Compute):
        return instruction.outputs
    return (instruction.destination,) if isinstance(instruction, Work) else ()


def writes(instruction: Instruction) -> Sequence[Tensor]:
    return (*results(instruction), *(instruction.workspace if isinstance(instruction, Compute) else ()))


def name(instruction: Instruction) -> str:
    return f"`{instruction.label}`" if isinstance(instruction, Work) else str(instruction)


def overlap(a: Tensor, b: Tensor) -> bool:
    if a.arena != b.arena or a.end <= b.offset or b.end <= a.offset:
        return False
    return _shared_bytes(_runs(a, a.offset), frozenset([_runs(b, a.offset)])) > 0


def covered(tensor: Tensor, by: Sequence[Tensor]) -> bool:
    if tensor in by:
        return True
    pieces = frozenset(_runs(piece, tensor.offset) for piece in by if piece.arena == tensor.arena)
    return _shared_bytes(_runs(tensor, tensor.offset), pieces) == tensor.row_count * tensor.row_bytes


def _runs(tensor: Tensor, origin: int) -> Runs:
    """A tensor's bytes as evenly spaced runs. Counting from `origin` lets repeated layers share answers."""
    if tensor.contiguous:
        return tensor.offset - origin, 1, tensor.row_count * tensor.row_bytes, 0
    return tensor.offset - origin, tensor.row_count, tensor.row_bytes, tensor.pitch_bytes


@lru_cache(maxsize=4096)
def _shared_bytes(runs: Runs, others: frozenset[Runs]) -> int:
    return _union_bytes([runs]) + _union_bytes([*others]) - _union_bytes([runs, *others])


def _union_bytes(tensors: Sequence[Runs]) -> int:
    if not tensors:
        return 0
    starts = np.concatenate([first + spacing * np.arange(count) for first, count, _, spacing in tensors])
    stops = starts + np.repeat([length for _, _, length, _ in tensors], [count for _, count, _, _ in tensors])
    order = np.argsort(starts, kind="stable")
    starts, reach = starts[order], np.maximum.accumulate(stops[order])
    gaps = np.maximum(starts[1:] - reach[:-1], 0)
    return int(reach[-1] - starts[0] - gaps.sum())
