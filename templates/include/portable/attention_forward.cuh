// Attention's forward pass by mma.sync. A block keeps a tile of queries and streams their keys and values
// past it; values load while scores are computed, and the next keys while values are summed.
#pragma once

#include "common/attention.cuh"
#include "portable/tile.cuh"

namespace tc::attention::portable {

template <class Config, class Queries = QueryTile<Config>>
TC_DEVICE void forward(Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> v,
                       Matrix<const int32_t> documents, Matrix<bf16> out, Matrix<float> logsumexp,
                       int tokens) {
  constexpr int threads = Config::threads, head_dim = Config::head_dim, step_keys = Config::step_keys;
  constexpr int warp_queries = Config::tile_queries / (threads / kWarpSize);
  struct Storage {
    SharedTile<Config::tile_queries, head_dim> q;
    SharedTile<step_keys, head_dim> k, v;
  };
  static_assert(sizeof(Storage) <= Config::shared_bytes);
  static_assert(Config::tile_queries % step_keys == 0, "a step must not begin before the first token");
  Storage& shared = shared_storage<Storage>();

  const Queries tile(documents, tokens);
  const int row = warp_index() * warp_queries, query = tile.first_query + row;
  const auto load_step = [&](auto& destination, Matrix<const bf16> source, int step) {
    const int key = tile.first_key(step);
    load_async<threads>(destination, source.at(key, tile.key_head * head_dim), tokens - key);
    ptx::cp_async_commit();
  };
  load_async<threads>(shared.q, q.at(tile.first_query, tile.head * head_dim), tokens - tile.first_query);
  load_step(shared.k, k, 0);

  const auto windows = Queries::template windows<warp_queries>(documents, query, tokens);
  RunningSoftmax<warp_queries> softmax;
  Accumulator<warp_queries, head_dim> sum;
  sum.fill(0.0f);
  for (int step = 0; step < tile.steps; ++step) {
    ptx::cp_async_wait<0>();
    __syncthreads();  // these keys have landed, and the last values are done with
    load_step(shared.v, v, step);
    Accumulator<warp_queries, step_keys> scores;
    scores.fill(0.0f);
    multiply_add<head_dim>(scores, shared.q.at(row, 0), shared.k.transposed());

    ptx::cp_async_wait<0>();
    __syncthreads();  // and the other way round
    if (step + 1 < tile.steps) load_step(shared.k, k, step + 1);
    windows.mask(scores, tile.first_key(step));
    softmax.weigh(scores, Config::scale);
    softmax.rescale(sum);
    multiply_add<step_keys>(sum, to_operand(scores), shared.v.view());
  }
  softmax.finish(sum, logsumexp.row(tile.head) + query, tokens - query);
  auto&& result = Queries::result(sum);
  store_rows(out.at(query, tile.head * Queries::out_dim), result, tokens - query);
}

}  // namespace tc::attention::portable
