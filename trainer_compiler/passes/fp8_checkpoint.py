"""Keeps the frozen matrices of an FP8 checkpoint as it stores them, and widens each just before its use.

A matrix becomes two frozen weights, its E4M3 values and its scales, which are sharded and streamed as any
others are. The widened matrix is an ordinary value, which the planner keeps or makes again for backward.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from itertools import groupby

from trainer_compiler.ir import Builder, Type, Value
from trainer_compiler.models import Definition, Parameter
from trainer_compiler.models.network import StoredTensor
from trainer_compiler.models.policy import Policy
from trainer_compiler.ops.dequantise import Dequantise
from trainer_compiler.ops.launch.implementation import ceil_div
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.passes.stacked_weights import assign_policies
from trainer_compiler.spec import JobSpec
from trainer_runtime.program import Initialiser
from trainer_runtime.weights.experts import names_in_stack
from trainer_runtime.weights.fp8_checkpoints import BLOCK, SCALE_SUFFIX

# FP8 checkpoints leave these in bf16. Where one does not, they are widened as they are loaded.
_HELD_WIDE = ("vocabulary", "router", "gate")


def find_quantised(model: Definition, job: JobSpec) -> set[StoredTensor]:
    """The tensors that stay as an FP8 checkpoint stores them. Only those of LoRA's base do."""
    if job.model.unquantised is None or not job.lora_r or job.has_fp8_base:
        return set()
    unquantised = set(job.model.unquantised)
    left = {it for name, it in model.tensors_by_name().items() if unquantised & _dotted_parts(name)}
    return {
        rows.source
        for weight in model.parameters
        if all(isinstance(reader.operator, Matmul) for reader in model.graph.consumers[weight.value])
        for rows in weight.rows
        if rows.source.tag not in _HELD_WIDE and rows.source not in left
    }


def cut_apart(model: Definition, quantised: Collection[StoredTensor]) -> Definition:
    """Cuts each stacked weight of which only some tensors are quantised. It comes before the adapters."""
    if not quantised:
        return model
    policies = {rows.source: weight.policy for weight in model.parameters for rows in weight.rows}
    cut = assign_policies(model, lambda weight, tensor: replace(weight.policy, fp8=tensor in quantised))
    return replace(
        cut, parameters=tuple(replace(it, policy=policies[it.rows[0].source]) for it in cut.parameters)
    )


def keep_in_fp8(model: Definition, quantised: Collection[StoredTensor]) -> Definition:
    """Replaces each frozen weight of `quantised` tensors by its values, its scales and a `Dequantise`."""
    stored = {
        weight.value: _values_and_scales(weight)
        for weight in model.parameters
        if not weight.policy.trained and weight.rows[0].source in quantised
    }
    if not stored:
        return model
    inputs = {name: value for name, value in model.graph.inputs.items() if value not in stored}
    inputs |= {it.value.name: it.value for pair in stored.values() for it in pair}
    builder, widened = Builder.over(inputs), dict[Value, Value]()
    for scope, run in groupby(model.graph.nodes, lambda node: node.scope):
        nodes = list(run)
        with builder.within(scope.at("weights")):  # ahead of the part, which may be tiled along tokens
            for node in nodes:
                for weight in (it for it in node.inputs if it in stored and it not in widened):
                    operands, name = (it.value for it in stored[weight]), f"{node.outputs[0].label}_weight"
                    widened[weight] = builder(Dequantise(weight.dtype), *operands, name=name)
        builder.extend(node.substituted(widened) for node in nodes)
    parameters = tuple(it for weight in model.parameters for it in stored.get(weight.value, [weight]))
    return replace(model, graph=builder.finish(model.graph.outputs), parameters=parameters)


def _values_and_scales(weight: Parameter) -> tuple[Parameter, Parameter]:
    """The scales have a row for each block, or for each part of one where tensors begin or end within it."""
    heights = (it.source.shape[-2] // max(len(names_in_stack(it.source.name)), 1) for it in weight.rows)
    step = math.gcd(BLOCK, *heights, *(edge for it in weight.rows for edge in (it.start, it.count)))
    height, columns = weight.value.shape[0], ceil_div(weight.value.shape[1], BLOCK)

    def scales_of(tensor: StoredTensor) -> StoredTensor:
        shape = (*tensor.shape[:-2], tensor.shape[-2] // step, columns)
        return StoredTensor(tensor.name + SCALE_SUFFIX, shape, Initialiser("constant", 1.0), tensor.tag)

    def stored(name: str, type: Type, policy: Policy) -> Parameter:
        return replace(weight, value=Value(name, type, "weight"), policy=replace(policy, dtype=type.dtype))

    # Whether matmuls run in fp8 is left to the scales' policy. On E4M3 values it would mean one scale in all.
    name, policy = weight.value.name, weight.policy
    values = stored(name, Type("e4m3", weight.value.shape), replace(policy, fp8=False, fp8_forward=False))
    scales = stored(name + SCALE_SUFFIX, Type("f32", (height // step, columns)), policy)
    rows = tuple(scales_of(it.source).rows(it.start // step, it.count // step) for it in weight.rows)
    return values, replace(scales, rows=rows)


def _dotted_parts(name: str) -> set[str]:
    """Each run of a name's components, by which a config may mean that tensor."""
    parts = name.split(".")
    return {".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop)}
