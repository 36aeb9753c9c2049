"""How an operator runs on a GPU: its candidate implementations, their kernels and their launches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeVar

from trainer_compiler.ir import Operator, Type
from trainer_runtime.program import Copy, Gemm, RaggedAttention, TensorMap, Zero
from trainer_runtime.tensor import DType, Tensor

Tier = Literal["sm90", "library", "portable"]
Op = TypeVar("Op", bound=Operator)
Arguments = Mapping[str, Tensor | TensorMap | int | float]


@dataclass(frozen=True)
class Target:
    """What kernels may know about the GPU."""

    architecture: str  # as nvcc names it: "sm_80", "sm_90a", "sm_100a"
    multiprocessors: int
    shared_bytes: int  # the most that one block may have


@dataclass(frozen=True)
class CType:
    """A config field that is a type: `using name = ...`."""

    dtype: DType


@dataclass(frozen=True)
class Kernel:
    """A device function `tc::<function><Config>(arguments...)` of a header, specialised by `config`.

    `Config` has a static member for each field of `config`, and also `threads` and `shared_bytes`, so
    that the header can assert that it agrees with its launch.
    """

    header: str  # under templates/include
    function: str
    config: Mapping[str, bool | int | float | CType]
    threads: int
    shared_bytes: int = 0  # dynamic
    min_blocks: int = 1  # per multiprocessor, for __launch_bounds__
    cluster: int = 1  # blocks along x
    template: str = "kernel.cu.j2"  # one that extends this may add generated code, from `context`
    context: Mapping[str, Any] = field(default_factory=dict)

    def launch(
        self, grid: int | tuple[int, ...], **arguments: Tensor | TensorMap | int | float
    ) -> KernelCall:
        """The arguments, in the function's order, give both the C signature and the runtime's packing.

        A vector becomes `T*`, a matrix `tc::Matrix<T>`, an int `int64_t`, a float `float`, and a
        TensorMap `const __grid_constant__ CUtensorMap`.
        """
        x, y, z = (*(grid if isinstance(grid, tuple) else (grid,)), 1, 1)[:3]
        return KernelCall(self, (x, y, z), arguments)

    def launch_threads(self, count: int, /, **arguments: Tensor | TensorMap | int | float) -> KernelCall:
        """`launch`, with the fewest blocks that have `count` threads in all."""
        return self.launch(ceil_div(count, self.threads), **arguments)


@dataclass(frozen=True)
class KernelCall:
    kernel: Kernel
    grid: tuple[int, int, int]
    arguments: Arguments


Call = KernelCall | Gemm | RaggedAttention | Copy | Zero
Tensors = Sequence[Tensor]


class Implementation(Generic[Op]):
    """One way to run an operator at given types.

    Any matrix may be a range of a wider one's columns, so kernels honour the pitch. Buffers start on 256
    bytes, and the rows of an activation on 16; a range of columns is as aligned as the widths before it.
    """

    tier: ClassVar[Tier] = "portable"
    needs_cudnn: ClassVar[bool] = False

    def __init__(self, operator: Op, inputs: Sequence[Type], target: Target) -> None:
        self.operator, self.inputs, self.target = operator, inputs, target

    @classmethod
    def takes(cls, operator: Op) -> bool:
        """Whether it is a candidate for an operator with these attributes, at any types."""
        return True

    @property
    def deterministic(self) -> bool:
        """Whether the same inputs always give the same bits."""
        return True

    @property
    def launches(self) -> int:
        """Roughly how many calls it makes. Only a count that grows with the row's length need be stated."""
        return 1

    def obstacle(self) -> str | None:
        """Why this candidate cannot run these shapes on this GPU, for the report; None if it can."""
        return None

    def workspace(self) -> Sequence[Type]:
        """Scratch buffers for the planner to place. They hold garbage when the calls begin."""
        return ()

    def efficiency(self) -> float:
        """The share of the hardware spec's rate for its arithmetic that it reaches at these sizes."""
        return 1.0

    def extra_traffic(self) -> int:
        """Bytes that its further kernels move, beyond the operator's own."""
        return 0

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        """What to issue, in order, on one stream."""
        raise NotImplementedError


CANDIDATES: dict[type[Operator], list[type[Implementation[Any]]]] = {}
Candidate = TypeVar("Candidate", bound=type[Implementation[Any]])


def implements(*operators: type[Operator]) -> Callable[[Candidate], Candidate]:
    def register(implementation: Candidate) -> Candidate:
        for operator in operators:
            CANDIDATES.setdefault(operator, []).append(implementation)
        return implementation

    return register


def candidates(operator: Operator) -> list[type[Implementation[Any]]]:
    return [kind for kind in CANDIDATES.get(type(operator), ()) if kind.takes(operator)]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
