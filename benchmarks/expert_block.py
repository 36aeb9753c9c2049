"""The routed experts of one layer, forward and backward, as the compiler's passes leave them."""

from __future__ import annotations

import json
from dataclasses import dataclass

import click

from benchmarks.bench import Bench
from benchmarks.cases import Random
from harness.lowering import BUFFER_ALIGNMENT, Lowered, compile_for, load_kernels
from trainer_compiler.emit.sources import Sources
from trainer_compiler.ir import Builder, Graph, Type
from trainer_compiler.models.feed_forward import routed_experts
from trainer_compiler.objectives import Loss
from trainer_compiler.ops.launch.implementation import KernelCall, round_up
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.passes.autodiff import differentiate
from trainer_compiler.passes.fusion import AFTER_AUTODIFF, fuse
from trainer_compiler.plan.cost import TIERS, CostModel
from trainer_compiler.spec import JobSpec, load_model, make_job
from trainer_runtime.devices.cuda.driver import in_sequence
from trainer_runtime.errors import UserError
from trainer_runtime.program import Call
from trainer_runtime.system.commands import run_command
from trainer_runtime.tensor import Tensor


@dataclass(frozen=True)
class Step:
    label: str
    calls: list[Call]
    predicted_seconds: float


class ExpertBlock:
    """From the router's matmul to the gradients of its input and of all three weights."""

    def __init__(self, job: JobSpec) -> None:
        spec, self._cost, self._end, self._sources = job.model, CostModel(job), 0, Sources()
        count, width, hidden = spec.experts.num_experts, spec.experts.moe_intermediate_size, spec.hidden_size
        self._inputs = {
            "x": Random((job.seq_len, hidden)),
            "router": Random((count, hidden), scale=spec.initializer_range),
            "gate_up": Random((count * 2 * width, hidden), scale=spec.initializer_range),
            "down": Random((count * hidden, width), scale=spec.initializer_range),
            "dy": Random((job.seq_len, hidden)),
        }
        graph = self._graph(job)
        tensors = {value: self._place(value.type) for value in graph.inputs.values()}
        self._input_tensors = {name: tensors[value] for name, value in graph.inputs.items()}
        self.steps = []
        for node in graph.nodes:
            tensors |= {value: self._place(value.type) for value in node.outputs}
            chosen = self._cost.select(node)
            ends = ([tensors[value] for value in values] for values in (node.inputs, node.outputs))
            calls = chosen.implementation.calls(*ends, [*map(self._place, chosen.workspace)])
            lowered = [self._sources.launch(it) if isinstance(it, KernelCall) else it for it in calls]
            self.steps.append(
                Step(f"{node.operator.variant} -> {node.outputs[0].type}", lowered, chosen.seconds)
            )

    def compile(self) -> None:
        compile_for(self._kernels, self._cost.target)

    def time(self, bench: Bench) -> tuple[float, list[float]]:
        """The block's seconds, and then each step's, from a second run."""
        with bench.arena(self._end) as binder:
            for seed, (name, tensor) in enumerate(self._input_tensors.items()):
                bench.fill(binder.address(tensor), tensor, self._inputs[name], seed)
            load_kernels(binder, self._kernels, self._cost.target)
            bound = [in_sequence([binder.bind(call) for call in step.calls]) for step in self.steps]
            return float(bench.time([in_sequence(bound)])[0]), bench.time(bound).tolist()

    @property
    def _kernels(self) -> Lowered:
        return Lowered((), (), (), (), self._sources, 0)

    def _graph(self, job: JobSpec) -> Graph:
        builder = Builder()
        x, router, *stacks, _ = (
            builder.input(name, Type("bf16", it.shape)) for name, it in self._inputs.items()
        )
        y = routed_experts(builder, job.model.experts, x, builder(Matmul(), x, router), *stacks)
        graph = differentiate(builder.finish({"y": y}), [Loss("y", "dy")], [x, router, *stacks])
        return fuse(graph, AFTER_AUTODIFF, self._cost.seconds)[0]

    def _place(self, type: Type) -> Tensor:
        tensor = Tensor("device", self._end, type.dtype, type.shape, type.shape[-1])
        self._end = round_up(tensor.end, BUFFER_ALIGNMENT)
        return tensor


@click.command(help=__doc__)
@click.argument("model")
@click.option("--gpus", default="H200", show_default=True)
@click.option("--seq-len", type=click.IntRange(min=1), default=32768, show_default=True)
@click.option("--kernels", type=click.Choice([*TIERS]), default="auto", show_default=True)
@click.option("--compile-only", is_flag=True, help="Cache the CUBINs; needs no GPU.")
def main(model: str, gpus: str, seq_len: int, kernels: str, compile_only: bool) -> None:
    spec = load_model(model)
    if not spec.experts:
        raise UserError(f"{model} has no experts. Name a mixture.")
    block = ExpertBlock(make_job(spec, gpus, seq_len=seq_len, kernels=kernels))
    if compile_only:
        block.compile()
        return
    seconds, each = block.time(Bench(seconds=1.2))
    for step, own in zip(block.steps, each, strict=True):
        click.echo(
            f"{1e3 * own:7.3f} ms, predicted {1e3 * step.predicted_seconds:6.3f}: {step.label}", err=True
        )
    predicted = sum(step.predicted_seconds for step in block.steps)
    click.echo(json.dumps({"step_seconds": seconds, "predicted_step_seconds": predicted}))


if __name__ == "__main__":
    run_command(main, "python -m benchmarks.expert_block")
