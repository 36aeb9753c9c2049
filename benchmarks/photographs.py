"""Speed and peak memory of checking and decoding photographs, with no GPU.

\b
    python -m benchmarks.photographs 64 1024 [--size 4032 3024] [--max-pixels N]

The numbers are counts of JPEG files, each in a record of its own, which are read as Qwen3.8 reads them. Each
measurement is a process of its own, first with an empty cache and then with the cache that it left.
"""

import io
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np
import PIL.Image
from tokenizers import Tokenizer

from trainer_runtime.data import DataOptions, load_corpus
from trainer_runtime.system.cache import CACHE_VARIABLE
from trainer_runtime.system.commands import run_command
from trainer_runtime.weights.byte_tokenizer import byte_tokenizer_files

SEQ_LEN = 16 * (1024 + 3)  # sixteen records with an image of a megapixel
_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}


def write_side_files(folder: Path, patch_size: int = 16, merge_size: int = 2) -> Path:
    """Writes an image processor, and a tokenizer of bytes, with which a chat's length is easy to choose."""
    tokenizer = Tokenizer.from_buffer(byte_tokenizer_files()["tokenizer.json"])
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", *_VISION_TOKENS.values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"patch_size": patch_size, "merge_size": merge_size}
    ids = {name: tokenizer.token_to_id(token) for name, token in _VISION_TOKENS.items()}
    settings = {
        "tokenizer_config.json": {"eos_token": "<|im_end|>"},
        "config.json": ids | {"vision_config": sizes},
        "preprocessor_config.json": sizes | {"size": {"shortest_edge": 1, "longest_edge": 2**24}},
    }
    for name, values in settings.items():
        (folder / name).write_text(json.dumps(values))
    return folder


def write_photographs(folder: Path, count: int, size: tuple[int, int]) -> list[Path]:
    """Writes distinct JPEG files of smooth shapes and grain, which take about as many bytes as a camera's."""
    rng, (width, height), file = np.random.default_rng(0), size, io.BytesIO()
    shapes = PIL.Image.fromarray(rng.integers(0, 256, (height // 16 + 1, width // 16 + 1, 3), np.uint8))
    grainy = np.asarray(shapes.resize(size)) + rng.integers(-6, 7, (height, width, 3), np.int16)
    PIL.Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for path in paths:
        path.write_bytes(file.getvalue() + path.name.encode())
    return paths


def measure(folder: Path, max_pixels: int | None) -> dict[str, float]:
    options, start = DataOptions(max_pixels=max_pixels), time.process_time()
    corpus = load_corpus(
        [folder / "chats.jsonl"], folder, seq_len=SEQ_LEN, vocab_size=2**31 - 1, options=options
    )
    figures = {"load_cpu_seconds": round(time.process_time() - start, 2)}
    epoch, started = corpus.pack(shuffle=False).epoch(), (time.perf_counter(), time.process_time())
    for position in range(rows := min(len(epoch), 4)):
        for image in epoch.row(position).images:
            image.pixels()
    return figures | {
        "row_ms": round((time.perf_counter() - started[0]) / rows * 1e3),
        "row_cpu_ms": round((time.process_time() - started[1]) / rows * 1e3),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6,
    }


@click.command(help=__doc__)
@click.argument("counts", type=click.IntRange(1), nargs=-1, required=True)
@click.option("--size", type=(int, int), default=(1024, 1024), help="The width and the height.")
@click.option("--max-pixels", type=click.IntRange(1))
def main(counts: tuple[int, ...], size: tuple[int, int], max_pixels: int | None) -> None:
    for count in counts:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ[CACHE_VARIABLE], folder = scratch, Path(scratch)
            config = json.loads((write_side_files(folder) / "config.json").read_text())
            ids = [*(config[name] for name in _VISION_TOKENS), 0]
            chats = (
                {"input_ids": ids, "images": [path.name]} for path in write_photographs(folder, count, size)
            )
            (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
            for cache in ("cold", "warm"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    figures = pool.submit(measure, folder, max_pixels).result()
                click.echo(json.dumps({"images": count, "cache": cache, **figures}))


if __name__ == "__main__":
    run_command(main, "python -m benchmarks.photographs")
