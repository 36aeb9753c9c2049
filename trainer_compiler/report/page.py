"""report.html: tables from a template, and charts that its scripts draw from the embedded figures."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from operator import itemgetter

import jinja2
from markupsafe import Markup, escape

from trainer_compiler.assets import TEMPLATES
from trainer_compiler.report import Report, Row, wording
from trainer_runtime.system.terminal_text import counted, printable

CHARTED = ("predicted_step_seconds", "predicted_tokens_per_second", "peak_bytes", "host_bytes", "job")
CHARTED_TABLES = ("timeline", "buffers")


@dataclass(frozen=True)
class SavedValue:
    """A line of the grid of choices: one value in every block, with None where a block has no such value."""

    name: str
    cells: list[Row | None]
    typical: Row


def render_page(report: Report) -> str:
    charted = {key: report[key] for key in (*CHARTED, "budget_curves", "published")}
    charted |= {key: _columns(report[key]) for key in CHARTED_TABLES} | {"meanings": wording.KIND_MEANINGS}
    charted["timeline"]["label"] = list(map(wording.title, report["timeline"]))
    blocks = list(dict.fromkeys(row["block"] for row in report["saved_values"]))
    charted["blocks"] = blocks
    template = _environment().get_template("page.html.j2")
    return template.render(report=report, charted=charted, blocks=blocks, grid=_grid(report, blocks))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES / "report"),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        # The page may be printed to a terminal, too.
        finalize=lambda value: type(value)(printable(value)) if isinstance(value, str) else value,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals |= {"wording": wording, "counted": counted}
    environment.filters |= {
        "size": wording.size,
        "duration": wording.duration,
        "whole": "{:,.0f}".format,
        "percent": "{:.1%}".format,
        "mark_flags": _mark_flags,
        "tone": lambda name: f"var(--{re.sub('[^a-z0-9]+', '-', name)}, var(--other))",
    }
    return environment


def _mark_flags(sentence: str) -> Markup:
    """Sets each flag, with its amount, as code that no line break divides."""
    return Markup(re.sub(r"--[a-z-]+( [\d.]+[kMG]?B)?", r"<code>\g<0></code>", str(escape(sentence))))


def _columns(rows: list[Row]) -> Row:
    """A table as a list for each column, which takes half the bytes of a list of objects."""
    return {key: [row[key] for row in rows] for key in rows[0]}


def _grid(report: Report, blocks: list[str]) -> list[SavedValue]:
    by_value: dict[str, dict[str, Row]] = {}
    # Where a node's outputs go different ways, the largest has the cell.
    for row in sorted(report["saved_values"], key=lambda row: row["bytes"]):
        by_value.setdefault(row["value"], {})[row["block"]] = row
    lines = []
    for name, rows in by_value.items():
        typical = sorted(rows.values(), key=itemgetter("bytes", "recompute_seconds"))[len(rows) // 2]
        lines.append(SavedValue(name, [rows.get(block) for block in blocks], typical))
    return sorted(lines, key=lambda line: -line.typical["recompute_seconds"] / line.typical["bytes"])
