"""What must hold of each buffer and each instruction by itself."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import fields

from trainer_compiler.checker.accesses import InvalidProgram, covered, name, overlap, reads, writes
from trainer_compiler.ir import Operator, Type
from trainer_runtime.program import (
    Call,
    Compute,
    Copy,
    Gemm,
    Instruction,
    Launch,
    Program,
    RaggedAttention,
    TensorMap,
    Transfer,
)
from trainer_runtime.tensor import ITEM_BYTES, Tensor


def check_layout(program: Program) -> None:
    _check_buffers(program)
    state = [t for group in program.groups for t in (group.master, group.first_moment, group.second_moment)]
    state += program.tower.written() if program.tower else ()
    for tensor in (*program.ports.all(), *state, *(group.weights for group in program.frozen)):
        _check_within_buffer(program, tensor, "the host")
        if not program.buffers[tensor.buffer].lasting:
            raise InvalidProgram(f"the host uses {program.buffers[tensor.buffer].name}, which does not last")
    kernels = {kernel.name for kernel in program.kernels}
    for instruction in itertools.chain(*program.entries.values()):
        for tensor in (*reads(instruction), *writes(instruction)):
            _check_within_buffer(program, tensor, name(instruction))
        _check_own_overlaps(instruction)
        if isinstance(instruction, Transfer):
            _check_alike(instruction, instruction.source, instruction.destination)
        elif isinstance(instruction, Compute):
            for call in instruction.every_call():
                _check_call(instruction, call, kernels)


def _check_buffers(program: Program) -> None:
    for arena, size in program.arena_bytes.items():
        reach, lasting_reach = 0, 0
        for buffer in sorted((b for b in program.buffers if b.arena == arena), key=lambda b: b.offset):
            end = buffer.offset + buffer.size
            if buffer.offset < 0 or end > size:
                raise InvalidProgram(f"{buffer.name} lies outside the {arena} arena")
            if buffer.offset < (reach if buffer.lasting else lasting_reach):
                raise InvalidProgram(f"{buffer.name} overlaps another buffer, and one of the two lasts")
            reach = max(reach, end)
            lasting_reach = end if buffer.lasting else lasting_reach


def _check_within_buffer(program: Program, tensor: Tensor, user: str) -> None:
    if not 0 <= tensor.buffer < len(program.buffers):
        raise InvalidProgram(f"{user} uses a tensor that names no buffer")
    buffer = program.buffers[tensor.buffer]
    inside = buffer.offset <= tensor.offset and tensor.end <= buffer.offset + buffer.size
    if (
        tensor.arena != buffer.arena
        or not inside
        or (tensor.row_count > 1 and tensor.pitch < tensor.shape[1])
    ):
        raise InvalidProgram(f"{user} reaches outside {buffer.name}")


def _check_own_overlaps(instruction: Instruction) -> None:
    written = writes(instruction)
    if any(overlap(a, b) for a, b in itertools.combinations(written, 2)):
        raise InvalidProgram(f"{name(instruction)} writes two tensors that overlap")
    for (output, result), (input, source) in itertools.product(
        enumerate(written), enumerate(reads(instruction))
    ):
        if overlap(result, source):
            same = result == source and result.buffer == source.buffer
            if not same or (
                isinstance(instruction, Compute) and (output, input) not in _in_place(instruction)
            ):
                raise InvalidProgram(f"{name(instruction)} overwrites its own input {input} while reading it")


def _in_place(compute: Compute) -> set[tuple[int, int]]:
    """The (output, input) pairs that the operator allows to be one tensor."""
    operator = Operator.stored(compute.operator, compute.attributes)
    types = [Type(tensor.dtype, tensor.shape) for tensor in compute.inputs]
    return {*operator.overwritable(types), *operator.updates(types)}


def _check_alike(instruction: Instruction, source: Tensor, destination: Tensor) -> None:
    if (source.dtype, source.shape) != (destination.dtype, destination.shape):
        raise InvalidProgram(f"{name(instruction)} copies between tensors of different types")


def _check_call(compute: Compute, call: Call, kernels: set[str]) -> None:
    """Checks a call against its instruction.

    A launch does not say which arguments it writes. The kernel tests hold its inputs read-only.
    """
    touched: Sequence[Tensor | None] = ()
    written: Sequence[Tensor | None] = ()
    if isinstance(call, Launch):
        if call.kernel not in kernels:
            raise InvalidProgram(f"{name(compute)} launches {call.kernel}, which is not in the package")
        touched = list(_launch_tensors(compute, call))
    elif isinstance(call, Gemm):
        touched, written = (call.a, call.b, call.addend), (call.out, call.workspace)
    elif isinstance(call, RaggedAttention):
        touched = [value for field in fields(call) if isinstance(value := getattr(call, field.name), Tensor)]
        written = call.workspace, *((call.dq, call.dk, call.dv) if call.dout else (call.out, call.logsumexp))
    elif isinstance(call, Copy):
        _check_alike(compute, call.source, call.destination)
        touched, written = (call.source,), (call.destination,)
    else:
        written = (call.destination,)
    for tensors, allowed in ((touched, (*compute.inputs, *writes(compute))), (written, writes(compute))):
        for tensor in filter(None, tensors):
            if not covered(tensor, [other for other in allowed if other.buffer == tensor.buffer]):
                raise InvalidProgram(f"a call of {name(compute)} touches bytes that it has not declared")


def _launch_tensors(compute: Compute, launch: Launch) -> Iterator[Tensor]:
    for argument in launch.arguments:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, TensorMap):
            tensor, item = argument.tensor, ITEM_BYTES[argument.tensor.dtype]
            strides = zip(argument.extents, (item, *argument.stride_bytes), strict=True)
            if tensor.offset + sum((extent - 1) * stride for extent, stride in strides) + item > tensor.end:
                raise InvalidProgram(f"a tensor map of {name(compute)} reaches past its tensor")
            yield tensor
