"""Adds the update to a sharded graph: accumulation, the gradient norm, clipping and AdamW."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trainer_compiler.ir import Builder, Graph, Scope, Type, Value
from trainer_compiler.models.policy import TRAINED
from trainer_compiler.objectives import Loss
from trainer_compiler.objectives.targets import TOKEN_LOSSES
from trainer_compiler.ops.movement.transfers import AllReduce, Clear, Duplicate, Zeros
from trainer_compiler.ops.movement.views import Concat
from trainer_compiler.ops.optimizer import SETTINGS_TYPE, AdamW, Commit, CommitApart, Sum
from trainer_compiler.ops.pointwise import Accumulate
from trainer_compiler.ops.weighted_sum import WeightedSum
from trainer_compiler.passes.groups import Group
from trainer_runtime.program import WEIGHTED_LOSS_SUM

STATE = TRAINED.state
_SUM_TYPE = Type("f32", (1,))
_WEIGHTED_LOSS = WEIGHTED_LOSS_SUM.removesuffix("_sum")


def sum_name(metric: str) -> str:
    """The output that holds a metric's sum over the whole update: its tokens, micro-steps and ranks."""
    return f"{metric}_sum"


def add_optimizer(
    graph: Graph, losses: Sequence[Loss], groups: Sequence[Group], ranks: int, accumulate: bool
) -> Graph:
    """Appends the update. Every input that it changes comes out again, as an output of the same name."""
    builder = Builder.over(graph.inputs)
    groups = [group for group in groups if group.policy.trained]
    shards = {graph.outputs[f"gradient/{group.name}"]: group.name for group in groups}
    gradients: dict[str, Value] = {name: shard for shard, name in shards.items()}
    for node in graph.nodes:
        builder.append(node)
        if accumulate and (name := shards.get(node.outputs[0])):
            with builder.within(node.scope, "backward"):
                total = builder.input(f"accumulator/{name}", gradients[name].type, "accumulator")
                gradients[name] = builder(Accumulate(), total, gradients[name])
    outputs = {name: value for name, value in graph.outputs.items() if value not in shards}
    apart = {loss.own_block: loss for loss in losses if loss.own_block}
    with builder.within(graph.nodes[-1].scope.at(None), "backward"):
        loss_sum = builder(Sum(squares=False), outputs["token_losses"], builder.input("loss_sum", _SUM_TYPE))
        running = _running_sums(builder, outputs, apart) | {_WEIGHTED_LOSS: _weighted_loss(builder, graph)}

    def totals(block: Scope | None, losses: Value, *counts: Value) -> Value:
        own = [gradients[it.name] for it in groups if (it.scope if it.scope in apart else None) == block]
        return _totals(builder, losses, own, counts, ranks)

    with builder.within(Scope("commit", "update"), "update"):
        of_model, settings = totals(None, loss_sum), builder.port("settings", SETTINGS_TYPE)
        outputs["outcome"], coefficients = builder.apply(Commit(), of_model, settings)
        decisions = {}
        for block, loss in apart.items():
            of_block = totals(block, running[loss.output], running[loss.weights])
            outputs[f"{block}_outcome"], decisions[block] = builder.apply(
                CommitApart(), of_block, settings, coefficients
            )
        outputs["loss_sum"] = builder(Clear(), loss_sum)
        for name, own in running.items():
            total = builder(Duplicate(), own, name=sum_name(name))
            outputs[sum_name(name)] = builder(AllReduce(ranks), total) if ranks > 1 else total
            outputs[f"running/{name}"] = builder(Clear(), own)
    for group in groups:
        with builder.within(Scope(group.name, "update"), "update"):
            gradient = gradients[group.name]
            outputs |= _step(builder, group, gradient, decisions.get(group.scope, coefficients))
            if accumulate:
                outputs[f"accumulator/{group.name}"] = builder(Clear(), gradient)
    return builder.finish(outputs)


def _running_sums(
    builder: Builder, outputs: Mapping[str, Value], apart: Mapping[Scope, Loss]
) -> dict[str, Value]:
    """The sum so far of each metric that is a vector.

    A block that learns apart has its metrics weighted as its loss is, and those weights are summed too.
    """
    weights = {block: builder.inputs[loss.weights] for block, loss in apart.items()}
    metrics = {name: it for name, it in outputs.items() if name != "token_losses" and len(it.shape) == 1}
    sums = {}
    for name, values in (metrics | {port.name: port for port in weights.values()}).items():
        total = builder.input(f"running/{name}", _SUM_TYPE)
        if values.scope and (port := weights.get(values.scope.at(None))):
            sums[name] = builder(WeightedSum(), values, port, total, name=name)
        else:
            sums[name] = builder(Sum(squares=False), values, total, name=name)
    return sums


def _weighted_loss(builder: Builder, graph: Graph) -> Value:
    """The sum so far of the tokens' losses times their weights."""
    total = builder.input(f"running/{_WEIGHTED_LOSS}", _SUM_TYPE)
    for loss in TOKEN_LOSSES:
        if values := graph.outputs.get(loss.output):
            total = builder(WeightedSum(), values, graph.inputs[loss.weights], total, name=_WEIGHTED_LOSS)
    return total


def _step(builder: Builder, group: Group, gradient: Value, coefficients: Value) -> dict[str, Value]:
    """Steps one group, and gives its new state by name."""
    names = [f"{state}/{group.name}" for state in group.policy.state]
    before = [builder.inputs.get(name) or builder.input(name, gradient.type, "state") for name in names]
    after = builder.apply(AdamW(group.decayed), *before, gradient, coefficients, builder.inputs["rank"])
    return dict(zip(names, after, strict=True))


def _totals(
    builder: Builder, losses: Value, gradients: Sequence[Value], counts: Sequence[Value], ranks: int
) -> Value:
    """What a commit decides from. Every rank has the same sums, so all of them apply the update or none."""
    squares = [] if gradients else [builder(Zeros(1), name="squares")]
    for gradient in gradients:
        squares = [builder(Sum(squares=True), gradient, *squares, name="squares")]
    own_losses, *own_counts = (builder(Duplicate(), it) for it in (losses, *counts))
    totals = builder(Concat(0), own_losses, *squares, *own_counts, name="totals")
    return builder(AllReduce(ranks), totals) if ranks > 1 else totals
