"""LoRA on one GPU: our trainer beside Unsloth's fastest setting, as a table and then one line of JSON.

Each makes whole updates of one document of random tokens, with random weights, one after another on the same
GPU. Where Unsloth is not installed, only ours are timed.

\b
    python -m benchmarks.beside_unsloth
"""

import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import click

from benchmarks.processes import Result, as_flags, print_table, run_for_result, run_python
from benchmarks.random_folder import write_model
from trainer_compiler.spec import load_model
from trainer_runtime.system.commands import run_command
from trainer_runtime.system.terminal_text import format_size
from trainer_runtime.weights.byte_tokenizer import byte_tokenizer_files

BASELINE = "Unsloth, bf16"
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


def write_unsloth_folder(model: str, folder: Path) -> None:
    """Writes random weights, and the tokenizer without which Unsloth loads no model."""
    write_model(load_model(model), folder)
    files = byte_tokenizer_files()
    settings = json.loads(files["tokenizer_config.json"]) | SPECIAL_TOKENS
    for name, contents in (files | {"tokenizer_config.json": json.dumps(settings).encode()}).items():
        (folder / name).write_bytes(contents)


@click.command(help=__doc__)
@click.option("--model", default="llama-3.1-8b", show_default=True)
@click.option("--gpu", default="H100", show_default=True)
@click.option("--lora-r", type=click.IntRange(min=1), default=16, show_default=True)
@click.option("--seq-len", default=4096, show_default=True)
@click.option("--steps", type=click.IntRange(min=1), default=9, show_default=True, help="Of each trainer.")
def beside_unsloth(model: str, gpu: str, lora_r: int, seq_len: int, steps: int) -> None:
    has_unsloth, results = bool(find_spec("unsloth")), dict[str, Result]()
    with tempfile.TemporaryDirectory() as scratch:

        def build(precision: str) -> Path:
            flags = as_flags(gpus=f"1x{gpu}", seq_len=seq_len, lora_r=lora_r, precision=precision)
            run_python("-m", "trainer_compiler", "build", model, *flags, "-o", Path(scratch, precision))
            return Path(scratch, precision)

        with ThreadPoolExecutor() as pool:
            packages = pool.map(build, ("bf16", "fp8"))
            if has_unsloth:
                write_unsloth_folder(model, Path(scratch, "model"))
        for package in packages:
            result = results[f"Ours, {package.name}"] = run_for_result(
                package, "rehearse", f"--steps={steps}"
            )
            click.echo(f"{result['tokens_per_second_per_gpu']:,.0f} tokens/s in {package.name}", err=True)
        if has_unsloth:
            os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
            arguments = Path(scratch, "model"), seq_len, lora_r, steps
            results[BASELINE] = run_for_result("-m", "benchmarks.pytorch.unsloth_updates", *arguments)

    def cells(name: str, result: Result) -> list[str]:
        seconds = result["step_seconds"]
        ratio = f"{results[BASELINE]['step_seconds'] / seconds:.3f}x" if has_unsloth else ""
        return [
            name,
            f"{seconds:.4f} s",
            f"{seq_len / seconds:,.0f}",
            format_size(result["peak_bytes"]),
            ratio,
        ]

    header = [f"{model}, rank {lora_r}, {seq_len:,} tokens", "Step", "Tokens/s", "Peak memory", "Ratio"]
    print_table(header, (cells(*it) for it in results.items()))
    click.echo(json.dumps(results))


if __name__ == "__main__":
    run_command(beside_unsloth, "python -m benchmarks.beside_unsloth")
