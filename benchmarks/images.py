"""What images add to a step, for one rank on one GPU: a table, and then one line of JSON.

Half of each row's tokens are photographs, which are decoded from JPEG files as in a run. The same chats with
text in their place, and with the same targets, go through a build without --images.
Flags after `--` go to both builds.

\b
    python -m benchmarks.images
    python -m benchmarks.images --model qwen3.5-4b --gpus 1xH100 --seq-len 8192 -- --lora-r 32
"""

import json
import string
import tempfile
from pathlib import Path

import click
import numpy as np

from benchmarks import processes
from benchmarks.photographs import write_photographs, write_side_files
from benchmarks.processes import as_flags
from trainer_compiler.spec import load_model
from trainer_compiler.spec.tower import read_tower
from trainer_runtime.data import DataOptions, load_corpus
from trainer_runtime.system.commands import run_command

_TEMPLATE, _TEMPLATE_TOKENS = "chatml", 23  # of a question with an image, and its answer


@click.command(help=__doc__)
@click.argument("build_flags", nargs=-1)
@click.option("--model", default="qwen3.8-27b", show_default=True)
@click.option("--gpus", default="8xH200", show_default=True, metavar="NxGPU")
@click.option("--seq-len", type=click.IntRange(min=2), metavar="N", help="[default: the model's]")
@click.option("--side", type=click.IntRange(min=1), default=1024, show_default=True, help="Of a photograph.")
@click.option("--steps", type=click.IntRange(min=1), default=2, show_default=True, help="Updates timed.")
def images(
    build_flags: tuple[str, ...], model: str, gpus: str, seq_len: int | None, side: int, steps: int
) -> None:
    spec = load_model(model)
    seq_len, tower = seq_len or spec.seq_len, read_tower(spec)
    tokens = (side // (tower.patch_size * tower.spatial_merge_size)) ** 2
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_side_files(Path(scratch), tower.patch_size, tower.spatial_merge_size)
        chats = _write_chats(folder, 3 * (seq_len // (2 * tokens)), side, tokens - _TEMPLATE_TOKENS)
        text = _write_as_text(chats, seq_len, spec.vocab_size)
        results = {}
        for name, data, own_flags in ("text", text, []), ("photographs", chats, ["--images"]):
            flags = [*as_flags(gpus=gpus, seq_len=seq_len), *own_flags, *build_flags]
            with processes.built(model, flags) as package:
                reading = as_flags(data=data, model=folder, chat_template=_TEMPLATE, steps=steps)
                results[name] = processes.run_for_result(package, "rehearse", *reading)

    processes.add_ratios(results, "text", "step_seconds")
    processes.print_table(
        ["Rows", "Step", "Of the host", "Memory", "Ratio"],
        (
            [
                name,
                f"{run['step_seconds']:.3f} s",
                f"{run['host_seconds_per_step']:.3f} s",
                f"{run['peak_bytes'] / 1e9:.1f} GB",
                f"{run['ratio']:.3f}x",
            ]
            for name, run in results.items()
        ),
    )
    click.echo(json.dumps(results))


def _write_chats(folder: Path, count: int, side: int, answer_length: int) -> Path:
    rng, records = np.random.default_rng(0), []
    for path in write_photographs(folder, count, (side, side)):
        answer = "".join(rng.choice([*string.ascii_letters], answer_length))
        messages = [{"role": "user", "content": "<image>"}, {"role": "assistant", "content": answer}]
        records.append({"messages": messages, "images": [path.name]})
    return _write_records(folder / "photographs.jsonl", records)


def _write_as_text(chats: Path, seq_len: int, vocab_size: int) -> Path:
    options, rng = DataOptions(chat_template=_TEMPLATE), np.random.default_rng(1)
    corpus = load_corpus([chats], chats.parent, seq_len=seq_len, vocab_size=vocab_size, options=options)
    records = []
    for ids, labels in map(corpus.entry.read, corpus.index):
        letters = rng.integers(ord("a"), ord("z"), len(ids))
        records.append({"input_ids": np.where(ids < 0, letters, ids).tolist(), "labels": labels.tolist()})
    return _write_records(chats.with_name("text.jsonl"), records)


def _write_records(path: Path, records: list[dict[str, object]]) -> Path:
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


if __name__ == "__main__":
    run_command(images, "python -m benchmarks.images")
