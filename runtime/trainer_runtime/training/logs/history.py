"""A summary of a run's metrics whose size does not grow with the run's length."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from trainer_runtime.training.logs.metrics import MetricsLine

MOST_POINTS = 400


@dataclass
class Bin:
    """Neighbouring values of one metric."""

    count: int
    step_sum: float
    value_sum: float
    least: float
    most: float

    @property
    def step(self) -> float:
        return self.step_sum / self.count

    @property
    def mean(self) -> float:
        return self.value_sum / self.count

    def absorb(self, other: Bin) -> Bin:
        self.count += other.count
        self.step_sum += other.step_sum
        self.value_sum += other.value_sum
        self.least, self.most = min(self.least, other.least), max(self.most, other.most)
        return self


class Series:
    """One metric's values, in bins.

    Each value has a bin to itself at first. Whenever there are too many, neighbours are merged.
    """

    def __init__(self) -> None:
        self.bins: list[Bin] = []
        self.width = 1
        self.last: tuple[int, float | None] | None = None  # the step, and None if the value was not finite

    def add(self, step: int, value: float | None) -> None:
        self.last = step, value
        if value is None:
            return
        new = Bin(1, step, value, value, value)
        if self.bins and self.bins[-1].count < self.width:
            self.bins[-1].absorb(new)
            return
        if len(self.bins) == MOST_POINTS:
            self.bins = [first.absorb(second) for first, second in zip(*[iter(self.bins)] * 2, strict=True)]
            self.width *= 2
        self.bins.append(new)


class History:
    def __init__(self, records: Iterable[MetricsLine]) -> None:
        self.series: dict[str, Series] = defaultdict(Series)
        self.steps = self.tokens = self.skipped = 0
        self.skipped_steps: list[int] = []  # the first so many
        for record in records:
            self.add(record)

    def add(self, record: MetricsLine) -> None:
        step = record["step"]
        self.steps = max(self.steps, step)
        if isinstance(tokens := record.get("num_tokens"), int):
            self.tokens += tokens
        if "skipped" in record:
            self.skipped += 1
            self.skipped_steps += [step] * (self.skipped <= MOST_POINTS)
        if record.get("skipped") == "no targets":
            return  # it has no loss, which is not to say that the run has diverged
        for name, value in record.items():
            if value is None or isinstance(value, int | float):
                self.series[name].add(step, value)
