"""Times the starts and resumes of a real run on a full-size folder of random weights, beside dd.

MODEL gives only the sizes. Its weights and some data are written into --folder while the trainer is built.
The run is killed twice and resumed to its end, and each start is timed up to the end of its first update,
with a warm page cache and with a cold one. FLAGS go to `trainer-compiler train`. Prints where the time went,
and then one line of JSON.

\b
    python -m benchmarks.whole_job qwen3.8-27b --folder job --lora-r 32 --seq-len 8192 --memory-budget 22.5GB
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks.disk import BLOCK_BYTES, evict, files_in, timed
from benchmarks.processes import as_flags, print_table
from benchmarks.random_folder import write_config, write_documents, write_weights
from benchmarks.stages import POLL_SECONDS, sampled, seconds_by_stage
from trainer_compiler.spec import load_model
from trainer_runtime.errors import UserError
from trainer_runtime.system.commands import run_command
from trainer_runtime.training.logs.metrics import read_records
from trainer_runtime.training.output_folder import OutputFolder
from trainer_runtime.weights.layout import INDEX_FILE

DOCUMENTS_IN_A_ROW = 4
ALLOWED_FACTOR, ALLOWED_SECONDS = 1.3, 10  # of dd's time, and beyond it
TOTAL, DD, ALLOWED = "To the end of the first update", "dd on the same files", "1.3 x dd + 10 s"


@dataclass
class Job:
    folder: Path
    flags: Sequence[str]

    def command(self, output: str, *flags: str) -> list[str]:
        places = as_flags(data=self.folder / "data.jsonl", output_dir=self.folder / output)
        train = sys.executable, "-m", "trainer_compiler", "train", str(self.folder / "model")
        return [*train, *places, "--save-total-limit=1", *self.flags, *flags]

    def build(self, *flags: str) -> None:
        """Fills the caches. The run builds, reads its data, and then stops for want of the weights."""
        said = subprocess.run(self.command("unused", *flags), capture_output=True, text=True).stderr
        if INDEX_FILE not in said:
            raise UserError(f"`train` failed:\n{said}")

    def start(self, output: str, *flags: str, until: str | None = None) -> dict[str, float]:
        """Gives the seconds of each stage up to the first new update.

        The run is killed then, or once its output folder holds `until`. With "final" it ends by itself.
        """
        folder, log = OutputFolder(self.folder / output), self.folder / "stages.log"
        saved, updated = max(folder.checkpoint_steps(), default=0), None
        earlier = [it for it in read_records(folder.metrics) if it["step"] == saved + 1]
        started = time.time()
        with sampled(self.command(output, *flags), log) as run:
            while not updated or until == "final" or not (folder.path / (until or "")).exists():
                time.sleep(POLL_SECONDS)
                ended, records = run.poll() is not None, read_records(folder.metrics)
                if not updated and any(it["step"] == saved + 1 and it not in earlier for it in records):
                    updated = time.time()
                if ended:
                    break
        if not updated or run.returncode not in (0, -signal.SIGKILL):
            raise UserError(f"`train` ended with status {run.returncode}, or made no update; see above.")
        return seconds_by_stage(log, started, updated) | {TOTAL: updated - started}


def dd_rate(paths: Sequence[Path]) -> float:
    """The bytes a second at which dd reads these files, one after another."""
    commands = [["dd", f"if={path}", "of=/dev/null", f"bs={BLOCK_BYTES}", "status=none"] for path in paths]
    return size_of(paths) / timed(lambda: [subprocess.run(command, check=True) for command in commands])


def size_of(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("model")
@click.option("--folder", type=click.Path(path_type=Path), required=True, help="New, on the disk to time.")
@click.option("--seq-len", type=int, required=True)
@click.option("--max-steps", type=click.IntRange(min=4), default=6, show_default=True)
@click.option("--fp8-checkpoint", is_flag=True, help="Write the weights as Qwen's FP8 releases are.")
@click.option("--also", multiple=True, metavar="FLAGS", help="Time a warm start with these further flags.")
@click.option("--cold/--no-cold", default=True, help="Whether to time a cold cache too.")
@click.option("--dd-every", default=1, show_default=True, help="Take dd's rate on every Nth file.")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def whole_job(
    model: str,
    folder: Path,
    seq_len: int,
    max_steps: int,
    fp8_checkpoint: bool,
    also: tuple[str, ...],
    cold: bool,
    dd_every: int,
    flags: tuple[str, ...],
) -> None:
    if folder.exists():
        raise UserError(f"{folder} exists, and the run must start afresh. Name another --folder.")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start would compile its modules again
    began, spec, halfway = time.time(), load_model(model), max_steps // 2
    job = Job(folder, [*as_flags(seq_len=seq_len, max_steps=max_steps, save_steps=halfway), *flags])
    write_config(spec, folder / "model", fp8_checkpoint)
    documents = max_steps * DOCUMENTS_IN_A_ROW, seq_len // DOCUMENTS_IN_A_ROW
    write_documents(folder / "data.jsonl", spec.vocab_size, *documents)
    with ThreadPoolExecutor() as pool:
        builds = [pool.submit(job.build, *shlex.split(further)) for further in ("", *also)]
        index = write_weights(folder / "model")
        click.echo(f"Wrote the weights in {time.time() - began:.1f} s.", err=True)
        for build in builds:
            build.result()
    (folder / "model" / INDEX_FILE).write_bytes(index)
    weights, output = sorted((folder / "model").glob("*.safetensors")), OutputFolder(folder / "run")
    rates, columns = {"warm": dd_rate(weights[::dd_every])}, {}

    def measure(name: str, cache: str, run: str, *flags: str, until: str | None = None) -> None:
        files = weights + (files_in(output.checkpoint(halfway)) if "--resume" in flags else [])
        if cache == "cold":
            evict(files)
        dd, stages = size_of(files) / rates[cache], job.start(run, *flags, until=until)
        columns[name] = stages | {DD: dd, ALLOWED: ALLOWED_FACTOR * dd + ALLOWED_SECONDS}
        click.echo(
            f"{name}: {json.dumps({key: round(it, 1) for key, it in columns[name].items()})}", err=True
        )
        if run != output.path.name:
            shutil.rmtree(folder / run)

    measure("Warm start", "warm", "run", until=output.checkpoint(halfway).name)
    if output.checkpoint_steps() != [halfway]:
        raise UserError("The run was over before it could be killed halfway. Raise --max-steps.")
    measure("Warm resume", "warm", "run", "--resume", until=None if cold else "final")
    for further in also:
        measure(further, "warm", "other", *shlex.split(further))
    if cold:
        evict(weights)
        rates["cold"] = dd_rate(weights[::dd_every])
        measure("Cold resume", "cold", "run", "--resume", until="final")
        measure("Cold start", "cold", "other")

    stages = sorted(
        {stage: None for it in columns.values() for stage in it}, key=[TOTAL, DD, ALLOWED].__contains__
    )
    print_table(
        ["Seconds", *columns], ([it, *(f"{c.get(it, 0):.1f}" for c in columns.values())] for it in stages)
    )
    records = [record for record in read_records(output.metrics) if "loss" in record]
    result = {
        "model_bytes": size_of(weights),
        "seconds": columns,
        "losses": [record["loss"] for record in records],
        "update_seconds": [record["num_tokens"] / record["tokens_per_second"] for record in records],
        "final": sorted(path.name for path in output.final.iterdir()),
        "benchmark_seconds": time.time() - began,
    }
    click.echo(json.dumps(result))


if __name__ == "__main__":
    run_command(whole_job, "python -m benchmarks.whole_job")
