"""How far `--kernels library`, which is a B200's plan, is behind our own kernels on Hopper, attention aside.

It rehearses and profiles one rank of each plan, and prints a table and then one line of JSON.

\b
    python -m benchmarks.library
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks import processes
from trainer_runtime.package import program_file
from trainer_runtime.program import Compute
from trainer_runtime.rehearsal.profile import PROFILE_FILE
from trainer_runtime.system.commands import run_command

_PLANS = "auto", "library"
_ROWS = {"step": "The step", "no_attention": "Without attention", "layers": "Without the head either"}


@click.command(help=__doc__)
@click.option("--model", default="qwen3.8-27b", show_default=True)
@click.option("--gpus", default="8xH200", show_default=True)
@click.option("--layers", type=int, default=8, show_default=True)
@click.option("--seq-len", type=int, metavar="N", help="[default: the model's]")
@click.option("--lora-r", type=int, metavar="N", help="Train an adapter of this rank.")
@click.option("--steps", type=click.IntRange(min=1), default=2, show_default=True, help="Of each rehearsal.")
@click.option("--packages", type=click.Path(path_type=Path), help="Keep the packages here, or reuse them.")
@click.option("--only-build", is_flag=True, help="Stop once --packages has them, which needs no GPU.")
def library(model: str, steps: int, packages: Path | None, only_build: bool, **job: object) -> None:
    with TemporaryDirectory() as scratch:
        folder = packages or Path(scratch)

        def build(kernels: str) -> None:
            flags = processes.as_flags(**job, precision="fp8", kernels=kernels)
            processes.run_python(
                "-m", "trainer_compiler", "build", *flags, "-o", folder / kernels, "--", model
            )

        with ThreadPoolExecutor() as pool:
            list(pool.map(build, [plan for plan in _PLANS if not (folder / plan).exists()]))
        if only_build:
            return
        results = {plan: _seconds(folder / plan, steps) for plan in _PLANS}
    ours, theirs = results.values()
    rows = (
        [name, f"{ours[key]:.4f} s", f"{theirs[key]:.4f} s", f"{theirs[key] / ours[key]:.3f}x"]
        for key, name in _ROWS.items()
    )
    processes.print_table([f"{model} in fp8", *_PLANS, "Ratio"], rows)
    click.echo(json.dumps(results))


def _seconds(package: Path, steps: int) -> processes.Result:
    """The rehearsal's result, with the step's time less what the profile gives attention, and the head."""
    result = processes.run_for_result(package, "rehearse", f"--steps={steps}", "--profile")
    instructions = program_file.load(package).entries["micro_step"]
    attention = head = 0.0
    for span in json.loads((package / PROFILE_FILE).read_text())["entries"]["micro_step"]:
        if isinstance(work := instructions[span["index"]], Compute) and work.stream == "compute":
            attention += span["seconds"] * ("attention" in work.operator)
            head += span["seconds"] * (" head/" in work.label)
    step = result["step_seconds"]
    return result | {"step": step, "no_attention": step - attention, "layers": step - attention - head}


if __name__ == "__main__":
    run_command(library, "python -m benchmarks.library")
