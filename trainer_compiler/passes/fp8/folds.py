"""Rewrites that fold fp8's passes over memory into the kernels that write or read the same values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace

from trainer_compiler.ir import Graph, Node, Value
from trainer_compiler.ops.fp8.gates import GateWithScales
from trainer_compiler.ops.fp8.norms import OF_SUMS, WITH_SCALES
from trainer_compiler.ops.fp8.quantise import Quantise
from trainer_compiler.ops.fp8.scales import Along, FindsScales, Scales
from trainer_compiler.ops.fp8.sums import ReadsSums
from trainer_compiler.ops.fp8.swiglu import Casting, Form, Result
from trainer_compiler.ops.matmul.library import UnscaledMatmul
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.matmul.scaling import Scaling
from trainer_compiler.ops.pointwise import Pointwise
from trainer_compiler.passes.fusion.rewrite import Rewrite, sole_producer


def scales_into_producer(graph: Graph) -> Iterator[Rewrite]:
    """Lets the kernel that writes an activation or gradient find its scales, which saves a pass over it."""
    for node in graph.nodes:
        is_gate = type(node.operator) is Pointwise and len(node.outputs) == 1
        kind = GateWithScales if is_gate else WITH_SCALES.get(type(node.operator))
        finder = kind(**asdict(node.operator)) if kind else node.operator
        if not isinstance(finder, FindsScales | Matmul) or not finder.offered:
            continue
        wanted = {
            reader: ways for reader, ways in _wanted_scales(graph, node) if {*ways} <= {*finder.offered}
        }
        if wanted:
            scales = tuple(way for ways in wanted.values() for way in ways)
            outputs = (*node.outputs, *(value for reader in wanted for value in reader.outputs))
            fused = replace(node, operator=finder.finding(scales), outputs=outputs)
            yield Rewrite(f"scales into {node.operator.variant}", (node, *wanted), (fused,), node)


def _wanted_scales(graph: Graph, node: Node) -> Iterator[tuple[Node, list[tuple[int, Along]]]]:
    for output, value in enumerate(node.outputs):
        for reader in graph.consumers[value]:
            if isinstance(reader.operator, Scales):
                yield reader, [(output, way) for way in reader.operator.along]


def scaling_into_reader(graph: Graph) -> Iterator[Rewrite]:
    """Leaves a matmul's scales, and what it adds, to the one kernel that reads its result."""
    for reader in graph.nodes:
        kind = OF_SUMS.get(type(reader.operator))
        scaling = kind(**asdict(reader.operator)) if kind else reader.operator
        if not isinstance(scaling, ReadsSums) or reader.inputs[0] in reader.inputs[1:]:
            continue
        result = reader.inputs[0]
        matmul = sole_producer(graph, result)
        if not matmul or not isinstance(operator := matmul.operator, Matmul):
            continue
        if operator != Matmul(scaling=Scaling(), low_rank=operator.low_rank):
            continue
        operands, sums = matmul.operands, replace(result, label=f"{result.label}_sums")
        new = [replace(matmul, operator=UnscaledMatmul(), inputs=matmul.inputs[:2], outputs=(sums,))]
        addend = [*filter(None, [operands.get("addend")])]
        if operator.low_rank:
            thin = operands["thin_a"], operands["thin_b"], *addend
            addend = [replace(result, label=f"{result.label}_low_rank")]
            new.append(
                replace(matmul, operator=Matmul(operator.low_rank.layout), inputs=thin, outputs=(*addend,))
            )
        pending = operands["a_scales"], operands["b_scales"], *addend
        scaling = replace(scaling, pending=len(pending))
        new.append(replace(reader, operator=scaling, inputs=(sums, *reader.inputs[1:], *pending)))
        yield Rewrite(f"a matmul's scales into {scaling.variant}", (matmul, reader), new, reader)


def scales_into_casting(graph: Graph) -> Iterator[Rewrite]:
    return _into_casting(graph, Scales, "scales")


def copies_into_casting(graph: Graph) -> Iterator[Rewrite]:
    return _into_casting(graph, Quantise, "e4m3")


def _into_casting(graph: Graph, kind: type[Scales | Quantise], form: Form) -> Iterator[Rewrite]:
    """Lets an operator write what its readers of this kind do, and leave out what only those read."""
    for node in graph.nodes:
        if not isinstance(operator := node.operator, Casting):
            continue
        results: dict[Result, Value] = dict(zip(operator.results, node.outputs, strict=True))
        readers: list[Node] = []
        for (name, _, _), value in [*results.items()]:
            for reader in graph.consumers[value]:
                if type(cast := reader.operator) is not kind or reader.inputs[0] is not value:
                    continue
                assert isinstance(cast, Scales | Quantise)
                more: dict[Result, Value] = {
                    (name, form, along): out for along, out in zip(cast.along, reader.outputs, strict=True)
                }
                if more.keys() <= {*operator.offered} and {*reader.inputs} <= {*node.outputs}:
                    results |= more
                    readers.append(reader)
        if readers:
            wider = replace(operator, results=tuple(results))
            read = graph.escaping([node, *readers])
            unread = [index for index, value in enumerate(results.values()) if value not in read]
            fused = wider.narrowed(replace(node, operator=wider, outputs=tuple(results.values())), unread)
            yield Rewrite(f"{kind.name} into {operator.variant}", (node, *readers), (fused,), node)


# Copies come last, since whether they pay depends on what else their producer has to read.
FOLDS = (scales_into_producer, scales_into_casting, scaling_into_reader, copies_into_casting)
