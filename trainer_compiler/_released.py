"""Where to find the modules and names of earlier releases that have since moved or gone."""

from __future__ import annotations

from typing import Any

MODULES = {
    "ops.attention": "ops.attention.operators",
    "ops.attention_chunks": "ops.attention.chunks",
    "ops.attention_cudnn": "ops.attention.cudnn",
    "ops.attention_portable": "ops.attention.portable",
    "ops.attention_sm90": "ops.attention.sm90",
    "ops.convolution": "ops.delta.convolution",
    "ops.delta_chunks": "ops.delta.chunked_reference",
    "ops.delta_gates": "ops.delta.gates",
    "ops.delta_kernels": "ops.delta.kernels",
    "ops.delta_rule": "ops.delta.rule",
    "ops.hopper": "ops.launch.hopper",
    "ops.implementation": "ops.launch.implementation",
    "ops.matmul": "ops.matmul.operators",
    "ops.matmul_portable": "ops.matmul.portable",
    "ops.matmul_sm90": "ops.matmul.sm90",
    "ops.movement": "ops.movement.transfers",
    "ops.product_schedule": "ops.matmul.schedule",
    "ops.runs": "ops.launch.column_groups",
    "ops.slot_sum": "ops.movement.slot_sum",
    "ops.swiglu_matmul": "ops.matmul.swiglu",
    "ops.views": "ops.movement.views",
}

NAMES = {
    "emit.trials:PRODUCT_WINDOW": "ops.matmul.operators:_TRIAL_WINDOW",
    "emit.trials:SHARD_WINDOW": "ops.pointwise:TRIAL_ELEMENTS",
    "passes.fusion:without_unread_gate_up": "passes.narrow:drop_unread_outputs",
    "passes.fusion.swiglu:without_unread_gate_up": "passes.narrow:drop_unread_outputs",
    "passes.fusion.swiglu:HIDDEN": "_released:HIDDEN",
    "passes.fusion.swiglu:GATE_GRADIENT": "_released:GATE_GRADIENT",
    "passes.fusion.swiglu:UP_GRADIENT": "_released:UP_GRADIENT",
    "plan.storage:OUTPUT_PORTS": "_released:OUTPUT_PORTS",
    "emit.sources:Source": "emit.sources:KernelSource",
    "models.decoder:rope_frequencies": "models.rotary:rope_frequencies",
    "spec.model:Llama3Scaling": "spec.rope_scaling:Llama3Scaling",
    "models.network:Source": "models.network:StoredTensor",
    "ops.convolution:ConvSiluBackward": "ops.delta.convolution:ConvSiluGrad",
    "ops.convolution:PortableConvSiluBackward": "ops.delta.convolution:PortableConvSiluGrad",
    "ops.delta_gates:DeltaGatesBackward": "ops.delta.gates:DeltaGatesGrad",
    "ops.delta_gates:PortableDeltaGatesBackward": "ops.delta.gates:PortableDeltaGatesGrad",
    "ops.delta_kernels:HopperDeltaRuleBackward": "ops.delta.kernels:HopperDeltaRuleGrad",
    "ops.delta_kernels:PortableDeltaRuleBackward": "ops.delta.kernels:PortableDeltaRuleGrad",
    "ops.delta_rule:DeltaRuleBackward": "ops.delta.rule:DeltaRuleGrad",
    "ops.matmul_sm90:TRAY_BYTES": "ops.matmul.sm90:STAGING_BYTES",
    "ops.matmul_sm90:TRAY_ROWS": "ops.matmul.sm90:STAGING_ROWS",
    "ops.matmul_sm90:tray_map": "ops.matmul.sm90:staging_map",
    "ops.norm:NormKernel.runs": "_released:norm_kernel_runs",
    "ops.pointwise:Step": "ops.pointwise:ChainStep",
    "ops.product_schedule:Schedule": "ops.matmul.schedule:ProductSchedule",
    "ops.runs:Runs": "ops.launch.column_groups:ColumnGroups",
    "ops.runs:Tuning": "ops.launch.column_groups:GroupTuning",
    "plan.planner:FIT_ATTEMPTS": "plan.draft:FIT_ATTEMPTS",
    "plan.planner:LADDER": "plan.draft:LADDER",
    "plan.planner:MOST_HEAD_TILES": "plan.draft:MOST_HEAD_TILES",
    "plan.planner:SMALLEST_MLP_TILE": "plan.draft:SMALLEST_MLP_TILE",
    "plan.planner:TILE_MULTIPLE": "plan.draft:TILE_MULTIPLE",
    "plan.planner:WORTHWHILE": "plan.search:WORTHWHILE",
    "plan.problem:Step": "plan.problem:Recomputation",
    "report.kernels:Cubin": "report.kernels:ReportedCubin",
    "report.kernels:Source": "report.kernels:ReportedSource",
    "report.step:Span": "report.step:TimedNode",
    "report.step:step_seconds": "_released:step_seconds",
}

HIDDEN = "mul(silu(gate), up)"
GATE_GRADIENT, UP_GRADIENT = "silu_grad(mul(dy, up), gate)", "mul(dy, silu(gate))"
OUTPUT_PORTS = ("token_losses", "outcome")

norm_kernel_runs = property(lambda kernel: kernel.groups)


def step_seconds(plan: Any) -> float:
    return plan.step_seconds
