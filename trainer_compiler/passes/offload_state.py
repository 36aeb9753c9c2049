"""Moves weights and optimizer state to host memory, from where each block that reads them fetches a copy."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import replace

from trainer_compiler.ir import Builder, Graph, Value
from trainer_compiler.ops.movement.transfers import Fetch, WriteBack


def offload_state(graph: Graph, names: Collection[str]) -> Graph:
    """Puts the named inputs in the host arena. Kernels see the same operands, and so give the same bits.

    An input that the graph also gives as an output is written back as soon as its new value is made.
    """
    homes = {value: replace(value, arena="host") for name, value in graph.inputs.items() if name in names}
    if not homes:
        return graph
    builder = Builder.over({name: homes.get(it, it) for name, it in graph.inputs.items()})
    updated = {graph.outputs[it.name]: home for it, home in homes.items() if it.name in graph.outputs}
    outputs, copies = dict(graph.outputs), dict[Hashable, dict[Value, Value]]()
    for node in graph.nodes:
        is_update = node.phase == "update"
        # The heads run one after the other, and so share their copies.
        own = copies.setdefault(node.block if is_update else (node.scope.kind, node.scope.layer), {})
        for value in node.inputs:
            if value in homes and value not in own:
                with builder.within(node.scope if is_update else node.scope.at("weights"), node.phase):
                    own[value] = builder(Fetch(), homes[value], name=f"fetch_{_label(value)}")
        builder.append(node.substituted(own))
        for value in node.outputs:
            if home := updated.get(value):
                with builder.within(node.scope, node.phase):
                    outputs[home.name] = builder(WriteBack(), value, home, name=f"write_{_label(home)}")
    return builder.finish(outputs)


def _label(state: Value) -> str:
    return state.name.replace("/", "_")
