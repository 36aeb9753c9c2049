"""The summary that a build prints."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from trainer_compiler.report import Report, wording
from trainer_compiler.report.wording import duration, size
from trainer_runtime.system.terminal_text import printable

WIDTH, MARGIN = 108, 13
MOST_VALUES, MOST_OPERATORS = 3, 12
SMALL_SHARE = 0.001


def render_text(report: Report) -> str:
    sections = {
        "Predicted": [
            f"{duration(report['predicted_step_seconds'])} a step, "
            f"{report['predicted_tokens_per_second']:,.0f} tokens/s, {report['predicted_mfu']:.1%} MFU"
        ],
        "Images": wording.images(report) if report["tower_passes"] else [],
        "Published": wording.published(report) if report["published"] else [],
        "Measured": _measured(report) if "measured" in report else [],
        "Weights": wording.weights(report) if report["trained_parameters"] != report["parameters"] else [],
        "fp8": wording.fp8(report) if report["fp8"] else [],
        "Step": _step(report),
        "Peak memory": _memory(report),
        "Backward": _saved(report),
        "Host memory": [] if _on_cpu(report) and not report["host_bytes"] else [wording.host_memory(report)],
        "Kernels": _kernels(report),
        "Rates": _rates(report),
    }
    lines = [f"{report['model']} on {report['gpus']}: {wording.job_line(report)}", ""]
    for title, paragraphs in sections.items():
        body = [line for paragraph in paragraphs for line in _wrapped(printable(paragraph))]
        lines += [f"{'' if index else title:<{MARGIN}}{line}" for index, line in enumerate(body)]
    return "".join(printable(line).replace("\n", r"\n") + "\n" for line in lines)


def _step(report: Report) -> Iterator[str]:
    yield from wording.limit(report)
    step = report["predicted_step_seconds"]
    parts = (row for row in report["step_parts"] if row["seconds"] >= SMALL_SHARE * step)
    yield from _aligned(
        [(wording.part_name(r["part"]), duration(r["seconds"]), f"{r['seconds'] / step:.1%}") for r in parts]
    )


def _memory(report: Report) -> Iterator[str]:
    peak = report["peak_bytes"]
    yield f"{size(peak)} a rank, in {wording.budget(report)}"
    yield from _aligned(
        [
            (wording.KIND_MEANINGS.get(kind, kind), size(nbytes), f"{nbytes / peak:.1%}")
            for kind, nbytes in report["memory_at_peak"].items()
            if nbytes >= SMALL_SHARE * peak
        ]
    )


def _saved(report: Report) -> Iterator[str]:
    for choice, outcome in wording.CHOICES.items():
        if totals := wording.totals_by_value(report["saved_values"], choice):
            names = [value for value, _ in totals.most_common(MOST_VALUES)]
            rest = f" and {len(totals) - len(names)} more" if len(totals) > len(names) else ""
            yield f"{outcome:<10} {size(totals.total()):>9}  {', '.join(names)}{rest}"
    yield wording.tiling(report)


def _kernels(report: Report) -> Iterator[str]:
    if _on_cpu(report):
        yield "Each operator runs as its NumPy reference."
        return
    families: dict[str, dict[str, None]] = {}
    passed_over: dict[tuple[str, str], dict[str, None]] = {}
    for row in report["operators"]:
        if row["is_kernel"]:
            families.setdefault(row["tier"], {})[row["family"]] = None
        for tier_and_reason in row["passed_over"].items():
            passed_over.setdefault(tier_and_reason, {})[row["family"]] = None
    for tier, names in families.items():
        yield f"{tier}: {', '.join(names)}"
    for (tier, reason), names in passed_over.items():
        yield f"not {tier} for {', '.join(names)}: {reason}"
    if varying := [row["operator"] for row in report["operators"] if not row["deterministic"]]:
        yield f"not deterministic: {', '.join(varying)}. {wording.NOT_DETERMINISTIC}"
    if spilling := [kernel["name"] for kernel in report["kernels"] if kernel["spill_bytes"]]:
        yield f"spilling registers: {', '.join(spilling)}"


def _rates(report: Report) -> Iterator[str]:
    for source, measured in (("measured", True), ("estimated", False)):
        if rows := [row for row in report["rates"] if row["measured"] == measured]:
            rates = (f"{row['name']} {wording.rate(row['value'], row['unit'])}" for row in rows)
            yield f"{source}: {'; '.join(rates)}"
    yield f"100% MFU: {wording.peak_rate(report)} a GPU"
    if tuned := sum(row["tuned"] for row in report["operators"]):
        kernels = sum(row["is_kernel"] for row in report["operators"])
        yield f"timed by `trainer-compiler tune`: {tuned} of {kernels} operators"


def _measured(report: Report) -> Iterator[str]:
    yield f"{wording.measured_line(report)}."
    yield wording.rehearsal_caveat(report)
    operators = sorted(report["operators"], key=lambda row: -row["measured_seconds"])[:MOST_OPERATORS]
    rows = [
        (
            f"{row['operator']} ({row['tier']})",
            duration(row["seconds"]),
            duration(row["measured_seconds"]),
            f"{row['measured_seconds'] / row['seconds']:.2f}",
        )
        for row in operators
    ]
    yield from _aligned([("operator", "predicted", "measured", "ratio"), *rows])


def _on_cpu(report: Report) -> bool:
    return bool(report["job"]["architecture"] == "cpu")


def _aligned(rows: Sequence[Sequence[str]]) -> Iterable[str]:
    """A name on the left, and figures on the right."""
    for name, *figures in rows:
        yield f"  {name:<30}" + "".join(f" {figure:>10}" for figure in figures)


def _wrapped(paragraph: str) -> list[str]:
    return textwrap.wrap(paragraph, WIDTH - MARGIN, subsequent_indent="  ", break_on_hyphens=False)
