"""Context parallelism: gives each of several ranks a contiguous part of one row.

Token-wise nodes stay as they are, and now see a rank's part. Before a mixer the ranks exchange tokens for
heads, so that each has the whole row of a few heads, and after it they exchange back. The pass runs before
differentiation, so the backward pass's exchanges follow from the operators' rules.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import asdict, replace

from trainer_compiler.ir import Graph, Node, Value, require
from trainer_compiler.ops.attention.operators import Attention, Sizes
from trainer_compiler.ops.delta.convolution import ConvSilu
from trainer_compiler.ops.delta.gates import DeltaGates
from trainer_compiler.ops.delta.rule import DeltaRule
from trainer_compiler.ops.movement.heads import DealHeads, JoinHeads
from trainer_compiler.ops.movement.row_copies import SelectRows
from trainer_compiler.ops.movement.shares import OwnShare
from trainer_compiler.ops.movement.transfers import AllToAll, Duplicate
from trainer_compiler.ops.movement.views import Concat, Split
from trainer_compiler.ops.optimizer import RANK_TYPE
from trainer_compiler.ops.rope import RopeTable
from trainer_compiler.ops.routing.balance import BalanceLoss
from trainer_compiler.passes.whole_documents import lengthen_ports


def split_rows(graph: Graph, mixed: Collection[Value], ranks: int) -> tuple[Graph, frozenset[Value]]:
    """Splits rows over `ranks`. `graph` is for one rank's tokens, and its `mixed` values need whole rows.

    It also returns the values of the new graph that take their place.
    """
    seq_len = ranks * graph.inputs["tokens"].shape[0]
    # Each value as the mixers see it: over the whole row, and for this rank's heads.
    builder, whole_row = lengthen_ports(graph, mixed, seq_len)
    rank = builder.input("rank", RANK_TYPE)
    dealing = _dealing([node for node in graph.nodes if node.outputs[0] in mixed], ranks)

    def enter(value: Value, name: str) -> Value:
        if value.role != "weight":
            dealt = builder(dealing[value], value, name=f"dealt_{name}")
            return builder(AllToAll(ranks), dealt, name=name)
        with builder.within(builder.scope.at("weights")):
            share = OwnShare(ranks, dealing[value].sections)
            return builder(share, value, rank, name=name, roles=["weight"])

    def leave(node: Node, value: Value) -> Node:
        if isinstance(node.operator, RopeTable):  # it has no heads, so every rank has made all of it
            return replace(node, operator=OwnShare(ranks, (seq_len,)), inputs=(whole_row[value], rank))
        returned = builder(AllToAll(ranks), whole_row[value], name=f"returned_{node.operator.name}")
        join = JoinHeads(**asdict(dealing[value]))
        return replace(node, operator=join, inputs=(returned,), outputs=(value,))

    for node in graph.nodes:
        if isinstance(node.operator, BalanceLoss):  # every rank takes that of the whole row
            with builder.within(node.scope):
                copies = [builder(Duplicate(), *node.inputs, name=f"statistics_{r}") for r in range(ranks)]
                node = replace(node, inputs=(builder(AllToAll(ranks), builder(Concat(0), *copies)),))
        if node.outputs[0] not in mixed:
            builder.append(node)
            continue
        operator = node.operator
        if isinstance(operator, Split):
            operator = replace(operator, sizes=tuple(size // ranks for size in operator.sizes))
        elif isinstance(operator, DeltaRule):
            operator = replace(operator, in_segments=True)  # a rank may be left with few heads
        with builder.within(node.scope):
            for index, value in enumerate(node.inputs):
                if value not in whole_row:
                    whole_row[value] = enter(value, f"whole_{operator.name}_input_{index}")
            inputs = (whole_row[value] for value in node.inputs)
            outputs = builder.apply(operator, *inputs, name=f"whole_{operator.name}")
            whole_row |= zip(node.outputs, outputs, strict=True)
            for value in node.outputs:
                if any(reader.outputs[0] not in mixed for reader in graph.consumers[value]):
                    builder.append(leave(node, value))
    return builder.finish(graph.outputs), frozenset(whole_row[value] for value in mixed)


def _dealing(mixers: list[Node], ranks: int) -> dict[Value, DealHeads]:
    """How each value's features go to the ranks. A weight's run down its rows.

    Most are heads side by side. It works backwards, because a later split says how a value is made up.
    """
    dealing: dict[Value, DealHeads] = {}
    for node in reversed(mixers):
        for value in (*node.inputs, *node.outputs):
            dealing.setdefault(value, DealHeads(ranks, (value.shape[0 if value.role == "weight" else -1],)))
        first, *others = node.inputs
        match operator := node.operator:
            case Split(axis=1):
                dealing[first] = DealHeads(ranks, operator.sizes)
            case ConvSilu():
                dealing[first] = dealing[others[0]] = dealing[node.outputs[0]]
            case DeltaGates():
                dealing[first] = DealHeads(ranks, (first.shape[1] // 2,) * 2)
            case Attention():
                # A rank's query heads must fall into equal groups, each with a key head to itself.
                sizes = Sizes.of(node.input_types, operator.head_dim)
                copies = sizes.group // math.gcd(sizes.group, sizes.query_heads // ranks)
                for value in others[:2]:
                    dealing[value] = DealHeads(ranks, value.shape[1:], copies, operator.head_dim)
            case _:
                is_known = isinstance(operator, DeltaRule | RopeTable | SelectRows)
                require(is_known, f"{operator.name} has no known heads")
    return dealing
