// The second kernel of each backward chunk, in fp8: dq = dscores @ k and dk = dscores.T @ q. A step takes a
// whole block of scores. A cluster is neighbouring heads for dq, and neighbouring keys for dk.
#pragma once

#include "sm90/attention_fp8.cuh"
#include "sm90/attention_roles.cuh"
#include "sm90/leading_bits.cuh"

namespace tc::attention::hopper {

template <class Config>
struct Fp8Products {
  static constexpr int head_dim = Config::head_dim, stages = Config::stages, depth = 32;
  static constexpr int fold_steps = 8;  // of dq's sum
  using Sum = LeadingBits::Sums;
  using Blocks = Chunk<Config, Fp8ScoreBlock>;

  struct Stage {
    SharedTile<head_dim, kTile, e4m3> operand;  // a head of k.T or of q.T
    Fp8ScoreBlock dscores;

    TC_DEVICE uint64_t right(int token) { return descriptor(operand.at(0, token)); }
  };

  // Shared memory.
  Stage buffers[stages];
  ClusterRing<stages, Config::cluster> ring;

  TC_DEVICE void load(Cursor<stages>& at, const Fp8ScoreBlock& dscores, const CUtensorMap& operand, int head,
                      int tile) {
    Stage& stage = buffers[at.stage];
    Barrier& landed = ring.acquire(at, sizeof(Stage));
    ptx::bulk_load(&stage.dscores, &dscores, sizeof dscores, &landed.word, Evict::first);
    load_for_cluster<Config::cluster>(stage.operand, operand, head * head_dim, tile * kTile, landed);
    at.advance();
  }

  TC_DEVICE void produce(const Blocks& chunk, const CUtensorMap& q, const CUtensorMap& k) {
    Cursor<stages> at;
    const auto for_dq = [&](const QueryWork<Config>& work) {
      const Fp8ScoreBlock* blocks = &chunk.dscores(work.head, work.tile, work.first_block);
      for (int block = work.first_block; block <= work.tile; ++block, blocks += chunk.query_heads) {
        load(at, *blocks, k, work.head / Config::group, block);
      }
    };
    const auto for_dk = [&](const KeyWork<Config>& work) {
      const int first_head = work.key_head * Config::group;
      for (int tile = work.last_tile; tile > work.last_tile - work.tiles; --tile) {
        const Fp8ScoreBlock* of_heads = &chunk.dscores(first_head, tile, work.block);
#pragma unroll 1
        for (int member = 0; member < Config::group; ++member) {
          load(at, of_heads[member], q, first_head + member, tile);
        }
      }
    };
    chunk.for_own_items(for_dq, for_dk);
    ring.drain(at);
  }

  // The scores lie the wrong way round for dq, so they pass through registers, which the matmuls hold until
  // they end. The other warpgroup keeps the tensor cores busy between steps.
  TC_DEVICE void add_to_dq(Sum& sum, Cursor<stages>& at) {
    Stage& stage = buffers[at.stage];
    Operand<16, kTile / 2> left;  // two values to each of its halves
    ring.wait(at);
#pragma unroll
    for (int i = 0; i < kTile / depth; ++i) {
      stage.dscores.load_transposed(left.at[0][i], i * depth, 16 * warp_index());
    }
    begin_products(sum, left);
#pragma unroll
    for (int i = 0; i < kTile / depth; ++i) {
      ptx::wgmma_e5m2_e4m3(&sum.at[0][0][0], left.at[0][i], stage.right(i * depth));
    }
    commit_products();
    await_products<0>(sum);
    ring.release(at);
    at.advance();
  }

  // One tile of every head of the group. A stage is released a step late, so that a matmul stays in flight.
  TC_DEVICE void add_to_dk(Sum& sum, Cursor<stages>& at, int warpgroup) {
    constexpr int across = Fp8ScoreBlock::matrix_bytes, down = kTile / 16 * across;
    Cursor<stages> previous;
#pragma unroll 1
    for (int member = 0; member < Config::group; ++member) {
      Stage& stage = buffers[at.stage];
      const uint64_t left = sm90::descriptor(stage.dscores.at[warpgroup * kHalf / 8], across, down, 0);
      ring.wait(at);
      begin_products();
#pragma unroll
      for (int query = 0; query < kTile; query += depth) {
        ptx::wgmma_e5m2_e4m3(&sum.at[0][0][0], advanced(left, query / 16 * across), stage.right(query));
      }
      commit_products();
      await_products<1>();
      if (member > 0) ring.release(previous);
      previous = at;
      at.advance();
    }
    await_products<0>(sum);
    ring.release(previous);
  }
};

template <class Config>
TC_DEVICE void fp8_products_backward(const CUtensorMap& q, const CUtensorMap& k, const float* head_scales,
                                     Matrix<const float> inverse_scales, Matrix<bf16> dq, Matrix<bf16> dk,
                                     Matrix<float> dk_carry, Matrix<const int32_t> documents,
                                     Matrix<int32_t> plan, void* dscores, int tokens, int chunk_index) {
  using Products = Fp8Products<Config>;
  static_assert(sizeof(Products) <= Config::shared_bytes);
  auto& block = shared_storage<Products>();
  const typename Products::Blocks chunk(documents, {plan}, dscores, tokens, chunk_index);
  if (blockIdx.x >= chunk.product_items()) return;
  if (threadIdx.x == 0) block.ring.init();
  const auto* scales = reinterpret_cast<const HeadScales*>(head_scales);

  const auto consume = [&](int warpgroup) {
    const int row = warp_index() * 16;
    Cursor<Config::stages> at;
    typename Products::Sum sum;
    const auto for_dq = [&](const QueryWork<Config>& work) {
      LeadingBits leading;
      sum.fill(0.0f);
#pragma unroll 1
      for (int step = 0; step <= work.tile - work.first_block; ++step) {
        // The first fold comes early, because a document's first key often outweighs all the rest.
        if (step % Products::fold_steps == 1) leading.take_from(sum);
        block.add_to_dq(sum, at);
      }
      leading.give_back(sum);
      const float* inverses = inverse_scales.row(work.head) + work.tile * kTile + row;
      const float of_query[2] = {inverse_of_scale(inverses[sum.row(0)]), inverse_of_scale(inverses[sum.row(1)])};
      const float of_keys = scales[work.head / Config::group].of_keys;
      sum.for_each([&](float& value, int slot, int) { value = value * of_keys * of_query[slot]; });
      work.end(sum, dq, row, 0, tokens);
    };
    const auto for_dk = [&](const KeyWork<Config>& work) {
      LeadingBits leading;
      work.begin(sum, dk_carry, row, 0);
      // A fold before every tile, so that where a chunk ends changes no bit.
#pragma unroll 1
      for (int tile = 0; tile < work.tiles; ++tile) {
        leading.take_from(sum);
        block.add_to_dk(sum, at, warpgroup);
      }
      leading.give_back(sum);
      work.end(sum, dk_carry, dk, row, 0, tokens, scales[work.key_head].of_queries * Config::scale);
    };
    chunk.for_own_items(for_dq, for_dk);
  };
  split_roles<Config, 40>([&] { block.produce(chunk, q, k); }, consume);
}

}  // namespace tc::attention::hopper
