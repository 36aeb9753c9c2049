// The order in which a matmul's work is handed out. ops/matmul/schedule.py chooses the numbers.
#pragma once

#include "common/math.cuh"

namespace tc::sm90::gemm {

// A cluster's work for one ticket: some or all of the steps of a tile of the result.
struct Job {
  int down, across;  // the tile
  int first_step, steps;  // no steps once the tickets have run out
  int spare;  // if not negative, the tile of the workspace that takes these sums
};

// What one block adds to that, in a matmul for each group of tokens.
struct GroupJob : Job {
  int group;  // whose part of a stack it multiplies by
  bool is_shared;  // the cluster's other block has the same group
  bool is_spare;  // its rows lie after the last group's
};

struct Schedule {
  int tiles_down, tiles_across, steps;
  int band;  // rows of tiles that are worked through together, so that their part of a stays in L2
  // The last `cut` tiles, too few to keep every cluster busy, are each summed in `parts` parts. The first
  // part goes to the result and the others to spare tiles, which a second kernel adds to it.
  int cut = 0, parts = 1;

  TC_DEVICE int whole() const { return tiles_down * tiles_across - cut; }

  // Bands are walked column by column, and every other one from right to left.
  TC_DEVICE Job tile(uint32_t index) const {
    const uint32_t per_band = band * tiles_across, within = index % per_band, top = index / per_band * band;
    const uint32_t height = min(band, tiles_down - int(top)), column = within / height;
    const int across = index / per_band % 2 ? tiles_across - 1 - column : column;
    return {int(top + within % height), across, 0, steps, -1};
  }

  TC_DEVICE Job job(int ticket) const {
    const int extra = ticket - whole();
    if (extra >= cut * parts) return {};
    if (extra < 0) return tile(ticket);
    const uint32_t part = uint32_t(extra) / cut, first = steps * part / parts;
    const Job all = tile(ticket - part * cut);
    return {all.down, all.across, int(first), int(steps * (part + 1) / parts - first), extra - cut};
  }
};

}  // namespace tc::sm90::gemm
