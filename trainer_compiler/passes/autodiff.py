"""Derives the backward pass from the operators' gradient rules."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from trainer_compiler.ir import Builder, Graph, Type, Value, require
from trainer_compiler.objectives import Loss
from trainer_compiler.ops.pointwise import pointwise


def gradient_name(weight: Value) -> str:
    return f"gradient/{weight.name}"


def differentiate(graph: Graph, losses: Sequence[Loss], weights: Collection[Value]) -> Graph:
    """Adds, as outputs, the gradient of the losses' weighted sum with respect to each weight."""
    builder = Builder(graph)
    gradients = {}
    for loss in losses:
        values = graph.outputs[loss.output]
        gradients[values] = builder.port(loss.weights, Type("f32", values.shape))

    varying = set(weights)
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)

    for node in reversed(graph.nodes):
        incoming = [gradients.pop(value, None) for value in node.outputs]
        if not any(incoming):
            continue
        with builder.within(node.scope, "backward"):
            for value, part in zip(node.inputs, node.operator.backward(builder, node, incoming), strict=True):
                if part is None or value not in varying:
                    continue
                require(part.shape == value.shape, f"{node.operator.name} gives a misshapen gradient")
                earlier = gradients.get(value)
                gradients[value] = pointwise(builder, "add", earlier, part) if earlier else part
    outputs = {gradient_name(weight): gradients[weight] for weight in weights}
    return builder.finish({**graph.outputs, **outputs}).pruned()
