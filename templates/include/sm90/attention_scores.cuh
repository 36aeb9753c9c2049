// The first kernel of each backward chunk, by wgmma. A block keeps kTile keys and values and streams the
// chunk's queries past them. It sums dv, and dk too where both fit in registers, and writes the scores'
// gradients to the workspace, in bf16 or, with `Config::in_fp8`, in E5M2.
#pragma once

#include <type_traits>

#include "sm90/attention_fp8.cuh"
#include "sm90/attention_roles.cuh"

namespace tc::attention::hopper {

// The left operands that add one of a query's offsets to its column of a matmul. Each is one 8 x 8 matrix
// that stands for all 64 rows, and the matrix of zeros fills the depth up to 16.
struct OffsetSelectors {
  uint32_t matrices[2][kWarpSize], zeros[kWarpSize];

  TC_DEVICE void init() {
    if (warp_index() > 0) return;
    for (int offset = 0; offset < 2; ++offset) matrices[offset][lane_index()] = selector(Offset(offset));
    zeros[lane_index()] = 0;
    ptx::fence_async_proxy();
  }

  TC_DEVICE void add_async(Accumulator<16, kHalf>& product, const QueryOffsets& offsets, Offset offset) {
    constexpr int matrix_bytes = sizeof(zeros);
    const uint64_t left = sm90::descriptor(matrices[offset], (2 - offset) * matrix_bytes, 0, 0);
    const uint64_t right = sm90::descriptor(&offsets, 0, matrix_bytes, 0);
    ptx::Wgmma<kHalf>::issue<false, false>(&product.at[0][0][0], left, right, true);
  }
};

template <class Config>
struct Scores {
  static constexpr int head_dim = Config::head_dim, stages = Config::stages;
  static constexpr int offset_stages = ceil_div(stages, 2);
  static_assert(Config::span % Config::cluster == 0);
  static_assert(stages % 2 == 1 || Config::scores_sum_dk, "a stage released early must not free the offsets");
  using Sum = Accumulator<16, head_dim>;
  using Tile = SharedTile<kHalf, head_dim>;
  using Block = std::conditional_t<Config::in_fp8, Fp8ScoreBlock, ScoreBlock>;
  static constexpr int scale_bytes = Config::in_fp8 ? kHalf * sizeof(float) : 0;

  // Shared memory. The offsets and the selectors come first, because memcheck overlooks their strides of
  // zero, and would take them for whole operands that reach past the end.
  QueryOffsets offsets[offset_stages];  // land with q, and are free once dout is
  OffsetSelectors selectors;
  ClusterRing<stages, Config::cluster> ring;
  Barrier keys_landed;
  alignas(kVectorBytes) float inverse_scales[offset_stages][Config::in_fp8 ? kHalf : 1];  // go with the offsets
  SharedTile<kTile, head_dim> k, v;
  // q and dout alternate in one ring: at head size 256 there is room for three tiles only, and each q, done
  // with early in its step, makes way for the next dout.
  Tile streamed[stages];

  // Where a step's operands lie.
  struct Place {
    Cursor<stages> q, dout{.stage = 1};
    Cursor<offset_stages> offsets;

    TC_DEVICE void advance() {
      q = dout, q.advance();
      dout = q, dout.advance();
      offsets.advance();
    }
  };

  TC_DEVICE void load_keys(const KeyWork<Config>& work, const CUtensorMap& k_map, const CUtensorMap& v_map) {
    keys_landed.arrive_expecting(k.bytes + v.bytes);
    load_async(k, k_map, work.block * kTile, work.key_head * head_dim, keys_landed);
    load_async(v, v_map, work.block * kTile, work.key_head * head_dim, keys_landed);
  }

  TC_DEVICE void stream_queries(const KeyWork<Config>& work, const CUtensorMap& q, const CUtensorMap& dout,
                                Matrix<const bf16> all_offsets, Matrix<const float> all_inverse_scales) {
    Place at;
    for (int index = 0; index < work.steps(); ++index, at.advance()) {
      const auto step = work.step(index);
      const int query = step.first_query(), column = step.head * head_dim;
      Barrier& q_landed = ring.acquire(at.q, Tile::bytes + sizeof(QueryOffsets) + scale_bytes);
      load_for_cluster<Config::cluster>(streamed[at.q.stage], q, query, column, q_landed);
      ptx::bulk_load(&offsets[at.offsets.stage], offsets_of(all_offsets, step.head, query),
                     sizeof(QueryOffsets), &q_landed.word);
      if constexpr (Config::in_fp8) {
        ptx::bulk_load(inverse_scales[at.offsets.stage], all_inverse_scales.row(step.head) + query, scale_bytes,
                       &q_landed.word);
      }
      Barrier& dout_landed = ring.acquire(at.dout, Tile::bytes);
      load_for_cluster<Config::cluster>(streamed[at.dout.stage], dout, query, column, dout_landed);
    }
    ring.drain(at.q);
  }

  // A warpgroup's 64 keys against 64 queries. Each stretch of arithmetic runs beside a matmul.
  TC_DEVICE void step(Place at, const Turns& turns, const Windows<16>& windows, int first_query,
                      Block& destination, int half, Sum& dk_sum, Sum& dv_sum) {
    Tile &q = streamed[at.q.stage], &dout = streamed[at.dout.stage];
    const auto start = [&](Accumulator<16, kHalf>& product, auto& keys, Tile& queries, Offset offset) {
      begin_products();
      multiply_async<head_dim>(product, keys.at(turns.warpgroup * kHalf, 0), queries.transposed(), false);
      selectors.add_async(product, offsets[at.offsets.stage], offset);
      commit_products();
    };
    const auto start_sum = [](Sum& sum, Operand<16, kHalf>& left, Tile& right) {
      begin_products(sum, left);
      multiply_async(sum, left, right.view());
      commit_products();
    };

    Accumulator<16, kHalf> weights, dweights;
    ring.wait(at.q);
    turns.take();
    start(weights, k, q, kOfScores);
    ring.wait(at.dout);
    start(dweights, v, dout, kOfDweights);
    turns.pass();

    await_products<1>(weights);
    if constexpr (!Config::scores_sum_dk) ring.release(at.q);
    windows.mask(weights, first_query);
    to_weights(weights, Config::scale);
    Operand<16, kHalf> rounded_weights = to_operand(weights);
    start_sum(dv_sum, rounded_weights, dout);

    if constexpr (Config::in_fp8) {
      weights.for_each_pair([&](float& first, float& second, int, int query) {
        float inverses[2];
        load(inverses, &inverse_scales[at.offsets.stage][query]);
        first *= inverses[0], second *= inverses[1];
      });
      await_products<1>(dweights);
      destination.store(warp_index() * 16, half * kHalf, exact_score_gradients(weights, dweights));
    } else {
      await_products<1>(dweights);
      Operand<16, kHalf> dscores = score_gradients(weights, dweights);
      if constexpr (Config::scores_sum_dk) start_sum(dk_sum, dscores, q);
      destination[turns.warpgroup][half].store(warp_index() % 4 * 16, 0, dscores);
    }

    await_products<0>(dv_sum);
    if constexpr (Config::scores_sum_dk) pin(dk_sum), ring.release(at.q);
    ring.release(at.dout);
  }

  // In the order of `work.step`, but looking each tile's place in the workspace up only once.
  TC_DEVICE void consume(const Chunk<Config, Block>& chunk, const KeyWork<Config>& work, int warpgroup,
                         Sum& dk_sum, Sum& dv_sum) {
    const int first_key = work.block * kTile + warp_index() * 16;
    const auto windows = Windows<16>::of_keys(chunk.documents, first_key, chunk.tokens);
    const Turns turns(warpgroup);
    Place at;
    keys_landed.wait(0);
    for (int tile = work.last_tile; tile > work.last_tile - work.tiles; --tile) {
      Block* of_heads = &chunk.dscores(work.key_head * Config::group, tile, work.block);
#pragma unroll 1
      for (uint32_t index = 0; index < 2 * Config::group; ++index, at.advance()) {
        const int member = index / 2, half = index % 2, first_query = tile * kTile + half * kHalf;
        step(at, turns, windows, first_query, of_heads[member], half, dk_sum, dv_sum);
      }
    }
  }
};

template <class Config>
TC_DEVICE void scores_backward(const CUtensorMap& q, const CUtensorMap& k, const CUtensorMap& v,
                               const CUtensorMap& dout, Matrix<const bf16> offsets, Matrix<bf16> dk,
                               Matrix<bf16> dv, Matrix<float> dk_carry, Matrix<float> dv_carry,
                               Matrix<const int32_t> documents, Matrix<int32_t> plan, void* dscores,
                               int tokens, int chunk_index, Matrix<const float> inverse_scales = {}) {
  static_assert(sizeof(Scores<Config>) <= Config::shared_bytes);
  auto& block = shared_storage<Scores<Config>>();
  const Chunk<Config, typename Scores<Config>::Block> chunk(documents, {plan}, dscores, tokens, chunk_index);
  if (blockIdx.x >= chunk.key_items()) return;
  if (threadIdx.x == 0) block.ring.init(), block.keys_landed.init(1);
  block.selectors.init();
  const KeyWork<Config> work = chunk.key_work(blockIdx.x);

  const auto produce = [&] {
    block.load_keys(work, k, v);
    block.stream_queries(work, q, dout, offsets, inverse_scales);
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
