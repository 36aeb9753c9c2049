"""Freezes the base of an adapter, but for PEFT's `modules_to_save`, whose copies are trained whole."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from trainer_compiler.ir import Graph, Node, Value
from trainer_compiler.models import Definition, Parameter
from trainer_compiler.models.network import Rows
from trainer_compiler.models.policy import TRAINED, Policy
from trainer_compiler.ops.embedding import Embedding
from trainer_compiler.passes.stacked_weights import assign_policies
from trainer_runtime.weights.adapter_names import EMBEDDING, HEAD, VOCABULARY, saved_name


def freeze_all_but(
    model: Definition, saved: Collection[str], frozen: Callable[[Policy], Policy]
) -> Definition:
    """Applies `frozen` to each tensor's policy, but replaces the tensors that `saved` names with copies."""

    def renamed(weight: Parameter, name: str | None = None) -> Parameter:
        runs = ((rows, name or rows.source.name) for rows in weight.rows)
        return replace(weight, rows=tuple(_copied(rows, it) if it in saved else rows for rows, it in runs))

    parameters = list(map(renamed, model.parameters))
    if model.ties and any(f"{module}.weight" in saved for module in VOCABULARY):
        model, head = _with_own_head(model)  # PEFT saves each of two tied modules apart
        parameters.append(renamed(head, f"{HEAD}.weight"))
    return assign_policies(
        replace(model, parameters=tuple(parameters)),
        lambda weight, tensor: TRAINED if tensor.tag == "adapter" else frozen(weight.policy),
    )


def vocabulary_readers(model: Definition) -> dict[Node, tuple[str, Parameter]]:
    """The nodes that read the embedding or the head, each with that module's name and its weight."""
    return {
        node: (EMBEDDING if isinstance(node.operator, Embedding) else HEAD, weight)
        for weight in model.parameters
        if weight.rows[0].source.tag == "vocabulary"
        for node in model.graph.consumers[weight.value]
    }


def _copied(rows: Rows, original: str) -> Rows:
    return replace(rows, source=replace(rows.source, name=saved_name(original), tag="adapter"))


def _with_own_head(model: Definition) -> tuple[Definition, Parameter]:
    """The model with a head that reads a second weight, and that weight, which has the table's rows."""
    heads = {node: weight for node, (module, weight) in vocabulary_readers(model).items() if module == HEAD}
    first, table = next(iter(heads.items()))
    own = Value(f"{HEAD}.weight", table.value.type, "weight")
    nodes = (node.substituted({table.value: own}) if node in heads else node for node in model.graph.nodes)
    graph = Graph({**model.graph.inputs, own.name: own}, tuple(nodes), model.graph.outputs)
    return replace(model, graph=graph), replace(table, value=own, scope=first.scope.at(None))
