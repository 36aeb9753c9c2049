"""What a run says on stderr: a live line on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

# The weight of the newest update in the pace that gives the time left.
_SMOOTHING = 0.1
# The figures that only some runs have.
_OPTIONAL = {
    "rewards/margins": "margin {:.4f}",
    "rewards/accuracies": "accuracy {:.0%}",
    "mtp_loss": "mtp loss {:.4f}",
    "aux_loss": "aux loss {:.4f}",
    "peak_load": "peak load {:.2f}x",
}


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min"


class Console:
    """Prints for a run, on the one rank that `speaks`. A terminal or pipe that has gone is no error."""

    def __init__(self, speaks: bool, logging_steps: int = 1) -> None:
        self._speaks, self._logging_steps = speaks, logging_steps
        self._bar: tqdm | None = None
        self._pace: float | None = None

    @property
    def _live(self) -> bool:
        return self._speaks and sys.stderr.isatty()  # a terminal that has hung up is one no longer

    def say(self, text: str) -> None:
        with suppress(OSError):
            if self._live:
                tqdm.write(text, sys.stderr)
            elif self._speaks:
                print(text, file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}")

    def say_kept(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self.say(f"Files that this trainer cannot show to be its own were kept, as {path}")

    def show_update(self, record: dict[str, Any], total: int, seconds: float) -> None:
        step, loss = record["step"], record["loss"]
        self._pace = seconds if self._pace is None else self._pace + _SMOOTHING * (seconds - self._pace)
        parts = [
            f"step {step:>{len(str(total))}}/{total}",
            "skipped" if loss is None else f"loss {loss:.4f}",
            *(form.format(record[key]) for key, form in _OPTIONAL.items() if record.get(key) is not None),
            f"{record['tokens_per_second']:,.0f} tokens/s",
            f"MFU {record['mfu']:.1%}",
            f"{duration(self._pace * (total - step))} left",
        ]
        if self._live:
            if self._bar is None:
                self._bar = tqdm(total=total, bar_format="{desc} |{bar}|", dynamic_ncols=True, miniters=1)
            self._bar.set_description_str("  ".join(parts), refresh=False)
            self._bar.update(step - self._bar.n)
        elif step % self._logging_steps == 0 or step == total:
            self.say("  ".join(parts))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
