// The first kernel of each backward chunk, by mma.sync. A block keeps kTile keys and values, 16 to a warp,
// and streams the chunk's queries past them. It sums dv, and writes the scores' gradients to the workspace.
#pragma once

#include "common/attention_chunks.cuh"
#include "portable/tile.cuh"

namespace tc::attention::portable {

template <class Config>
TC_DEVICE void scores_backward(Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> v,
                               Matrix<const bf16> dout, Matrix<const float> statistics, Matrix<bf16> dv,
                               Matrix<float> dv_carry, Matrix<const int32_t> documents, Matrix<int32_t> plan,
                               bf16* dscores, int tokens, int chunk_index) {
  constexpr int threads = Config::threads, head_dim = Config::head_dim;
  // Where shared memory is short, each step's half tile passes through in parts.
  constexpr int queries = Config::part_queries, parts = kHalf / queries;
  struct Storage {
    SharedTile<kTile, head_dim> k, v;
    SharedTile<queries, head_dim> q, dout;
    float exponents[queries], means[queries];
  };
  static_assert(offsetof(Storage, means) + sizeof(Storage::means) <= Config::shared_bytes);
  static_assert(threads == kTile / 16 * kWarpSize);
  Storage& shared = shared_storage<Storage>();

  const Chunk<Config> chunk(documents, {plan}, dscores, tokens, chunk_index);
  if (blockIdx.x >= chunk.key_items()) return;
  const KeyWork<Config> work = chunk.key_work(blockIdx.x);
  const int first_key = work.block * kTile, row = warp_index() * 16;

  // q travels with the exponents, and dout with the means.
  const auto load_part = [&](auto& tile, Matrix<const bf16> source, float* figures, auto field, int part) {
    const auto step = work.step(part / parts);
    const int offset = part % parts * queries, query = step.first_query() + offset;
    load_async<threads>(tile, source.at(query, step.head * head_dim), tokens - query);
    const QueryStatistics& of_half = QueryStatistics::of(statistics, step.head, query);
    const int own = threadIdx.x * (kVectorBytes / sizeof(float));
    if (own < queries) ptx::cp_async(figures + own, (of_half.*field) + offset + own);
    ptx::cp_async_commit();
  };
  load_async<threads>(shared.k, k.at(first_key, work.key_head * head_dim), tokens - first_key);
  load_async<threads>(shared.v, v.at(first_key, work.key_head * head_dim), tokens - first_key);
  load_part(shared.q, q, shared.exponents, &QueryStatistics::exponent, 0);

  const auto windows = Windows<16>::of_keys(documents, first_key + row, tokens);
  Accumulator<16, head_dim> dv_sum;
  work.begin(dv_sum, dv_carry, row, 0);
  for (int part = 0; part < work.steps * parts; ++part) {
    const auto step = work.step(part / parts);
    const int offset = part % parts * queries;
    ScoreTile& destination = chunk.dscores(step.head, step.tile, work.block)[row / kHalf][step.half];
    ptx::cp_async_wait<0>();
    __syncthreads();  // this q has landed, and the last dout is done with
    load_part(shared.dout, dout, shared.means, &QueryStatistics::mean, part);
    Accumulator<16, queries> weights, dweights;
    weights.fill(0.0f);
    multiply_add<head_dim>(weights, shared.k.at(row, 0), shared.q.transposed());
    windows.mask(weights, step.first_query() + offset);
    to_weights(weights, shared.exponents, Config::scale);

    ptx::cp_async_wait<0>();
    __syncthreads();  // and the other way round
    if (part + 1 < work.steps * parts) {
      load_part(shared.q, q, shared.exponents, &QueryStatistics::exponent, part + 1);
    }
    multiply_add<queries>(dv_sum, to_operand(weights), shared.dout.view());
    dweights.fill(0.0f);
    multiply_add<head_dim>(dweights, shared.v.at(row, 0), shared.dout.transposed());
    destination.store(row % kHalf, offset, score_gradients(weights, dweights, shared.means));
  }
  work.end(dv_sum, dv_carry, dv, row, 0, tokens, 1.0f);
}

}  // namespace tc::attention::portable
