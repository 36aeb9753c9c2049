"""Our own matrix product for any card and any sizes, so that a trainer can do without a math library."""

from __future__ import annotations

from collections.abc import Sequence

from trainer_compiler.ops.launch.column_groups import VECTOR_BYTES
from trainer_compiler.ops.launch.implementation import (
    Call,
    Implementation,
    Kernel,
    Tensors,
    ceil_div,
    implements,
)
from trainer_compiler.ops.matmul.operators import Matmul

# As in portable/matmul.cuh.
PATCH, THREADS, SHARED_BYTES = 128, 128, 96 << 10


@implements(Matmul)
class PortableMatmul(Implementation[Matmul]):
    tier = "portable"

    def obstacle(self) -> str | None:
        if self.inputs[0].dtype != "bf16":
            return "multiplies only bf16"
        if self.target.shared_bytes < SHARED_BYTES:
            return f"needs {SHARED_BYTES} bytes of shared memory"
        return None

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (a, b, *addend), (out,) = inputs, outputs
        rows, columns, depth = self.operator.sizes(self.inputs)
        distances = [n for t in (*inputs, out) for n in (t.offset, t.pitch_bytes, t.row_bytes)]
        config = {
            "transpose_a": self.operator.transpose_a,
            "transpose_b": self.operator.transpose_b,
            "add": bool(addend),
            "aligned": all(n % VECTOR_BYTES == 0 for n in distances),
        }
        kernel = Kernel("portable/matmul.cuh", "matmul", config, THREADS, SHARED_BYTES, min_blocks=2)
        matrices = {"a": a, "b": b, "addend": addend[0] if addend else out, "out": out}
        patches = ceil_div(rows, PATCH) * ceil_div(columns, PATCH)
        return [kernel.launch(patches, **matrices, rows=rows, columns=columns, depth=depth)]
