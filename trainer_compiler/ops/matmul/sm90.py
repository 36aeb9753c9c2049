"""Our own matmul for Hopper. templates/include/sm90/matmul_loop.cuh describes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trainer_compiler.ir import Type
from trainer_compiler.ops.launch.column_groups import VECTOR_SIZE, WARP_SIZE
from trainer_compiler.ops.launch.hopper import (
    STAGING_BYTES,
    STAGING_ROWS,
    TMA_ALIGNMENT,
    WARPGROUP_SIZE,
    hopper_obstacle,
    staging_map,
    tile_map,
)
from trainer_compiler.ops.launch.implementation import (
    Arguments,
    Call,
    CType,
    Implementation,
    Kernel,
    Tensors,
    ceil_div,
    implements,
    round_up,
)
from trainer_compiler.ops.matmul.epilogues import StoreWide, SwigluGrad
from trainer_compiler.ops.matmul.layout import Layout
from trainer_compiler.ops.matmul.operator import Matmul
from trainer_compiler.ops.matmul.schedule import STEP_DEPTH, TILE, TileSchedule
from trainer_runtime.program import Copy, TensorMap, Zero
from trainer_runtime.tensor import ITEM_BYTES, Tensor

# As in matmul_stages.cuh.
CLUSTER, BLOCK_ROWS = 2, 128
THREADS, SHARED_BYTES = 3 * WARPGROUP_SIZE, 225 << 10
GROUPED_BAND = 4
# The kernel's names for the scales that an epilogue offers, in their order.
_FOUND_SCALES = ("row_scales", "column_scales", "hidden_scales")


@implements(Matmul)
class HopperMatmul(Implementation[Matmul]):
    tier = "sm90"

    @classmethod
    def takes(cls, operator: Matmul) -> bool:
        is_wide = isinstance(operator.epilogue, StoreWide)
        if is_wide and operator.low_rank:
            return False
        return not operator.scaling or operator.scaling.per_column == is_wide

    @property
    def is_wide(self) -> bool:
        return isinstance(self.operator.epilogue, StoreWide)

    @property
    def schedule(self) -> TileSchedule:
        rows, columns, depth = self.operator.sizes(self.inputs)
        if self._is_swapped:
            rows, columns = round_up(columns, TILE), rows
        as_bf16 = depth * STEP_DEPTH // _step_depth(self.inputs[0])
        rows *= self._groups if self._is_stacked else 1
        return TileSchedule.of(rows, columns, as_bf16, self.target.multiprocessors // CLUSTER)

    @property
    def _groups(self) -> int:
        return self.operator.grouping.groups if self.operator.grouping else 0

    @property
    def _is_stacked(self) -> bool:
        """Whether the result is a stack of one for each group."""
        return bool(self.operator.grouping and self.operator.grouping.along == "depth")

    @property
    def _gathered(self) -> str | None:
        return self.operator.grouping.gathered if self.operator.grouping else None

    @property
    def _is_swapped(self) -> bool:
        """Whether it sums b' a and stores the transpose. Gathered rows cannot be multicast, as b's are."""
        return self._gathered == "b"

    @property
    def _weight_parts(self) -> int:
        """In how many parts the row weights' gradient is left: one for each tile of columns."""
        epilogue = self.operator.epilogue
        return self.schedule.across if isinstance(epilogue, SwigluGrad) and epilogue.weighted else 0

    @property
    def parts(self) -> int:
        """In how many parts the last tiles are summed. Only an fp32 result is not rounded twice by that."""
        return self.schedule.best_parts() if self.is_wide and not self.operator.grouping else 1

    def obstacle(self) -> str | None:
        if self.inputs[0].dtype not in ("bf16", "e4m3"):
            return "multiplies only bf16 and E4M3"
        matrices = [t for t in (*self.inputs[:2], *self.operator.infer(self.inputs)) if len(t.shape) == 2]
        if any(matrix.shape[1] * ITEM_BYTES[matrix.dtype] % TMA_ALIGNMENT for matrix in matrices):
            return f"needs rows of whole {TMA_ALIGNMENT} bytes"
        if self.operator.grouping and self.operator.grouping.multiple % BLOCK_ROWS:
            return f"needs groups of whole blocks of {BLOCK_ROWS} tokens"
        if self._is_stacked and self.operator.sizes(self.inputs)[0] % TILE:
            return f"needs each group's result in whole tiles of {TILE} rows"
        return hopper_obstacle(self.target)

    def workspace(self) -> Sequence[Type]:
        """The next ticket and any order of groups; parts of the results; and an unscaled `thin_a`."""
        needed = [Type("i32", (1 + self._groups * self._is_stacked,))]
        if spares := self.schedule.leftover * (self.parts - 1):
            needed.append(Type("f32", (spares * TILE, TILE)))
        if self._weight_parts:
            needed.append(Type("f32", (self._weight_parts, self.operator.sizes(self.inputs)[0])))
        if self.operator.scaling and self.operator.low_rank:
            rows, rank = self.operator.named(self.inputs)["thin_a"].shape
            needed.append(Type("bf16", (rows, round_up(rank, VECTOR_SIZE))))
        return needed

    def calls(self, inputs: Tensors, outputs: Tensors, workspace: Tensors) -> Sequence[Call]:
        operator, operands = self.operator, self.operator.named(inputs)
        count = len(outputs) - len(operator.scales)
        results, found = outputs[:count], dict(zip(operator.scales, outputs[count:], strict=True))
        before: list[Call] = [*map(Zero, found.values()), self._start_tickets(operands, workspace[0])]
        a, b = (operands[name] for name in ("ba" if self._is_swapped else "ab"))
        config: dict[str, int | CType] = {
            "Input": CType(inputs[0].dtype),
            "transpose_a": operator.layout.transpose_a,
            "transpose_b": operator.layout.transpose_b,
            **operator.epilogue.config(operands),
            "thin_steps": 0,
            **self._grouping_config(operands),
        }
        arguments = {
            **dict(zip("ab", _factor_maps(operator.layout, a, b), strict=True)),
            "next_ticket": workspace[0],
            **self._order(),
            "stream_b": int(self._streams_b()),
            **(self._cuts() if self.is_wide else {}),
            **operator.epilogue.arguments(operands, results),
        }
        if self.is_wide:
            if self._is_swapped:
                arguments["out"] = tile_map(results[0], STAGING_BYTES // ITEM_BYTES["f32"], STAGING_ROWS)
            arguments["spares"] = staging_map(workspace[1] if self.parts > 1 else results[0])
            before += [Copy(it, results[0]) for it in [operands.get("addend")] if it and it != results[0]]
        if operator.scaling:
            arguments |= operator.scaling.arguments(operands)
            if isinstance(operator.epilogue, StoreWide | SwigluGrad):
                arguments["columns"] = operator.sizes(self.inputs)[1]
            for name, scales in zip(_FOUND_SCALES, operator.offered, strict=False):
                config[f"find_{name}"] = scales in found
                arguments[name] = found.get(scales, operands["a_scales"])  # any vector, if it is not wanted
        if operator.grouping:
            arguments["offsets"] = operands["offsets"]
        if self._gathered:
            arguments |= {"tokens": a, "sources": operands["sources"]}
        if "row_weights" in operands:
            arguments |= {"row_weights": operands["row_weights"], "weighted_rows": results[0].shape[0]}
        if self._weight_parts:
            arguments["drow_weights"] = workspace[1]
        if operator.low_rank:
            layout, thin_a = operator.low_rank.layout, operands["thin_a"]
            if operator.scaling:
                thin_a = workspace[-1].columns(0, thin_a.shape[1])
                before.append(_unscale(operands, thin_a, self._groups))
            config |= {
                "thin_steps": ceil_div(thin_a.shape[1], STEP_DEPTH),
                "transpose_thin_b": layout.transpose_b,
            }
            arguments["thin_a"], arguments["thin_b"] = _factor_maps(layout, thin_a, operands["thin_b"])
        launch = self._kernel(config).launch(CLUSTER * self.schedule.clusters, **arguments)
        if self._weight_parts:
            return [*before, launch, _sum_row_parts(workspace[1], results[-1])]
        return [*before, launch, *([self._add_parts(workspace[1], results[0])] if self.parts > 1 else [])]

    def _grouping_config(self, operands: Mapping[str, Tensor]) -> dict[str, int]:
        """The config fields for groups. The strides are the rows that each has of `b` and of `thin_b`."""
        groups = self._groups
        strides = [
            operands[name].shape[0] // groups if groups and name in operands and not self._is_stacked else 0
            for name in ("b", "thin_b")
        ]
        return {
            "groups": groups,
            "groups_along_depth": self._is_stacked,
            "group_stride": strides[0],
            "thin_group_stride": strides[1],
            "gathered": bool(self._gathered),
            "token_width": operands[self._gathered].shape[1] if self._gathered else 0,
            "swapped_rows": operands["a"].shape[1] if self._is_swapped else 0,
        }

    def _start_tickets(self, operands: Mapping[str, Tensor], tickets: Tensor) -> Call:
        if not self._is_stacked:
            return Zero(tickets)
        kernel = Kernel("sm90/matmul_groups.cuh", "sm90::gemm::order_groups", {"groups": self._groups}, 256)
        threads = self._groups * WARP_SIZE
        return kernel.launch_threads(threads, offsets=operands["offsets"], next_ticket=tickets)

    def _kernel(self, config: Mapping[str, int | CType]) -> Kernel:
        scaled, prefix = "scaled_" * bool(self.operator.scaling), self.operator.epilogue.prefix
        header = f"sm90/{scaled or 'swiglu_' * bool(prefix)}matmul.cuh"
        function = f"sm90::{scaled}{'wide_' * self.is_wide}{prefix}matmul"
        return Kernel(header, function, config, THREADS, SHARED_BYTES, cluster=CLUSTER)

    def _streams_b(self) -> bool:
        """Whether L2 should drop b first. That pays only if the band of a then stays there."""
        evicts_band = isinstance(self.operator.epilogue, StoreWide | SwigluGrad)  # by its own traffic
        return (
            self.schedule.band_fits
            and self.schedule.across > self.schedule.band
            and not evicts_band
            and not self.operator.grouping
        )

    def _order(self) -> Arguments:
        order = {name: getattr(self.schedule, name) for name in ("down", "across", "steps", "band")}
        if grouping := self.operator.grouping:  # a band should meet few groups' weights
            order["band"] = self.schedule.down // grouping.groups if self._is_stacked else GROUPED_BAND
        return order

    def _cuts(self) -> Arguments:
        return {"cut": self.schedule.leftover if self.parts > 1 else 0, "parts": self.parts}

    def _add_parts(self, spares: Tensor, out: Tensor) -> Call:
        kernel, (rows, columns) = Kernel("sm90/matmul.cuh", "sm90::add_parts", {}, threads=256), out.shape
        grid = TILE * TILE * ITEM_BYTES["f32"] // (kernel.threads * TMA_ALIGNMENT), self.schedule.leftover
        return kernel.launch(
            grid, **self._order(), **self._cuts(), spares=spares, out=out, rows=rows, columns=columns
        )


def _step_depth(factor: Type | Tensor) -> int:
    """The depth of a step, which takes as many bytes of each row, and as long, in either dtype."""
    return STEP_DEPTH * ITEM_BYTES["bf16"] // ITEM_BYTES[factor.dtype]


def _factor_maps(layout: Layout, a: Tensor, b: Tensor) -> tuple[TensorMap, TensorMap]:
    """The tensor maps by which a block fetches 128 rows of op(a) and 128 columns of op(b) for a step."""
    along, crosswise = (BLOCK_ROWS, _step_depth(a)), (_step_depth(a), BLOCK_ROWS)
    return (
        tile_map(a, *(crosswise if layout.transpose_a else along)),
        tile_map(b, *(along if layout.transpose_b else crosswise)),
    )


def _unscale(operands: Mapping[str, Tensor], out: Tensor, groups: int) -> Call:
    rows, columns = out.shape
    kernel = Kernel(
        "portable/fp8_rescale.cuh", "unscale", {"columns": columns, "groups": groups}, threads=256
    )
    inputs = {name: operands[name] for name in ("thin_a", "a_scales", "b_scales")}
    offsets = {"offsets": operands["offsets"]} if groups else {}
    return kernel.launch_threads(out.size, **inputs, out=out, rows=rows, **offsets)


def _sum_row_parts(parts: Tensor, out: Tensor) -> Call:
    kernel = Kernel("portable/weighted_swiglu.cuh", "sum_row_parts", {"parts": parts.shape[0]}, threads=256)
    return kernel.launch_threads(out.size, parts=parts, out=out, rows=out.size)
