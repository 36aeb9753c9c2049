"""Figures and sentences as the text and the page both give them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from trainer_compiler.plan.amounts import as_flag, rounded_up
from trainer_compiler.report import Report, Row
from trainer_runtime.system.terminal_text import format_size as size

CHOICES = {"keep": "kept", "recompute": "recomputed", "park": "offloaded"}
USUAL_IMAGE_TOKENS = 1024
ROLES = {"adapter": "Adapters", "trained": "Trained", "frozen": "Frozen"}
KIND_MEANINGS = {
    "state": "master weights and moments",
    "frozen": "frozen weights",
    "tower": "the vision tower",
    "accumulators": "gradient accumulators",
    "weights": "gathered weights",
    "gradients": "gradient shards",
    "saved": "activations kept for backward",
    "transient": "short-lived values",
    "workspace": "kernels' scratch",
    "ports": "tokens, targets and losses",
    "parked": "offloaded activations",
    "unused": "gaps left by packing",
}
# The parts of a step that a flag may shorten.
_AVOIDABLE = ("recomputation", "waiting for collectives", "waiting for host transfers")
# Of the step: a part that deserves advice, and a wait that counts as hidden.
NOTABLE_SHARE, HIDDEN_SHARE = 0.05, 0.03
_WORTH_NAMING = 0.005
_MOST_LISTED_LAYERS = 3
NOT_DETERMINISTIC = "cuDNN sums in no fixed order on this GPU, so runs differ in their last bits."


def duration(seconds: float, digits: int = 4) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    value = float(f"{seconds / scale:.{digits}g}")
    return f"{value:,.{max(0, digits - len(str(int(value))))}f} {unit}"


def rate(value: float, unit: str) -> str:
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6)):
        if value >= scale and unit != "kernels/s":
            return f"{float(f'{value / scale:.4g}'):,g} {prefix}{unit}"
    return f"{value:,.0f} {unit}"


def part_name(part: str) -> str:
    """What a reader is shown for a `part` of report.json."""
    return "matmuls" if part == "matrix products" else part


def peak_rate(report: Report) -> str:
    """The rate of one GPU that an MFU of 100% stands for."""
    return rate(report["model_flops"] / report["predicted_step_seconds"] / report["predicted_mfu"], "FLOP/s")


def images(report: Report) -> list[str]:
    """Says what the vision tower adds to the predicted step, which is that of text."""
    job, passes = report["job"], report["tower_passes"]
    usual = min(passes, key=lambda it: abs(it["tokens"] - USUAL_IMAGE_TOKENS))
    tokens = job["accumulation_steps"] * job["seq_len"] / job["context_parallel"]
    added = usual["seconds"] * tokens / usual["tokens"]
    return [
        f"The predicted step is for text. The vision tower takes {duration(usual['seconds'])} for an image "
        f"of {usual['tokens']:,} tokens, so rows that are full of those add {duration(added)} "
        f"({added / report['predicted_step_seconds']:.1%})."
    ]


def weights(report: Report) -> list[str]:
    """Says which modules have adapters, and which are trained or frozen. The most numerous go unnamed."""
    if report["trained_parameters"] == report["parameters"]:
        return ["All are trained."]
    if not report["weights"]:
        return ["Some are frozen."]
    rows = {role: [row for row in report["weights"] if row["role"] == role] for role in ROLES}
    rest = max(("frozen", "trained"), key=lambda role: sum(len(row["layers"]) or 1 for row in rows[role]))
    named = [f"{ROLES[role]}: {_by_layers(rows[role])}." for role in ROLES if role != rest and rows[role]]
    return [*named, f"All the rest are {rest}."]


def fp8(report: Report) -> list[str]:
    """Says which matmuls run in fp8, and how much of the work they are."""
    flops = [
        sum(row["flops"] for row in report["timeline"] if row["fp8"] == is_fp8) for is_fp8 in (True, False)
    ]
    lines = [f"{flops[0] / sum(flops):.0%} of the FLOPs. The rest, with most of attention, is bf16."]
    for phase in "forward", "backward":
        if rows := [row for row in report["fp8"] if row["phase"] == phase]:
            lines.append(f"{phase.capitalize()} matmuls: {_by_layers(rows)}.")
    return lines


def _by_layers(rows: Iterable[Row]) -> str:
    """Lists the rows' names, and says once where those are that share their layers."""
    groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for row in rows:
        groups[tuple(row["layers"])].append(row["name"])
    return "; ".join(", ".join(names) + _where(layers) for layers, names in groups.items())


def _where(layers: tuple[int, ...]) -> str:
    if len(layers) <= _MOST_LISTED_LAYERS:
        return f" in layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}" if layers else ""
    is_whole_range = layers[-1] - layers[0] == len(layers) - 1
    return f" in {'' if is_whole_range else f'{len(layers)} of '}layers {layers[0]} to {layers[-1]}"


def job_line(report: Report) -> str:
    job = report["job"]
    facts = [f"{report['parameters']:,} parameters", f"{job['seq_len']:,} tokens a row", job["precision"]]
    if job["expanded_len"] > job["seq_len"]:
        facts[1] += f" that stand for up to {job['expanded_len']:,} with shared prefixes"
    if (trained := report["trained_parameters"]) != report["parameters"]:
        where = f" in adapters of rank {job['lora_r']}" if job["lora_r"] else ""
        facts[0] += f" with {trained:,} trained{where}"
        if job["ranks"] > 1:
            facts.append(f"frozen weights {'sharded' if job['shards_frozen'] else 'whole on each rank'}")
    if job["context_parallel"] > 1:
        facts.insert(2, f"each row over {job['context_parallel']} ranks")
    if job["layers"] < job["source_layers"]:
        facts.insert(1, f"the first {job['layers']} of {job['source_layers']} layers")
    if job["accumulation_steps"] > 1:
        facts.append(f"{job['accumulation_steps']} micro-steps a step")
    return ", ".join(facts)


def limit(report: Report) -> list[str]:
    """Sentences on the longest part of the step, the longest that a flag could shorten, and the links."""
    shares = {row["part"]: row["seconds"] / report["predicted_step_seconds"] for row in report["step_parts"]}
    longest = next(iter(shares))
    advice = []
    notable = [part for part in shares if part in _AVOIDABLE and shares[part] >= NOTABLE_SHARE]
    for part in (it for it in notable if it == notable[0] or it.startswith("waiting")):
        remedy = _remedy(report, part)
        advice.append(f"{part.capitalize()} takes {shares[part]:.0%}{f'; {remedy}' if remedy else ''}.")
    return [f"Limited by {part_name(longest)}, at {shares[longest]:.0%} of the step.", *advice]


def _remedy(report: Report, part: str) -> str | None:
    allowed = report["job"]["memory_budget"]
    is_streaming = part == "waiting for host transfers" and report["host_frozen_bytes"]
    if part == "waiting for collectives" or (is_streaming and report["with_longer_row"]):
        return _longer_row(report)
    flags = [
        f"--memory-budget {as_flag(point['memory_budget'])}"
        for point in _own_curve(report)[-1:]
        if point["memory_budget"] > allowed
        and point["predicted_tokens_per_second"] > (1 + _WORTH_NAMING) * report["predicted_tokens_per_second"]
    ]
    if part == "recomputation" and (more := report["with_more_host_memory"]):
        flags.append(_host_flag(more))
    return f"{' or '.join(flags)} would cut it" if flags else None


def _longer_row(report: Report) -> str | None:
    if not (row := report["with_longer_row"]):
        return None
    effect = "hide it" if row["waiting_share"] < HIDDEN_SHARE else f"cut it to {row['waiting_share']:.0%}"
    return f"--seq-len {row['seq_len']} would {effect}"


def _streaming(report: Report) -> str:
    """How much of the frozen weights is streamed, and what that leaves the step waiting."""
    seconds = sum(it["seconds"] for it in report["step_parts"] if it["part"] == "waiting for host transfers")
    share = seconds / report["predicted_step_seconds"]
    text = f"Each pass streams {size(report['host_frozen_bytes'])} of frozen weights from it"
    if share < HIDDEN_SHARE:
        return f"{text}, behind the GPU's work."
    return f"{text}. The wait is {share:.0%} of the step; {_longer_row(report) or 'no longer row fits'}."


def _own_curve(report: Report) -> list[Row]:
    return [point for curve in report["budget_curves"][:1] for point in curve["points"]]


def _host_flag(advice: Row) -> str:
    return f"--host-memory {as_flag(rounded_up(advice['host_memory'], 3))}"


def budget(report: Report) -> str:
    job = report["job"]
    text, whole, reserve = (
        f"a budget of {size(job['memory_budget'])}",
        job["card_bytes"],
        job["reserve_bytes"],
    )
    if job["architecture"] == "cpu":
        return text
    if job["memory_budget"] == whole - reserve:
        return f"{text} (the GPU less a reserve of {size(reserve)})"
    return f"{text} (of {size(whole)}; {size(reserve)} is usually reserved)"


def like_for_like(report: Report) -> float | None:
    """The predicted tokens/s within the published result's memory, if this build has more than that."""
    peak, points = report["published"]["peak_bytes"], _own_curve(report)
    budgets = [point["memory_budget"] for point in points]
    if not (budgets and budgets[0] <= peak < report["peak_bytes"]):
        return None
    return round(np.interp(peak, budgets, [point["predicted_tokens_per_second"] for point in points]), -2)


def published(report: Report) -> list[str]:
    """The result, and the prediction that compares with it."""
    result = report["published"]
    peak = size(result["peak_bytes"])
    lines = [f"{result['tokens_per_second']:,} tokens/s in {peak}, measured with {result['source']}."]
    if speed := like_for_like(report):
        lines.append(f"Within that memory, the prediction here is about {speed:,.0f}.")
    return lines


def host_memory(report: Report) -> str:
    """What is pinned, and what more would buy."""
    more, allowed = report["with_more_host_memory"], report["job"]["host_memory"]
    use = f"{size(report['host_bytes'])} of {size(allowed)}." if allowed else "None is used."
    if state := report["host_state_bytes"]:
        use += f" Of that, {size(state)} is optimizer state, which each update brings to the GPU and back."
    if report["host_frozen_bytes"]:
        use += f" {_streaming(report)}"
    if allowed >= report["job"]["usual_host_memory"]:
        return f"{use} A usual node has no more for each GPU."
    if not report["has_tradeoffs"]:
        return f"{use} `trainer-compiler build` says what more would gain."
    if not more:
        return f"{use} {'More' if allowed else 'It'} would gain little or nothing."
    step = report["predicted_step_seconds"]
    saved = step - more["predicted_step_seconds"]
    return f"{use} {_host_flag(more)} would save about {duration(saved, 2)} a step ({saved / step:.1%})."


def tiling(report: Report) -> str:
    job = report["job"]
    rank_len = job["seq_len"] // job["context_parallel"]
    head, mlp = (
        f"tiles of {job[key]:,} tokens" if job[key] < rank_len else "one piece"
        for key in ("head_tile", "mlp_tile")
    )
    return f"Head in {head}, MLP in {mlp}, prefetch depth {job['prefetch_depth']}."


def title(work: Row) -> str:
    """Names a row of the timeline by its label, with a transfer's verb in place of its pass."""
    leaving = "write back" if work["label"].startswith("update") else "offload"
    verb = {"to_host": leaving, "to_device": "fetch"}.get(work["stream"])
    return f"{verb} {work['label'].partition(' ')[2]}" if verb else str(work["label"])


def totals_by_value(rows: Iterable[Row], choice: str) -> Counter[str]:
    """The bytes of each value that went one way, over all layers."""
    totals: Counter[str] = Counter()
    for row in rows:
        if row["choice"] == choice:
            totals[row["value"]] += row["bytes"]
    return totals


def measured_line(report: Report) -> str:
    measured = report["measured"]
    error = report["predicted_step_seconds"] / measured["step_seconds"] - 1
    return (
        f"{duration(measured['step_seconds'])} a step, {measured['tokens_per_second_per_gpu']:,.0f} tokens/s "
        f"a rank and {size(measured['peak_bytes'])} on {measured['card']}; "
        f"the prediction is {abs(error):.1%} too {'long' if error > 0 else 'short'}"
    )


def rehearsal_caveat(report: Report) -> str:
    if report["job"]["ranks"] == 1:
        return "A rehearsal, with random weights and one document a row."
    return "A rehearsal of one rank: it leaves out waits on the links, and ranks sharing the host's memory."
