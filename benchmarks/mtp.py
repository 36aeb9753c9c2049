"""What --train-mtp adds to a step, as a table and then one line of JSON.

It rehearses one rank of the job with random weights and tokens, without the flag and then with it.

\b
    python -m benchmarks.mtp
"""

import json

import click

from benchmarks import processes
from trainer_runtime.system.commands import run_command
from trainer_runtime.system.terminal_text import format_size

BASELINE = "Without the head"


@click.command(help=__doc__)
@click.option("--model", default="qwen3.8-27b", show_default=True)
@click.option("--gpus", default="8xH200", show_default=True)
@click.option("--seq-len", type=int, metavar="N", help="[default: the model's]")
@click.option("--steps", type=click.IntRange(min=1), default=2, show_default=True, help="Of each rehearsal.")
def mtp(model: str, gpus: str, seq_len: int | None, steps: int) -> None:
    flags = processes.as_flags(gpus=gpus, seq_len=seq_len)
    plans = {BASELINE: flags, "--train-mtp": [*flags, "--train-mtp"]}
    results = {name: processes.rehearse_ours(model, plan, steps) for name, plan in plans.items()}
    processes.add_ratios(results, BASELINE, "step_seconds")
    rows = (
        [name, f"{it['step_seconds']:.2f} s", format_size(it["peak_bytes"] or 0), f"{it['ratio']:.3f}x"]
        for name, it in results.items()
    )
    processes.print_table([f"{model} on {gpus}", "Step", "Peak memory", "Time"], rows)
    click.echo(json.dumps(results))


if __name__ == "__main__":
    run_command(mtp, "python -m benchmarks.mtp")
