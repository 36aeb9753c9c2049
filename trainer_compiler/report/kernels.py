"""Which kernels run each operator, why those, and what their predicted times rest on."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from trainer_compiler.emit.nvcc import Cubin
from trainer_compiler.emit.sources import KernelSource
from trainer_compiler.ir import Node
from trainer_compiler.ops.launch.implementation import candidates
from trainer_compiler.plan.cost import CostModel, link_among, timing_key
from trainer_compiler.plan.plan import Plan
from trainer_compiler.report import Row
from trainer_compiler.report.step import TimedNode, family_of
from trainer_runtime.program import Compute, Launch

BASIC_TIER = "portable"
RATE_UNITS = {"matmul": "FLOP/s", "launches": "kernels/s"}  # the others are in bytes


def operator_rows(plan: Plan, spans: Sequence[TimedNode]) -> list[Row]:
    """A row for each operator and tier, with its totals over a step, longest first."""
    groups: dict[tuple[str, str], list[TimedNode]] = defaultdict(list)
    for span in spans:
        groups[span.node.operator.variant, span.tier].append(span)
    cost, rows = plan.cost, list[Row]()
    for (name, tier), group in groups.items():
        distinct = {(span.node.operator, span.node.input_types): span.node for span in group}.values()
        rows.append(
            {
                "operator": name,
                "family": family_of(name),
                "tier": tier,
                "is_kernel": isinstance(group[0].work, Compute),
                "count": sum(span.repeats for span in group),
                "seconds": sum(span.repeats * span.seconds for span in group),
                "flops": sum(span.repeats * span.flops for span in group),
                "tuned": all(_is_tuned(cost, node) for node in distinct),
                "deterministic": all(_is_deterministic(cost, node) for node in distinct),
                "passed_over": {t: why for node in distinct for t, why in _passed_over(cost, node).items()},
            }
        )
    return sorted(rows, key=lambda row: -row["seconds"])


def kernel_rows(
    spans: Sequence[TimedNode], sources: Sequence[KernelSource], cubins: Sequence[Cubin]
) -> list[Row]:
    """A row for each kernel. One with no launches in a step serves evaluation, or ranks that share a GPU."""
    launches: Counter[str] = Counter()
    first_use: dict[str, TimedNode] = {}
    for span in spans:
        for call in span.work.calls if isinstance(span.work, Compute) else ():
            if isinstance(call, Launch):
                launches[call.kernel] += span.repeats
                first_use.setdefault(call.kernel, span)
    compiled = {cubin.source.name: cubin for cubin in cubins}
    rows = []
    for source in sources:
        cubin, use = compiled.get(source.name), first_use.get(source.name)
        rows.append(
            {
                "name": source.name,
                "operator": use.node.operator.variant if use else None,
                "tier": _tier_of(source, use),
                "launches": launches[source.name],
                "threads": source.kernel.threads,
                "registers": cubin.registers if cubin else None,
                "shared_bytes": source.kernel.shared_bytes + (cubin.static_shared_bytes if cubin else 0),
                "spill_bytes": cubin.spill_bytes if cubin else None,
                "source": f"kernels/{source.name}.cu",
                "header": f"kernels/{source.kernel.header}",
            }
        )
    return rows


def rate_rows(plan: Plan, spans: Sequence[TimedNode]) -> list[Row]:
    """The hardware spec's rates that this job's prediction draws on."""
    job, hardware = plan.job, plan.job.hardware
    links = {link_among(ranks, job) for ranks in (job.ranks, job.context_parallel) if ranks > 1}
    unused = {"collective", "network"} - links
    if hardware.is_cpu and not job.host_memory:
        unused |= {"host_link", "node_host"}
    kernels = {span.node.operator.rate_key(str(span.tier)) for span in spans}
    used = [(n, rate, RATE_UNITS.get(n, "B/s")) for n, rate in hardware.rates.items() if n not in unused]
    used += [(name, rate, "FLOP/s") for name, rate in hardware.kernel_rates.items() if name in kernels]
    return [{"name": n, "value": r.value, "unit": unit, "measured": r.measured} for n, r, unit in used]


def _tier_of(source: KernelSource, use: TimedNode | None) -> str:
    """A kernel's tier. Those that a library's candidate launches beside the library are portable."""
    if use is None:
        return source.kernel.header.partition("/")[0]
    return BASIC_TIER if use.tier == "library" else use.tier


def _passed_over(cost: CostModel, node: Node) -> dict[str, str]:
    """Why each tier above the basic one, if it has a candidate, does not run the node."""
    chosen = cost.select(node).implementation
    if chosen is None:
        return {}
    allowed = {type(candidate) for candidate in cost.candidates(node)}
    reasons: dict[str, str] = {}
    for kind in candidates(node.operator):
        if kind.tier in (chosen.tier, BASIC_TIER):
            continue
        candidate = kind(node.operator, node.input_types, cost.target)
        if obstacle := candidate.obstacle():
            reasons.setdefault(kind.tier, obstacle)
        elif kind not in allowed and cost.job.kernels == "auto":
            reasons[kind.tier] = "on this GPU, only --kernels library takes cuDNN"
        elif kind not in allowed or cost.job.kernels in ("portable", "library"):
            reasons[kind.tier] = f"the build has --kernels {cost.job.kernels}"
        else:
            how = "was timed" if timing_key(candidate) in cost.timings else "is predicted"
            reasons[kind.tier] = f"it {how} to be no faster"
    return reasons


def _is_deterministic(cost: CostModel, node: Node) -> bool:
    implementation = cost.select(node).implementation
    return implementation is None or implementation.deterministic


def _is_tuned(cost: CostModel, node: Node) -> bool:
    implementation = cost.select(node).implementation
    return implementation is not None and timing_key(implementation) in cost.timings
