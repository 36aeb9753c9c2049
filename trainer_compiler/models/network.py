"""A builder that also records which checkpoint tensors each weight is made of."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from trainer_compiler.ir import Builder, Graph, Scope, Type, Value
from trainer_compiler.models.policy import TRAINED, Policy
from trainer_compiler.objectives import Loss, Objective, Scores
from trainer_compiler.ops.launch.implementation import round_up
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.movement.views import Split
from trainer_compiler.ops.norm import RmsNorm
from trainer_compiler.spec import ModelSpec
from trainer_compiler.spec.tower import TowerSpec
from trainer_runtime.program import POSITIONS, Initialiser
from trainer_runtime.tensor import DType

# What a checkpoint tensor is for, where passes treat that apart.
Tag = Literal[
    "vocabulary",  # the embedding or the head
    "attention",  # a projection into or out of softmax attention
    "gate",  # a projection that gives one number for each head
    "router",  # a projection that chooses or weighs experts
    "experts",  # a matrix for each of them, stacked
    "adapter",  # one of LoRA's matrices
]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as checkpoints hold it."""

    name: str
    shape: tuple[int, ...]
    initialiser: Initialiser
    tag: Tag | None = None

    def rows(self, start: int = 0, count: int | None = None) -> Rows:
        return Rows(self, start, math.prod(self.shape[:-1] or self.shape) if count is None else count)


@dataclass(frozen=True)
class Rows:
    source: StoredTensor
    start: int
    count: int

    @property
    def width(self) -> int:
        return self.source.shape[-1] if len(self.source.shape) > 1 else 1


@dataclass(frozen=True, eq=False)
class Parameter:
    """A weight as kernels see it: runs of checkpoint rows, one after another."""

    value: Value
    scope: Scope  # the weights of a block that share a policy are gathered, reduced and updated together
    rows: tuple[Rows, ...]
    policy: Policy = TRAINED

    @property
    def decays(self) -> bool:
        return len(self.value.shape) == 2


@dataclass(frozen=True)
class Definition:
    """A model's forward pass: a graph from a row's ports and the weights to the objectives' outputs."""

    graph: Graph
    losses: tuple[Loss, ...]
    parameters: tuple[Parameter, ...]
    ties: Mapping[str, str] = field(default_factory=dict)
    prefixes: Mapping[str, str] = field(default_factory=dict)
    untrained: tuple[str, ...] = ()
    # The ports and values that run over whole documents. Every other node works token by token.
    mixed: frozenset[Value] = frozenset()

    def tensors_by_name(self) -> dict[str, StoredTensor]:
        """Each checkpoint tensor, under its name in any checkpoint's spelling and the names tied to it."""
        ours = {rows.source.name: rows.source for parameter in self.parameters for rows in parameter.rows}
        ours |= {name: ours[repeated] for name, repeated in self.ties.items()}
        return ours | {
            theirs + name.removeprefix(prefix): tensor
            for theirs, prefix in self.prefixes.items()
            for name, tensor in ours.items()
            if name.startswith(prefix)
        }


class Network(Builder):
    def __init__(
        self,
        spec: ModelSpec,
        seq_len: int,
        dtype: DType,
        objective: Objective,
        tower: TowerSpec | None = None,
    ) -> None:
        super().__init__()
        self.spec, self.dtype, self._objective, self.tower = spec, dtype, objective, tower
        self.parameters: list[Parameter] = []
        self._scores: list[Scores] = []
        self.tokens = self.input("tokens", Type("i32", (seq_len,)))
        self.targets = self.input("targets", Type("i32", (seq_len,)))
        self.documents = self.input("documents", Type("i32", (2, seq_len)))
        self.positions = self.input(POSITIONS, Type("i32", (3, seq_len) if tower else (seq_len,)))
        self.mixed = {self.documents, self.positions}

    @contextmanager
    def whole_documents(self) -> Iterator[Value]:
        """Encloses the operators that look from one token to another, and gives them the documents' bounds.

        Outside, a pass is free to arrange the row's tokens otherwise.
        """
        first = len(self.nodes)
        yield self.documents
        self.mixed.update(value for node in self.nodes[first:] for value in node.outputs)

    def matrix(self, name: str, *shape: int, tag: Tag | None = None) -> StoredTensor:
        return StoredTensor(name, shape, Initialiser("normal", 0.0, self.spec.initializer_range), tag)

    def weight(self, *parts: StoredTensor | Rows, multiple: int = 1) -> Value:
        """Stacks the parts, so that one matmul serves them all. Rows of zeros fill up to the `multiple`."""
        rows = tuple(part.rows() if isinstance(part, StoredTensor) else part for part in parts)
        first, count = rows[0], round_up(sum(run.count for run in rows), multiple)
        shape = (count,) if len(first.source.shape) == 1 else (count, first.width)
        value = self.input(first.source.name, Type(self.dtype, shape), "weight")
        self.parameters.append(Parameter(value, self.scope.at(None), rows))
        return value

    def score(self, hidden: Value, head: Value, objective: Objective | None = None) -> None:
        """Gives the present block's hidden states and head to an objective, by default the job's."""
        with self.within(self.scope.at("loss")):
            self.add((objective or self._objective)(self, hidden, head))

    def add(self, scores: Scores) -> None:
        self._scores.append(scores)

    def definition(self) -> Definition:
        return Definition(
            self.finish({name: value for it in self._scores for name, value in it.outputs.items()}),
            tuple(loss for it in self._scores for loss in it.losses),
            tuple(self.parameters),
            mixed=frozenset(self.mixed),
        )

    def linear(self, x: Value, weight: Value, name: str) -> Value:
        return self(Matmul(), x, weight, name=name)

    def split(self, x: Value, sizes: Sequence[int]) -> tuple[Value, ...]:
        return self.apply(Split(1, tuple(sizes)), x)

    def norm(self, x: Value, module: str, width: int, offset: float) -> Value:
        """RMS norm over each run of `width` features, scaled by `offset + weight`, which starts at 1."""
        weight = self.weight(
            StoredTensor(f"{module}.weight", (width,), Initialiser("constant", 1.0 - offset))
        )
        return self(RmsNorm(width, self.spec.rms_norm_eps, offset), x, weight, name=module.rpartition(".")[2])
