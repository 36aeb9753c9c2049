"""Brings stored reports and profiles up to the keys that are written today."""

from __future__ import annotations

from typing import Any

from trainer_compiler.report import Report, Row
from trainer_compiler.spec.hardware import USUAL_HOST_BYTES


def upgrade(report: Report) -> Report:
    """Gives each key that the report lacks the value that its absence meant."""
    job = {"expanded_len": report["job"]["seq_len"], "context_parallel": 1, "lora_r": None}
    job |= {"shards_frozen": False, "usual_host_memory": USUAL_HOST_BYTES}
    added = {"trained_parameters": report["parameters"], "host_state_bytes": 0, "weights": [], "fp8": []}
    added |= {"with_longer_row": None, "host_frozen_bytes": 0, "has_tradeoffs": True, "tower_passes": []}
    (memory_rate,) = (row["value"] for row in report["rates"] if row["name"] == "memory")
    kept = {key: value for key, value in report.items() if key != "cut_short"}  # nothing reads it
    return _with_defaults(kept, added) | {
        "job": _with_defaults(report["job"], job),
        "saved_values": [_with_defaults(row, {"made_with": []}) for row in report["saved_values"]],
        "timeline": [row if "fp8" in row else _upgrade_work(row, memory_rate) for row in report["timeline"]],
    }


def upgrade_profile(profile: Row) -> Row:
    """Gives a profile that lacks `planned_step_seconds` its own prediction, by which it names its build."""
    return {"planned_step_seconds": dict(profile).get("predicted_step_seconds")} | profile


def _upgrade_work(row: Row, memory_rate: float) -> Row:
    """Upgrades a row that names fp8 by its operator, and counts whole operands where a part is touched."""
    most = row["bytes"] if row["flops"] else round(row["seconds"] * memory_rate)
    return row | {"fp8": "scaled_" in row["operator"], "bytes": min(row["bytes"], most)}


def _with_defaults(row: Row, defaults: dict[str, Any]) -> Row:
    return row | {key: value for key, value in defaults.items() if key not in row}
