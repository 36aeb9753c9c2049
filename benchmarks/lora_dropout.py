"""What --lora-dropout adds to a step in each precision, as a table and then one line of JSON.

Each build rehearses with random weights and tokens, one after another on the same GPU.

\b
    python -m benchmarks.lora_dropout
"""

import json

import click

from benchmarks import processes
from benchmarks.processes import as_flags
from trainer_runtime.system.commands import run_command


@click.command(help=__doc__)
@click.option("--model", default="qwen3.8-27b", show_default=True)
@click.option("--gpu", default="H200", show_default=True)
@click.option("--seq-len", type=int, default=8192, show_default=True)
@click.option("--layers", type=int, metavar="N", help="The first N layers only.")
@click.option("--precision", "precisions", multiple=True, default=("bf16", "fp8"), show_default=True)
@click.option("--steps", type=click.IntRange(min=1), default=3, show_default=True, help="Of each rehearsal.")
def lora_dropout(
    model: str, gpu: str, seq_len: int, layers: int | None, precisions: tuple[str, ...], steps: int
) -> None:
    header = ["Precision", "No dropout", "Dropout of 0.05", "Ratio"]
    widths, results = list(map(len, header)), {}
    processes.print_header(header, widths)
    for precision in precisions:
        flags = as_flags(gpus=f"1x{gpu}", seq_len=seq_len, layers=layers, lora_r=32, precision=precision)
        without, dropped = (
            processes.rehearse_ours(model, [*flags, f"--lora-dropout={rate}"], steps)["step_seconds"]
            for rate in (0, 0.05)
        )
        results[precision] = {"step_seconds": without, "with_dropout": dropped, "ratio": dropped / without}
        cells = [precision, f"{without:.3f} s", f"{dropped:.3f} s", f"{dropped / without:.3f}"]
        processes.print_row(cells, widths)
    click.echo(json.dumps(results))


if __name__ == "__main__":
    run_command(lora_dropout, "python -m benchmarks.lora_dropout")
