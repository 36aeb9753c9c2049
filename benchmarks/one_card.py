"""LoRA within a small GPU's memory, beside the same GPU's whole memory, as a table and a line of JSON.

Each is a rehearsal with random weights and tokens. The first uses no host memory, and the second streams the
frozen weights that do not fit. Further flags go to both builds.

\b
    python -m benchmarks.one_card
    python -m benchmarks.one_card --precision fp8 --base-precision fp8
"""

import json

import click

from benchmarks import processes
from benchmarks.processes import as_flags
from trainer_runtime.system.commands import run_command
from trainer_runtime.system.terminal_text import format_size

WHOLE = "Whole GPU"


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--model", default="qwen3.8-27b", show_default=True)
@click.option("--gpus", default="1xH100", show_default=True)
@click.option("--lora-r", type=click.IntRange(min=1), default=32, show_default=True)
@click.option("--seq-len", default=8192, show_default=True)
@click.option("--memory-budget", default="22.5GB", show_default=True, help="Of the second plan.")
@click.option("--host-memory", default="64GB", show_default=True, help="Of the second plan.")
@click.option("--steps", type=click.IntRange(min=1), default=3, show_default=True, help="Of each rehearsal.")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def one_card(
    model: str, memory_budget: str, host_memory: str, steps: int, flags: tuple[str, ...], **sizes: object
) -> None:
    limits = {
        WHOLE: [],
        f"In {memory_budget}": as_flags(memory_budget=memory_budget, host_memory=host_memory),
    }
    results = {
        name: processes.rehearse_ours(model, [*as_flags(**sizes), *flags, *own], steps)
        for name, own in limits.items()
    }
    processes.add_ratios(results, WHOLE, "step_seconds")
    processes.print_table(
        [results[WHOLE]["card"], "Step", "Predicted", "Ratio", "On the host", "Loss", "Gradient norm"],
        (
            [
                name,
                f"{it['step_seconds']:.3f} s",
                f"{it['predicted_step_seconds']:.3f} s",
                f"{it['ratio']:.3f}x",
                format_size(it["host_bytes"]),
                repr(it["loss"]),
                repr(it["grad_norm"]),
            ]
            for name, it in results.items()
        ),
    )
    click.echo(json.dumps(results))


if __name__ == "__main__":
    run_command(one_card, "python -m benchmarks.one_card")
