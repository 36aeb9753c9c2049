"""Times each stage of a real run on a full-size folder of random weights, through a kill and a resume.

MODEL is a folder with a config.json and a tokenizer. Unless it has weights, they are written there first:
the text model's, or with --tensors the whole published list, which maps each name to its "shape", "dtype"
and "shard". FLAGS go to `trainer-compiler train`, and must include --data. Prints a table, then one line of
JSON.

\b
    python -m benchmarks.whole_job MODEL --output-dir out --data chats.jsonl --lora-r 32 --seq-len 8192
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np

from benchmarks.processes import as_flags, print_table
from trainer_compiler.models import define
from trainer_compiler.spec import load_model
from trainer_runtime.errors import UserError
from trainer_runtime.program import CheckpointTensor, Model
from trainer_runtime.system.commands import run_command
from trainer_runtime.training.logs.metrics import read_records
from trainer_runtime.training.output_folder import OutputFolder
from trainer_runtime.weights.layout import INDEX_FILE
from trainer_runtime.weights.scratch import RandomWeights
from trainer_runtime.weights.tensor_files import FLOAT_DTYPES, TensorHeader, tensor_header, write_tensor_file

DRAWN_ELEMENTS = 1_000_003  # of each tensor, and then repeated. A prime, so that no two rows are alike.
FILES_AT_ONCE = 4
POLL_SECONDS = 0.05
STAGES = (
    "Writing the random weights",
    "Building if need be, reading data, loading, and the first update",
    "The other updates of the first half",
    "Saving a checkpoint while updates go on, and the kill",
    "Resuming, up to the first new update",
    "The other updates of the second half",
    "Saving a checkpoint and final/",
)


def random_weights(folder: Path) -> RandomWeights:
    spec = load_model(str(folder))
    stored = {rows.source: None for it in define(spec, spec.seq_len, "bf16").parameters for rows in it.rows}
    tensors = tuple(CheckpointTensor(it.name, it.shape, "", (), it.initialiser) for it in stored)
    model = Model(
        spec.name, spec.vocab_size, tensors, prefixes={}, ties={}, untrained=(), config={}, must_match={}
    )
    return RandomWeights(model, seed=0)


def write_weights(folder: Path, listing: Path | None) -> None:
    weights, files = random_weights(folder), defaultdict[str, list[TensorHeader]](list)
    if listing:
        for name, tensor in json.loads(listing.read_text()).items():
            files[tensor["shard"]].append(tensor_header(name, tensor["dtype"], tuple(tensor["shape"])))
    else:
        for file in weights.layout.files:
            files[file.name] = [tensor_header(tensor.name, "BF16", tensor.shape) for tensor in file.tensors]

    def values(tensor: TensorHeader) -> np.ndarray:
        name, count = tensor.name.replace("language_model.", ""), min(tensor.size, DRAWN_ELEMENTS)
        drawn = weights.read(name, 0, count) if name in weights.layout.trained else np.zeros(count)
        return np.tile(drawn.astype(FLOAT_DTYPES[tensor.dtype]), -(-tensor.size // count))[: tensor.size]

    def write(name: str) -> None:
        write_tensor_file(folder / name, [(it, values(it)) for it in files[name]], {"format": "pt"})

    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        list(pool.map(write, files))
    places = {tensor.name: name for name, tensors in files.items() for tensor in tensors}
    (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def watch(command: list[str], output: OutputFolder, kill_at: int | None = None) -> list[float]:
    """The seconds up to its first new update, from there to its last, and from there to its end.

    With `kill_at`, the last update is that one, and the run is killed once its checkpoint is whole.
    """

    def latest_update() -> int:
        updates = (record["step"] for record in read_records(output.metrics))
        return min(max(updates, default=0), kill_at or sys.maxsize)

    marks, latest = [time.perf_counter()], latest_update()
    with subprocess.Popen(command, stdout=sys.stderr, start_new_session=True) as process:
        try:
            ended = False
            while not ended:
                time.sleep(POLL_SECONDS)
                ended = process.poll() is not None or bool(kill_at and output.checkpoint(kill_at).exists())
                earlier, latest = latest, latest_update()  # it falls when a resume drops what was not saved
                if latest > earlier:
                    marks.append(time.perf_counter())
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode == 0 and (kill_at or len(marks) == 1):
        raise UserError("The run was over before it could be killed halfway. Raise --max-steps.")
    if process.returncode != (-signal.SIGKILL if kill_at else 0):
        raise UserError(f"`train` ended with status {process.returncode}; see above.")
    return [marks[1] - marks[0], marks[-1] - marks[1], time.perf_counter() - marks[-1]]


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("model", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--tensors", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--output-dir", type=click.Path(path_type=Path), required=True)
@click.option(
    "--max-steps", type=click.IntRange(min=4), default=12, show_default=True, help="Killed halfway."
)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def whole_job(
    model: Path, tensors: Path | None, output_dir: Path, max_steps: int, flags: tuple[str, ...]
) -> None:
    if output_dir.exists():
        raise UserError(f"{output_dir} exists, and the run must start afresh. Name another --output-dir.")
    started, output, halfway = time.perf_counter(), OutputFolder(output_dir), max_steps // 2
    if not any(model.glob("*.safetensors")):
        write_weights(model, tensors)
    seconds = [time.perf_counter() - started]
    job = as_flags(output_dir=output_dir, max_steps=max_steps, save_steps=halfway)
    command = [
        sys.executable,
        "-m",
        "trainer_compiler",
        "train",
        str(model),
        *job,
        "--save-total-limit=1",
        *flags,
    ]
    seconds += watch(command, output, halfway) + watch([*command, "--resume"], output)
    stages = dict(zip(STAGES, seconds, strict=True))
    print_table(["Stage", "Time"], ([stage, f"{taken:.1f} s"] for stage, taken in stages.items()))
    records = [record for record in read_records(output.metrics) if "loss" in record]
    result = {
        "model_bytes": sum(path.stat().st_size for path in model.glob("*.safetensors")),
        "seconds": stages,
        "losses": [record["loss"] for record in records],
        "tokens_per_second": [record["tokens_per_second"] for record in records],
        "final": sorted(path.name for path in output.final.iterdir()),
    }
    click.echo(json.dumps(result))


if __name__ == "__main__":
    run_command(whole_job, "python -m benchmarks.whole_job")
