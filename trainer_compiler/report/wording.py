"""Figures and sentences as the text and the page both give them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from trainer_compiler.plan.amounts import as_flag, rounded_up
from trainer_compiler.report import Report, Row
from trainer_compiler.spec.job import format_size as size

CHOICES = {"keep": "kept", "recompute": "recomputed", "park": "parked"}
KIND_MEANINGS = {
    "state": "master weights and moments",
    "frozen": "frozen weights",
    "accumulators": "gradient accumulators",
    "weights": "gathered weights",
    "gradients": "gradient shards",
    "saved": "activations kept for backward",
    "transient": "short-lived values",
    "workspace": "kernels' scratch",
    "ports": "tokens, targets and losses",
    "parked": "activations on the host",
    "unused": "gaps left by packing",
}
# What to try when one of these takes a good share of the step, if the report shows that it would work.
REMEDIES = {
    "recomputation": "{flags} would cut it",
    "waiting for collectives": "a longer --seq-len would hide more of it",
    "waiting for host transfers": "{flags} would cut it",
}
NOTABLE_SHARE = 0.05
_WORTH_NAMING = 0.005
NOT_DETERMINISTIC = "cuDNN sums in no fixed order on this card, so runs differ in their last bits."


def duration(seconds: float, digits: int = 4) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    value = float(f"{seconds / scale:.{digits}g}")
    return f"{value:,.{max(0, digits - len(str(int(value))))}f} {unit}"


def rate(value: float, unit: str) -> str:
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6)):
        if value >= scale and unit != "kernels/s":
            return f"{float(f'{value / scale:.4g}'):,g} {prefix}{unit}"
    return f"{value:,.0f} {unit}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def job_line(report: Report) -> str:
    job = report["job"]
    facts = [f"{report['parameters']:,} parameters", f"{job['seq_len']:,} tokens a row", job["precision"]]
    if job.get("expanded_len", 0) > job["seq_len"]:  # older reports lack it
        facts[1] += f" that stand for up to {job['expanded_len']:,} with shared prefixes"
    if (trained := report.get("trained_parameters", report["parameters"])) != report["parameters"]:
        where = f" in adapters of rank {job['lora_r']}" if job["lora_r"] else ""
        facts[0] += f" with {trained:,} trained{where}"
        if job["ranks"] > 1:
            facts.append(f"frozen weights {'sharded' if job['shards_frozen'] else 'whole on each rank'}")
    if job.get("context_parallel", 1) > 1:
        facts.insert(2, f"each row over {job['context_parallel']} ranks")
    if job["layers"] < job["source_layers"]:
        facts.insert(1, f"the first {job['layers']} of {job['source_layers']} layers")
    if job["accumulation_steps"] > 1:
        facts.append(f"{job['accumulation_steps']} micro-steps a step")
    return ", ".join(facts)


def limit(report: Report) -> list[str]:
    """A sentence on the longest part of the step, and one on the longest that a flag could shorten."""
    shares = {row["part"]: row["seconds"] / report["predicted_step_seconds"] for row in report["step_parts"]}
    longest = next(iter(shares))
    advice = []
    for part in [part for part in shares if part in REMEDIES and shares[part] >= NOTABLE_SHARE][:1]:
        remedy = _remedy(report, part)
        advice.append(f"{part.capitalize()} takes {shares[part]:.0%}{f'; {remedy}' if remedy else ''}.")
    return [f"Limited by {longest}, at {shares[longest]:.0%} of the step.", *advice]


def _remedy(report: Report, part: str) -> str | None:
    allowed = report["job"]["memory_budget"]
    if part == "waiting for collectives":
        return REMEDIES[part] if 2 * report["peak_bytes"] <= allowed else None  # a longer row must fit
    flags = [
        f"--memory-budget {as_flag(point['memory_budget'])}"
        for point in _own_curve(report)[-1:]
        if point["memory_budget"] > allowed
        and point["predicted_tokens_per_second"] > (1 + _WORTH_NAMING) * report["predicted_tokens_per_second"]
    ]
    if part == "recomputation" and (more := report["with_more_host_memory"]):
        flags.append(_host_flag(more))
    return REMEDIES[part].format(flags=" or ".join(flags)) if flags else None


def _own_curve(report: Report) -> list[Row]:
    return [point for curve in report["budget_curves"][:1] for point in curve["points"]]


def _host_flag(advice: Row) -> str:
    return f"--host-memory {as_flag(rounded_up(advice['host_memory'], 3))}"


def budget(report: Report) -> str:
    job = report["job"]
    text, card, reserve = f"a budget of {size(job['memory_budget'])}", job["card_bytes"], job["reserve_bytes"]
    if job["architecture"] == "cpu":
        return text
    if job["memory_budget"] == card - reserve:
        return f"{text} (the card less a reserve of {size(reserve)})"
    return f"{text} (of {size(card)}; {size(reserve)} is usually reserved)"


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
    if state := report.get("host_state_bytes"):
        use += f" Of that, {size(state)} is optimizer state, which each update brings to the card and back."
    if allowed >= report["job"].get("usual_host_memory", math.inf):
        return f"{use} A usual node has no more for each GPU."
    if "with_more_host_memory" in report.get("cut_short", ()):
        return f"{use} {'More' if allowed else 'It'} may help; build with a larger --host-memory to see."
    if not more:
        return f"{use} {'More' if allowed else 'It'} would gain little or nothing."
    step = report["predicted_step_seconds"]
    saved = step - more["predicted_step_seconds"]
    return f"{use} {_host_flag(more)} would save about {duration(saved, 2)} a step ({saved / step:.1%})."


def tiling(report: Report) -> str:
    job = report["job"]
    rank_len = job["seq_len"] // job.get("context_parallel", 1)
    head, mlp = (
        f"tiles of {job[key]:,} tokens" if job[key] < rank_len else "one piece"
        for key in ("head_tile", "mlp_tile")
    )
    return f"Head in {head}, MLP in {mlp}, prefetch depth {job['prefetch_depth']}."


def title(work: Row) -> str:
    """A label starts with its pass. For a transfer, what it does says more."""
    leaving = "write back" if work["label"].startswith("update") else "park"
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
