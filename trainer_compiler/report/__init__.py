"""What a build decided and predicts, as text, JSON and HTML."""

import json
from collections.abc import Sequence
from typing import Any

from trainer_compiler.plan.planner import Plan
from trainer_compiler.report.figures import figures
from trainer_runtime.program import Program


def report_files(plan: Plan, program: Program, cubins: Sequence[Any]) -> dict[str, bytes]:
    report = figures(plan)
    text = "".join(f"{key}: {f'{value:,}' if isinstance(value, int) else value}\n" for key, value in report.items())
    return {"report.json": json.dumps(report, indent=1).encode(), "report.txt": text.encode()}
