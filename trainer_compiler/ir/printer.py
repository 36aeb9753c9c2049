"""A graph as text, a node to a line."""

from trainer_compiler.ir.graph import Graph, Value
from trainer_compiler.ir.operator import unusual_fields


def format_graph(graph: Graph) -> str:
    numbers = {value: i for i, value in enumerate((*graph.inputs.values(), *graph.producers))}

    def defined(value: Value) -> str:
        return f"%{numbers[value]}: {value.type}"

    lines = [f"input {name} = {defined(value)}" for name, value in graph.inputs.items()]
    heading = None
    for node in graph.nodes:
        if heading != (node.phase, node.scope):
            heading = node.phase, node.scope
            lines.append(f"{node.phase} {node.scope}")
        arguments = [f"%{numbers[value]}" for value in node.inputs]
        arguments += [f"{name}={value}" for name, value in unusual_fields(node.operator).items()]
        results = ", ".join(map(defined, node.outputs))
        lines.append(f"  {results} = {node.operator.name}({', '.join(arguments)})")
    lines += [f"output {name} = %{numbers[value]}" for name, value in graph.outputs.items()]
    return "\n".join(lines) + "\n"
