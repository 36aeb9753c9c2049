"""A gate whose result goes to an fp8 matmul, and which finds that result's scales as it writes it.

That is attention's output gate, or a SwiGLU that neither a matmul nor ops/fp8/swiglu.py takes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trainer_compiler.ir import Node
from trainer_compiler.ops.fp8.scales import FindsScales, ScalesKernel
from trainer_compiler.ops.launch.implementation import Call, Kernel, Tensors, implements
from trainer_compiler.ops.pointwise import Pointwise


@dataclass(frozen=True)
class GateWithScales(FindsScales, Pointwise, name="gate_with_scales"):
    """A pointwise chain with one result, whose scales it finds too."""

    def narrowed(self, node: Node, unread: Collection[int]) -> Node:
        """Leaves out unread scales, but never the result, which the kernel always writes."""
        return super().narrowed(node, [index for index in unread if index])


@implements(GateWithScales)
class _PortableGateWithScales(ScalesKernel[GateWithScales]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        kernel = Kernel(
            "portable/fp8_gate.cuh",
            "gate_with_scales",
            {"inputs": len(inputs), "outputs": 1},
            self.threads,
            min_blocks=6,
            template="pointwise.cu.j2",
            context={"steps": self.operator.steps, "results": self.operator.results},
        )
        found = {along: scales for (_, along), scales in self.operator.found(outputs).items()}
        return self.scan(kernel, found, out=outputs[0], **{f"in{i}": x for i, x in enumerate(inputs)})
