"""The forward values that backward may want, and what it takes to keep, offload or recompute each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from trainer_compiler.ir import Graph, Node, Scope, Value
from trainer_compiler.ops.dequantise import Dequantise
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.movement.transfers import Fetch
from trainer_compiler.ops.movement.views import Assembly, View
from trainer_compiler.passes.narrow import drop_unread_outputs
from trainer_compiler.passes.offload_state import offload_state
from trainer_compiler.passes.rematerialise import Choice, rematerialise
from trainer_compiler.plan.cost import CostModel
from trainer_compiler.plan.memory.aliasing import whole_of
from trainer_compiler.plan.memory.storage import stored_bytes

# As a share of the block's output. Smaller values are not worth a transfer, and slow the solver's search.
SMALLEST_OFFLOAD = 1 / 16


@dataclass
class Activation:
    """A forward value, or all the tiles of one. A block's gathered weights are one too."""

    producer: str  # its key in `Block.recomputations`
    is_residual: bool  # it is the next block's input
    is_weights: bool
    keepable: bool
    offloadable: bool
    recomputable: bool
    needed: bool = False  # by a backward node, and not only to recompute something else
    nbytes: int = 0


@dataclass
class Recomputation:
    """A forward node, or all the tiles of one, with the price of running it again."""

    inputs: set[str] = field(default_factory=set)  # those of its own block
    seconds: float = 0.0
    collective_seconds: float = 0.0


@dataclass
class Block:
    """The embedding, a layer or the head. Layers of one kind list their activations in one order."""

    activations: dict[str, Activation] = field(default_factory=dict)
    recomputations: dict[str, Recomputation] = field(default_factory=dict)
    scale_bytes: int = 0  # of fp8's scales, which are always kept
    casts_in_backward: bool = False  # it reads its master weights again, whatever is kept

    @property
    def weight_bytes(self) -> dict[str, int]:
        """The sizes of the gathered weights that backward reads."""
        return {name: it.nbytes for name, it in self.activations.items() if it.is_weights and it.needed}

    @property
    def checkpoint_bytes(self) -> int:
        """What it leaves for backward under full activation checkpointing."""
        return self.scale_bytes + sum(it.nbytes for it in self.activations.values() if it.is_residual)


class Activations:
    """A training graph's activations, block by block, and the way to carry out a choice for each."""

    def __init__(self, graph: Graph, cost: CostModel) -> None:
        self._graph, self._cost = graph, cost
        forward = [n for n in graph.nodes if n.phase == "forward" and not isinstance(n.operator, View)]
        keys = dict.fromkeys((node.scope.kind, node.scope.layer) for node in forward)
        self._numbers = {key: number for number, key in enumerate(keys)}
        self.blocks = [Block() for _ in self._numbers]
        self._differentiated = {self.number(node.scope) for node in graph.nodes if node.phase == "backward"}
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if node.phase == "backward" and any(value.role == "state" for value in node.inputs):
                self.blocks[self.number(node.scope)].casts_in_backward = True
            if not isinstance(node.operator, View):
                for value in node.inputs:
                    self._readers[whole_of(graph, value)].append(node)
        self._open: list[Value] = []
        self._recomputed: list[Value] = []  # whatever is chosen
        for node in forward:
            self._add(node)
        for block in self.blocks:
            for activation in block.activations.values():
                activation.offloadable &= activation.nbytes >= SMALLEST_OFFLOAD * block.checkpoint_bytes

    def __iter__(self) -> Iterator[tuple[str, Activation]]:
        return (item for block in self.blocks for item in block.activations.items())

    def number(self, scope: Scope) -> int:
        """The scope's place in `blocks`. A model's heads count as one block."""
        return self._numbers[scope.kind, scope.layer]

    def named(self, choices: Sequence[Sequence[Choice]]) -> dict[str, Choice]:
        """Choices that are listed block by block, under the names of these activations."""
        blocks = zip(self.blocks, choices, strict=True)
        return dict(pair for block, own in blocks for pair in zip(block.activations, own, strict=True))

    def apply(self, choices: Mapping[str, Choice], in_host: Collection[str] = ()) -> Graph:
        """The graph with the recomputations and transfers that these choices and offloaded inputs need."""
        graph = offload_state(self._graph, in_host)
        by_value: dict[Value, Choice] = dict.fromkeys(self._recomputed, "recompute")
        by_value |= {value: choices[value.name] for value in self._open}
        # To keep fetched weights would undo their offloading. Only the head needs them again at once.
        fetches = (it for it in graph.nodes if isinstance(it.operator, Fetch) and it.scope.kind != "head")
        by_value |= {node.outputs[0]: "recompute" for node in fetches}
        return drop_unread_outputs(rematerialise(graph, by_value))

    def _add(self, node: Node) -> None:
        number, head = self.number(node.scope), len(self.blocks) - 1
        if number == head:
            # Its backward pass follows at once. Only unfused logits are too large to keep.
            self._recomputed += node.outputs if isinstance(node.operator, Matmul) else ()
            return
        block = self.blocks[number]
        self._price(node, block)
        for value in node.outputs:
            readers = self._readers[value]
            last = max((self.number(reader.scope) for reader in readers), default=number)
            if value.role == "scale":
                block.scale_bytes += stored_bytes(value.type)
            # The head's input is always kept, and so is a table that many blocks read.
            elif last <= number + 1 and last != head and (last in self._differentiated or not last):
                keepable = not any(_consumes(reader, value) for reader in readers)
                # To keep an FP8 checkpoint's widened weights would undo holding them in fp8.
                keepable &= not (isinstance(node.operator, Dequantise) and number in self._differentiated)
                # The last layer's values would be wanted back before they had left.
                offloadable = keepable and node.operator.stream != "collective" and last < head - 1
                # Below the first trained layer, nothing is left to remake its input from.
                recomputable = number in self._differentiated or not number
                kind = last > number, node.scope.part == "weights"
                new = Activation(node.outputs[0].name, *kind, keepable, offloadable, recomputable)
                activation = block.activations.setdefault(value.name, new)
                activation.nbytes += stored_bytes(value.type)
                activation.needed |= any(reader.phase != "forward" for reader in readers)
                self._open.append(value)

    def _price(self, node: Node, block: Block) -> None:
        recomputation = block.recomputations.setdefault(node.outputs[0].name, Recomputation())
        recomputation.inputs |= {
            whole_of(self._graph, v).name for v in node.inputs
        } & block.activations.keys()
        if node.operator.stream == "collective":
            recomputation.seconds += self._cost.interference(node)
            recomputation.collective_seconds += self._cost.seconds(node)
        else:
            recomputation.seconds += self._cost.seconds(node)


def _consumes(reader: Node, value: Value) -> bool:
    """Whether the value's bytes become another's, so that it cannot be kept apart."""
    updated = (reader.inputs[source] for _, source in reader.operator.updates(reader.input_types))
    return isinstance(reader.operator, Assembly) or value in updated
