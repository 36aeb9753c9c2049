"""Our own matrix product for Hopper. templates/include/sm90/product_loop.cuh describes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trainer_compiler.ir import Type
from trainer_compiler.ops.hopper import TMA_ALIGNMENT, WARPGROUP_SIZE, hopper_obstacle, tile_map
from trainer_compiler.ops.implementation import (
    Call,
    Implementation,
    Kernel,
    Op,
    Tensors,
    ceil_div,
    implements,
)
from trainer_compiler.ops.matmul import Matmul
from trainer_runtime.program import Copy, TensorMap, Zero
from trainer_runtime.tensor import ITEM_BYTES, Tensor

# As in product_loop.cuh.
CLUSTER, BLOCK_ROWS, PATCH, STEP_DEPTH = 2, 128, 256, 64
TRAY_ROWS, TRAY_BYTES = 16, 128
THREADS, SHARED_BYTES = 3 * WARPGROUP_SIZE, 225 << 10
NORMAL, FIRST, LAST = 0x1000000000000000, 0x12F0000000000000, 0x14F0000000000000


def tray_map(matrix: Tensor) -> TensorMap:
    """For an epilogue's reads or writes of `matrix`."""
    return tile_map(matrix, TRAY_ROWS, TRAY_BYTES // ITEM_BYTES[matrix.dtype])


class HopperProduct(Implementation[Op]):
    """What products with any epilogue share. The first two inputs are multiplied."""

    tier = "sm90"
    band = 8
    evict = NORMAL, NORMAL

    def obstacle(self) -> str | None:
        if self.inputs[0].dtype != "bf16":
            return "multiplies only bf16"
        matrices = (*self.inputs, *self.operator.infer(self.inputs))
        if any(matrix.shape[1] * ITEM_BYTES[matrix.dtype] % TMA_ALIGNMENT for matrix in matrices):
            return f"needs rows of whole {TMA_ALIGNMENT} bytes"
        return hopper_obstacle(self.target)

    def workspace(self) -> Sequence[Type]:
        return (Type("i32", (1,)),)

    def product_calls(
        self,
        function: str,
        header: str,
        layout: Matmul,
        config: Mapping[str, bool],
        inputs: Tensors,
        workspace: Tensors,
        epilogue: Mapping[str, TensorMap | int],
    ) -> list[Call]:
        (next_ticket,) = workspace
        rows, columns, depth = layout.sizes(self.inputs)
        down, across = ceil_div(rows, PATCH), ceil_div(columns, PATCH)
        # A block fetches 128 rows of op(a) and 128 columns of op(b) for a step.
        along, crosswise = (BLOCK_ROWS, STEP_DEPTH), (STEP_DEPTH, BLOCK_ROWS)
        config = {"transpose_a": layout.transpose_a, "transpose_b": layout.transpose_b, **config}
        kernel = Kernel(header, f"sm90::{function}", config, THREADS, SHARED_BYTES, cluster=CLUSTER)
        launch = kernel.launch(
            CLUSTER * min(down * across, self.target.multiprocessors // CLUSTER),
            a=tile_map(inputs[0], *(crosswise if layout.transpose_a else along)),
            b=tile_map(inputs[1], *(along if layout.transpose_b else crosswise)),
            next_ticket=next_ticket,
            patches_down=down,
            patches_across=across,
            steps=ceil_div(depth, STEP_DEPTH),
            band=self.band,
            a_evict=self.evict[0],
            b_evict=self.evict[1],
            **epilogue,
        )
        return [Zero(next_ticket), launch]


@implements(Matmul)
class HopperMatmul(HopperProduct[Matmul]):
    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        (out,), add, widen = outputs, len(inputs) == 3, self.operator.widen
        addend = inputs[2] if add else out
        config = {"widen": widen, "add": add}
        maps = {"addend": tray_map(addend), "out": tray_map(out)}
        calls = self.product_calls(
            "matmul", "sm90/matmul.cuh", self.operator, config, inputs, workspace, maps
        )
        return [Copy(addend, out), *calls] if widen and addend != out else calls
