"""Chooses what a package's `check` compares with the references: a window of each distinct piece of work.

A reference at full size would take hours. But documents never see each other, and tokens with no target in
their document have no gradient, so the first tokens of `check`'s row can be computed without the rest.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

from trainer_compiler.ir import Operator, Type, Whole
from trainer_runtime.program import TRIAL_TOKENS, Compute, Entry, Launch, Program, Trial
from trainer_runtime.tensor import Tensor

NO_TOKENS = ("state", "weights", "gradients")  # kinds of buffer


def choose_trials(program: Program) -> tuple[Trial, ...]:
    trials: dict[Hashable, Trial] = {}
    for entry, instructions in program.entries.items():
        for index, compute in enumerate(instructions):
            if isinstance(compute, Compute) and (key := _distinction(compute)) not in trials:
                trials[key] = _trial(program, entry, index, compute)
    return tuple(trials.values())


def _distinction(compute: Compute) -> Hashable:
    kernels = tuple(call.kernel for call in compute.calls if isinstance(call, Launch))
    matrices = tuple(tensor.shape for tensor in (*compute.inputs, *compute.outputs) if len(tensor.shape) == 2)
    return compute.operator, kernels, matrices, repr(compute.attributes) if matrices else len(compute.inputs)


def _trial(program: Program, entry: Entry, index: int, compute: Compute) -> Trial:
    stored = Operator.stored(compute.operator, compute.attributes)
    first_tokens = partial(_first_tokens, program, beside=compute.inputs)
    operator, inputs, outputs = stored.trial_window(Whole(compute.inputs, compute.outputs, first_tokens))
    if outputs is None:
        types = operator.infer([Type(tensor.dtype, tensor.shape) for tensor in inputs])
        outputs = [replace(out, shape=type.shape) for out, type in zip(compute.outputs, types, strict=False)]
    return Trial(entry, index, operator.attributes, tuple(inputs), tuple(outputs))


def _first_tokens(program: Program, tensor: Tensor, beside: Sequence[Tensor]) -> Tensor:
    """The window of a tensor that holds a trial's tokens.

    Tokens run down an activation's rows, but along those of the documents and of per-head statistics.
    """
    if program.buffers[tensor.buffer].kind in NO_TOKENS:
        return tensor
    tokens = program.expanded_len
    per_head = tensor.shape[0] != tokens and tensor.shape[1:] == (tokens,) == beside[0].shape[:1]
    if per_head or tensor == program.ports.documents:
        return tensor.columns(0, min(TRIAL_TOKENS, tokens))
    return tensor.leading(TRIAL_TOKENS)
