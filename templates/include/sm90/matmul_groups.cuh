// How the Hopper matmul's stages are filled when it is one matmul for each group of tokens.
//
// Tiles are short, and finding one's group takes several loads in a row. So the producing warpgroup splits:
// one thread works the jobs out ahead of the others, and one feeds the stages by TMA. With
// `Config::gathered`, two warps copy the rows of `a` straight from their tokens, which TMA cannot do.
#pragma once

#include "sm90/matmul_stages.cuh"

namespace tc::sm90::gemm {

constexpr int kGatherWarps = 2;

// Runs before a matmul whose groups lie along the depth. It clears the next ticket, and lists the groups
// after it, longest first, so that no cluster starts a long sum when the others are about to finish.
template <class Config>
TC_DEVICE void order_groups(const int* offsets, int* next_ticket) {
  const int group = blockIdx.x * (Config::threads / kWarpSize) + warp_index();
  if (group >= Config::groups) return;
  const int length = offsets[group + 1] - offsets[group];
  int ahead = 0;
#pragma unroll
  for (int first = 0; first < Config::groups; first += kWarpSize) {
    const int other = min(first + lane_index(), Config::groups - 1);
    const int its = offsets[other + 1] - offsets[other];
    const bool is_ahead = its > length || (its == length && other < group);
    ahead += __popc(__ballot_sync(kAllLanes, is_ahead && first + lane_index() < Config::groups));
  }
  if (lane_index() == 0) next_ticket[1 + ahead] = group;
  if (group == 0 && lane_index() == 0) next_ticket[0] = 0;
}

template <class Config>
TC_DEVICE GroupJob group_job(const Problem& problem, int ticket) {
  GroupJob job{problem.schedule.job(ticket), 0, true, false};
  if (job.steps == 0) return job;
  const int* offsets = problem.offsets;
  if constexpr (Config::groups_along_depth) {  // each has a band, and sums over its own tokens
    constexpr int depth = kStepDepth<Config>;
    const int band = problem.schedule.band, group = problem.next_ticket[1 + job.down / band];
    job.down = group * band + job.down % band;
    job.first_step = offsets[group] / depth, job.steps = offsets[group + 1] / depth - job.first_step;
    if constexpr (Config::gathered) {  // the last step may be all padding
      job.steps -= job.steps > 1 && problem.sources[offsets[group + 1] - depth] < 0;
    }
  } else {
    const int top = job.down * kTileRows, rank = ptx::cluster_rank(), end = offsets[Config::groups];
    const int upper = group_of(top, offsets, Config::groups);
    job.is_shared = upper == Config::groups - 1 || top + kRows < offsets[upper + 1];
    job.group = job.is_shared ? upper : upper + rank;
    job.is_spare = top + rank * kRows >= end;
    if (top >= end) job.steps = 1;  // which gives zeros
  }
  return job;
}

// For one thread.
template <class Config>
TC_DEVICE void hand_out_jobs(Storage<Config>& shared, const Problem& problem) {
  for (Cursor<1> turn;; turn.advance()) {
    const GroupJob job = group_job<Config>(problem, draw_ticket(shared, problem, turn));
    if (job.steps > 0) shared.tickets.release_in_block(turn, 0);
    shared.jobs.wait_until_empty(turn);
    shared.job = job;
    shared.jobs.full[0].arrive();
    if (job.steps == 0) return;
  }
}

// For a whole warp, which does not learn the job's group. Only the lane that releases the job reads it.
template <class Config>
TC_DEVICE GroupJob take_group_job(Storage<Config>& shared, Cursor<1> turn) {
  shared.jobs.wait(turn);
  GroupJob job{};
  if (lane_index() == 0) {
    job = shared.job;
    shared.jobs.release(turn);
  }
  const auto uniform = [](int value) { return __shfl_sync(kAllLanes, value, 0); };
  job.down = uniform(job.down), job.across = uniform(job.across), job.steps = uniform(job.steps);
  job.first_step = uniform(job.first_step), job.is_spare = uniform(job.is_spare), job.spare = -1;
  return job;
}

// The block's first row of op(a). A stack of results has them all again for each group.
template <class Config>
TC_DEVICE int first_row(Job job, const Problem& problem) {
  if constexpr (Config::groups_along_depth) job.down %= problem.schedule.band;
  return place_of(job, problem).row;
}

// Fills a stage for each of `count` steps. A half of b goes to both blocks if their group is the same, and
// otherwise each block fetches both halves for itself. Each group has `stride` rows of b.
template <class Pair, class Config>
TC_DEVICE void fetch_group_steps(Storage<Config>& shared, const Problem& problem, Cursor<kStages>& at,
                                 const CUtensorMap& of_a, const CUtensorMap& of_b, const GroupJob& job,
                                 int count, int stride) {
  constexpr int depth = kStepDepth<Pair>;
  const int rank = ptx::cluster_rank(), top = job.group * stride, row = first_row<Config>(job, problem);
  const int blocks = job.is_shared ? (1 << kCluster) - 1 : 1 << rank;
  constexpr Evict evict = Evict::normal;
#pragma unroll 1
  for (int k = job.first_step * depth; k < (job.first_step + count) * depth; k += depth, at.advance()) {
    auto& [a, b] = shared.template stage<Pair>(at);
    Barrier& landed = shared.ring.acquire(at, (Pair::gathered ? 0 : a.bytes) + b.bytes);
#pragma unroll
    for (int half = 0; half < kCluster; ++half) {
      if (job.is_shared && half != rank) continue;
      const int first = job.across * problem.tile_stride + half * problem.half_stride;
      if constexpr (Pair::transpose_b) {
        multicast_async<kCluster, depth>(b.at(half * kHalf, 0), of_b, top + first, k, landed, evict, blocks);
      } else {
        multicast_async<kCluster, kHalf>(b.at(0, half * kHalf), of_b, top + k, first, landed, evict, blocks);
      }
    }
    if constexpr (Pair::gathered) continue;
    else if constexpr (Pair::transpose_a) load_async(a, of_a, k, row, landed);
    else load_async(a, of_a, row, k, landed);
  }
}

// For one thread.
template <class Config>
TC_DEVICE void fetch_groups(Storage<Config>& shared, const Problem& problem) {
  Cursor<kStages> at;
  for (Cursor<1> turn;; turn.advance()) {
    shared.jobs.wait(turn);
    const GroupJob job = shared.job;
    if (job.steps == 0) return;
    shared.jobs.release(turn);
    fetch_group_steps<Config>(shared, problem, at, problem.a, problem.b, job, job.steps,
                              Config::group_stride);
    if constexpr (Config::thin_steps > 0) {
      fetch_group_steps<Thin<Config>>(shared, problem, at, *problem.thin_a, *problem.thin_b, job,
                                      Config::thin_steps, Config::thin_group_stride);
    }
  }
}

// A thread's share of the rows of a stage's `a`, as stored. Eight lanes copy 128 bytes of a row.
//
// Each token has a register of its own. A copy that waited for a shuffle or a load would be too slow.
template <class Config>
struct GatheredRows {
  using Tile = decltype(Stage<Config>::a);
  static constexpr int lanes = Tile::swizzle_bytes / kVectorBytes;
  static constexpr int panels = Tile::columns / Tile::panel_columns;
  static constexpr int at_once = kGatherWarps * kWarpSize / lanes, count = Tile::rows / at_once;
  int down = threadIdx.x / lanes % at_once, right = threadIdx.x % lanes * Tile::chunk_size;
  int tokens[count];

  TC_DEVICE void look_up(const int* sources, bool exist) {
#pragma unroll
    for (int i = 0; i < count; ++i) tokens[i] = exist ? sources[i * at_once + down] : -1;
  }

  // Starts to copy them, from `column` on. Padding and what lies past a row's end become zeros.
  TC_DEVICE void copy(Tile& tile, Matrix<uint8_t> x, int column) const {
    const uint8_t* start = x.data + (column + right) * sizeof(typename Tile::Element);
#pragma unroll
    for (int i = 0; i < count * panels; ++i) {
      const int across = i % panels * Tile::panel_columns;
      const bool is_within = Config::token_width % (kCluster * Tile::columns) == 0 ||
                             column + across + right < Config::token_width;
      ptx::cp_async_row(tile.pointer(i / panels * at_once, across, down, right), start, x.pitch,
                        is_within ? tokens[i / panels] : -1, i % panels * Tile::swizzle_bytes);
    }
  }
};

// For a whole warp.
template <class Config>
TC_DEVICE void gather_groups(Storage<Config>& shared, const Problem& problem) {
  constexpr int depth = kStepDepth<Config>;
  Cursor<kStages> at;
  GatheredRows<Config> rows, next;
  const auto fill = [&](auto copy) {
    shared.ring.wait_until_empty(at);
    copy(shared.stages[at.stage].a);
    shared.ring.full[at.stage].arrive_after_copies();
    at.advance();
  };
  for (Cursor<1> turn;; turn.advance()) {
    const GroupJob job = take_group_job(shared, turn);
    if (job.steps == 0) return;
    const int row = first_row<Config>(job, problem), first = Config::transpose_a ? job.first_step * depth : 0;
    const int end = first + job.steps * depth;
    next.look_up(problem.sources + (Config::transpose_a ? first : row), !job.is_spare);
#pragma unroll 1
    for (int k = first; k < end; k += depth) {
      rows = next;
      if constexpr (Config::transpose_a) next.look_up(problem.sources + k + depth, k + depth < end);
      fill([&](auto& a) { rows.copy(a, problem.tokens, Config::transpose_a ? row : k); });
    }
#pragma unroll 1
    for (int thin = 0; thin < Config::thin_steps; ++thin) fill([](auto&) {});
  }
}

// `warp` counts within the producing warpgroup.
template <class Config>
TC_DEVICE void produce_groups(Storage<Config>& shared, const Problem& problem, int warp) {
  if (warp < kGatherWarps) {
    if constexpr (Config::gathered) gather_groups(shared, problem);
  } else if (ptx::elect_one()) {
    if (warp == kGatherWarps) fetch_groups(shared, problem);
    else hand_out_jobs(shared, problem);
  }
}

}  // namespace tc::sm90::gemm
