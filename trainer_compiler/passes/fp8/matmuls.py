"""Gives the chosen weights' matmuls E4M3 copies of their operands.

It runs after differentiation, fusion and sharding, so those know nothing of fp8. A value's copies are made
together, before its first matmul. They are ordinary values, which the planner keeps, offloads or recomputes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from trainer_compiler.ir import Builder, Graph, Node, Operator, Value, require
from trainer_compiler.ir.graph import Role
from trainer_compiler.ops.dequantise import Dequantise
from trainer_compiler.ops.fp8.quantise import Quantise, Transpose
from trainer_compiler.ops.fp8.scales import Along, Scales
from trainer_compiler.ops.matmul.layout import NT
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.matmul.scaling import Scaling
from trainer_compiler.ops.pointwise import Pointwise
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
        copies.want(node, "a", "rows")
    for node in of_weights:
        for factor in "ab":
            copies.want(node, factor, "columns")
    for node in graph.nodes:
        if node in of_weights or node in with_weights:
            copies.make(node)
        if node in of_weights:
            node = _scaled(node, *(copies.of_factor(node, factor, "columns") for factor in "ab"))
        elif node in changed:
            node = _scaled(node, copies.of_factor(node, "a", "rows"), copies.of_weight(node, changed[node]))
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
    if operator.grouping and operator.layout.transpose_a:  # a transposed copy has the groups' own rows
        scaled = replace(scaled, grouping=replace(operator.grouping, gathered=None))
    return matmul.with_operands(scaled, a=a[0], a_scales=a[1], b=b[0], b_scales=b[1])


def _is_gathered(matmul: Node, factor: str) -> bool:
    grouping = matmul.operator.grouping if isinstance(matmul.operator, Matmul) else None
    return bool(grouping and grouping.gathered == factor)


def _in_order(ways: Iterable[Along]) -> tuple[Along, ...]:
    """Rows, and then columns."""
    return tuple(sorted(ways, reverse=True))


def _stem(matmul: Node, factor: str) -> str:
    """Names a copy after its matmul, whose tiles share a label, so that the planner treats them as one."""
    return f"{matmul.outputs[0].label}_{'input' if matmul.phase == 'forward' else factor}"


class _Copies:
    def __init__(self, sharded: Sharded) -> None:
        self.builder, self._ranks = Builder.over(sharded.graph.inputs), sharded.ranks
        self._made: dict[tuple[Value, Along], Value] = {}
        self._wanted: dict[Value, set[Along]] = defaultdict(set)
        self._wanted_scales: dict[Value, set[Along]] = defaultdict(set)
        self._scales: dict[tuple[Value, Along], Value] = {}
        self._gathered: dict[tuple[str, str] | Node, tuple[list[Value], Value]] = {}  # by block and group
        self._producers = sharded.graph.producers
        self._transposed: dict[Value, Value] = {}

    def want(self, matmul: Node, factor: str, way: Along) -> None:
        value = matmul.operands[factor]
        self._wanted_scales[value].add(way)
        if way == "rows" or not _is_gathered(matmul, factor):
            self._wanted[value].add(way)

    def make(self, matmul: Node) -> None:
        """Makes the scales and copies that any matmul wants of this one's factors, unless they exist."""
        for factor, x in zip("ab", matmul.inputs, strict=False):
            stem = _stem(matmul, factor)
            if ways := _in_order(self._wanted_scales.pop(x, ())):
                labels = [f"{stem}_{way[:-1]}_scales" for way in ways]
                found = self._add(matmul, Scales(ways), [x], labels, "scale")
                self._scales |= {(x, way): it for way, it in zip(ways, found, strict=True)}
            if ways := _in_order(self._wanted.pop(x, ())):
                labels = [f"{stem}_fp8{'_transposed' * (way == 'columns')}" for way in ways]
                copies = self._add(
                    matmul, Quantise(ways), [x, *(self._scales[x, way] for way in ways)], labels
                )
                self._made |= {(x, way): it for way, it in zip(ways, copies, strict=True)}

    def of_factor(self, matmul: Node, factor: str, way: Along) -> _Copy:
        """A factor's copy. Experts gather the tokens' rows as they load them, but cannot gather columns."""
        x, stem = matmul.operands[factor], _stem(matmul, factor)
        scales = self._scales[x, way]
        if not _is_gathered(matmul, factor):
            return self._made[x, way], scales
        sources = matmul.operands["sources"]
        if way == "rows":
            labels = [f"{stem}_dispatched_scales"]
            return self._made[x, way], self._add(
                matmul, DispatchScales(), [scales, sources], labels, "scale"
            )[0]
        labels = [f"{stem}_dispatched_fp8"]
        return self._add(matmul, DispatchQuantise(), [x, scales, sources], labels)[0], scales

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
