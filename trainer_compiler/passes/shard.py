"""Shards a single-device graph over ranks: weights are gathered to be used, gradients scattered once made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trainer_compiler.ir import Builder, Graph, Node, Type, Value
from trainer_compiler.ir.graph import Role
from trainer_compiler.ir.scope import HEAD
from trainer_compiler.ops.embedding import Embedding
from trainer_compiler.ops.movement.transfers import AllGather, ReduceScatter, Zeros
from trainer_compiler.ops.movement.views import Pack, Unpack
from trainer_compiler.ops.optimizer import RANK_TYPE, CastShard
from trainer_compiler.passes.autodiff import gradient_name
from trainer_compiler.passes.groups import Group
from trainer_runtime.tensor import DType


@dataclass(frozen=True)
class Sharded:
    graph: Graph
    groups: Sequence[Group]
    ranks: int
    # Each gathered weight, and each weight's whole gradient, with its group and its index in `Group.slots`.
    windows: Mapping[Value, tuple[Group, int]]
    gradients: Mapping[Value, tuple[Group, int]]


def shard(graph: Graph, groups: Sequence[Group], ranks: int) -> Sharded:
    """Replaces each group's weights by one flat input, and their gradients by a `gradient/<group>` output."""
    slots = {p.value: (group, i) for group in groups for i, (p, _) in enumerate(group.slots()) if p}
    ports = {name: value for name, value in graph.inputs.items() if value not in slots}
    builder = Builder.over(ports)
    builder.port("rank", RANK_TYPE)
    for group in groups:
        role: Role = "state" if group.policy.trained else "frozen"
        type = Type(group.policy.dtype, (group.size // group.shards(ranks),))
        builder.input(group.weights_name, type, role)

    outputs = dict(graph.outputs)
    gradients = {w: outputs.pop(gradient_name(w)) for w in slots if gradient_name(w) in outputs}
    trained = [group for group in groups if group.policy.trained]
    completes = _completing_nodes(graph, trained, gradients) if gradients else {}
    # A tied weight is gathered again by each block that uses it, rather than held in between. The heads run
    # one after the other, and so share theirs.
    gathered: dict[str, dict[Value, Value]] = {}
    for node in graph.nodes:
        weights = gathered.setdefault(HEAD.block if node.scope.kind == "head" else node.block, {})
        if ranks == 1 and isinstance(node.operator, Embedding) and node.inputs[0] in gradients:
            builder.append(_from_master(builder, node, *slots[node.inputs[0]]))
            continue
        for value in node.inputs:
            if value in slots and value not in weights:
                group, _ = slots[value]
                with builder.within(node.scope.at("weights"), node.phase):
                    windows = gather(builder, group, value.dtype, group.shards(ranks))
                weights |= {p.value: windows[slots[p.value][1]] for p in group.starts}
        builder.append(node.substituted(weights))
        for group in completes.get(node, ()):
            with builder.within(node.scope.at("gradients"), "backward"):
                outputs[f"gradient/{group.name}"] = _scatter(builder, group, gradients, ranks)
    return Sharded(
        builder.finish(outputs),
        groups,
        ranks,
        windows={window: slots[w] for weights in gathered.values() for w, window in weights.items()},
        gradients={gradient: slots[weight] for weight, gradient in gradients.items()},
    )


def gather(builder: Builder, group: Group, dtype: DType, ranks: int) -> list[Value]:
    """Each slot's window of the group's weights, in `dtype`."""
    flat = builder.inputs[group.weights_name]
    # Frozen weights that are whole and of the right dtype are read where they lie.
    if group.policy.trained or ranks > 1 or flat.dtype != dtype:
        flat = builder(CastShard(dtype, ranks), flat, builder.inputs["rank"], name=f"cast_{group.name}")
    return all_gather(builder, group, flat, ranks, f"gather_{group.name}")


def all_gather(builder: Builder, group: Group, flat: Value, ranks: int, name: str) -> list[Value]:
    """Completes `flat` from the other ranks, and gives each slot's window of it."""
    if ranks > 1:
        flat = builder(AllGather(ranks), flat, name=name)
    return _windows(builder, group, flat)


def _from_master(builder: Builder, lookup: Node, group: Group, slot: int) -> Node:
    """Makes a lookup round just its own rows of the master weights, so that the whole table is not cast."""
    table, tokens = lookup.inputs
    with builder.within(lookup.scope.at("weights"), lookup.phase):
        master = _windows(builder, group, builder.inputs[group.weights_name])[slot]
    return replace(lookup, operator=Embedding(table.dtype), inputs=(master, tokens))


def _windows(builder: Builder, group: Group, flat: Value) -> list[Value]:
    return list(builder.apply(Unpack(tuple(shape for _, shape in group.slots())), flat))


def _completing_nodes(
    graph: Graph, groups: Sequence[Group], gradients: dict[Value, Value]
) -> dict[Node, list[Group]]:
    position = {node: index for index, node in enumerate(graph.nodes)}
    completes: dict[Node, list[Group]] = {}
    for group in groups:
        last = max((graph.producers[gradients[p.value]] for p in group.starts), key=position.__getitem__)
        completes.setdefault(last, []).append(group)
    return completes


def _scatter(builder: Builder, group: Group, gradients: dict[Value, Value], ranks: int) -> Value:
    parts = [gradients[p.value] if p else builder(Zeros(shape[0])) for p, shape in group.slots()]
    flat = builder(Pack(), *parts)
    return builder(ReduceScatter(ranks), flat) if ranks > 1 else flat
