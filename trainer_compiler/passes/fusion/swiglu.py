"""Moves SwiGLU, and its derivative, into the epilogues of the matmuls beside them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from trainer_compiler.ir import Graph, Node, Value
from trainer_compiler.ops.matmul.epilogues import Epilogue, Store, Swiglu, SwigluGrad
from trainer_compiler.ops.matmul.layout import NN, NT, Layout
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.movement.views import Concat, Split
from trainer_compiler.ops.pointwise import Pointwise
from trainer_compiler.passes.fusion.rewrite import Rewrite, sole_producer

# What a chain computes: an input's name, or a function with its operands' terms.
_Term = Hashable
_COMMUTATIVE = ("add", "mul")


def _term(function: str, *operands: _Term) -> _Term:
    return function, *(sorted(operands, key=repr) if function in _COMMUTATIVE else operands)


_HIDDEN = _term("mul", _term("silu", "gate"), "up")
_GATE_GRADIENT = _term("silu_grad", _term("mul", "dy", "up"), "gate")
_UP_GRADIENT = _term("mul", "dy", _term("silu", "gate"))


def swiglu_chains(graph: Graph) -> Iterator[tuple[Node, Value]]:
    """Each chain that computes SwiGLU and nothing else, with its gate_up."""
    for split, chain in _chains_on_halves(graph):
        names = dict(zip(split.outputs, ("gate", "up"), strict=True))
        if {*chain.inputs} == names.keys() and _results(chain, names).keys() == {_HIDDEN}:
            yield chain, split.inputs[0]


def swiglu_gradient_chains(graph: Graph) -> Iterator[tuple[Node, Node, tuple[Value, ...], tuple[Value, ...]]]:
    """Each chain of SwiGLU's derivative, the join after it, (dhidden, gate_up) and (dgate_up[, hidden])."""
    for split, chain in _chains_on_halves(graph):
        others = [value for value in chain.inputs if value not in split.outputs]
        if len(others) != 1:
            continue
        results = _results(chain, dict(zip((*split.outputs, *others), ("gate", "up", "dy"), strict=True)))
        hidden = results.pop(_HIDDEN, None)
        if results.keys() != {_GATE_GRADIENT, _UP_GRADIENT}:
            continue
        halves = results[_GATE_GRADIENT], results[_UP_GRADIENT]
        join = graph.consumers[halves[0]][0]
        if join.operator == Concat(1) and join.inputs == halves:
            yield chain, join, (*others, *split.inputs), (*join.outputs, *filter(None, [hidden]))


def swiglu_into_input_gradient(graph: Graph) -> Iterator[Rewrite]:
    """Moves SwiGLU's derivative, and `hidden` if backward needs it again, into the matmul before it."""
    for chain, join, (dhidden, gate_up), outputs in swiglu_gradient_chains(graph):
        if (matmul := sole_producer(graph, dhidden)) and is_bare(matmul, NN):
            fused = with_epilogue(matmul, SwigluGrad(keep_hidden=len(outputs) > 1), outputs, gate_up=gate_up)
            yield Rewrite("SwiGLU's gradient into a matmul", (matmul, chain, join), (fused,), matmul)


def swiglu_into_matmul(graph: Graph) -> Iterator[Rewrite]:
    for chain, gate_up in swiglu_chains(graph):
        if is_bare(matmul := graph.producers[gate_up], NT):
            fused = with_epilogue(matmul, Swiglu(keep_gate_up=True), (*chain.outputs, *matmul.outputs))
            yield Rewrite("SwiGLU into a matmul", (matmul, chain), (fused,), matmul)


def is_bare(matmul: Node, layout: Layout) -> bool:
    """Whether it is a matmul in that layout which only stores its sums. It may have any other parts."""
    operator = matmul.operator
    is_plain = isinstance(operator, Matmul) and (operator.layout, operator.epilogue) == (layout, Store())
    return is_plain and "addend" not in matmul.operands


def with_epilogue(matmul: Node, epilogue: Epilogue, outputs: tuple[Value, ...], **operands: Value) -> Node:
    """The matmul with an epilogue, which takes `operands` and gives `outputs`."""
    assert isinstance(matmul.operator, Matmul)
    operator = replace(matmul.operator, epilogue=epilogue)
    return replace(matmul.with_operands(operator, **operands), outputs=outputs)


def _chains_on_halves(graph: Graph) -> Iterator[tuple[Node, Node]]:
    for split in graph.nodes:
        if isinstance(split.operator, Split) and split.operator == Split(1, split.operator.sizes[:1] * 2):
            for reader in graph.consumers[split.outputs[0]]:
                if isinstance(reader.operator, Pointwise) and split.outputs[1] in reader.inputs:
                    yield split, reader


def _results(chain: Node, names: Mapping[Value, str]) -> dict[_Term, Value]:
    """A chain's outputs, by what they compute."""
    assert isinstance(chain.operator, Pointwise)
    terms: list[_Term] = [names[value] for value in chain.inputs]
    for function, operands in chain.operator.steps:
        terms.append(_term(function, *(terms[operand] for operand in operands)))
    return {terms[result]: value for result, value in zip(chain.operator.results, chain.outputs, strict=True)}
