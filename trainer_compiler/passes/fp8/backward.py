"""What `fp8` rounds in the backward pass besides its matmuls' operands. No budget changes any of it."""

from __future__ import annotations

import math
from dataclasses import replace

from trainer_compiler.ir import Graph, Node, Value
from trainer_compiler.ops.attention.fp8 import HEAD_DIM, Fp8AttentionGrad
from trainer_compiler.ops.attention.operators import AttentionGrad
from trainer_compiler.ops.fp8.compressed import STRIP
from trainer_compiler.ops.matmul.epilogues import StoreWide, Swiglu, SwigluGrad
from trainer_compiler.ops.matmul.layout import TN
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.matmul.rounding import RoundingMatmul
from trainer_compiler.passes.fusion import Price


def round_backward(graph: Graph, price: Price) -> Graph:
    nodes = tuple(_with_fp8_head(_with_fp8_scores(node, price), price) for node in graph.nodes)
    return _compress_swiglu_inputs(replace(graph, nodes=nodes))


def _with_fp8_scores(node: Node, price: Price) -> Node:
    """Attention's backward pass with its scores' gradients in fp8, on a GPU that has a kernel for that."""
    if not isinstance(node.operator, AttentionGrad) or node.operator.head_dim != HEAD_DIM:
        return node
    in_fp8 = replace(node, operator=Fp8AttentionGrad(**node.operator.attributes))
    return in_fp8 if price(in_fp8) < math.inf else node


def _with_fp8_head(node: Node, price: Price) -> Node:
    """The head's weight gradient in fp8, where the model is wide enough to repay rounding the logits'.

    The gradient of the head's input stays in bf16, because its noise would reach every layer.
    """
    if node.scope.part != "loss" or node.operator != Matmul(TN, StoreWide()):
        return node
    return min(node, replace(node, operator=RoundingMatmul(TN, StoreWide())), key=price)


def _compress_swiglu_inputs(graph: Graph) -> Graph:
    """Compresses each `gate_up` that passes straight from one matmul's epilogue to another's."""
    narrower = {
        value: Value(value.label, replace(value.type, dtype="u8"), value.role, value.scope)
        for node in graph.nodes
        if _has_epilogue(node, Swiglu)
        for value in node.outputs[1:]
        if value.shape[1] % (2 * STRIP) == 0
        and all(_has_epilogue(reader, SwigluGrad) for reader in graph.consumers[value])
    }

    def converted(node: Node) -> Node:
        if not isinstance(node.operator, Matmul) or narrower.keys().isdisjoint((*node.inputs, *node.outputs)):
            return node
        assert isinstance(node.operator.epilogue, Swiglu | SwigluGrad)
        operator = replace(node.operator, epilogue=replace(node.operator.epilogue, compressed=True))
        inputs, outputs = (tuple(narrower.get(v, v) for v in side) for side in (node.inputs, node.outputs))
        return replace(node, operator=operator, inputs=inputs, outputs=outputs)

    return Graph(graph.inputs, tuple(map(converted, graph.nodes)), graph.outputs)


def _has_epilogue(node: Node, kind: type) -> bool:
    operator = node.operator
    return isinstance(operator, Matmul) and isinstance(operator.epilogue, kind) and not operator.grouping
