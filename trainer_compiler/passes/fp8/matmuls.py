"""Gives the chosen weights' matmuls E4M3 copies of their operands.

It runs after differentiation, fusion and sharding, so those know nothing of fp8. A value's copies are made
together, before its first matmul. They are ordinary values, which the planner keeps, offloads or recomputes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from trainer_compiler.ir import Builder, Graph, Node, Operator, Type, Value, require
from trainer_compiler.ir.graph import Role
from trainer_compiler.ops.dequantise import Dequantise
from trainer_compiler.ops.fp8.quantise import Quantise, Transpose
from trainer_compiler.ops.fp8.scales import Along, Scales
from trainer_compiler.ops.matmul.layout import NT
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.matmul.scaling import Scaling
from trainer_compiler.ops.pointwise import Pointwise
from trainer_compiler.ops.routing.dispatch import Dispatch
from trainer_compiler.ops.routing.fp8_dispatch import DispatchQuantise, DispatchScales
from trainer_compiler.passes.fp8.gathers import gather_fp8, requantise
from trainer_compiler.passes.groups import Group
from trainer_compiler.passes.shard import Sharded

_Slot = tuple[Group, int]
_Copy = tuple[Value, Value]  # the E4M3 values, and their scales


def to_fp8(sharded: Sharded) -> Graph:
    """Converts matmuls to fp8. Each group's policy says whether its own change, and in which passes."""
    graph = sharded.graph
    slots = {window: slot for window, slot in sharded.windows.items() if slot[0].policy.fp8}
    widened = {node.outputs[0]: node for node in graph.nodes if isinstance(node.operator, Dequantise)}
    # A matrix of an FP8 checkpoint goes by the policy of its scales.
    slots |= {it: slots.pop(node.inputs[1]) for it, node in widened.items() if node.inputs[1] in slots}
    gradients = (value for value, (group, _) in sharded.gradients.items() if group.policy.fp8)
    of_weights = {node for gradient in gradients for node in _matmuls_summed_into(graph, gradient)}
    with_weights = {node: slot for window, slot in slots.items() for node in graph.consumers[window]}
    changed = {node: slot for node, slot in with_weights.items() if _runs_in_fp8(node, slot[0])}
    if not changed and not of_weights:
        return graph

    copies = _Copies(sharded)
    for node in changed:
        copies.want(node.operands["a"], "rows")
    for node in of_weights:
        for value in node.inputs[:2]:
            copies.want(value, "columns")
    for node in graph.nodes:
        if node in of_weights or node in with_weights:
            copies.make(node)
        if node in of_weights:
            node = _scaled(node, *(copies.made[value, "columns"] for value in node.inputs[:2]))
        elif node in changed:
            node = _scaled(
                node, copies.made[node.operands["a"], "rows"], copies.of_weight(node, changed[node])
            )
        copies.builder.append(node)
    return copies.builder.finish(graph.outputs).pruned()


def _runs_in_fp8(matmul: Node, group: Group) -> bool:
    return matmul.phase != "forward" or group.policy.fp8_forward


def _matmuls_summed_into(graph: Graph, gradient: Value) -> Iterator[Node]:
    """The matmuls that make a weight's gradient: one for each tile of its layer."""
    terms = [gradient]
    while terms:
        node = graph.producers[terms.pop()]
        if isinstance(node.operator, Pointwise):
            terms += node.inputs
        else:
            terms += filter(None, [node.operands.get("addend")])
            yield node


def _scaled(matmul: Node, a: _Copy, b: _Copy) -> Node:
    operator = matmul.operator
    require(isinstance(operator, Matmul), f"{operator.name} cannot take a weight in E4M3")
    assert isinstance(operator, Matmul)
    scaled = replace(operator, layout=NT, scaling=Scaling(per_column=operator.layout.transpose_a))
    operands = matmul.operands | {"a": a[0], "a_scales": a[1], "b": b[0], "b_scales": b[1]}
    return replace(
        matmul, operator=scaled, inputs=tuple(operands[n] for n in scaled.operands if n in operands)
    )


def _in_order(ways: Iterable[Along]) -> tuple[Along, ...]:
    """Rows, and then columns."""
    return tuple(sorted(ways, reverse=True))


class _Copies:
    def __init__(self, sharded: Sharded) -> None:
        self.builder, self._ranks = Builder(Graph(sharded.graph.inputs, (), {})), sharded.ranks
        self.made: dict[tuple[Value, Along], _Copy] = {}
        self._graph = sharded.graph
        self._wanted: dict[Value, set[Along]] = defaultdict(set)
        self._wanted_scales: dict[Value, set[Along]] = defaultdict(set)
        self._scales: dict[tuple[Value, Along], Value] = {}
        self._gathered: dict[tuple[str, str] | Node, tuple[list[Value], Value]] = {}  # by block and group
        self._producers = sharded.graph.producers
        self._transposed: dict[Value, Value] = {}
        for group in sharded.groups:
            if group.policy.dtype == "e4m3" and group.policy.fp8:
                self.builder.input(group.scale_name, Type("f32", (group.experts,)), "frozen")

    def want(self, value: Value, way: Along) -> None:
        self._wanted[value].add(way)
        self._wanted_scales[self._origin(value)[0]].add(way)

    def make(self, matmul: Node) -> None:
        """Makes the copies that any matmul wants of this one's factors, unless they exist."""
        for operand, value in zip("ab", matmul.inputs, strict=False):
            if not (ways := _in_order(self._wanted.pop(value, ()))):
                continue
            # Named after the matmul, whose tiles share a label, so that the planner treats them as one.
            stem = f"{matmul.outputs[0].label}_{'input' if matmul.phase == 'forward' else operand}"
            x, sources = self._origin(value)
            if unknown := _in_order(self._wanted_scales.pop(x, ())):
                labels = [f"{stem}_{way[:-1]}_scales" for way in unknown]
                found = self._add(matmul, Scales(unknown), [x], labels, "scale")
                self._scales |= {(x, way): it for way, it in zip(unknown, found, strict=True)}
            scales = [self._scales[x, way] for way in ways]
            if sources and ways[0] == "rows":
                labels = [f"{stem}_dispatched_scales"]
                (scales[0],) = self._add(matmul, DispatchScales(), [scales[0], *sources], labels, "scale")
            labels = [f"{stem}_fp8{'_transposed' * (way == 'columns')}" for way in ways]
            quantise = DispatchQuantise(ways) if sources else Quantise(ways)
            copies = self._add(matmul, quantise, [x, *scales, *sources], labels)
            self.made |= {(value, way): (copies[i], scales[i]) for i, way in enumerate(ways)}

    def of_weight(self, matmul: Node, slot: _Slot) -> _Copy:
        """The weight's copy. An input gradient sums down its columns, and so takes it transposed."""
        (group, index), source = slot, self._producers[matmul.operands["b"]]
        is_widened = isinstance(source.operator, Dequantise)
        key = source if is_widened else (matmul.block, group.name)
        if key not in self._gathered:
            with self.builder.within(matmul.scope.at("weights"), matmul.phase):
                self._gathered[key] = (
                    requantise(self.builder, source, group.experts)
                    if is_widened
                    else gather_fp8(self.builder, group, group.shards(self._ranks))
                )
        windows, scale = self._gathered[key]
        values = windows[0 if is_widened else index]
        if matmul.phase == "forward":
            return values, scale
        if values not in self._transposed:
            transpose = Transpose(group.experts)
            (self._transposed[values],) = self._add(matmul, transpose, [values], ["weight_fp8_transposed"])
        return self._transposed[values], scale

    def _origin(self, value: Value) -> tuple[Value, Sequence[Value]]:
        """What a value's copies are made from: itself, or the tokens and `sources` of the experts' rows."""
        node = self._graph.producers.get(value)
        return (node.inputs[0], node.inputs[1:2]) if node and node.operator == Dispatch() else (value, ())

    def _add(
        self,
        before: Node,
        operator: Operator,
        inputs: Sequence[Value],
        labels: Sequence[str],
        role: Role | None = None,
    ) -> tuple[Value, ...]:
        types = operator.infer([value.type for value in inputs])
        outputs = tuple(Value(*it, role, before.scope) for it in zip(labels, types, strict=True))
        self.builder.append(replace(before, operator=operator, inputs=tuple(inputs), outputs=outputs))
        return outputs
