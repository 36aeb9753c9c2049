"""What an objective gives: outputs for the host to read, and the losses among them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from trainer_compiler.ir import Builder, Scope, Value


@dataclass(frozen=True)
class Loss:
    """A term that training minimises: the sum of its values, times the weights that the host writes."""

    output: str  # the graph's output that holds the values
    weights: str  # the port that holds their weights
    # A block that learns apart from the model: from this loss alone, which trains nothing else. Its update
    # has its own clipping, and follows the weighted mean of the values.
    own_block: Scope | None = None


@dataclass(frozen=True)
class Scores:
    """An objective's outputs and losses. Each output becomes a port, as does each input that it adds.

    A second port, NAME_sum, adds a vector up over an update.
    """

    outputs: Mapping[str, Value]
    losses: Sequence[Loss] = ()


Objective = Callable[[Builder, Value, Value], Scores]
