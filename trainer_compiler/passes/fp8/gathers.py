"""Gathers a group's weights in E4M3, which halves what the links carry."""

from __future__ import annotations

import zlib

from trainer_compiler.ir import Builder, Node, Operator, Type, Value
from trainer_compiler.ops.fp8.requantise import Requantise
from trainer_compiler.ops.fp8.weights import SEED_TYPE, QuantiseShard, ShardScale
from trainer_compiler.ops.movement.transfers import AllGather
from trainer_compiler.ops.optimizer import SETTINGS_TYPE
from trainer_compiler.passes.groups import Group
from trainer_compiler.passes.shard import all_gather, gather


def gather_fp8(builder: Builder, group: Group, ranks: int) -> tuple[list[Value], Value]:
    """Each slot's window of the group's E4M3 copy, and the copy's scales: one, or one for each expert."""
    if group.policy.dtype == "e4m3":
        return gather(builder, group, "e4m3", ranks), _stored_scales(builder, group)
    own = builder.inputs[group.weights_name], builder.inputs["rank"]
    expert_size = next(iter(group.starts)).value.type.size // group.experts if group.experts > 1 else 0
    spans = {"experts": group.experts, "expert_size": expert_size}
    if ranks == 1 and not group.policy.trained:
        scales = _stored_scales(builder, group)
    else:
        scales = builder(ShardScale(ranks, **spans), *own, name=f"scale_{group.name}", roles=["scale"])
    if ranks > 1:  # the ranks first agree on the scale, so that each can round its own shard
        scales = builder(AllGather(ranks), scales, name=f"gather_scales_{group.name}", roles=["scale"])
    quantise = QuantiseShard(ranks, salt=zlib.crc32(group.name.encode()), **spans)
    flat, scale = _rounded(builder, quantise, *own, scales, name=f"cast_fp8_{group.name}")
    return all_gather(builder, group, flat, ranks, f"gather_fp8_{group.name}"), scale


def _stored_scales(builder: Builder, group: Group) -> Value:
    """The scales of frozen weights, which the host finds while it loads them."""
    name = group.scale_name
    return builder.inputs.get(name) or builder.input(name, Type("f32", (group.experts,)), "frozen")


def requantise(builder: Builder, widening: Node, experts: int) -> tuple[list[Value], Value]:
    """The E4M3 copy of one matrix of an FP8 checkpoint, and its scales, from what `widening` reads."""
    (weight,) = widening.outputs
    operator = Requantise(experts, salt=zlib.crc32(weight.name.encode()))
    copy, scale = _rounded(builder, operator, *widening.inputs, name=f"{weight.label}_fp8")
    return [copy], scale


def _rounded(builder: Builder, operator: Operator, *inputs: Value, name: str) -> tuple[Value, ...]:
    """Applies an operator that draws its scale from the step and the seed. It gives a copy and the scale."""
    draw = builder.port("settings", SETTINGS_TYPE), builder.port("seed", SEED_TYPE)
    return builder.apply(operator, *inputs, *draw, name=name, roles=[None, "scale"])
