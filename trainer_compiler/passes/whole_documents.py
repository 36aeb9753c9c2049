"""What the passes share that give mixers more tokens than the rest of a row has."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from trainer_compiler.ir import Builder, Graph, Value


def lengthen_ports(graph: Graph, mixed: Collection[Value], length: int) -> tuple[Builder, dict[Value, Value]]:
    """A builder whose mixers' ports run over `length` tokens, and each of those by the port it replaces."""
    builder = Builder.over({name: it for name, it in graph.inputs.items() if it not in mixed})
    return builder, {
        port: builder.input(name, replace(port.type, shape=(*port.shape[:-1], length)))
        for name, port in graph.inputs.items()
        if port in mixed
    }
