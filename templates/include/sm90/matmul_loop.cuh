// A persistent matmul, whatever becomes of its sums.
//
// A cluster of two blocks works on one 256 x 256 tile of the result at a time. Each block has 128 rows and
// fetches half of b for both. One thread feeds a ring of stages by TMA; two warpgroups multiply, 64 rows
// each. Tiles are drawn from a counter, so a block that a collective keeps waiting delays nobody.
//
// The epilogue runs late. A finished tile is only packed into spare registers, and is written out in
// small pieces between the steps of the next one, while the tensor cores are busy.
//
// A tile may end with `Config::thin_steps` more steps, from a second pair of bf16 operands. That is how a
// LoRA adapter joins the matmul of its weight.
//
// With `Config::groups` it is one matmul for each expert, and matmul_groups.cuh feeds the ring.
#pragma once

#include "sm90/matmul_groups.cuh"

namespace tc::sm90::gemm {

// Fills a stage for each of these steps of the block's part of a tile, which starts at (row, column).
template <class Pair, class Config>
TC_DEVICE void fetch_steps(Storage<Config>& shared, Cursor<kStages>& at, const CUtensorMap& of_a,
                           const CUtensorMap& of_b, int row, int column, int first, int count,
                           Evict evict_b = Evict::normal) {
  constexpr int depth = kStepDepth<Pair>;
  const int half = ptx::cluster_rank() * kHalf, end = (first + count) * depth;
#pragma unroll 1
  for (int k = first * depth; k < end; k += depth, at.advance()) {
    auto& [a, b] = shared.template stage<Pair>(at);
    Barrier& landed = shared.ring.acquire(at, a.bytes + b.bytes);
    if constexpr (Pair::transpose_b) {
      multicast_async<kCluster, depth>(b.at(half, 0), of_b, column, k, landed, evict_b);
    } else {
      multicast_async<kCluster, kHalf>(b.at(0, half), of_b, k, column, landed, evict_b);
    }
    if constexpr (Pair::transpose_a) load_async(a, of_a, k, row, landed);
    else load_async(a, of_a, row, k, landed);
  }
}

template <class Config>
TC_DEVICE void produce(Storage<Config>& shared, const Problem& problem) {
  const int rank = ptx::cluster_rank();
  const Evict evict_b = problem.stream_b ? Evict::first : Evict::normal;
  Cursor<kStages> at;
  for (Cursor<1> turn;; turn.advance()) {
    const Job job = problem.schedule.job(draw_ticket(shared, problem, turn));
    if (job.steps == 0) return;
    const Place place = place_of(job, problem);
    shared.tickets.release_in_block(turn, 0);
    const int row = place.row, column = place.column + rank * problem.half_stride;
    fetch_steps<Config>(shared, at, problem.a, problem.b, row, column, job.first_step, job.steps, evict_b);
    if constexpr (Config::thin_steps > 0) {
      const CUtensorMap &a = *problem.thin_a, &b = *problem.thin_b;
      fetch_steps<Thin<Config>>(shared, at, a, b, row, column, 0, Config::thin_steps);
    }
  }
}

// For a whole consumer warp.
template <class Config>
TC_DEVICE Job take_job(Storage<Config>& shared, const Problem& problem, Cursor<1> turn) {
  if constexpr (Config::groups > 0) {
    return take_group_job(shared, turn);
  } else {
    shared.tickets.wait(turn);
    const Job job = problem.schedule.job(__shfl_sync(kAllLanes, shared.ticket, 0));
    if (job.steps > 0 && lane_index() == 0) shared.tickets.release_in_block(turn, 0);
    return job;
  }
}

template <bool Transposed, class Tile>
TC_DEVICE TileView<Tile, Transposed> oriented(Tile& tile) { return {tile, 0, 0}; }

// A warpgroup's steps through a tile. One step is always in flight, even between calls.
template <class Config>
struct Steps {
  Storage<Config>& shared;
  const int warp;  // among the consumers
  Sums sums;
  Cursor<kStages> at;
  int done = 0;

  TC_DEVICE void run_until(int stop) {
#pragma unroll 1
    while (done < stop) step<Config>();
  }

  template <class Pair>
  TC_DEVICE void step() {
    auto& [a, b] = shared.template stage<Pair>(at);
    shared.ring.wait(at);
    if constexpr (Pair::gathered) ptx::fence_async_proxy();  // unlike TMA, cp.async makes ordinary stores
    begin_products();
    multiply_async<kStepDepth<Pair>>(sums, oriented<Pair::transpose_a>(a).at(warp / 4 * 64, 0),
                                     oriented<Pair::transpose_b>(b), done > 0);
    commit_products();
    await_products<1>();
    if (done > 0) release_previous();
    ++done, at.advance();
  }

  TC_DEVICE void finish(int steps) {
    run_until(steps);
    if constexpr (Config::thin_steps > 0) {
#pragma unroll 1
      for (int thin = 0; thin < Config::thin_steps; ++thin) step<Thin<Config>>();
    }
    await_products<0>(sums);
    release_previous();
    done = 0;
  }

  // Both blocks wrote the stage, so one warp of the warpgroup tells each.
  TC_DEVICE void release_previous() {
    const Cursor<kStages> previous{(at.stage + kStages - 1) % kStages};
    if (warp % 4 < kCluster && lane_index() == 0) shared.ring.release_in_block(previous, warp % 4);
  }
};

// How a warp moves its 16 rows between registers and global memory.
template <class T>
struct Staging {
  static constexpr int columns = StagingTile<T>::columns;
  StagingTile<T>* tiles;
  Barrier& filled;
  uint32_t fetches = 0;

  // Until all but the newest `Pending` sends have left their tiles.
  template <int Pending>
  TC_DEVICE void await_sent() {
    ptx::tma_store_wait<Pending>();
    __syncwarp();
  }

  template <bool Add = false>
  TC_DEVICE void send(int tile, const CUtensorMap& map, int row, int column) {
    ptx::fence_async_proxy();
    __syncwarp();
    if (ptx::elect_one()) {
      if constexpr (Add) ptx::tma_add(map, column, row, &tiles[tile], Evict::first);
      else ptx::tma_store(map, column, row, &tiles[tile], Evict::first);
      ptx::tma_store_commit();
    }
  }

  // Starts to fill the first `Count` tiles, and leaves both free to write once they have landed.
  template <int Count = 2>
  TC_DEVICE void fetch(int row, const CUtensorMap& first, int first_column, const CUtensorMap& second,
                       int second_column) {
    ptx::fence_async_proxy();  // or TMA could overtake the warp's reads of what the tiles hold now
    await_sent<0>();
    if (ptx::elect_one()) {
      filled.arrive_expecting(Count * StagingTile<T>::bytes);
      load_async(tiles[0], first, row, first_column, filled, Evict::first);
      if constexpr (Count == 2) load_async(tiles[1], second, row, second_column, filled, Evict::first);
    }
  }

  TC_DEVICE void await_fetched() { filled.wait(fetches++); }
};

// A scaling runs a tile's remaining steps, and leaves the true sums. matmul_scaling.cuh has those for fp8.
struct Unscaled {
  static constexpr int drain_steps = 1 << 30;  // the previous tile must have left its registers within these

  template <class Config>
  TC_DEVICE void finish(Steps<Config>& steps, int count, Place) const { steps.finish(count); }
};

// An epilogue has
//   Element                        of its staging tiles
//   pauses                         how often, for one tile, it calls pause(), which runs some steps
//   prepare(staging, place, pause)   while the tile's own sums are forming
//   hold(staging, place, sums)       when they are complete; the tensor cores wait for this
//   drain(staging, place, pause)     during the next tile
template <class Config, class Epilogue, class Scaling>
TC_DEVICE void consume(Storage<Config>& shared, const Problem& problem, Epilogue& epilogue,
                       const Scaling& scaling, int warp) {
  using Element = typename Epilogue::Element;
  auto* tiles = reinterpret_cast<StagingTile<Element>*>(shared.staging[warp]);
  Staging<Element> staging{tiles, shared.staging_filled[warp]};
  Steps<Config> steps{shared, warp};
  Place previous{-1};
  for (Cursor<1> turn;; turn.advance()) {
    const Job job = take_job(shared, problem, turn);
    const int pace = max(1, min(job.steps, Scaling::drain_steps) / (Epilogue::pauses + 1));
    const auto pause = [&] { steps.run_until(min(steps.done + pace, job.steps)); };
    if (previous.row >= 0) epilogue.drain(staging, previous, pause);
    if (job.steps == 0) break;
    Place place = place_of(job, problem);
    place.row += 16 * warp;
    epilogue.prepare(staging, place, pause);
    scaling.finish(steps, job.steps, place);
    epilogue.hold(staging, place, steps.sums);
    previous = place;
  }
  await_products<0>();
  staging.template await_sent<0>();
}

template <class Config, class Epilogue, class Scaling = Unscaled>
TC_DEVICE void run(const Problem& problem, Epilogue epilogue, const Scaling scaling = {}) {
  static_assert(Config::threads == (kConsumers + 1) * kWarpgroupSize);
  static_assert(sizeof(Storage<Config>) <= Config::shared_bytes);
  Storage<Config>& shared = shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) {
    constexpr int gatherers = Config::gathered ? kGatherWarps : 0, roles = kConsumerWarps + 1 + gatherers;
    shared.ring.init(kCluster * kConsumers, 1 + gatherers * kWarpSize);
    shared.tickets.init(kCluster * (Config::groups > 0 ? 1 : roles));
    if constexpr (Config::groups > 0) shared.jobs.init(roles);
    for (Barrier& barrier : shared.staging_filled) barrier.init(1);
  }
  publish_barriers<kCluster>();

  const int warp = uniform_warp_index();
  if (warp >= kConsumerWarps) {
    ptx::shrink_registers<kProducerRegisters<Config>>();
    if constexpr (Config::groups > 0) produce_groups(shared, problem, warp - kConsumerWarps);
    else if (warp == kConsumerWarps && ptx::elect_one()) produce(shared, problem);
    __syncwarp();
  } else {
    ptx::grow_registers<kConsumerRegisters<Config>>();
    consume(shared, problem, epilogue, scaling, warp);
  }
  ptx::cluster_sync();  // the other block may still be arriving at this one's barriers
}

// ---- For epilogues that hold their sums as bf16, one staging tile at a time.

using Block = uint32_t[4];  // 16 x 16 of a strip
using Strip = Operand<16, StagingTile<bf16>::columns>;
constexpr int kStripColumns = StagingTile<bf16>::columns, kStrips = kColumns / kStripColumns;

// `Columns` of the sums, from column `first` on.
template <int Columns>
TC_DEVICE Accumulator<16, Columns> columns_of(const Sums& sums, int first) {
  Accumulator<16, Columns> part;
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i) part.at[0][i / 4][i % 4] = sums.at[0][first / 8 + i / 4][i % 4];
  return part;
}

struct HeldStrips {
  using Element = bf16;
  Strip held[kStrips];

  template <class Pause>
  TC_DEVICE void prepare(Staging<bf16>&, Place, Pause) {}

  TC_DEVICE void hold(Staging<bf16>&, Place, const Sums& sums) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      held[i] = to_operand(columns_of<kStripColumns>(sums, i * kStripColumns));
    }
  }
};

// Successive calls must alternate between the two tiles.
TC_DEVICE void send_strip(Staging<bf16>& staging, int tile, const Strip& strip, const CUtensorMap& map,
                          int row, int column) {
  staging.await_sent<1>();
  store_matrix(staging.tiles[tile].view(), strip);
  staging.send(tile, map, row, column);
}

}  // namespace tc::sm90::gemm
