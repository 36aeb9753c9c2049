"""Mixtures of experts beside tuned PyTorch: a table, and then one line of JSON.

Name the PARTS to measure, or none for all but sonic-moe. Those from pytorch-block to portable time the routed
experts of one layer, forward and backward. The others rehearse one rank's whole step. Each row has its speed
as a ratio to an earlier row's, if that was measured.

\b
    python -m benchmarks.experts
    python -m benchmarks.experts block even skewed
    python -m benchmarks.experts --packages DIR --build-only    # needs no GPU
"""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import click

from benchmarks import processes
from benchmarks.processes import Result, as_flags
from trainer_compiler.spec import parse_gpus
from trainer_runtime.system.commands import run_command

EVEN, SKEWED = 0.1, 0.5  # the share of the tokens that a tenth of the experts get
HEADER = ("Part", "Time", "Predicted", "Speed", "Against")


@dataclass(frozen=True)
class Part:
    title: str
    against: str | None = None
    build: str | None = None  # which of the packages it rehearses
    flags: list[str] = field(default_factory=list)  # of that rehearsal


PARTS = {
    "pytorch-block": Part("One block, PyTorch's grouped matmul"),
    "sonic-moe": Part("One block, SonicMoE", "pytorch-block"),
    "block": Part("One block, ours", "pytorch-block"),
    "portable": Part("One block, our portable kernels", "pytorch-block"),
    "pytorch": Part("Step, PyTorch FSDP2, tuned"),
    "bf16": Part("Step, bf16", "pytorch", "bf16"),
    "fp8": Part("Step, fp8", "pytorch", "fp8"),
    "even": Part("Step, even routing", "pytorch", "bf16", as_flags(busy_share=EVEN)),
    "skewed": Part("Step, skewed routing", "even", "bf16", as_flags(busy_share=SKEWED)),
    "short": Part("Step, a quarter of the tokens", None, "short", as_flags(busy_share=EVEN)),
    "other": Part("Step, the other model", None, "other", as_flags(busy_share=EVEN)),
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice([*PARTS]), metavar="[PARTS]...")
@click.option("--model", default="qwen3.6-35b-a3b", show_default=True)
@click.option("--other-model", default="qwen3-30b-a3b", show_default=True)
@click.option("--gpus", default="8xH200", show_default=True, metavar="NxGPU")
@click.option("--seq-len", type=click.IntRange(min=8), default=32768, show_default=True)
@click.option("--keep-layers", default=14, show_default=True, help="That PyTorch does not recompute.")
@click.option("--steps", type=click.IntRange(min=1), default=3, show_default=True, help="Of each rehearsal.")
@click.option(
    "--packages", type=click.Path(path_type=Path), help="Keep the builds here, and use those in it."
)
@click.option("--build-only", is_flag=True, help="Stop after the builds.")
def experts(
    parts: tuple[str, ...],
    model: str,
    other_model: str,
    gpus: str,
    seq_len: int,
    keep_layers: int,
    steps: int,
    packages: Path | None,
    build_only: bool,
) -> None:
    names = [name for name in PARTS if name in parts or (not parts and name != "sonic-moe")]
    (ranks, hardware), length, machine = parse_gpus(gpus), f"--seq-len={seq_len}", f"--gpus={gpus}"
    builds = {
        "bf16": [model, length],
        "fp8": [model, length, "--precision=fp8"],
        "short": [model, f"--seq-len={seq_len // 4}"],
        "other": [other_model, length],
    }
    block = ["-m", "benchmarks.expert_block", model, length, machine]
    blocks = {"block": block, "portable": [*block, "--kernels=portable"]}
    baseline, device = ["-m", "benchmarks.pytorch"], "cpu" if hardware.is_cpu else "cuda"
    step = as_flags(ranks=ranks, keep_layers=keep_layers, steps=steps, device=device)
    theirs = {
        "pytorch-block": [*baseline, "block", model, length],
        "sonic-moe": [*baseline, "block", model, length, "--sonic-moe"],
        "pytorch": [*baseline, "rehearse", model, length, *step],
    }
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        folder, needed = packages or Path(scratch), {PARTS[name].build for name in names}
        preparations = [[*blocks[name], "--compile-only"] for name in names if name in blocks] + [
            ["-m", "trainer_compiler", "build", *flags, machine, "-o", folder / build]
            for build, flags in builds.items()
            if build in needed and not (folder / build).exists()
        ]
        list(pool.map(lambda words: processes.run_python(*words), preparations))
        if build_only:
            return
        results: dict[str, Result] = {}
        for name in names:
            part = PARTS[name]
            rehearsal = [folder / str(part.build), "rehearse", f"--steps={steps}", *part.flags]
            results[name] = processes.run_for_result(*(blocks | theirs).get(name, rehearsal))
            click.echo(f"{name}: {json.dumps(results[name])}", err=True)
    processes.print_table(HEADER, [row_of(name, results) for name in results])
    click.echo(json.dumps(results))


def row_of(name: str, results: dict[str, Result]) -> list[str]:
    part, seconds = PARTS[name], results[name]["step_seconds"]
    predicted, other = results[name].get("predicted_step_seconds"), results.get(part.against or "")
    return [
        part.title,
        f"{1e3 * seconds:,.2f} ms",
        f"{predicted / seconds - 1:+.1%}" if predicted else "",
        f"{other['step_seconds'] / seconds:.3f}x" if other else "",
        part.against if other else "",
    ]


if __name__ == "__main__":
    run_command(experts, "python -m benchmarks.experts")
