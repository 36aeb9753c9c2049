"""Derives the backward pass from the operators' gradient rules."""

from __future__ import annotations

from collections.abc import Collection

from trainer_compiler.ir import Builder, Graph, Value, require
from trainer_compiler.ops.loss import SETTINGS_TYPE, LossWeights
from trainer_compiler.ops.pointwise import pointwise


def gradient_name(weight: Value) -> str:
    return f"gradient/{weight.name}"


def differentiate(graph: Graph, weights: Collection[Value]) -> Graph:
    """Adds, as outputs, the gradient of the update's mean loss with respect to each weight."""
    builder = Builder(graph)
    losses = graph.outputs["token_losses"]
    with builder.within(graph.producers[losses].scope, "backward"):
        gradients = {losses: builder(LossWeights(losses.shape[0]), builder.input("settings", SETTINGS_TYPE))}

    varying = set(weights)
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)

    for node in reversed(graph.nodes):
        incoming = [gradients.pop(value, None) for value in node.outputs]
        if not any(incoming):
            continue
        with builder.within(node.scope, "backward"):
            for value, part in zip(node.inputs, node.operator.gradient(builder, node, incoming), strict=True):
                if part is None or value not in varying:
                    continue
                require(part.shape == value.shape, f"{node.operator.name} gives a misshapen gradient")
                earlier = gradients.get(value)
                gradients[value] = pointwise(builder, "add", earlier, part) if earlier else part
    outputs = {gradient_name(weight): gradients[weight] for weight in weights}
    return builder.finish({**graph.outputs, **outputs}).pruned()
