"""A run's curves, as one page that needs no script and no network."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer_runtime.data import Corpus, Packing
from trainer_runtime.system import durable_files
from trainer_runtime.system.json_files import read_records
from trainer_runtime.system.terminal_text import listed
from trainer_runtime.training.best import read_best
from trainer_runtime.training.logs.history import History, Series
from trainer_runtime.training.output_folder import OutputFolder

if TYPE_CHECKING:
    from jinja2 import Template

_TEMPLATE = Path(__file__).with_name("curves.html.j2")
REFRESH_SECONDS = 15
# Each chart's title, its metric, and the form of its figures. The held-out metric is drawn beside it.
_CHARTS = (
    ("Token accuracy", "mean_token_accuracy", "{:.1%}"),
    ("Pairs whose chosen answer has the greater reward", "rewards/accuracies", "{:.1%}"),
    ("Turns matched exactly", "exact_match", "{:.1%}"),
    ("The multi-token prediction head's accuracy", "mtp_accuracy", "{:.1%}"),
    ("Auxiliary loss, without its coefficient", "aux_loss", "{:.4g}"),
    ("The busiest expert's load over the mean", "peak_load", "{:.3g}"),
    ("Gradient norm, before clipping", "grad_norm", "{:.4g}"),
    ("Learning rate", "learning_rate", "{:.3g}"),
    ("Tokens per second", "tokens_per_second", "{:,.0f}"),
    ("Model FLOPs utilisation", "mfu", "{:.1%}"),
)
_FILE_LOSS = re.compile(r"eval_(?!mtp_loss$)(.+)_loss", re.DOTALL)
# The parts of a recipe that only tell one run from another.
_FINGERPRINT = re.compile(r".*_fingerprint|model_checksum|best_by|trained|config")
# Where the first is set, the second has no effect.
_OVERRIDES = {"max_steps": "num_train_epochs", "warmup_steps": "warmup_ratio"}
_MOST_FILES = 10
_TICKS = 5
_GOLDEN_ANGLE = 137.5  # hues this far apart stay distinct, however many there are


@dataclass(frozen=True)
class Axis:
    """Round ticks that cover some values. Calling it gives a value's place, in percent of its length."""

    ticks: list[float]
    downwards: bool = False

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(100 * (1 - share if self.downwards else share), 2)


@dataclass(frozen=True)
class Line:
    name: str
    series: Series
    colour: str  # in CSS
    dotted: bool  # each point is marked


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    label: Callable[[float], str]
    lines: list[Line]


def describe_data(trained: Packing, held_out: Packing | None) -> dict[str, str]:
    """The page's lines about the data. The run's description keeps them, since its recipe has only a hash."""
    lines = {}
    for title, data in (("data", trained), ("held-out data", held_out)):
        if data is not None and isinstance(data.corpus, Corpus):
            names = list(dict.fromkeys(str(file.hub_name or file.path) for file in data.corpus.files))
            counts = f"{data.counts.documents:,} documents, {data.counts.tokens:,} tokens"
            lines[title] = f"{listed(names, _MOST_FILES)}: {counts}"
    return lines


def write_curves(output: OutputFolder, model_name: str, finished: bool) -> None:
    """The page of a run that has ended, from its metrics.jsonl."""
    _write(output, model_name, History(read_records(output.metrics)), finished)


def write_live_curves(output: OutputFolder, model_name: str, history: History) -> None:
    """The page of a run that goes on. It reloads itself."""
    _write(output, model_name, history, finished=None)


def _write(output: OutputFolder, model_name: str, history: History, finished: bool | None) -> None:
    series, steps = history.series, history.steps
    best = read_best(output.final_record())
    speeds = [speed.mean for speed in series["tokens_per_second"].bins]
    figures = {
        "updates": f"{steps:,}",
        "tokens": f"{history.tokens:,}",
        "last loss": _last(series["loss"], "{:.4f}"),
        "last held-out loss": _last(series["eval_loss"], "{:.4f}"),
        "held-out token accuracy": _last(series["eval_mean_token_accuracy"], "{:.1%}"),
        "held-out exact match": _last(series["eval_exact_match"], "{:.1%}"),
        "exported: the best": best
        and f"step {best.step:,}, {best._fields[0].removeprefix('eval_')} {best[0]:.4f}",
        "median tokens/s": f"{np.median(speeds):,.0f}" if speeds else None,
        "skipped updates": f"{history.skipped:,}" if history.skipped else None,
    }
    page = _template().render(
        run=output.run_name(),
        model=model_name,
        finished=finished,
        now=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        refresh_seconds=REFRESH_SECONDS,
        figures={name: text for name, text in figures.items() if text},
        charts=_charts(series, steps),
        best_step=best and best.step,
        skipped=history.skipped_steps,
        settings=output.remembered().get("data", {}) | _settings_in_use(output),
    )
    durable_files.replace_file(output.curves, page.encode(errors="replace"))


@cache
def _template() -> Template:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))


def _last(series: Series, form: str) -> str | None:
    if series.last is None:
        return None
    step, value = series.last
    return f"not finite at step {step:,}" if value is None else form.format(value)


def _settings_in_use(output: OutputFolder) -> dict[str, Any]:
    recipe = output.read_description().get("recipe", {})
    shown = {name: value for name, value in recipe.items() if not _FINGERPRINT.fullmatch(name)}
    given = {name: value for name, value in shown.items() if value not in (None, -1, {})}
    overridden = {loser for winner, loser in _OVERRIDES.items() if winner in given}
    return {name: value for name, value in given.items() if name not in overridden}


def _charts(series: Mapping[str, Series], steps: int) -> list[Chart]:
    """A chart for each metric that has values. Only those of losses have axes that need not start at zero."""

    def with_held_out(metric: str) -> list[Line]:
        return [
            Line("training", series[metric], "var(--train)", dotted=False),
            Line("held out", series[f"eval_{metric}"], "var(--held-out)", dotted=True),
        ]

    def chart(title: str, lines: list[Line], form: str, from_zero: bool = True) -> list[Chart]:
        if not (bins := [each for line in lines for each in line.series.bins]):
            return []
        least = 0 if from_zero else min(each.least for each in bins)
        x = Axis(_round_ticks(0, max(steps, 1), least_gap=1))
        y = Axis(_round_ticks(least, max(each.most for each in bins)), downwards=True)
        return [Chart(title, x, y, form.format, [line for line in lines if line.series.bins])]

    files = [
        Line(
            match[1], series[match[0]], f"oklch(var(--lightness) 0.15 {number * _GOLDEN_ANGLE})", dotted=True
        )
        for number, match in enumerate(filter(None, map(_FILE_LOSS.fullmatch, series)))
    ]
    return [
        *chart("Loss", with_held_out("loss"), "{:.4g}", from_zero=False),
        *chart("Loss of each held-out file", files, "{:.4g}", from_zero=False),
        *chart(
            "The multi-token prediction head's loss", with_held_out("mtp_loss"), "{:.4g}", from_zero=False
        ),
        *chart("Reward margin", with_held_out("rewards/margins"), "{:.4g}", from_zero=False),
        *(it for title, metric, form in _CHARTS for it in chart(title, with_held_out(metric), form)),
    ]


def _round_ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    rough = max((high - low) / _TICKS, least_gap) or abs(high) / _TICKS or 1
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
    first = math.floor(low / gap)
    return [gap * number for number in range(first, max(math.ceil(high / gap - 1e-9), first + 1) + 1)]
