"""The choices that change a graph or its order, and so are tried in turn: tiles, prefetching and sharding."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from trainer_compiler.models import Definition
from trainer_compiler.ops.launch.implementation import ceil_div, round_up
from trainer_compiler.passes.lowering import Lowered, lower
from trainer_compiler.plan.cost import CostModel
from trainer_compiler.spec import JobSpec

# From roomy to tight: tokens in a tile of the head, tiles of the MLP, and bytes of workspace.
TILINGS = (
    (4096, 1, 2_500_000_000),
    (2048, 2, 2_500_000_000),
    (1024, 4, 1_250_000_000),
    (512, 4, 600_000_000),
)
MOST_HEAD_TILES = 64
SMALLEST_MLP_TILE = 1024
TILE_MULTIPLE = 128


@dataclass(frozen=True)
class Tiling:
    head_tile: int  # tokens
    mlp_tile: int
    workspace_bytes: int  # for an operator that can use more to go faster

    def lower(self, model: Definition, job: JobSpec) -> Lowered:
        # Fusion is priced by predictions alone: a tuned time against an untuned one would decide by noise.
        price = CostModel(job).seconds
        return lower(model, job, {"loss": self.head_tile, "mlp": self.mlp_tile}, self.workspace_bytes, price)


@dataclass(frozen=True)
class Strategy:
    tiling: Tiling
    prefetch_depth: int = 1  # in blocks
    shards_frozen: bool = False


def tilings_for(tokens: int) -> Iterator[Tiling]:
    """The tilings of a row, from roomy to tight, with tiles of nearly equal size."""

    def evened(most: int) -> int:
        return min(tokens, round_up(ceil_div(tokens, ceil_div(tokens, most)), TILE_MULTIPLE))

    for head_tile, mlp_tiles, workspace_bytes in TILINGS:
        head = evened(max(head_tile, ceil_div(tokens, MOST_HEAD_TILES)))
        yield Tiling(head, evened(max(SMALLEST_MLP_TILE, ceil_div(tokens, mlp_tiles))), workspace_bytes)
