"""Times a job through each interface that users call, on a full-size folder of random weights."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.jobs.draw import Drawn
from benchmarks.processes import as_flags
from benchmarks.random_folder import write_documents, write_model
from benchmarks.stages import POLL_SECONDS, sampled, seconds_by_stage
from trainer_compiler.spec import load_model
from trainer_runtime.errors import UserError
from trainer_runtime.system.json_files import read_records
from trainer_runtime.training.output_folder import OutputFolder

EVALUATING = "Evaluating"  # as the sampler names the stage
_COMMAND = sys.executable, "-m", "trainer_compiler"


class OutOfTime(Exception):
    """The benchmark's time limit has passed."""


class Timing(NamedTuple):
    stages: dict[str, float]  # from the command to the end of the first update or row
    each: float  # the seconds of a later one


@dataclass
class Trial:
    """A job's files, and a cache that is empty until its first command builds."""

    drawn: Drawn
    folder: Path
    updates: int  # and rows that each GPU evaluates
    deadline: float

    def __post_init__(self) -> None:
        self._model, self._data = self.folder / "model", self.folder / "data.jsonl"
        self._log, self._cache = self.folder / "stages.log", self.folder / "cache"
        spec = load_model(self.drawn.model)
        write_model(spec, self._model)
        write_documents(self._data, spec.vocab_size, self.updates * self.drawn.ranks, self.drawn.seq_len)

    def train(self) -> Timing:
        output = self.folder / "train"
        flags = as_flags(**self.drawn.keywords, data=self._data, output_dir=output)
        return self._training(
            [*_COMMAND, "train", self._model, *flags, "--num-train-epochs=2", "--save-steps=0"], output
        )

    def python(self) -> Timing:
        output, script = self.folder / "python", Path(__file__).with_name("python_api.py")
        arguments = self._model, self._data, output, json.dumps(self.drawn.keywords)
        return self._training([sys.executable, script, *arguments], output)

    def eval(self) -> Timing:
        flags = as_flags(data=self._data, gpus=self.drawn.keywords["gpus"], seq_len=self.drawn.seq_len)
        started = self._run([*_COMMAND, "eval", self._model, *flags])
        stages = seconds_by_stage(self._log, started, time.time(), last=EVALUATING)
        each = stages.pop(EVALUATING, 0.0) / self.updates
        return Timing(stages | {"The first row": each}, each)

    def profile(self) -> list[float]:
        """The seconds of each instruction of an update, in the one package that has been built."""
        (package,), file = self._cache.glob("packages/*/"), self.folder / "profile.json"
        self._run([sys.executable, package, "rehearse", "--steps=1", f"--profile-file={file}"])
        return [it["seconds"] for entry in json.loads(file.read_text())["entries"].values() for it in entry]

    def _training(self, command: Sequence[object], output: Path) -> Timing:
        """Kills the run after its first epoch, since the export is not timed."""
        seen, metrics = list[float](), OutputFolder(output).metrics

        def has_finished() -> bool:
            seen.extend([time.time()] * (len([*read_records(metrics)]) - len(seen)))
            return len(seen) >= self.updates

        started = self._run(command, has_finished)
        records = islice(read_records(metrics), 1, self.updates)
        later = [it["num_tokens"] / it["tokens_per_second"] for it in records]
        return Timing(seconds_by_stage(self._log, started, seen[0]), statistics.median(later))

    def _run(self, command: Sequence[object], has_finished: Callable[[], bool] = lambda: False) -> float:
        """Runs a command until it ends or `has_finished`, and gives the time at which it began."""
        words, started = list(map(str, command)), time.time()
        with sampled(words, self._log, TRAINER_COMPILER_CACHE=str(self._cache)) as run:
            while True:
                status = run.poll()
                if has_finished() or status == 0:
                    return started
                if status:
                    raise UserError(
                        f"`{subprocess.list2cmdline(words)}` ended with status {status}; see above."
                    )
                if time.time() > self.deadline:
                    raise OutOfTime
                time.sleep(POLL_SECONDS)
