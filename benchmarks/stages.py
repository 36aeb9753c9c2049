"""Runs a command under stage_sampler/, which notes what it is doing, and sums those notes up."""

import os
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

POLL_SECONDS = 0.02
SAMPLER = Path(__file__).with_name("stage_sampler")


@contextmanager
def sampled(command: Sequence[str], log: Path, **variables: str) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a Python command that writes its stages to `log`, and kills it if it is running at the end."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SAMPLER), os.environ.get("PYTHONPATH")])),
        "PYTHONDONTWRITEBYTECODE": "",  # or every start would compile its modules again
        "STAGE_SAMPLER_PARENT": str(os.getpid()),
        "STAGE_SAMPLER_LOG": str(log),
    }
    log.unlink(missing_ok=True)
    with subprocess.Popen(
        command, stdout=sys.stderr, env=environment | variables, start_new_session=True
    ) as run:
        try:
            yield run
        finally:
            if run.poll() is None:
                os.killpg(run.pid, signal.SIGKILL)


def seconds_by_stage(log: Path, started: float, ended: float, last: str | None = None) -> dict[str, float]:
    """Sums the time up to `ended`, or only until the stage `last` is over."""
    seconds: dict[str, float] = defaultdict(float)
    for moment, _, stage in (line.partition(" ") for line in log.read_text().splitlines()):
        if float(moment) > ended or (last in seconds and stage != last):
            break
        seconds[stage], started = seconds[stage] + float(moment) - started, float(moment)
    return dict(seconds)
