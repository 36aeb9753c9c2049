"""Lets a row hold each distinct prefix of its documents once.

Token-wise nodes stay as they are, and now see the distinct tokens. A mixer's inputs are expanded to whole
documents, and one copy of each token is selected from its outputs. The pass runs before differentiation, so
the sums over the copies' gradients follow from the operators' rules.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from trainer_compiler.ir import Graph, Node, Type, Value
from trainer_compiler.ir.scope import HEAD
from trainer_compiler.ops.attention.operators import Attention
from trainer_compiler.ops.movement.row_copies import ExpandRows, SelectRows
from trainer_compiler.ops.pointwise import Pointwise
from trainer_compiler.ops.preference import PairLoss
from trainer_compiler.passes.whole_documents import lengthen_ports


def share_prefixes(graph: Graph, mixed: Collection[Value], expanded_len: int) -> Graph:
    """Computes the `mixed` values over whole documents, of which a row may hold `expanded_len` tokens."""
    seq_len = graph.inputs["documents"].shape[1]
    builder, expanded = lengthen_ports(graph, mixed, expanded_len)

    def indices(**lengths: int) -> list[Value]:
        return [builder.input(name, Type("i32", (length,))) for name, length in lengths.items()]

    to_expand = indices(sources=expanded_len, copies=expanded_len, copy_bounds=seq_len + 1)
    to_select = indices(first_copies=seq_len, first_sources=expanded_len)
    counts = builder.input("target_counts", graph.outputs["token_losses"].type)

    for node in graph.nodes:
        if isinstance(node.operator, PairLoss):  # it adds up each document's losses
            losses = node.operands["losses"]
            with builder.within(node.scope):
                node = node.substituted(
                    {losses: builder(ExpandRows(), losses, *to_expand, name="expanded_losses")}
                )
        if node.outputs[0] not in mixed:
            builder.append(node)
            continue
        with builder.within(node.scope):
            for index, value in enumerate(node.inputs):
                if value.role != "weight" and value not in expanded:
                    name = f"{node.operator.name}_input_{index}"
                    expanded[value] = builder(ExpandRows(), value, *to_expand, name=name)
            operator = node.operator
            if isinstance(operator, Attention):
                operator = replace(operator, longest_document=seq_len)
            inputs = (expanded.get(value, value) for value in node.inputs)
            outputs = builder.apply(operator, *inputs, name=f"expanded_{operator.name}")
        expanded |= zip(node.outputs, outputs, strict=True)
        for value in node.outputs:
            if any(reader.outputs[0] not in mixed for reader in graph.consumers[value]):
                builder.append(
                    Node(SelectRows(), (expanded[value], *to_select), (value,), node.scope, "forward")
                )

    # A shared token's loss, and each of its metrics, counts once for every document that has its target.
    # The matrix of extra losses is left as it is, so their weights must do the counting.
    with builder.within(HEAD.at("loss")):
        multiply = Pointwise.single("mul", 2)
        per_token = {n: v for n, v in graph.outputs.items() if graph.producers[v].scope == builder.scope}
        vectors = {n: v for n, v in per_token.items() if v.shape == counts.shape}
        weighted = {n: builder(multiply, v, counts, name=f"counted_{n}") for n, v in vectors.items()}
    return builder.finish({**graph.outputs, **weighted})
