"""The contents of report.json."""

from __future__ import annotations

import math
from collections.abc import Sequence

from trainer_compiler.emit.nvcc import Cubin
from trainer_compiler.emit.sources import KernelSource
from trainer_compiler.plan.plan import Plan
from trainer_compiler.report import FORMAT_VERSION, Report, Row
from trainer_compiler.report.kernels import kernel_rows, operator_rows, rate_rows
from trainer_compiler.report.longer_rows import longer_row
from trainer_compiler.report.memory import buffer_rows, memory_at_peak, saved_rows
from trainer_compiler.report.step import fusion_rows, spans_of, step_parts, timeline_rows
from trainer_compiler.report.tradeoffs import NO_TRADEOFFS, tradeoffs
from trainer_compiler.report.weights import fp8_rows, weight_rows
from trainer_runtime.program import Program
from trainer_runtime.weights.fp8_checkpoints import SCALE_SUFFIX

# Results that others have published, by parameters, GPUs, tokens in a row and micro-steps in an update.
PUBLISHED: dict[tuple[int, str, int, int], Row] = {
    (26_895_998_464, "8xB200", 32_768, 1): {
        "tokens_per_second": 25_004,
        "peak_bytes": 76_920_000_000,
        "source": "INT21's SwarmOS trainer",
    }
}


def figures(
    plan: Plan,
    program: Program,
    sources: Sequence[KernelSource],
    cubins: Sequence[Cubin],
    with_tradeoffs: bool = True,
) -> Report:
    """Reads a plan into its report. `cubins` is empty for a build that did not run nvcc.

    The tradeoffs are plans for other amounts of memory, which take several times as long as the job's own.
    """
    job, seconds, steps = plan.job, plan.step_seconds, plan.job.accumulation_steps
    parameters = sum(
        math.prod(it.shape) for it in program.model.tensors if not it.name.endswith(SCALE_SUFFIX)
    )
    executed = sum(node.operator.flops(node.input_types) for node in plan.training.graph.nodes)
    spans = spans_of(plan, program)
    parts = step_parts(plan, spans)
    trained = sum(math.prod(tensor.shape) for tensor in program.trained_tensors)
    published = None if program.frozen else PUBLISHED.get((parameters, job.gpus, job.seq_len, steps))
    return {
        "parameters": parameters,
        "peak_bytes": plan.peak_bytes,
        "host_bytes": plan.memory.arena_bytes["host"],
        "model_flops": steps * plan.model_flops,
        "recomputed_flops": steps * (executed - plan.model_flops),
        "predicted_step_seconds": seconds,
        "predicted_tokens_per_second": steps * job.data_ranks * job.seq_len / seconds,
        "format_version": FORMAT_VERSION,
        "predicted_mfu": steps * plan.model_flops / seconds / plan.peak_flops,
        "trained_parameters": trained,
        "host_state_bytes": plan.host_bytes("state"),
        "host_frozen_bytes": plan.host_bytes("frozen"),
        "model": job.model.name,
        "gpus": job.gpus,
        "job": _job(plan),
        "published": published,
        "weights": weight_rows(program),
        "fp8": fp8_rows(spans),
        "tower_passes": [
            {"tokens": it.tokens, "seconds": it.predicted_seconds}
            for it in (program.tower.passes if program.tower else ())
        ],
        "step_parts": parts,
        "with_longer_row": longer_row(plan, parts),
        "memory_at_peak": memory_at_peak(plan),
        "has_tradeoffs": with_tradeoffs,
        **(
            tradeoffs(plan, [published["peak_bytes"]] if published else [])
            if with_tradeoffs
            else NO_TRADEOFFS
        ),
        "rates": rate_rows(plan, spans),
        "fusions": fusion_rows(plan),
        "operators": operator_rows(plan, spans),
        "kernels": kernel_rows(spans, sources, cubins),
        "saved_values": saved_rows(plan),
        "timeline": timeline_rows(spans),
        "buffers": buffer_rows(plan),
    }


def _job(plan: Plan) -> Row:
    job, strategy = plan.job, plan.strategy
    return {
        "architecture": job.hardware.architecture,
        "ranks": job.ranks,
        "layers": len(job.model.layer_types),
        "source_layers": job.source_layers,
        "seq_len": job.seq_len,
        "expanded_len": job.expanded_len,
        "context_parallel": job.context_parallel,
        "precision": job.precision,
        "accumulation_steps": job.accumulation_steps,
        "memory_budget": job.memory_budget,
        "card_bytes": job.hardware.memory_bytes,
        "reserve_bytes": job.hardware.reserve_bytes,
        "host_memory": job.host_memory,
        "usual_host_memory": job.hardware.host_bytes,
        "kernels": job.kernels,
        "fusion": job.fusion,
        "lora_r": job.lora_r,
        "shards_frozen": strategy.shards_frozen,
        "head_tile": strategy.tiling.head_tile,
        "mlp_tile": strategy.tiling.mlp_tile,
        "prefetch_depth": strategy.prefetch_depth,
    }
