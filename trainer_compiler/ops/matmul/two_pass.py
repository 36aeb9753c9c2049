"""What the tiers share that multiply only one pair of factors at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trainer_compiler.ops.launch.implementation import Call, Implementation, Tensors
from trainer_compiler.ops.matmul.layout import Layout
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_runtime.tensor import Tensor


class TwoPassMatmul(Implementation[Matmul]):
    """Writes a low-rank term first. The large matmul adds it, which hides the reading behind arithmetic."""

    def multiply(
        self, layout: Layout, operands: Mapping[str, Tensor], out: Tensor, workspace: Tensors
    ) -> Sequence[Call]:
        """The calls for `out = op(a) @ op(b) + addend`."""
        raise NotImplementedError

    def extra_traffic(self) -> int:
        return 2 * self.operator.infer(self.inputs)[0].nbytes if self.operator.low_rank else 0

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        operands, (out,), calls = self.operator.named(inputs), outputs, list[Call]()
        if low_rank := self.operator.low_rank:
            thin = operands | {"a": operands["thin_a"], "b": operands["thin_b"]}
            thin.pop("sources", None)  # thin_a has the groups' own rows
            calls += self.multiply(low_rank.layout, thin, out, workspace)
            operands["addend"] = out
        return [*calls, *self.multiply(self.operator.layout, operands, out, workspace)]
