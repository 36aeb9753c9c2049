"""Writes a plan down as a Program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, cast

from trainer_compiler.emit.model_table import model_table
from trainer_compiler.emit.shortcuts import head_matmuls, head_shortcuts
from trainer_compiler.emit.sources import Sources
from trainer_compiler.emit.tower import tower_table
from trainer_compiler.emit.trials import choose_trials
from trainer_compiler.ir import Graph, Node, Value
from trainer_compiler.ops.attention.operators import Attention, AttentionGrad
from trainer_compiler.ops.launch.implementation import Call, KernelCall
from trainer_compiler.ops.movement.slot_sum import transport_launch
from trainer_compiler.ops.movement.transfers import Exchange, HostTransfer
from trainer_compiler.ops.optimizer import AdamW
from trainer_compiler.passes.optimizer import STATE
from trainer_compiler.plan.plan import Plan
from trainer_compiler.plan.schedule import Schedule
from trainer_compiler.plan.schedule.events import with_events
from trainer_runtime.program import (
    Collective,
    Compute,
    FrozenGroup,
    Job,
    ParameterGroup,
    Ports,
    Program,
    Shortcut,
    Transfer,
    Work,
)
from trainer_runtime.tensor import Tensor


def emit_program(plan: Plan, sources: Sources) -> Program:
    """Writes the Program, and adds every kernel that it launches to `sources`."""
    job, training = plan.job, plan.training
    graph = training.graph

    def tensor(value: Value) -> Tensor:
        return plan.memory.tensor(training.storages.of(value))

    def entry(schedule: Schedule, update: bool) -> tuple[Any, ...]:
        nodes = [node for node in schedule.graph.nodes if (node.phase == "update") == update]
        return with_events(list(_work(plan, schedule, nodes, sources)))

    entries = {
        "micro_step": entry(training, False),
        "update": entry(training, True),
        **{name: entry(schedule, False) for name, schedule in plan.forward_only.items()},
    }
    if not job.hardware.is_cpu:
        sources.launch(transport_launch())
    groups, lasting = plan.lowered.groups, {name: tensor(value) for name, value in graph.inputs.items()}
    steps = (node for node in graph.nodes if isinstance(node.operator, AdamW))
    gradients = {node.block: tensor(node.operands["gradient"]) for node in steps}
    program = Program(
        job=Job(
            card=job.hardware.name,
            architecture=job.hardware.architecture,
            ranks=job.ranks,
            seq_len=job.seq_len,
            context_ranks=job.context_parallel,
            precision=job.precision,
            accumulation_steps=job.accumulation_steps,
            model_flops=plan.model_flops,
            peak_flops=plan.peak_flops,
            predicted_seconds=plan.predicted_seconds,
            attention_flops=_flops(plan, _attention),
            attention_seconds=_seconds(plan, _attention),
            head_flops=_flops(plan, head_matmuls),
            head_seconds={} if job.hardware.is_cpu else _seconds(plan, head_matmuls),
            contention_seconds=plan.contention_seconds,
            exchange_seconds=training.timeline.exposed["exchange"],
            build_flags=job.flags,
        ),
        model=model_table(job, plan.model, groups),
        arena_bytes=plan.memory.arena_bytes,
        buffers=tuple(plan.memory.buffers),
        ports=_ports(graph, tensor),
        groups=tuple(
            ParameterGroup(name, **{state: lasting[f"{state}/{name}"] for state in STATE}, gradient=gradient)
            for name, gradient in gradients.items()
        ),
        frozen=tuple(
            FrozenGroup(
                group.name, lasting[group.weights_name], group.policy.sharded, lasting.get(group.scale_name)
            )
            for group in groups
            if not group.policy.trained
        ),
        tower=tower_table(plan.estimator.tower, plan.memory) if plan.estimator.tower else None,
        kernels=sources.kernels(),
        entries=cast(Any, entries),
    )
    return replace(program, trials=choose_trials(program))


def label(node: Node) -> str:
    """Names an instruction for profiles and errors: its phase, and what it defines."""
    return f"{node.phase} {node.outputs[0].name.removesuffix('.0')}"


def _flops(plan: Plan, part: Callable[[Graph], Iterable[Node]]) -> int:
    return sum(node.operator.flops(node.input_types) for node in part(plan.lowered.training))


def _seconds(plan: Plan, part: Callable[[Graph], Iterable[Node]]) -> dict[str, float]:
    schedules = {"micro_step": plan.training, "evaluate": plan.evaluation}
    return {entry: sum(map(plan.cost.seconds, part(it.graph))) for entry, it in schedules.items()}


def _attention(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if isinstance(node.operator, Attention | AttentionGrad)]


def _ports(graph: Graph, tensor: Callable[[Value], Tensor]) -> Ports:
    """The Program's ports: the fields that every Program has, and by name any others of the graph."""
    values, fixed = {**graph.inputs, **graph.outputs}, {port.name for port in fields(Ports)}
    inputs = [name for name, it in graph.inputs.items() if it.role == "port" and name not in graph.outputs]
    metrics = [name for name in graph.outputs if name not in fixed and name not in graph.inputs]
    return Ports(
        **{name: tensor(value) for name, value in values.items() if name in fixed},
        row_inputs={name: tensor(values[name]) for name in inputs if name not in fixed},
        metrics={name: tensor(values[name]) for name in metrics},
    )


def _work(plan: Plan, schedule: Schedule, nodes: Sequence[Node], sources: Sources) -> Iterator[Work]:
    def bound(calls: Sequence[Call]) -> tuple[Any, ...]:
        return tuple(sources.launch(call) if isinstance(call, KernelCall) else call for call in calls)

    def tensors(node: Node) -> tuple[tuple[Tensor, ...], ...]:
        inputs, outputs = (map(schedule.storages.of, values) for values in (node.inputs, node.outputs))
        groups = inputs, outputs, schedule.storages.workspaces[node]
        return tuple(tuple(map(plan.memory.tensor, storages)) for storages in groups)

    shorter = head_shortcuts(schedule.graph, plan.cost, tensors)
    for node in nodes:
        stream, operator = node.operator.stream, node.operator
        if stream is None:
            continue
        inputs, outputs, workspace = tensors(node)
        if isinstance(operator, Exchange):
            yield Collective(
                stream, label(node), cast(Any, operator.name), inputs[0], outputs[0], operator.axes
            )
        elif isinstance(operator, HostTransfer):
            yield Transfer(stream, label(node), inputs[0], *outputs)
        else:
            implementation = plan.cost.select(node).implementation
            calls = bound(implementation.calls(inputs, outputs, workspace) if implementation else ())
            shortcuts = tuple(Shortcut(most, bound(it)) for most, it in shorter.get(node, {}).items())
            name, attributes = operator.name, operator.attributes
            yield Compute(stream, label(node), name, attributes, inputs, outputs, workspace, calls, shortcuts)
