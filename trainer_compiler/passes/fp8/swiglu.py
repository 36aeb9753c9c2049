"""Gives each SwiGLU that no matmul took the operators into which fp8's casts and scales can be folded."""

from __future__ import annotations

import math
from dataclasses import replace

from trainer_compiler.ir import Graph, Node, Value
from trainer_compiler.ops.fp8.swiglu import CastingSwiglu, CastingSwigluGrad, Result
from trainer_compiler.passes.fusion import Price
from trainer_compiler.passes.fusion.swiglu import swiglu_chains, swiglu_gradient_chains

_HIDDEN: Result = "hidden", "bf16", None
_GRADIENTS: tuple[Result, ...] = ("dgate_up", "bf16", None), _HIDDEN
_FORWARD = CastingSwiglu((_HIDDEN, ("gate_up", "compressed", None)))


def with_casting_swiglu(graph: Graph, price: Price, compress: bool) -> Graph:
    """Replaces the backward chains, and with `compress` the forward ones, to keep gate_up in bytes."""
    forward = {gate_up: chain for chain, gate_up in swiglu_chains(graph)} if compress else {}
    replaced: dict[Node, tuple[Node, ...]] = {}
    for chain, join, (dhidden, gate_up), outputs in swiglu_gradient_chains(graph):
        new: dict[Node, tuple[Node, ...]] = {join: ()}
        if writer := forward.get(gate_up):
            kept = Value(
                f"{gate_up.label}_compressed", replace(gate_up.type, dtype="u8"), None, gate_up.scope
            )
            new[writer] = (
                replace(writer, operator=_FORWARD, inputs=(gate_up,), outputs=(*writer.outputs, kept)),
            )
            gate_up = kept
        operator = CastingSwigluGrad(_GRADIENTS[: len(outputs)])
        new[chain] = (replace(chain, operator=operator, inputs=(dhidden, gate_up), outputs=outputs),)
        if all(price(node) < math.inf for nodes in new.values() for node in nodes):
            replaced |= new
    nodes = tuple(new for node in graph.nodes for new in replaced.get(node, (node,)))
    return Graph(graph.inputs, nodes, graph.outputs).pruned() if replaced else graph
