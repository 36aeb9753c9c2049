"""A run's curves, as one page that needs no script and no network."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer_runtime.data.corpus import Corpus
from trainer_runtime.system import durable_files
from trainer_runtime.system.terminal_text import listed
from trainer_runtime.training.logs.history import History, Series
from trainer_runtime.training.logs.metrics import read_records
from trainer_runtime.training.output_folder import OutputFolder
from trainer_runtime.training.run import Run

if TYPE_CHECKING:
    from jinja2 import Template

_TEMPLATE = Path(__file__).with_name("curves.html.j2")
REFRESH_SECONDS = 15
_SMALL_CHARTS = (
    ("Token accuracy", "mean_token_accuracy", "{:.0%}"),
    ("Gradient norm, before clipping", "grad_norm", "{:.4g}"),
    ("Learning rate", "learning_rate", "{:.3g}"),
    ("Tokens per second", "tokens_per_second", "{:,.0f}"),
    ("Model FLOPs utilisation", "mfu", "{:.1%}"),
)
# Where the first is set, the second has no effect.
_OVERRIDES = {"max_steps": "num_train_epochs", "warmup_steps": "warmup_ratio"}
_MOST_FILES = 10
_TICKS = 5


@dataclass(frozen=True)
class Axis:
    """Round ticks that cover some values, and the pixels between which they are drawn."""

    ticks: list[float]
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class Chart:
    title: str
    width: int
    height: int
    x: Axis
    y: Axis
    label: Callable[[float], str]
    line: list[tuple[float, float]]  # (step, value)
    band: list[tuple[float, float]]
    held_out: list[tuple[float, float]]
    skipped: list[int]


def describe_data(run: Run) -> dict[str, str]:
    """The page's lines about the data. The run's description keeps them, since its recipe has only a hash."""
    lines = {}
    for title, data in (("data", run.data), ("held-out data", run.eval_data)):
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
    loss = _chart("Loss", (960, 320), steps, series["loss"], "{:.4g}".format, series["eval_loss"])
    charts = [loss and replace(loss, skipped=history.skipped_steps)]
    charts += [
        _chart(title, (470, 220), steps, series[key], form.format) for title, key, form in _SMALL_CHARTS
    ]
    speeds = [speed.mean for speed in series["tokens_per_second"].bins]
    figures = {
        "updates": f"{steps:,}",
        "tokens": f"{history.tokens:,}",
        "last loss": _last(series["loss"]),
        "last held-out loss": _last(series["eval_loss"]),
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
        charts=[chart for chart in charts if chart],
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


def _last(series: Series) -> str | None:
    if series.last is None:
        return None
    step, value = series.last
    return f"not finite at step {step:,}" if value is None else f"{value:.4f}"


def _settings_in_use(output: OutputFolder) -> dict[str, Any]:
    recipe = output.read_description().get("recipe", {})
    given = {name: value for name, value in recipe.items() if value not in (None, -1)}
    overridden = {loser for winner, loser in _OVERRIDES.items() if winner in given}
    return {name: value for name, value in given.items() if name not in overridden}


def _chart(
    title: str,
    pixels: tuple[int, int],
    steps: int,
    series: Series,
    label: Callable[[float], str],
    held_out: Series | None = None,
) -> Chart | None:
    """Only the chart with `held_out` losses has an axis that need not start at zero."""
    bins, evaluations = series.bins, held_out.bins if held_out else []
    if not bins and not evaluations:
        return None
    width, height = pixels
    least = min(each.least for each in bins + evaluations) if held_out else 0
    x = Axis(_round_ticks(0, max(steps, 1), least_gap=1), 64, width - 24)
    y = Axis(_round_ticks(least, max(each.most for each in bins + evaluations)), height - 28, 10)
    # A long run is drawn as means of neighbouring updates, within a band from their least to their greatest.
    band = [(each.step, each.most) for each in bins] + [(each.step, each.least) for each in reversed(bins)]
    line, dots = ([(each.step, each.mean) for each in some] for some in (bins, evaluations))
    return Chart(title, width, height, x, y, label, line, band if series.width > 1 else [], dots, [])


def _round_ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    rough = max((high - low) / _TICKS, least_gap) or abs(high) / _TICKS or 1
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
    first = math.floor(low / gap)
    return [gap * number for number in range(first, max(math.ceil(high / gap - 1e-9), first + 1) + 1)]
