"""Chooses each node's implementation and predicts its time, from the rates in the hardware spec."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from trainer_compiler.ir import Component, Node, Operator, Type
from trainer_compiler.ir.operator import unusual_fields
from trainer_compiler.ops.launch.hopper import hopper_obstacle
from trainer_compiler.ops.launch.implementation import CANDIDATES, Implementation, Target, Tier, candidates
from trainer_compiler.ops.movement.transfers import AllReduce, AllToAll, Exchange, HostTransfer
from trainer_compiler.ops.movement.views import Layout
from trainer_compiler.spec import HardwareSpec, JobSpec
from trainer_compiler.spec.table import suggestion
from trainer_runtime.errors import UserError

# By --kernels. Of two candidates with one predicted time, the earlier tier wins.
TIERS: dict[str, tuple[Tier, ...]] = {
    "auto": ("library", "sm90", "portable"),
    "portable": ("library", "portable"),
    "emitted": ("sm90", "portable"),
    "library": ("library", "portable"),
}
# How much of the shorter of a kernel's arithmetic and its memory traffic does not hide behind the longer.
UNHIDDEN = 0.25
# Each step round a ring of ranks costs about this long, however few the bytes.
HOP_SECONDS = 3e-6
# Beside streamed weights, a transfer to the host delays those to the GPU by this share of its own time.
DUPLEX_COST = 0.55
# What an fp8 matmul sustains over a bf16 one, on a GPU whose spec does not say. Its peak is twice as high.
_FP8_GAIN = 1.8

Signature = tuple[Operator, tuple[Type, ...]]


@dataclass(frozen=True)
class Selection:
    implementation: Implementation[Any] | None  # None on the CPU, and for collectives and transfers
    workspace: Sequence[Type]
    seconds: float
    passed_over: Mapping[str, str]  # tiers that cannot take this node, with the reason


def timing_key(implementation: Implementation[Any]) -> str:
    """Names a candidate at given types in the figures that `trainer-compiler tune` saves."""
    return timing_key_of(
        implementation.operator, implementation.tier, ", ".join(map(str, implementation.inputs))
    )


def timing_key_of(operator: Operator, tier: str, types: str) -> str:
    """Names a timing by what Programs store, less default attributes, so that it outlives a refactor."""
    return f"{operator.name}.{tier} {json.dumps(_unusual(operator), sort_keys=True)} {types}"


def _unusual(record: Operator | Component) -> dict[str, Any]:
    return {
        name: [value.kind, _unusual(value)] if isinstance(value, Component) else value
        for name, value in unusual_fields(record).items()
    }


def link_among(neighbours: int, job: JobSpec) -> str:
    """The hardware spec's rate for a collective within each run of so many consecutive ranks."""
    per_node = job.hardware.gpus_per_node
    return "collective" if job.ranks <= per_node or per_node % neighbours == 0 else "network"


def warn_of_unknown_rates(gpu: HardwareSpec) -> None:
    """Warns of rates that name no kernel. It is no error, as a spec may be for another release."""
    known = {
        f"{name}.{k.tier}"
        for operator, kinds in CANDIDATES.items()
        for name in operator.variants()
        for k in kinds
    }
    for key in sorted(gpu.kernel_rates.keys() - known):
        hint = suggestion(key, known, repr)
        print(f"Warning: ignoring {key!r} in [kernel_rates], which names no kernel.{hint}", file=sys.stderr)


class CostModel:
    def __init__(self, job: JobSpec, timings: Mapping[str, float] | None = None) -> None:
        gpu = job.hardware
        self.job, self.timings = job, timings or {}
        self.target = Target(gpu.architecture, gpu.multiprocessors, gpu.shared_bytes)
        rates = {name: rate.value for name, rate in gpu.rates.items()}
        self.memory_rate, self.launch_seconds = rates["memory"], 1 / rates["launches"]
        self.collective_rate = rates[link_among(job.ranks, job)]
        self.exchange_rate = rates[link_among(job.context_parallel, job)]
        self.host_rate = min(rates["host_link"], rates["node_host"] / min(job.ranks, gpu.gpus_per_node))
        # The share of the GPU's multiprocessors that NCCL holds while a collective runs.
        self.held_share = gpu.collective_multiprocessors / gpu.multiprocessors if job.ranks > 1 else 0.0
        self._selections: dict[Signature, Selection] = {}
        self._by_node: dict[Node, Selection] = {}  # a node is much quicker to hash than its signature

    def seconds(self, node: Node) -> float:
        """Infinite if no kernel can run the node."""
        return 0.0 if isinstance(node.operator, Layout) else self._lookup(node).seconds

    def select(self, node: Node) -> Selection:
        selection = self._lookup(node)
        if selection.seconds == math.inf:
            reasons = "; ".join(f"{tier}: {reason}" for tier, reason in selection.passed_over.items())
            remedy = "Use --kernels auto" if self.job.kernels != "auto" else "Use a model of other sizes"
            raise UserError(
                f"No kernel for {self.job.hardware.name} runs {node.operator.variant} in {node.scope} "
                f"({reasons or 'none is in the chosen tiers'}). {remedy}, or build with --gpus cpu."
            )
        return selection

    def interference(self, node: Node) -> float:
        """The time that a node on the collective stream takes from the compute stream's memory bandwidth."""
        return _traffic(node.operator, node.input_types) / self.memory_rate

    def is_bound_by_arithmetic(self, node: Node) -> bool:
        """Whether it slows down on fewer multiprocessors. Other kernels still fill the memory's bandwidth."""
        return _flops(node.operator, node.input_types) > 0

    def candidates(self, node: Node) -> list[Implementation[Any]]:
        """The candidates in the tiers that --kernels allows, whether or not they can take the node."""
        tiers = TIERS[self.job.kernels]
        # Hopper has faster attention of our own, which is also deterministic.
        with_cudnn = self.job.kernels == "library" or (
            self.job.kernels == "auto" and hopper_obstacle(self.target) is not None
        )
        classes = [
            c for c in candidates(node.operator) if c.tier in tiers and (with_cudnn or not c.needs_cudnn)
        ]
        allowed = sorted(classes, key=lambda c: tiers.index(c.tier))
        return [candidate(node.operator, node.input_types, self.target) for candidate in allowed]

    def _lookup(self, node: Node) -> Selection:
        if (selection := self._by_node.get(node)) is None:
            signature = node.operator, node.input_types
            if (selection := self._selections.get(signature)) is None:
                selection = self._selections[signature] = self._select(node)
            self._by_node[node] = selection
        return selection

    def _select(self, node: Node) -> Selection:
        operator, size = node.operator, sum(value.type.nbytes for value in node.inputs)
        if isinstance(operator, HostTransfer):
            return Selection(None, (), node.inputs[0].type.nbytes / self.host_rate + self.launch_seconds, {})
        if isinstance(operator, Exchange):
            hops = (operator.ranks - 1) * (2 if isinstance(operator, AllReduce) else 1)
            rate = self.exchange_rate if isinstance(operator, AllToAll) else self.collective_rate
            return Selection(None, (), hops * (size / operator.ranks / rate + HOP_SECONDS), {})
        if self.job.hardware.is_cpu:
            return Selection(None, (), self._predict(node, "cpu"), {})

        obstacles = {candidate: candidate.obstacle() for candidate in self.candidates(node)}
        passed_over = {str(c.tier): reason for c, reason in obstacles.items() if reason}
        usable = [candidate for candidate, reason in obstacles.items() if not reason]
        if not usable:
            return Selection(None, (), math.inf, passed_over)
        if self.job.kernels in ("portable", "library"):
            usable = usable[:1]
        times = {
            c: (self.timings and self.timings.get(timing_key(c)))
            or self._predict(node, c.tier, c.efficiency()) + c.extra_traffic() / self.memory_rate
            for c in usable
        }
        best = min(times, key=times.__getitem__)
        return Selection(best, tuple(best.workspace()), times[best], passed_over)

    def _predict(self, node: Node, tier: str, efficiency: float = 1.0) -> float:
        gpu = self.job.hardware
        stated = gpu.kernel_rates.get(node.operator.rate_key(tier))
        gain = _FP8_GAIN if node.operator.peak_multiple > 1 else 1
        rate = stated.value if stated else gpu.rates["matmul"].value * gain
        padding = node.operator.padding_flops(node.input_types)
        arithmetic = (_flops(node.operator, node.input_types) + padding) / (efficiency * rate)
        memory = _traffic(node.operator, node.input_types) / self.memory_rate
        return max(arithmetic, memory) + UNHIDDEN * min(arithmetic, memory) + self.launch_seconds


@cache
def _flops(operator: Operator, inputs: tuple[Type, ...]) -> int:
    return operator.flops(inputs)


@cache
def _traffic(operator: Operator, inputs: tuple[Type, ...]) -> int:
    return operator.traffic(inputs)
