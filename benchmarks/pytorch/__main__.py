"""The PyTorch FSDP2 baseline. Each command ends with one line of JSON.

\b
    python -m benchmarks.pytorch rehearse qwen3.8-27b
    python -m benchmarks.pytorch rehearse qwen3.8-27b --precision fp8
    python -m benchmarks.pytorch rehearse qwen3.6-35b-a3b --keep-layers 14
    torchrun --nproc-per-node 8 -m benchmarks.pytorch train CHECKPOINT --data FILE --eval-fraction 0.05
"""

import json
import os
from collections.abc import Callable
from typing import Any

import click
import torch
import torch.distributed as dist

from benchmarks.processes import load_hybrid, summarise
from benchmarks.pytorch import experts, fp8, lora, rehearsal
from benchmarks.pytorch.kernels import name_kernels, open_device
from benchmarks.pytorch.model import load_checkpoint, sharded_network
from benchmarks.pytorch.updates import Trainer
from trainer_compiler.spec import load_model
from trainer_runtime.data import DataOptions, Packing, load_corpus, with_data_options
from trainer_runtime.errors import UserError
from trainer_runtime.system.commands import run_command
from trainer_runtime.training.options import TrainingOptions, with_training_options
from trainer_runtime.weights.hub import model_folder

# The baseline saves nothing, reports to nobody, and evaluates once, at the end.
UNSUPPORTED = {
    "adapter",
    "eval_on_start",
    "eval_steps",
    "logging_steps",
    "lora_alpha",
    "max_skipped_updates",
    "overwrite_output_dir",
    "report_to",
    "resume",
    "save_minutes",
    "save_steps",
    "save_total_limit",
}


def model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", show_default=True),
        click.option("--layers", type=int, metavar="N", help="The first N layers only."),
        click.option("--precision", type=click.Choice(["bf16", "fp8"]), default="bf16", show_default=True),
        click.option("--seq-len", type=click.IntRange(min=2), metavar="N", help="[default: the model's]"),
        click.option("--variant", type=click.Choice(["tuned", "eager"]), default="tuned", show_default=True),
        click.argument("model"),
    ):
        command = option(command)
    return command


def device_for(kind: str, variant: str) -> torch.device:
    device = open_device(kind)
    if variant == "tuned":
        name_kernels(device)  # refuses a GPU that lacks them
    return device


def check_precision(precision: str, variant: str, seq_len: int, lora_r: int | None = None) -> None:
    if precision != "fp8":
        return
    if variant != "tuned" or lora_r:
        raise UserError("Only the tuned variant's full fine-tune has fp8. Leave out --precision.")
    if seq_len % fp8.TOKEN_MULTIPLE:
        raise UserError(f"fp8 matmuls need a --seq-len that is a multiple of {fp8.TOKEN_MULTIPLE}.")


@click.group(help=__doc__)
def baseline() -> None:
    pass


@baseline.command()
@model_options
@click.option("--ranks", type=click.IntRange(min=1), default=8, show_default=True)
@click.option("--steps", type=click.IntRange(min=1), default=3, show_default=True, help="After a warm-up.")
@click.option("--lora-r", type=click.IntRange(min=1), help="A whole one-GPU job with adapters of this rank.")
@click.option("--keep-layers", type=click.IntRange(min=0), default=0, help="The last N are not recomputed.")
def rehearse(
    model: str,
    variant: str,
    seq_len: int | None,
    precision: str,
    layers: int | None,
    device: str,
    ranks: int,
    steps: int,
    lora_r: int | None,
    keep_layers: int,
) -> None:
    """Time one rank on one device, with random weights and tokens."""
    if lora_r and variant != "tuned":
        raise UserError("Only the tuned variant has LoRA. Leave out --variant.")
    if keep_layers and (lora_r or variant != "tuned"):
        raise UserError("Only the tuned variant's full fine-tune has --keep-layers. Leave it out.")
    spec = load_hybrid(model, layers, or_mixture=(variant, precision, lora_r) == ("tuned", "bf16", None))
    check_precision(precision, variant, seq_len or spec.seq_len, lora_r)
    opened = device_for(device, variant)
    sizes = {"seq_len": seq_len or spec.seq_len, "steps": steps}
    if lora_r:
        result = lora.rehearse(spec, lora_r, opened, **sizes)
    else:
        choices = {"ranks": ranks, "precision": precision, "keep_layers": keep_layers}
        result = rehearsal.rehearse(spec, variant, opened, **choices, **sizes)
    click.echo(json.dumps(result))


@baseline.command()
@click.argument("model")
@click.option("--seq-len", type=click.IntRange(min=1), default=32768, show_default=True)
@click.option("--sonic-moe", is_flag=True, help="Use its kernels, which tune themselves for minutes.")
def block(model: str, seq_len: int, sonic_moe: bool) -> None:
    """Time the routed experts of one layer on a GPU, forward and backward."""
    spec = load_model(model)
    if not spec.experts:
        raise UserError(f"{model} has no experts. Name a mixture.")
    open_device("cuda")
    routed = experts.with_sonic_moe if sonic_moe else experts.with_grouped_matmuls
    click.echo(json.dumps({"step_seconds": experts.time_block(spec, routed, seq_len)}))


@baseline.command()
@model_options
@click.option("--data", multiple=True, required=True, metavar="FILE", help="May be repeated.")
@with_training_options
@with_data_options
def train(
    model: str,
    variant: str,
    seq_len: int | None,
    precision: str,
    layers: int | None,
    device: str,
    data: tuple[str, ...],
    options: TrainingOptions,
    data_options: DataOptions,
) -> None:
    """Fine-tune the checkpoint MODEL under torchrun, on the rows that our trainer would take."""
    if "RANK" not in os.environ:
        raise UserError("Start this with `torchrun --nproc-per-node N -m benchmarks.pytorch train ...`.")
    for name in sorted(UNSUPPORTED):
        if getattr(options, name) != getattr(TrainingOptions(), name):
            raise UserError(f"The baseline has no --{name.replace('_', '-')}. Leave it out.")
    if options.eval_data and options.eval_fraction:
        raise UserError("--eval-data and --eval-fraction each choose the held-out data. Pass only one.")
    spec, folder = load_hybrid(model, layers), model_folder(model)
    check_precision(precision, variant, seq_len or spec.seq_len)
    reading = {"seq_len": seq_len or spec.seq_len, "vocab_size": spec.vocab_size, "options": data_options}
    corpus = load_corpus(data, folder, **reading)
    held_out = load_corpus(options.eval_data, folder, **reading) if options.eval_data else None
    if options.eval_fraction:
        corpus, held_out = corpus.split(options.eval_fraction)

    opened = device_for(device, variant)
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        network = sharded_network(spec, variant, opened, precision)
        load_checkpoint(network, folder)
        trainer = Trainer(network, options, opened)
        records = list(trainer.train(Packing(corpus, not options.no_shuffle, even_ends=True)))
        if held_out:
            records.append({"eval_loss": trainer.evaluate(held_out.pack(shuffle=False))})
        if dist.get_rank() == 0:
            click.echo(json.dumps(summarise(records)))
    finally:
        dist.destroy_process_group()


def _main() -> None:
    try:
        run_command(baseline, "python -m benchmarks.pytorch")
    except SystemExit as ending:
        if "RANK" in os.environ and not torch.cuda.is_initialized():
            # Gloo's workers outlive a sharded model's group. One that releases its last tensor
            # while Python shuts down aborts the process. The output has been flushed.
            os._exit(int(ending.code or 0))
        raise


if __name__ == "__main__":
    _main()
