"""The measured time of every instruction of one step, as tables and as a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trainer_runtime.program import Compute, Entry, Gemm, Program, Work
from trainer_runtime.rehearsal.lone_rank import Spans

FORMAT_VERSION = 1
PROFILE_FILE = "profile.json"
LONGEST_GAPS = 5


@dataclass(frozen=True)
class Profile:
    """One micro-step and one update."""

    program: Program
    spans: dict[Entry, Spans]

    @property
    def seconds(self) -> float:
        return sum(max(start + seconds for start, seconds in spans.values()) for spans in self.spans.values())

    @property
    def compute_idle_share(self) -> float:
        """The compute stream's idle share, which the timing events raise by a few microseconds each."""
        return 1 - sum(seconds for work, seconds in self._work() if work.stream == "compute") / self.seconds

    def to_json(self) -> dict[str, Any]:
        entries = {
            entry: [
                {"index": index, "label": self._at(entry, index).label, "start": start, "seconds": seconds}
                for index, (start, seconds) in spans.items()
            ]
            for entry, spans in self.spans.items()
        }
        return {
            "format_version": FORMAT_VERSION,
            "compute_idle_share": self.compute_idle_share,
            "entries": entries,
        }

    def describe(self) -> str:
        idle = f"The compute stream was idle for {self.compute_idle_share:.2%} of {self.seconds:.3f} s."
        return "\n\n".join(filter(None, [self._operators(), self._matmuls(), self._gaps(), idle]))

    def _operators(self) -> str:
        times: dict[tuple[str, str, str], list[float]] = {}
        for work, seconds in self._work():
            name = getattr(work, "operator", None) or getattr(work, "kind", "transfer")
            times.setdefault((work.stream, name, work.label.split()[0]), []).append(seconds)
        order = sorted(times, key=lambda key: (key[0] != "compute", -sum(times[key])))
        total = self.seconds
        rows = [(*key, *_figures(times[key]), f"{sum(times[key]) / total:.1%}") for key in order]
        return _table(("stream", "operator", "phase", "count", "ms", "ms each", "share"), rows, labels=3)

    def _matmuls(self) -> str:
        times: dict[tuple[int, int, int, str], list[float]] = {}
        for work, seconds in self._work():
            if isinstance(work, Compute) and len(work.calls) == 1 and isinstance(gemm := work.calls[0], Gemm):
                directions = "NT"[gemm.transpose_a] + "NT"[gemm.transpose_b]
                form = f"{directions} {gemm.out.dtype}{' + addend' if gemm.addend else ''}"
                rows, columns = gemm.out.shape
                times.setdefault((rows, columns, gemm.a.size // rows, form), []).append(seconds)
        table = [
            (f"{m} x {n} x {k}", form, *_figures(each), f"{2 * m * n * k * len(each) / sum(each) / 1e12:.0f}")
            for (m, n, k, form), each in sorted(times.items(), key=lambda item: -sum(item[1]))
        ]
        return _table(("library matmul", "form", "count", "ms", "ms each", "TFLOP/s"), table, labels=2)

    def _gaps(self) -> str:
        gaps: Counter[str] = Counter()
        for entry, spans in self.spans.items():
            free_at = 0.0
            for index, (start, seconds) in spans.items():
                if (work := self._at(entry, index)).stream == "compute":
                    gaps[work.label] += round((start - free_at) * 1e6)
                    free_at = start + seconds
        rows = [
            (label, f"{microseconds / 1e3:.3f}") for label, microseconds in gaps.most_common(LONGEST_GAPS)
        ]
        return _table(("the compute stream waited longest before", "ms"), rows, labels=1)

    def _work(self) -> Iterator[tuple[Work, float]]:
        for entry, spans in self.spans.items():
            yield from ((self._at(entry, index), seconds) for index, (_, seconds) in spans.items())

    def _at(self, entry: Entry, index: int) -> Work:
        work = self.program.entries[entry][index]
        assert isinstance(work, Work)
        return work


def _figures(times: Sequence[float]) -> tuple[str, str, str]:
    return str(len(times)), f"{sum(times) * 1e3:.2f}", f"{sum(times) / len(times) * 1e3:.3f}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int) -> str:
    """The first `labels` columns are text, and the rest are figures."""
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join((cell.ljust if at < labels else cell.rjust)(widths[at]) for at, cell in enumerate(row))
        for row in (header, *rows)
    )
