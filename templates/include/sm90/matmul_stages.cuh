// What the warps of the Hopper matmul share: its problem, and its shared memory.
#pragma once

#include "sm90/tile.cuh"
#include "sm90/tile_schedule.cuh"

namespace tc::sm90::gemm {

constexpr int kCluster = 2, kConsumers = 2, kConsumerWarps = 4 * kConsumers, kStages = 4;
constexpr int kRows = 64 * kConsumers, kColumns = 256, kHalf = kColumns / kCluster;
constexpr int kTileRows = kCluster * kRows;

// Gathering keeps many tokens in the producers' registers.
template <class Config>
constexpr int kConsumerRegisters = Config::gathered ? 232 : 240;
template <class Config>
constexpr int kProducerRegisters = Config::gathered ? 40 : 24;

// A step multiplies 128 bytes of each row of the operands, whose type is `Config::Input`.
template <class Config>
constexpr int kStepDepth = 128 / sizeof(typename Config::Input);

using Sums = Accumulator<16, kColumns>;

struct Problem {
  const CUtensorMap &a, &b;
  int* next_ticket;  // zero at the launch
  Schedule schedule;
  int tile_stride, half_stride;  // in the columns of op(b): between tiles, and between a tile's halves
  bool stream_b;  // L2 should drop b first, to keep the band's part of a
  const CUtensorMap *thin_a = nullptr, *thin_b = nullptr;
  const int* offsets = nullptr;  // of the groups
  const float* row_weights = nullptr;
  int rows = 0;
  Matrix<float> drow_weights = {};  // a row for each tile of columns
  Matrix<uint8_t> tokens = {};  // a gathered `a`, in bytes
  const int* sources = nullptr;  // the token of each of its rows

  // Takes a kernel's optional arguments, which their types tell apart.
  TC_DEVICE Problem& with() { return *this; }

  template <class... Rest>
  TC_DEVICE Problem& with(const CUtensorMap& of_a, const CUtensorMap& of_b, const Rest&... rest) {
    return thin_a = &of_a, thin_b = &of_b, with(rest...);
  }

  template <class... Rest>
  TC_DEVICE Problem& with(const int* bounds, const Rest&... rest) { return offsets = bounds, with(rest...); }

  template <class... Rest>
  TC_DEVICE Problem& with(const float* weights, int count, const Rest&... rest) {
    return row_weights = weights, rows = count, with(rest...);
  }

  template <class... Rest>
  TC_DEVICE Problem& with(Matrix<float> parts, const Rest&... rest) { return drow_weights = parts, with(rest...); }

  template <class Input, class... Rest>
  TC_DEVICE Problem& with(Matrix<Input> x, int* of_rows, const Rest&... rest) {
    tokens = {reinterpret_cast<uint8_t*>(x.data), x.pitch * int(sizeof(Input))};
    return sources = of_rows, with(rest...);
  }
};

// The operands of the thin steps, which fill the same stages.
template <class Config>
struct Thin {
  using Input = bf16;
  static constexpr bool gathered = false, transpose_a = false, transpose_b = Config::transpose_thin_b;
};

// Where a block's, or a warp's, part of a job starts in the result.
struct Place {
  int row, column, spare;
};

TC_DEVICE Place place_of(Job job, const Problem& problem) {
  return {(job.down * kCluster + ptx::cluster_rank()) * kRows, job.across * problem.tile_stride, job.spare};
}

// A consumer warp's own room for its epilogue: two tiles of 16 rows of 128 bytes.
template <class T>
using StagingTile = SharedTile<16, 128 / sizeof(T), T>;

// `Pair` is a Config or its Thin: the type and the layout of two operands.
template <class Pair>
struct Stage {
  using Input = typename Pair::Input;
  static constexpr int depth = kStepDepth<Pair>;
  SharedTile<Pair::transpose_a ? depth : kRows, Pair::transpose_a ? kRows : depth, Input> a;
  SharedTile<Pair::transpose_b ? kColumns : depth, Pair::transpose_b ? depth : kColumns, Input> b;
};

template <class Config>
struct Storage {
  Stage<Config> stages[kStages];
  StagingTile<bf16> staging[kConsumerWarps][2];
  Barrier staging_filled[kConsumerWarps];
  Ring<kStages> ring;
  Ring<1> tickets;
  int ticket;
  Ring<1> jobs;  // only with groups
  GroupJob job;

  template <class Pair>
  TC_DEVICE Stage<Pair>& stage(Cursor<kStages> at) {
    static_assert(sizeof(Stage<Pair>) == sizeof(Stage<Config>));
    return reinterpret_cast<Stage<Pair>&>(stages[at.stage]);
  }
};

// For one thread of each block. The first block draws a ticket for both.
template <class Config>
TC_DEVICE int draw_ticket(Storage<Config>& shared, const Problem& problem, Cursor<1> at) {
  Barrier& drawn = shared.tickets.full[0];
  drawn.arrive_expecting(sizeof shared.ticket);
  if (ptx::cluster_rank() == 0) {
    const int ticket = atomicAdd(problem.next_ticket, 1);
    shared.tickets.wait_until_empty(at);
    for (int rank = 0; rank < kCluster; ++rank) ptx::store_remote(&shared.ticket, ticket, &drawn.word, rank);
  }
  shared.tickets.wait(at);
  return shared.ticket;
}

}  // namespace tc::sm90::gemm
