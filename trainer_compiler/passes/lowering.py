"""The passes in order, from a model's forward pass to the sharded training and evaluation graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from trainer_compiler.ir import Graph
from trainer_compiler.ir.scope import Part
from trainer_compiler.models import Definition
from trainer_compiler.passes.autodiff import differentiate
from trainer_compiler.passes.fp8.backward import round_backward
from trainer_compiler.passes.fp8.folds import FOLDS
from trainer_compiler.passes.fp8.matmuls import to_fp8
from trainer_compiler.passes.fp8.swiglu import with_casting_swiglu
from trainer_compiler.passes.fusion import AFTER_AUTODIFF, BEFORE_AUTODIFF, Fusion, Pattern, Price, fuse
from trainer_compiler.passes.groups import Group, lay_out_groups
from trainer_compiler.passes.narrow import drop_unread_outputs
from trainer_compiler.passes.optimizer import add_optimizer
from trainer_compiler.passes.shard import shard
from trainer_compiler.passes.share_prefixes import share_prefixes
from trainer_compiler.passes.split_rows import split_rows
from trainer_compiler.passes.targets_first import put_targets_first
from trainer_compiler.passes.tile import limit_workspaces, tile
from trainer_compiler.spec import JobSpec


@dataclass(frozen=True)
class Lowered:
    after: Mapping[str, Graph]  # the training graph after each pass, in order
    groups: Sequence[Group]
    fusions: Sequence[Fusion]

    @property
    def training(self) -> Graph:
        """The whole step, which keeps everything that backward needs until the planner decides otherwise."""
        return self.after["optimizer"]

    @cached_property
    def evaluation(self) -> Graph:
        """The forward pass of the model that is served, whose weights are not rounded to fp8 for the step."""
        return self._forward_of(self.after["shard"] if self._rounds_forward_weights else self.training)

    @cached_property
    def scoring(self) -> Graph | None:
        """The forward pass of training, unless `evaluation` is that."""
        return self._forward_of(self.training) if self._rounds_forward_weights else None

    @property
    def _rounds_forward_weights(self) -> bool:
        return any(group.policy.fp8_forward and group.policy.dtype != "e4m3" for group in self.groups)

    def _forward_of(self, training: Graph) -> Graph:
        """Keeps the nodes that the model's outputs need, so that those have the very bits of training."""
        outputs = {name: training.outputs[name] for name in self.after["tile"].outputs}
        needed = drop_unread_outputs(replace(training, outputs=outputs))
        inputs = {name: value for name, value in needed.inputs.items() if needed.consumers[value]}
        return Graph(inputs, tuple(replace(node, phase="forward") for node in needed.nodes), outputs)


def lower(
    model: Definition, job: JobSpec, tile_tokens: Mapping[Part, int], workspace_bytes: int, price: Price
) -> Lowered:
    weights = {parameter.value: parameter.policy for parameter in model.parameters}
    groups = lay_out_groups(model.parameters, job.ranks)
    fusions: list[Fusion] = []

    def fused(graph: Graph, patterns: Sequence[Pattern]) -> Graph:
        graph, rewrites = fuse(graph, patterns if job.fusion else (), price)
        fusions.extend(rewrites)
        return graph

    after = _arrange_tokens(model, job)
    after["tile"] = tile(after["targets_first"], weights, tile_tokens)
    after["fuse_forward"] = fused(after["tile"], BEFORE_AUTODIFF)
    after["autodiff"] = limit_workspaces(_with_backward(after["fuse_forward"], model), workspace_bytes)
    after["fuse"] = fused(after["autodiff"], AFTER_AUTODIFF)
    sharded = shard(after["fuse"], groups, job.ranks)
    after["shard"] = training = sharded.graph
    if job.uses_fp8:
        rounds_more = job.precision == "fp8"
        training = with_casting_swiglu(to_fp8(sharded), price, compress=rounds_more)
        after["fp8"] = training = fused(round_backward(training, price) if rounds_more else training, FOLDS)
    after["optimizer"] = add_optimizer(training, model.losses, groups, job.ranks, job.accumulates)

    return Lowered(after, groups, fusions)


def _with_backward(graph: Graph, model: Definition) -> Graph:
    """Adds a backward pass for each block that has a loss of its own, and then the model's.

    Each is taken with respect to its own weights alone, so no gradient flows from one into another.
    """
    apart = [loss.own_block for loss in model.losses if loss.own_block]
    trained = [parameter for parameter in model.parameters if parameter.policy.trained]
    for block in (*apart, None):
        weights = [it.value for it in trained if (it.scope if it.scope in apart else None) == block]
        graph = differentiate(graph, [loss for loss in model.losses if loss.own_block == block], weights)
    return graph


def _arrange_tokens(model: Definition, job: JobSpec) -> dict[str, Graph]:
    """The forward graph after each of the passes that decide which tokens a node sees, and in what order."""
    graph, mixed = model.graph, model.mixed
    after = {"model": graph}
    if job.context_parallel > 1:
        graph, mixed = split_rows(graph, mixed, job.context_parallel)
        after["split_rows"] = graph
    if job.expanded_len > job.seq_len:
        after["share_prefixes"] = graph = share_prefixes(graph, mixed, job.expanded_len)
    return after | {"targets_first": put_targets_first(graph)}
