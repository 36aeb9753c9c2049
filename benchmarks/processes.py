"""Runs our trainer and its peers as processes of their own, so that each has the whole GPU."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from trainer_compiler.spec import ModelSpec, load_model
from trainer_runtime.errors import UserError
from trainer_runtime.training.logs.metrics import read_records
from trainer_runtime.training.output_folder import OutputFolder

Result = dict[str, Any]


def load_hybrid(name: str, layers: int | None, or_mixture: bool = False) -> ModelSpec:
    spec = load_model(name)
    if spec.model_type not in ("qwen3_5", "qwen3_5_moe")[: 1 + or_mixture] or spec.rope_scaling:
        raise UserError(f"The PyTorch baseline cannot run {name}. Name a qwen3_5 model with unscaled RoPE.")
    return spec if layers is None else spec.first_layers(layers)


def as_flags(**values: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]


def run_python(*arguments: object) -> str:
    """Runs Python with these arguments, and returns its stdout. Its stderr is ours."""
    words = [str(argument) for argument in arguments]
    click.echo(f"python {' '.join(words)}", err=True)
    finished = subprocess.run([sys.executable, *words], stdout=subprocess.PIPE, text=True)
    if finished.returncode:
        raise UserError(f"`python {' '.join(words)}` ended with status {finished.returncode}; see above.")
    return finished.stdout


def run_for_result(*arguments: object) -> Result:
    """The last line of JSON. Libraries such as NCCL write to stdout too."""
    return json.loads([line for line in run_python(*arguments).splitlines() if line.startswith("{")][-1])


def rehearse_ours(model: str, build_flags: Sequence[str], steps: int) -> Result:
    with built(model, build_flags) as package:
        return run_for_result(package, "rehearse", f"--steps={steps}")


def train_ours(
    model: str, build_flags: Sequence[str], train_flags: Sequence[str], warm_up: int = 1
) -> Result:
    with built(model, build_flags) as package:
        return train_package(package, train_flags, warm_up)


def train_package(package: Path, train_flags: Sequence[str], warm_up: int) -> Result:
    """Trains a package, and summarises its metrics. The trained model is not kept."""
    with tempfile.TemporaryDirectory() as scratch:
        output = OutputFolder(Path(scratch, "run"))
        run_python(package, "train", *train_flags, "--save-steps=0", f"--output-dir={output.path}")
        return summarise(read_records(output.metrics), warm_up)


def train_in_turns(
    packages: Mapping[str, Path], train_flags: Sequence[str], warm_up: int, turns: int
) -> dict[str, Result]:
    """Trains the packages in turn.

    Each one's speed is the median of its turns. The order reverses every time, as a GPU warms up.
    """
    runs: dict[str, list[Result]] = {name: [] for name in packages}
    for turn in range(turns):
        for name in list(packages)[:: -1 if turn % 2 else 1]:
            runs[name].append(train_package(packages[name], train_flags, warm_up))
    results = {}
    for name, own in runs.items():
        speeds = [run["tokens_per_second"] for run in own]
        results[name] = own[0] | {"tokens_per_second": statistics.median(speeds), "each_turn": speeds}
    return results


@contextmanager
def built(model: str, flags: Sequence[str]) -> Iterator[Path]:
    """A package in a temporary folder."""
    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch, "trainer")
        run_python("-m", "trainer_compiler", "build", *flags, "-o", package, "--", model)
        yield package


def summarise(records: Iterable[Result], warm_up: int = 1) -> Result:
    """Summarises a run's metrics. The median leaves out updates in which PyTorch compiles a new shape."""
    result, speeds = {}, []
    for record in records:
        result |= {key: record[key] for key in ("step", "loss", "eval_loss") if key in record}
        if "tokens_per_second" in record and "skipped" not in record:
            speeds.append(record["tokens_per_second"])
    if len(speeds) <= warm_up:
        raise UserError(f"No update came after the {warm_up} of the warm-up. Pass a larger --max-steps.")
    return result | {"tokens_per_second": statistics.median(speeds[warm_up:])}


def add_ratios(results: dict[str, Result], baseline: str, speed: str) -> None:
    for result in results.values():
        result["ratio"] = result[speed] / results[baseline][speed]


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table as Markdown."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print_header(header, widths)
    for line in lines[1:]:
        print_row(line, widths)


def print_header(cells: Sequence[str], widths: Sequence[int]) -> None:
    print_row(cells, widths)
    print_row(["-" * width for width in widths], widths)


def print_row(cells: Sequence[str], widths: Sequence[int]) -> None:
    click.echo(f"| {' | '.join(map(str.ljust, cells, widths))} |")
