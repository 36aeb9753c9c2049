// The first kernel of each backward chunk, by wgmma. A block keeps kTile keys and values and streams the
// chunk's queries past them. It sums dv, and dk too where both fit in registers, and writes the scores'
// gradients to the workspace.
#pragma once

#include "common/attention_chunks.cuh"
#include "sm90/attention_roles.cuh"

namespace tc::attention::hopper {

template <class Config>
struct Scores {
  static constexpr int head_dim = Config::head_dim, stages = Config::stages;
  static_assert(Config::span % Config::cluster == 0);
  using Sum = Accumulator<16, head_dim>;

  // Shared memory. q and dout alternate in one ring: at head size 256 there is room for three tiles only,
  // and each q, done with early in its step, makes way for the next dout.
  SharedTile<kTile, head_dim> k, v;
  SharedTile<kHalf, head_dim> streamed[stages];
  QueryStatistics statistics[stages];  // beside dout
  ClusterRing<stages, Config::cluster> ring;
  Barrier keys_landed;

  TC_DEVICE void load_keys(const KeyWork<Config>& work, const CUtensorMap& k_map, const CUtensorMap& v_map) {
    keys_landed.arrive_expecting(k.bytes + v.bytes);
    load_async(k, k_map, work.block * kTile, work.key_head * head_dim, keys_landed);
    load_async(v, v_map, work.block * kTile, work.key_head * head_dim, keys_landed);
  }

  TC_DEVICE void stream_queries(const KeyWork<Config>& work, const CUtensorMap& q, const CUtensorMap& dout,
                                Matrix<const float> all_statistics) {
    constexpr int tile_bytes = sizeof(streamed[0]);
    Cursor<stages> at;
    for (int index = 0; index < work.steps; ++index) {
      const auto step = work.step(index);
      const int query = step.first_query(), column = step.head * head_dim;
      load_for_cluster<Config::cluster>(streamed[at.stage], q, query, column, ring.acquire(at, tile_bytes));
      at.advance();
      Barrier& landed = ring.acquire(at, tile_bytes + sizeof(QueryStatistics));
      load_for_cluster<Config::cluster>(streamed[at.stage], dout, query, column, landed);
      ptx::bulk_load(&statistics[at.stage], &QueryStatistics::of(all_statistics, step.head, query),
                     sizeof(QueryStatistics), &landed.word);
      at.advance();
    }
    ring.drain(at);
  }

  TC_DEVICE void consume(const Chunk<Config>& chunk, const KeyWork<Config>& work, int warpgroup, Sum& dk_sum,
                         Sum& dv_sum) {
    const int first_key = work.block * kTile + warp_index() * 16, top = warpgroup * kWarpgroupRows;
    const auto windows = Windows<16>::of_keys(chunk.documents, first_key, chunk.tokens);
    const Turns<Config::takes_turns> turns(warpgroup);
    Cursor<stages> next;
    keys_landed.wait(0);
    for (int index = 0; index < work.steps; ++index) {
      const auto step = work.step(index);
      ScoreTile& destination = chunk.dscores(step.head, step.tile, work.block)[warpgroup][step.half];
      const Cursor<stages> q = next;
      next.advance();
      const Cursor<stages> dout = next;
      next.advance();

      Accumulator<16, kHalf> weights, dweights;
      ring.wait(q);
      turns.take();
      begin_products();
      multiply_async<head_dim>(weights, k.at(top, 0), streamed[q.stage].transposed(), false);
      commit_products();
      ring.wait(dout);
      begin_products();
      multiply_async<head_dim>(dweights, v.at(top, 0), streamed[dout.stage].transposed(), false);
      commit_products();
      turns.pass();

      await_products<1>(weights);
      if constexpr (!Config::scores_sum_dk) ring.release(q);
      windows.mask(weights, step.first_query());
      to_weights(weights, statistics[dout.stage].exponent, Config::scale);
      auto rounded_weights = to_operand(weights);
      const auto start_dv = [&] {
        begin_products(dv_sum, rounded_weights);
        multiply_async(dv_sum, rounded_weights, streamed[dout.stage].view());
        commit_products();
      };
      if constexpr (Config::early_dv) start_dv();
      await_products<Config::early_dv>(dweights);
      auto dscores = score_gradients(weights, dweights, statistics[dout.stage].mean);
      if constexpr (!Config::early_dv) start_dv();
      if constexpr (Config::scores_sum_dk) {
        begin_products(dk_sum, dscores);
        multiply_async(dk_sum, dscores, streamed[q.stage].view());
        commit_products();
      }
      destination.store(warp_index() % 4 * 16, 0, dscores);
      await_products<0>(dv_sum);
      if constexpr (Config::scores_sum_dk) pin(dk_sum), ring.release(q);
      ring.release(dout);
    }
  }
};

template <class Config>
TC_DEVICE void scores_backward(const CUtensorMap& q, const CUtensorMap& k, const CUtensorMap& v,
                               const CUtensorMap& dout, Matrix<const float> statistics, Matrix<bf16> dk,
                               Matrix<bf16> dv, Matrix<float> dk_carry, Matrix<float> dv_carry,
                               Matrix<const int32_t> documents, Matrix<int32_t> plan, bf16* dscores,
                               int tokens, int chunk_index) {
  static_assert(sizeof(Scores<Config>) <= Config::shared_bytes);
  auto& block = shared_storage<Scores<Config>>();
  const Chunk<Config> chunk(documents, {plan}, dscores, tokens, chunk_index);
  if (blockIdx.x >= chunk.key_items()) return;
  if (threadIdx.x == 0) block.ring.init(), block.keys_landed.init(1);
  const KeyWork<Config> work = chunk.key_work(blockIdx.x);

  const auto produce = [&] {
    block.load_keys(work, k, v);
    block.stream_queries(work, q, dout, statistics);
  };
  const auto consume = [&](int warpgroup) {
    const int row = warp_index() * 16;
    typename Scores<Config>::Sum dk_sum, dv_sum;
    if constexpr (Config::scores_sum_dk) work.begin(dk_sum, dk_carry, row, 0);
    work.begin(dv_sum, dv_carry, row, 0);
    block.consume(chunk, work, warpgroup, dk_sum, dv_sum);
    if constexpr (Config::scores_sum_dk) work.end(dk_sum, dk_carry, dk, row, 0, tokens, Config::scale);
    work.end(dv_sum, dv_carry, dv, row, 0, tokens, 1.0f);
  };
  split_roles<Config, 24>(produce, consume);
}

}  // namespace tc::attention::hopper
