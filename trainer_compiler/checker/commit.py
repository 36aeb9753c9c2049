"""An update happens on all ranks or on none.

One `commit` decides for the model, and a `commit_apart` for a block that learns apart from it, each from
figures that are the same on every rank and that all of its gradients went into. Only `adam_w` changes weights
and moments, and only as such a decision tells it. Where they lie in host memory, it works on a copy: one
transfer brings that to the GPU, and one takes its result back.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from trainer_compiler.checker.accesses import InvalidProgram, name, overlap, reads, results, writes
from trainer_runtime.program import Collective, Compute, Instruction, Program, Transfer
from trainer_runtime.tensor import Tensor


def check_commit(program: Program) -> None:
    update = program.entries["update"]
    commits = _computes(update, "commit")
    if len(commits) != 1:
        raise InvalidProgram(f"update has {len(commits)} commits")
    ((position, commit),), apart = commits, _computes(update, "commit_apart")
    steps = [
        (at, step, _last_writer(step.inputs[4], update[:at])) for at, step in _computes(update, "adam_w")
    ]
    for at, decider in (*commits, *apart):
        gradients = [step.inputs[3] for _, step, writer in steps if writer is decider]
        losses = [program.ports.token_losses] if decider is commit else []
        _check_decision(program, decider, [*losses, *gradients], update[:at])
    for at, decider in apart:
        if (
            decider.inputs[2] != commit.outputs[1]
            or _last_writer(decider.inputs[2], update[:at]) is not commit
        ):
            raise InvalidProgram(f"{name(decider)} does not follow the commit")
    _check_writers(program, commit, _check_steps(program, position, steps, [it for _, it in commits + apart]))


def _check_decision(
    program: Program, commit: Compute, watched: Sequence[Tensor], before: Sequence[Instruction]
) -> None:
    totals, settings = commit.inputs[:2]
    writer = _last_writer(totals, before)
    agreed = isinstance(writer, Collective) and writer.kind == "all_reduce" and writer.destination == totals
    if settings != program.ports.settings or (program.job.ranks > 1 and not agreed):
        raise InvalidProgram("commit decides from figures that may differ between ranks")
    # One bit for each tensor that the decision must have seen. A write to it voids what was seen before.
    bits: dict[int, list[tuple[int, Tensor]]] = defaultdict(list)
    for index, tensor in enumerate(watched):
        bits[tensor.buffer].append((1 << index, tensor))
    carried: dict[int, int] = defaultdict(int)
    for instruction in (*program.entries["micro_step"], *before):
        seen = 0
        for tensor in reads(instruction):
            seen |= carried[tensor.buffer] | sum(bit for bit, whole in bits[tensor.buffer] if tensor == whole)
        for tensor in results(instruction):
            carried[tensor.buffer] |= seen
            if stale := sum(bit for bit, whole in bits[tensor.buffer] if overlap(tensor, whole)):
                carried.update({buffer: value & ~stale for buffer, value in carried.items() if value & stale})
    for index, tensor in enumerate(watched):
        if not carried[totals.buffer] >> index & 1:
            raise InvalidProgram(f"commit decides without seeing {program.buffers[tensor.buffer].name}")


def _check_steps(
    program: Program,
    position: int,
    steps: Sequence[tuple[int, Compute, Instruction | None]],
    commits: Sequence[Compute],
) -> list[Instruction]:
    """Checks each step, given with its decision's writer. Returns what may write weights and moments."""
    update = program.entries["update"]
    taken: list[tuple[Tensor, ...]] = []
    writers: list[Instruction] = []
    state = _state_buffers(program)
    for at, step, decider in steps:
        gradient, decision = step.inputs[3:5]
        if step.outputs != step.inputs[:3]:
            raise InvalidProgram(f"{name(step)} does not update its state in place")
        if not any(decider is commit and decision == commit.outputs[1] for commit in commits):
            raise InvalidProgram(f"{name(step)} does not follow the commit")
        if _last_writer(gradient, update[position:at]):
            raise InvalidProgram(f"{name(step)} takes a gradient that has changed since the commit")
        homes = [t if t.buffer in state else _home(t, update[:at]) for t in step.outputs]
        copies = [(copy, home) for copy, home in zip(step.outputs, homes, strict=True) if copy != home]
        taken.append((*homes, gradient))
        writers += [step, *(_return_home(update, at, copy, home) for copy, home in copies)]
    expected = [(g.master, g.first_moment, g.second_moment, g.gradient) for g in program.groups]
    if Counter(taken) != Counter(expected):
        raise InvalidProgram("update does not take exactly one step for each parameter group")
    return writers


def _home(state: Tensor, before: Sequence[Instruction]) -> Tensor:
    """Where a step's input lives between updates: in host memory, if it was fetched and then left alone."""
    writer = _last_writer(state, before)
    return writer.source if isinstance(writer, Transfer) and writer.destination == state else state


def _return_home(update: Sequence[Instruction], step: int, copy: Tensor, home: Tensor) -> Transfer:
    for instruction in update[step + 1 :]:
        if isinstance(instruction, Transfer) and (instruction.source, instruction.destination) == (
            copy,
            home,
        ):
            return instruction
        if any(overlap(copy, tensor) for tensor in writes(instruction)):
            break
    raise InvalidProgram(f"the result of {name(update[step])} does not return to host memory")


def _check_writers(program: Program, commit: Compute, allowed: Sequence[Instruction]) -> None:
    state = _state_buffers(program)
    frozen = {group.weights.buffer for group in program.frozen}
    frozen |= {tensor.buffer for tensor in program.tower.written()} if program.tower else set()
    steps = set(map(id, allowed))
    for entry, instructions in program.entries.items():
        for instruction in instructions:
            for tensor in writes(instruction):
                is_step = entry == "update" and id(instruction) in steps
                if tensor.buffer in frozen or (tensor.buffer in state and not is_step):
                    raise InvalidProgram(f"{name(instruction)} writes {program.buffers[tensor.buffer].name}")
                if tensor.buffer == program.ports.settings.buffer:
                    raise InvalidProgram(f"{name(instruction)} writes the settings")
    if _last_writer(program.ports.outcome, program.entries["update"]) is not commit:
        raise InvalidProgram("the outcome that the host reads is not the commit's")


def _state_buffers(program: Program) -> set[int]:
    return {t.buffer for g in program.groups for t in (g.master, g.first_moment, g.second_moment)}


def _computes(instructions: Sequence[Instruction], operator: str) -> list[tuple[int, Compute]]:
    found = enumerate(instructions)
    return [(at, item) for at, item in found if isinstance(item, Compute) and item.operator == operator]


def _last_writer(tensor: Tensor, instructions: Sequence[Instruction]) -> Instruction | None:
    writers = (item for item in reversed(instructions) if any(overlap(tensor, t) for t in writes(item)))
    return next(writers, None)
