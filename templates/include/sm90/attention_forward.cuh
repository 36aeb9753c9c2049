// Attention's forward pass by wgmma. A block keeps one head's tile of queries and streams keys and values
// past it; a cluster is neighbouring heads of one group.
#pragma once

#include "common/attention.cuh"
#include "sm90/attention_roles.cuh"

namespace tc::attention::hopper {

template <class Config>
struct Forward {
  static constexpr int head_dim = Config::head_dim, step_keys = Config::step_keys, stages = Config::stages;
  static_assert(Config::tile_queries == 2 * kWarpgroupRows);

  struct Stream {
    using Tile = SharedTile<step_keys, head_dim>;
    Tile (&tiles)[stages];
    ClusterRing<stages, Config::cluster>& ring;
    Cursor<stages> at = {};

    TC_DEVICE void load(const CUtensorMap& map, int key, int column) {
      load_for_cluster<Config::cluster>(tiles[at.stage], map, key, column, ring.acquire(at, Tile::bytes));
      at.advance();
    }

    TC_DEVICE Tile& wait() {
      ring.wait(at);
      return tiles[at.stage];
    }

    TC_DEVICE void release() {
      ring.release(at);
      at.advance();
    }
  };

  // Shared memory.
  SharedTile<Config::tile_queries, head_dim> q;
  typename Stream::Tile k[stages], v[stages];
  ClusterRing<stages, Config::cluster> k_ring, v_ring;
  Barrier q_landed;

  // Values are needed a step later than their keys, and are loaded in that order.
  TC_DEVICE void produce(const QueryTile<Config>& tile, const CUtensorMap& q_map, const CUtensorMap& k_map,
                         const CUtensorMap& v_map) {
    q_landed.arrive_expecting(q.bytes);
    load_async(q, q_map, tile.first_query, tile.head * head_dim, q_landed, Evict::first);
    Stream keys{k, k_ring}, values{v, v_ring};
    for (int step = 0; step <= tile.steps; ++step) {
      if (step < tile.steps) keys.load(k_map, tile.first_key(step), tile.key_head * head_dim);
      if (step > 0) values.load(v_map, tile.first_key(step - 1), tile.key_head * head_dim);
    }
    k_ring.drain(keys.at);
    v_ring.drain(values.at);
  }

  // Each step scores its keys and sums the values of the step before, which hides part of its softmax.
  template <class Queries>
  TC_DEVICE void consume(const Queries& tile, int warpgroup, const Windows<16>& windows,
                         RunningSoftmax<16>& softmax, Accumulator<16, head_dim>& sum) {
    constexpr int depth = ceil_div(Queries::out_dim, 16) * 16;  // the rest of a padded head is zeros
    Stream keys{k, k_ring}, values{v, v_ring};
    Accumulator<16, step_keys> scores;
    Operand<16, step_keys> weights;
    const auto start_scores = [&] {
      const auto right = keys.wait().transposed();
      begin_products();
      multiply_async<depth>(scores, q.at(warpgroup * kWarpgroupRows, 0), right, false);
      commit_products();
    };
    const auto start_sum = [&] {
      const auto right = values.wait().view();
      begin_products(sum, weights);
      multiply_async(sum, weights, right);
      commit_products();
    };
    const auto weigh = [&](int step) {
      keys.release();
      windows.mask(scores, tile.first_key(step));
      softmax.weigh(scores, Config::scale);
    };

    const Turns turns(warpgroup);
    sum.fill(0.0f);
    q_landed.wait(0);
    start_scores();
    await_products<0>(scores);
    weigh(0);
    weights = to_operand(scores);
    for (int step = 1; step < tile.steps; ++step) {
      turns.take();
      start_scores();
      start_sum();
      turns.pass();
      await_products<1>(scores);
      weigh(step);
      // ptxas would hoist the wait for the sum above the softmax, but not across this wait's loop.
      pin(scores);
      if (step + 1 < tile.steps) keys.wait();
      await_products<0>(sum);
      values.release();
      softmax.rescale(sum);
      weights = to_operand(scores);
    }
    start_sum();
    await_products<0>(sum);
    values.release();
  }
};

template <class Config, class Queries = QueryTile<Config>>
TC_DEVICE void forward(const CUtensorMap& q, const CUtensorMap& k, const CUtensorMap& v,
                       Matrix<const int32_t> documents, Matrix<bf16> out, Matrix<float> logsumexp,
                       int tokens) {
  static_assert(sizeof(Forward<Config>) <= Config::shared_bytes);
  auto& block = shared_storage<Forward<Config>>();
  if (threadIdx.x == 0) block.k_ring.init(), block.v_ring.init(), block.q_landed.init(1);
  const Queries tile(documents, tokens);

  const auto consume = [&](int warpgroup) {
    const int query = tile.first_query + warp_index() * 16;
    RunningSoftmax<16> softmax;
    Accumulator<16, Config::head_dim> sum;
    block.consume(tile, warpgroup, Queries::template windows<16>(documents, query, tokens), softmax, sum);
    softmax.finish(sum, logsumexp.row(tile.head) + query, tokens - query);
    auto&& result = Queries::result(sum);
    store_rows(out.at(query, tile.head * Queries::out_dim), result, tokens - query);
  };
  split_roles<Config, 24>([&] { block.produce(tile, q, k, v); }, consume);
}

}  // namespace tc::attention::hopper
