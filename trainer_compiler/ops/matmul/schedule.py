"""How the Hopper matmul's work is divided. sm90/tile_schedule.cuh follows these numbers."""

from __future__ import annotations

from dataclasses import dataclass

from trainer_compiler.ops.launch.implementation import ceil_div

TILE, STEP_DEPTH = 256, 64
# Measured on an H200: L2 keeps 8 rows of tiles of a up to this depth (21 MB). Beyond it, clusters share
# only what they read at nearly the same time, and a lower band reads less from memory.
TALL_BAND, LOW_BAND, DEEPEST_TALL_BAND = 8, 6, 5120
MOST_PARTS = 8
# In steps: what a part costs beyond its steps, and what the kernel that adds parts up costs.
PART_OVERHEAD, ADDING_OVERHEAD = 4, 12
LEAST_GAIN = 0.01


@dataclass(frozen=True)
class TileSchedule:
    """Tiles of the result, each summed over `steps` steps, for a GPU that runs `clusters` at a time."""

    down: int
    across: int
    steps: int
    clusters: int

    @classmethod
    def of(cls, rows: int, columns: int, depth: int, clusters: int) -> TileSchedule:
        return cls(ceil_div(rows, TILE), ceil_div(columns, TILE), ceil_div(depth, STEP_DEPTH), clusters)

    @property
    def tiles(self) -> int:
        return self.down * self.across

    @property
    def band_fits(self) -> bool:
        return self.steps * STEP_DEPTH <= DEEPEST_TALL_BAND

    @property
    def band(self) -> int:
        """The rows of tiles that are worked through together."""
        return TALL_BAND if self.band_fits else LOW_BAND

    @property
    def leftover(self) -> int:
        """The tiles of a last round in which some clusters have none."""
        return self.tiles % self.clusters

    def duration(self, parts: int) -> int:
        """The time in steps, if each leftover tile is summed in `parts` parts."""
        rounds = ceil_div(self.leftover * parts, self.clusters)
        last = rounds * (ceil_div(self.steps, parts) + PART_OVERHEAD) + (ADDING_OVERHEAD if parts > 1 else 0)
        return self.tiles // self.clusters * self.steps + last

    def best_parts(self) -> int:
        best = 1
        for parts in range(2, min(MOST_PARTS, self.steps) + 1):
            if self.duration(parts) < (1 - LEAST_GAIN) * self.duration(best):
                best = parts
        return best
