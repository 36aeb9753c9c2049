"""Gives a model LoRA adapters as PEFT defines them: y = x W' + (alpha / r) (dropout(x) A') B', with W frozen.

Each adapted checkpoint tensor has its own A and B. Where a weight stacks several tensors, their A matrices
are stacked too and their B matrices are spread side by side, so that two thin matmuls serve them all.
Each expert has an A and a B of its own, and their thin matmuls are grouped as the experts' are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from trainer_compiler.ir import Builder, Node, Operator, Scope, Type, Value, wide
from trainer_compiler.models import Definition, Parameter
from trainer_compiler.models.network import Rows, StoredTensor
from trainer_compiler.models.policy import Policy
from trainer_compiler.ops.adapter import SpreadAdapter, StackAdapters
from trainer_compiler.ops.dropout import DroppedLinear, NextDropoutKeys
from trainer_compiler.ops.embedding import Embedding
from trainer_compiler.ops.launch.column_groups import VECTOR_SIZE
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.movement.views import Concat
from trainer_compiler.ops.pointwise import Pointwise
from trainer_compiler.ops.token_rows import OneHot, RowChanges, WithTrainedRows
from trainer_compiler.passes.lora_modules import Size, choose_modules, module_name, saved_tensors, size_of
from trainer_compiler.passes.saved_modules import freeze_all_but, vocabulary_readers
from trainer_compiler.spec import JobSpec
from trainer_runtime.program import DROPOUT_KEYS, Initialiser
from trainer_runtime.weights.adapter_names import (
    EMBEDDING,
    HEAD,
    ROWS_SUFFIX,
    SCALE_PORT,
    matrix_names,
    scale_port,
    tokens_port,
)

_ZEROS = Initialiser("constant", 0.0)
# Appends what takes the place of a node, once the block's weights are ready.
_Replacement = Callable[[], None]


def add_adapters(model: Definition, job: JobSpec, frozen: Callable[[Policy], Policy]) -> Definition:
    """Adds all that LoRA trains to a model. `frozen` changes the policy of each of its own weights."""
    sources = dict.fromkeys(rows.source for weight in _projections(model).values() for rows in weight.rows)
    saved = saved_tensors(model, job)
    adapted = choose_modules(model, job, list(sources), saved)
    return _Adapting(freeze_all_but(model, saved, frozen), job, adapted).finish()


def _projections(model: Definition) -> dict[Node, Parameter]:
    """The layers' matmuls, each with its weight."""
    weights = {parameter.value: parameter for parameter in model.parameters}
    return {
        node: weights[node.inputs[1]]
        for node in model.graph.nodes
        if isinstance(node.operator, Matmul) and node.inputs[1] in weights and node.scope.kind == "layer"
    }


class _Module(NamedTuple):
    """A module's part of a weight. As in PEFT, its A starts Kaiming-uniform and its B as zeros."""

    name: str
    runs: Sequence[Rows]
    start: int  # its first row in the weight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.runs[0].source.shape

    def a_rows(self, rank: int) -> Rows:
        *stack, _, width = self.shape
        uniform = Initialiser("uniform", -(width**-0.5), width**-0.5)
        return StoredTensor(
            matrix_names(self.name)[0], (rank * math.prod(stack), width), uniform, "adapter"
        ).rows()

    def b_rows(self, rank: int) -> list[Rows]:
        """B's rows, in the order of the weight's own."""
        *stack, height, _ = self.shape
        b = StoredTensor(matrix_names(self.name)[1], (height, rank * math.prod(stack)), _ZEROS, "adapter")
        return [b.rows()] if stack else [b.rows(run.start, run.count) for run in self.runs]


def _stacked_modules(weight: Parameter) -> Iterator[_Module]:
    start = 0
    for source, runs in groupby(weight.rows, lambda rows: rows.source):
        yield _Module(module_name(source), tuple(runs), start)
        start += source.shape[0]


class _Adapting:
    """Copies a model's graph block by block, with each adapted node replaced."""

    def __init__(self, model: Definition, job: JobSpec, adapted: Collection[str]) -> None:
        self._model, self._job, self._adapted = model, job, adapted
        self._builder = Builder.over(model.graph.inputs)
        self._builder.input(SCALE_PORT, Type(wide(job.dtype), (1,)))
        self._trained: dict[str, Parameter] = {}
        self._projections, self._vocabulary = _projections(model), vocabulary_readers(model)
        self._keys: Value | None = None  # the latest block's, for dropout
        self._sites = 0  # that have drawn masks from them

    def finish(self) -> Definition:
        model, builder = self._model, self._builder
        for scope, run in groupby(model.graph.nodes, lambda node: node.scope.at("weights")):
            nodes, self._sites = list(run), 0
            # Ahead of the block's own parts, which may be tiled along tokens.
            with builder.within(scope):
                replacements = [self._prepare(node) for node in nodes]
            for node, replacement in zip(nodes, replacements, strict=True):
                with builder.within(node.scope):
                    replacement() if replacement else builder.append(node)
        parameters = (*model.parameters, *self._trained.values())
        return replace(model, graph=builder.finish(model.graph.outputs), parameters=parameters)

    def _prepare(self, node: Node) -> _Replacement | None:
        if weight := self._projections.get(node):
            return self._linear(node, weight.scope, list(_stacked_modules(weight)))
        if node not in self._vocabulary:
            return None
        module, weight = self._vocabulary[node]
        if module in self._job.lora.tokens:
            return self._token_rows(node, module, weight)
        if module == HEAD:
            return self._linear(node, self._builder.scope.at(None), [_Module(HEAD, weight.rows, 0)])
        return self._embedding(node, weight) if module in self._adapted else None

    def _linear(self, matmul: Node, scope: Scope, modules: Sequence[_Module]) -> _Replacement | None:
        """Adapts a matmul whose weight stacks these modules. They share one A, and those of a size one B."""
        by_size: dict[Size, list[_Module]] = {}
        for module in (it for it in modules if it.name in self._adapted):
            by_size.setdefault(size_of(module.name, self._model, self._job), []).append(module)
        if not by_size:
            return None
        (x, weight, *offsets), name = matmul.inputs, matmul.outputs[0].label
        stack = modules[0].shape[:-2]  # the number of experts, if the weight is theirs
        a = self._weight(scope, [it.a_rows(size.rank) for size, alike in by_size.items() for it in alike])
        spreads: list[Value] = []
        for size, alike in by_size.items():
            b = self._weight(scope, [rows for it in alike for rows in it.b_rows(size.rank)])
            blocks = tuple((it.start, it.shape[0]) for it in alike)
            layout = StackAdapters(*stack) if stack else SpreadAdapter(weight.shape[0], blocks)
            spreads.append(
                self._derived(layout, b, self._scale(size), name=f"{name}_lora_b{len(spreads) or ''}")
            )
        spread = self._derived(Concat(1), *spreads, name=f"{name}_lora_bs") if spreads[1:] else spreads[0]
        if stack or not self._job.applied_dropout:
            return lambda: self._append_sum(matmul, matmul.operator, (x, a, *offsets), spread)
        dropped, keys = DroppedLinear(self._job.applied_dropout, self._sites), self._next_site()
        return lambda: self._append_sum(matmul, dropped, (x, a, keys), spread)

    def _embedding(self, lookup: Node, table: Parameter) -> _Replacement:
        """Adapts the embedding. PEFT's A is [r, V] and starts as zeros, and its B is [H, r] and normal."""
        (vocabulary, width), size = table.value.shape, size_of(EMBEDDING, self._model, self._job)
        a_name, b_name = matrix_names(EMBEDDING)
        a = StoredTensor(a_name, (size.rank, vocabulary), _ZEROS, "adapter")
        b = StoredTensor(b_name, (width, size.rank), Initialiser("normal", 0.0, 1.0), "adapter")
        # A lookup moves whole vectors, so empty adapters fill the rank up to a multiple of one.
        count = VECTOR_SIZE // math.gcd(size.rank, VECTOR_SIZE)
        flat_a = self._weight(table.scope, [a.rows()], (1, count * size.rank * vocabulary))
        # A lies as the B matrices of V experts with one row each do, and stacking those transposes it.
        rows = self._derived(StackAdapters(vocabulary), flat_a, self._scale(Size(1, 1.0)), name="lora_a")
        layout = SpreadAdapter(width, ((0, width), *[(0, 0)] * (count - 1)))
        spread = self._derived(
            layout, self._weight(table.scope, [b.rows()]), self._scale(size), name="lora_b"
        )
        return lambda: self._append_sum(lookup, Embedding(), (rows, lookup.inputs[1]), spread)

    def _token_rows(self, node: Node, module: str, table: Parameter) -> _Replacement:
        """Trains some tokens' rows. A tied head shares the embedding's, if they are of the same tokens."""
        builder, tokens = self._builder, self._job.lora.tokens
        owner = EMBEDDING if self._model.ties and tokens.get(EMBEDDING) == tokens[module] else module
        (vocabulary, width), count = table.value.shape, len(tokens[module])
        stored = StoredTensor(
            owner + ROWS_SUFFIX, (count, width), table.rows[0].source.initialiser, "adapter"
        )
        rows = self._weight(builder.scope.at(None), [stored.rows()])
        ids = builder.port(tokens_port(module), Type("i32", (count,)))
        if module == HEAD:
            changes = self._derived(RowChanges(), rows, ids, table.value, name="row_changes")
            places = self._derived(OneHot(rows.dtype, vocabulary), ids, name="row_places")
            return lambda: self._append_sum(node, node.operator, (node.inputs[0], changes), places)

        def append() -> None:
            base = builder(node.operator, *node.inputs, name=f"{node.outputs[0].label}_base")
            builder.append(
                replace(node, operator=WithTrainedRows(), inputs=(rows, ids, base, node.inputs[1]))
            )

        return append

    def _append_sum(self, node: Node, first: Operator, inputs: Sequence[Value], spread_b: Value) -> None:
        """Appends the node's own result plus `first(inputs) @ spread_b.T`."""
        builder, name = self._builder, node.outputs[0].label
        second, offsets = (
            (node.operator, node.inputs[2:]) if isinstance(node.operator, Matmul) else (Matmul(), ())
        )

        def base() -> Value:
            return builder(node.operator, *node.inputs, name=f"{name}_base")

        # Backward reverses this order. A masked gradient comes first there, for the large matmul to add.
        early = base() if isinstance(first, DroppedLinear) else None
        thin = builder(first, *inputs, name=f"{name}_lora_a")
        term = builder(second, thin, spread_b, *offsets, name=f"{name}_lora")
        builder.append(replace(node, operator=Pointwise.single("add", 2), inputs=(early or base(), term)))

    def _next_site(self) -> Value:
        """Counts one more matmul of this block that drops out, and gives the block's keys."""
        builder = self._builder
        if not self._sites:
            earlier = self._keys or builder.input(DROPOUT_KEYS, builder.inputs["tokens"].type)
            # A head's tokens are reordered by a kernel that carries integers as floats.
            following = NextDropoutKeys() if builder.scope.kind == "layer" else NextDropoutKeys(bits=24)
            with builder.within(builder.scope.at(None)):
                self._keys = builder(following, earlier, name=DROPOUT_KEYS, roles=["scale"])
        self._sites += 1
        assert self._keys
        return self._keys

    def _weight(self, scope: Scope, rows: Sequence[Rows], shape: tuple[int, int] | None = None) -> Value:
        """The trained weight that stacks these rows. The first block that wants it makes it."""
        name = rows[0].source.name
        if name not in self._trained:
            type = Type(self._job.dtype, shape or (sum(run.count for run in rows), rows[0].width))
            self._trained[name] = Parameter(self._builder.input(name, type, "weight"), scope, tuple(rows))
        return self._trained[name].value

    def _derived(self, operator: Operator, *inputs: Value, name: str) -> Value:
        """A value that is made of weights alone. It counts as one in a head, whose tokens are reordered."""
        is_in_layer = self._builder.scope.kind == "layer"
        return self._builder(operator, *inputs, name=name, roles=[None if is_in_layer else "weight"])

    def _scale(self, size: Size) -> Value:
        usual = self._builder.inputs[SCALE_PORT]
        is_usual = size == (self._job.lora_r, None)
        return usual if is_usual else self._builder.port(scale_port(size.alpha, size.rank), usual.type)
