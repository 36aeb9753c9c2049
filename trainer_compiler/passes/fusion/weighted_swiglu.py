"""Moves an expert's weighted SwiGLU, and its derivative, into the epilogues of the matmuls beside them."""

from __future__ import annotations

from collections.abc import Iterator

from trainer_compiler.ir import Graph, Node
from trainer_compiler.ops.matmul.epilogues import Swiglu, SwigluGrad
from trainer_compiler.ops.matmul.layout import NN, NT
from trainer_compiler.ops.routing.weighted_swiglu import WeightedSwiglu, WeightedSwigluGrad
from trainer_compiler.passes.fusion.rewrite import Rewrite, sole_producer
from trainer_compiler.passes.fusion.swiglu import is_bare, with_epilogue


def weighted_swiglu_into_input_gradient(graph: Graph) -> Iterator[Rewrite]:
    """Fuses the derivative into the matmul before it. That remakes `hidden`, so only `gate_up` is kept."""
    for node in graph.nodes:
        if not isinstance(node.operator, WeightedSwigluGrad):
            continue
        if not (matmul := sole_producer(graph, node.inputs[0])) or not is_bare(matmul, NN):
            continue
        forward: Node = graph.consumers[node.operands["gate_up"]][0]
        (hidden,), (dgate_up, drow_weights) = forward.outputs, node.outputs
        readers = [reader for reader in graph.consumers[hidden] if reader.phase == "backward"]
        again = {hidden: hidden.again()} if readers else {}
        outputs = dgate_up, *again.values(), drow_weights
        fused = with_epilogue(matmul, SwigluGrad(bool(readers), weighted=True), outputs, **node.operands)
        new = fused, *(reader.substituted(again) for reader in readers)
        yield Rewrite("SwiGLU's gradient into a matmul", (matmul, node, *readers), new, matmul)


def weighted_swiglu_into_matmul(graph: Graph) -> Iterator[Rewrite]:
    for node in graph.nodes:
        if not isinstance(node.operator, WeightedSwiglu):
            continue
        if is_bare(matmul := graph.producers[node.inputs[0]], NT):
            outputs = *node.outputs, *matmul.outputs
            fused = with_epilogue(matmul, Swiglu(keep_gate_up=True, weighted=True), outputs, **node.operands)
            yield Rewrite("SwiGLU into a matmul", (matmul, node), (fused,), node)
