"""Element-by-element functions, alone or fused into chains for which a kernel is generated."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from trainer_compiler.ir import Builder, Gradients, Node, Operator, Type, Value, Whole, Window, require
from trainer_compiler.ops.launch.column_groups import vector_lanes
from trainer_compiler.ops.launch.implementation import (
    Call,
    CType,
    Implementation,
    Kernel,
    Tensors,
    implements,
)
from trainer_runtime.program import TRIAL_TOKENS

TRIAL_ELEMENTS = 1 << 20  # how much of a flat shard `check` compares


def sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # an infinite exponential gives the right limit
        return 1 / (1 + np.exp(-x))


def _sigmoid_grad(dy: np.ndarray, x: np.ndarray) -> np.ndarray:
    s = sigmoid(x)
    return dy * s * (1 - s)


def _silu_grad(dy: np.ndarray, x: np.ndarray) -> np.ndarray:
    s = sigmoid(x)
    return dy * s * (1 + x * (1 - s))


# Each has a namesake in portable/pointwise.cuh.
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "mul": np.multiply,
    "sigmoid": sigmoid,
    "sigmoid_grad": _sigmoid_grad,
    "silu": lambda x: x * sigmoid(x),
    "silu_grad": _silu_grad,
}

# A function, and the registers that it reads. The inputs come first; each step defines the next register.
ChainStep = tuple[str, tuple[int, ...]]


@dataclass(frozen=True)
class Pointwise(Operator, name="pointwise"):
    """Runs `steps` over inputs of one type, in fp32, and rounds the registers named by `results`."""

    steps: tuple[ChainStep, ...]
    results: tuple[int, ...]

    @classmethod
    def single(cls, function: str, arity: int) -> Pointwise:
        return cls(((function, tuple(range(arity))),), (arity,))

    @property
    def function(self) -> str | None:
        """The function, if this is not a chain."""
        return self.steps[0][0] if len(self.steps) == 1 else None

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require(len(set(inputs)) == 1, "the inputs must have one type")
        for register, (function, operands) in enumerate(self.steps, len(inputs)):
            require(function in FUNCTIONS and max(operands) < register, f"a step of {function} is malformed")
        return [inputs[0]] * len(self.results)

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        registers = list(inputs)
        for function, operands in self.steps:
            registers.append(FUNCTIONS[function](*(registers[operand] for operand in operands)))
        return [registers[result] for result in self.results]

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        require(self.function is not None, "chains are formed after differentiation")
        if self.function == "add":
            return dy, dy
        if self.function == "mul":
            return [pointwise(builder, "mul", dy, other) for other in reversed(node.inputs)]
        return (pointwise(builder, f"{self.function}_grad", dy, *node.inputs),)

    def overwritable(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        return list(product(range(len(self.results)), range(len(inputs))))

    def narrowed(self, node: Node, unread: Collection[int]) -> Node:
        read = [index for index in range(len(self.results)) if index not in unread]
        operator = replace(self, results=tuple(self.results[index] for index in read))
        return replace(node, operator=operator, outputs=tuple(node.outputs[index] for index in read))

    def trial_window(self, whole: Whole) -> Window:
        return Window(
            self, [t.leading(TRIAL_ELEMENTS if len(t.shape) == 1 else TRIAL_TOKENS) for t in whole.inputs]
        )


@dataclass(frozen=True)
class Accumulate(Pointwise, name="accumulate"):
    """(total, x) -> total + x, in place."""

    stream = "collective"
    trails = True
    must_overwrite = ((0, 0),)

    steps: tuple[ChainStep, ...] = (("add", (0, 1)),)
    results: tuple[int, ...] = (2,)

    def overwritable(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        return ()


def pointwise(builder: Builder, function: str, *inputs: Value, name: str = "") -> Value:
    return builder(Pointwise.single(function, len(inputs)), *inputs, name=name or function)


@implements(Pointwise, Accumulate)
class GeneratedChain(Implementation[Pointwise]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        tensors = [replace(t, shape=(t.row_count, t.shape[-1])) for t in (*inputs, *outputs)]
        first = tensors[0]
        lanes = vector_lanes(
            first.dtype, (n for t in tensors for n in (t.offset, t.pitch_bytes, t.row_bytes))
        )
        kernel = Kernel(
            "portable/pointwise.cuh",
            "pointwise",
            {"Element": CType(first.dtype), "lanes": lanes, "inputs": len(inputs), "outputs": len(outputs)},
            threads=256,
            template="pointwise.cu.j2",
            context={"steps": self.operator.steps, "results": self.operator.results},
        )
        names = [f"in{i}" for i in range(len(inputs))] + [f"out{i}" for i in range(len(outputs))]
        rows, vectors = first.row_count, first.shape[1] // lanes
        matrices = dict(zip(names, tensors, strict=True))
        return [kernel.launch_threads(rows * vectors, rows=rows, vectors_per_row=vectors, **matrices)]
