"""Our own matmul for any GPU and any sizes, so that a trainer can do without a math library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trainer_compiler.ops.fp8.quantise import size_obstacle
from trainer_compiler.ops.launch.column_groups import VECTOR_BYTES
from trainer_compiler.ops.launch.implementation import Call, Kernel, Tensors, ceil_div, implements
from trainer_compiler.ops.matmul.epilogues import Store
from trainer_compiler.ops.matmul.layout import Layout
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.matmul.two_pass import TwoPassMatmul
from trainer_runtime.tensor import Tensor

# As in portable/matmul.cuh.
HEADER, TILE, THREADS, SHARED_BYTES = "portable/matmul.cuh", 128, 128, 96 << 10
STEP_DEPTH, STAGES = 64, 3
RUN_DEPTH = 2048  # of the tiles that one block of a grouped matmul makes, so that its start costs little
PAIR_BYTES = 2  # of a bf16 value, or of the two E4M3 values that take its place


class _PortableMatmul(TwoPassMatmul):
    def obstacle(self) -> str | None:
        if self.inputs[0].dtype not in ("bf16", "e4m3"):
            return "multiplies only bf16 and E4M3"
        if self.target.shared_bytes < SHARED_BYTES:
            return f"needs {SHARED_BYTES} bytes of shared memory"
        return None

    def _matrices(self, operands: Mapping[str, Tensor], out: Tensor) -> dict[str, Tensor]:
        return {"a": operands["a"], "b": operands["b"], "addend": operands.get("addend", out), "out": out}

    def _config(self, layout: Layout, operands: Mapping[str, Tensor], out: Tensor) -> dict[str, bool]:
        matrices = self._matrices(operands, out).values()
        distances = [n for t in matrices for n in (t.offset, t.pitch_bytes, t.row_bytes)]
        return {
            "transpose_a": layout.transpose_a,
            "transpose_b": layout.transpose_b,
            **self.operator.epilogue.config(operands),
            "aligned": all(n % VECTOR_BYTES == 0 for n in distances),
        }


@implements(Matmul)
class PortableMatmul(_PortableMatmul):
    @classmethod
    def takes(cls, operator: Matmul) -> bool:
        return isinstance(operator.epilogue, Store) and not operator.scaling and not operator.grouping

    def multiply(
        self, layout: Layout, operands: Mapping[str, Tensor], out: Tensor, workspace: Tensors
    ) -> Sequence[Call]:
        (rows, columns), depth = out.shape, operands["a"].shape[0 if layout.transpose_a else 1]
        kernel = Kernel(
            HEADER, "matmul", self._config(layout, operands, out), THREADS, SHARED_BYTES, min_blocks=2
        )
        tiles = ceil_div(rows, TILE) * ceil_div(columns, TILE)
        return [
            kernel.launch(tiles, **self._matrices(operands, out), rows=rows, columns=columns, depth=depth)
        ]


@implements(Matmul)
class PortableGroupedMatmul(_PortableMatmul):
    """Every expert's matmul in one kernel. templates/include/portable/grouped_matmul.cuh describes it."""

    @classmethod
    def takes(cls, operator: Matmul) -> bool:
        scaling, grouping = operator.scaling, operator.grouping
        if not grouping or (scaling and scaling.per_column != (grouping.along == "depth")):
            return False
        return isinstance(operator.epilogue, Store)

    def obstacle(self) -> str | None:
        if self.operator.grouping and self.operator.grouping.multiple % TILE:
            return f"needs groups of whole tiles of {TILE} rows"
        sizes = self.operator.sizes(self.inputs)
        return super().obstacle() or (size_obstacle(*sizes) if self.operator.scaling else None)

    def multiply(
        self, layout: Layout, operands: Mapping[str, Tensor], out: Tensor, workspace: Tensors
    ) -> Sequence[Call]:
        grouping, a, offsets = self.operator.grouping, operands["a"], operands["offsets"]
        assert grouping
        gathered = grouping.gathered if "sources" in operands else None
        results = grouping.groups if grouping.along == "depth" else 1
        rows, columns = out.shape[0] // results, out.shape[1]
        depth = operands.get("sources", a).shape[0] if layout.transpose_a else a.row_bytes // PAIR_BYTES
        tiling, run = self._tiling(columns), ceil_div(RUN_DEPTH * results, depth)
        config = {
            **self._config(layout, operands, out),
            "rows": rows,
            "columns": columns,
            "depth": depth,
            **tiling,
            "run": run,
            **{f"{name}_pitch": operands[name].pitch_bytes // PAIR_BYTES for name in "ab"},
            **{f"gather_{name}": gathered == name for name in "ab"},
            "out_pitch": out.pitch,
            "scaled": a.dtype == "e4m3",
            "groups": grouping.groups,
            "groups_along_depth": grouping.along == "depth",
        }
        width = tiling["tile_columns"]
        shared_bytes = tiling["stages"] * _stage_bytes(width, tiling["step_depth"])
        kernel = Kernel("portable/grouped_matmul.cuh", "grouped_matmul", config, width, shared_bytes)
        optional = {name: operands.get(name, offsets) for name in ("sources", "a_scales", "b_scales")}
        blocks = results * ceil_div(rows, TILE) * ceil_div(columns, run * width)
        return [kernel.launch(blocks, **self._matrices(operands, out), offsets=offsets, **optional)]

    def _tiling(self, columns: int) -> dict[str, int]:
        """Chooses the deepest step of which three stages fit. A fourth lets half of the warps lag."""
        width = 2 * TILE if columns > TILE else TILE
        room = self.target.shared_bytes if width > TILE else SHARED_BYTES  # two narrow blocks share it
        depth = STEP_DEPTH if STAGES * _stage_bytes(width, STEP_DEPTH) <= room else STEP_DEPTH // 2
        lag = int((STAGES + 1) * _stage_bytes(width, depth) <= room)
        return {"tile_columns": width, "step_depth": depth, "stages": STAGES + lag, "lag": lag}


def _stage_bytes(tile_columns: int, step_depth: int) -> int:
    return (TILE + tile_columns) * step_depth * PAIR_BYTES
