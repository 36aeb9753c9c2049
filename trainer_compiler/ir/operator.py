"""What every operator states about itself."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from trainer_compiler.ir.types import GraphError, Type
from trainer_runtime.program import Stream
from trainer_runtime.tensor import Tensor

if TYPE_CHECKING:
    from trainer_compiler.ir.builder import Builder
    from trainer_compiler.ir.graph import Node, Value

# A gradient for each output, or each input, of a node; None where there is none.
Gradients = Sequence["Value | None"]
_Operand = TypeVar("_Operand")


class Whole(NamedTuple):
    """An instruction's tensors, from which a trial's window is cut."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    # Cuts a tensor that runs along the row to the row's first tokens, and leaves any other whole.
    first_tokens: Callable[[Tensor], Tensor]


class Window(NamedTuple):
    """Parts of an instruction's tensors on which `operator`'s reference holds without the rest."""

    operator: Operator
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor] | None = None  # by default the start of each, at the size that `infer` gives


@dataclass(frozen=True)
class Component:
    """An attribute that has attributes and behaviour of its own, such as a matmul's epilogue."""

    kind: ClassVar[str]
    by_kind: ClassVar[dict[str, type[Component]]] = {}

    def __init_subclass__(cls, kind: str | None = None) -> None:
        """Registers the subclass. Programs store `kind`, so it never changes."""
        if kind:
            cls.kind, Component.by_kind[kind] = kind, cls

    def __str__(self) -> str:
        stated = (f"{name}={value}" for name, value in unusual_fields(self).items())
        return f"{type(self).__name__}({', '.join(stated)})"


@dataclass(frozen=True)
class Operator:
    """A kind of computation, with its type rule, gradient rule, cost and reference.

    Subclasses are frozen dataclasses whose fields, the attributes, are JSON scalars, tuples or parts.
    """

    name: ClassVar[str]
    by_name: ClassVar[dict[str, type[Operator]]] = {}
    stream: ClassVar[Stream | None] = "compute"  # None if no instruction comes of it
    prefetched: ClassVar[bool] = False  # it is issued ahead of its reader, so that it overlaps other work
    trails: ClassVar[bool] = False  # it reduces gradients, and may finish while later layers compute
    tried_whole: ClassVar[bool] = False  # `check` compares all of it, as it is cheap or cannot be cut
    # What `overwritable` and `updates` give, less the pairs of an optional input that is not given.
    may_overwrite: ClassVar[Sequence[tuple[int, int]]] = ()
    must_overwrite: ClassVar[Sequence[tuple[int, int]]] = ()

    def __init_subclass__(cls, name: str | None = None) -> None:
        """Registers the subclass. Programs and hardware specs store `name`, so it never changes."""
        if name:
            cls.name, Operator.by_name[name] = name, cls

    @staticmethod
    def stored(name: str, attributes: Mapping[str, Any]) -> Operator:
        """The operator of a Program's instruction."""
        return Operator.by_name[name](**{key: _decoded(value) for key, value in attributes.items()})

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """Its fields, as a Program stores them."""
        return _encoded_fields(self)

    @property
    def operands(self) -> tuple[str, ...]:
        """The inputs' names, in order; optional ones come last. An "addend" is added to the first output."""
        return ()

    @property
    def variant(self) -> str:
        """Its name in reports and in a hardware spec's `[kernel_rates]`."""
        return self.name

    @classmethod
    def variants(cls) -> Sequence[str]:
        return (cls.name,)

    @property
    def peak_multiple(self) -> int:
        """The tensor cores' peak rate for its `flops`, over that for bf16."""
        return 1

    def named(self, inputs: Sequence[_Operand]) -> dict[str, _Operand]:
        return dict(zip(self.operands, inputs, strict=False))

    def infer(self, inputs: Sequence[Type]) -> Sequence[Type]:
        """The outputs' types. Raises GraphError for inputs that the operator does not take."""
        raise NotImplementedError

    def reference(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """The outputs, by NumPy, without changing the inputs.

        bf16 and fp8 inputs arrive as float32, and the caller rounds the results. float64 inputs stay float64.
        """
        raise GraphError(f"{self.name} has no reference: the runtime carries it out")

    def gradient(self, builder: Builder, node: Node, dy: Value) -> Gradients:
        """Builds the inputs' gradients from the first output's. A weight's gradient has the `wide` dtype."""
        raise GraphError(f"{self.name} has no gradient rule")

    def backward(self, builder: Builder, node: Node, gradients: Gradients) -> Gradients:
        """Builds the inputs' gradients from all the outputs'. By default only the first may have one."""
        dy, *others = gradients
        if dy is None or any(others):
            raise GraphError(f"only the first output of {self.name} has a gradient")
        return self.gradient(builder, node, dy)

    def rate_key(self, tier: str) -> str:
        """The entry of a hardware spec's `[kernel_rates]` that prices it."""
        return f"{self.variant}.{tier}"

    def flops(self, inputs: Sequence[Type]) -> int:
        """Useful tensor-core work, for a row that is one document. Other operators cost their bytes."""
        return 0

    def padding_flops(self, inputs: Sequence[Type]) -> int:
        """The work beyond `flops` that it typically does on padding."""
        return 0

    def typical_indices(self, inputs: Sequence[Type]) -> Mapping[int, np.ndarray]:
        """By input, the values with which to time it where zeros would mislead."""
        return {}

    def traffic(self, inputs: Sequence[Type]) -> int:
        """The bytes that it reads and writes in the GPU's memory."""
        return sum(type.nbytes for type in (*inputs, *self.infer(inputs)))

    def overwritable(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        """The (output, input) pairs that may be the very same bytes, if the input is not needed again."""
        return [(output, source) for output, source in self.may_overwrite if source < len(inputs)]

    def updates(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        """The (output, input) pairs that must be the same bytes: accumulators and optimizer state."""
        return [(output, source) for output, source in self.must_overwrite if source < len(inputs)]

    def narrowed(self, node: Node, unread: Collection[int]) -> Node:
        """The node without those outputs at `unread` that it can leave out. The rest keep their bits."""
        return node

    def trial_window(self, whole: Whole) -> Window:
        """What `check` compares with the reference, which would take hours at full size."""
        return Window(self, whole.inputs if self.tried_whole else [*map(whole.first_tokens, whole.inputs)])


def unusual_fields(record: Operator | Component) -> dict[str, Any]:
    """Those that are not at their defaults."""
    values = ((field, getattr(record, field.name)) for field in fields(record))
    return {field.name: value for field, value in values if value != field.default}


def _encoded_fields(record: Operator | Component) -> dict[str, Any]:
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return {
        name: {"kind": value.kind, **_encoded_fields(value)} if isinstance(value, Component) else value
        for name, value in values.items()
    }


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return Component.by_kind[value["kind"]](
            **{key: _decoded(it) for key, it in value.items() if key != "kind"}
        )
    return tuple(map(_decoded, value)) if isinstance(value, list | tuple) else value
