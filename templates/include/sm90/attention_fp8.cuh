// What attention's backward pass needs to keep the scores' gradients in fp8: their layout and scales, and
// E4M3 copies of q and k. ops/attention/fp8.py has the same arithmetic in NumPy.
//
// fp8 matmuls want the summed tokens along both operands' rows. Every run of 16 such tokens is stored in the
// order 0, 8, 1, 9..., which is the order in which a warp has them without exchanging any.
#pragma once

#include "common/attention_chunks.cuh"
#include "portable/fp8_quantise.cuh"

namespace tc::attention {

// One head's score gradients [key, query] in E5M2, as contiguous matrices of 8 keys by 16 queries.
struct Fp8ScoreBlock {
  static constexpr int matrix_bytes = 8 * 16;
  alignas(matrix_bytes) uint8_t at[kTile / 8][kTile / 16][8][16];

  // A warp's 16 keys from `key` on, for the queries from `query` on.
  TC_DEVICE void store(int key, int query, const Accumulator<16, kHalf>& gradients) {
    uint32_t* words = reinterpret_cast<uint32_t*>(at[key / 8][query / 16]) + lane_index();
#pragma unroll
    for (int i = 0; i < kHalf / 8; ++i) {
      const int run = i / 2, slot = i % 2;
      const float *left = gradients.at[0][2 * run] + 2 * slot, *right = gradients.at[0][2 * run + 1] + 2 * slot;
      words[(slot * kTile / 16 + run) * kWarpSize] =
          ptx::pack_e5m2(left[0], right[0]) | ptx::pack_e5m2(left[1], right[1]) << 16;
    }
  }

  // 16 queries by 32 keys of the transpose, as the left operand of a matmul.
  TC_DEVICE void load_transposed(uint32_t (&operand)[4], int key, int query) const {
    uint32_t loaded[4];
    ptx::ldmatrix_transposed(loaded, at[key / 8 + lane_index() / 8][query / 16][lane_index() % 8]);
#pragma unroll
    for (int i = 0; i < 4; ++i) operand[i] = __byte_perm(loaded[i & 2], loaded[i | 1], i % 2 ? 0x7351 : 0x6240);
  }
};

// What each key head has one of, over the whole row. All start at zero, and only rise.
struct HeadScales {
  float longest_value, of_keys, of_queries;
};

// The length of one head of `measured`, and the largest magnitude in that head of `other`, for this thread's
// token. The grid is (half tile, head), and past the last token both are zero.
template <class Config>
struct HeadSizes {
  static constexpr int lanes = Config::threads / kHalf;  // to a token
  const int token = blockIdx.x * kHalf + threadIdx.x / lanes, head = blockIdx.y;
  float length = 0.0f, largest = 0.0f;

  TC_DEVICE HeadSizes(Matrix<const bf16> measured, Matrix<const bf16> other, int tokens) {
#pragma unroll
    for (int first = 0; first < Config::head_dim; first += lanes * kVectorSize) {
      if (token >= tokens) break;
      const int column = head * Config::head_dim + first + threadIdx.x % lanes * kVectorSize;
      float values[kVectorSize], others[kVectorSize];
      load(values, measured.row(token) + column);
      load(others, other.row(token) + column);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        length = fmaf(values[i], values[i], length), largest = fmaxf(largest, fabsf(others[i]));
      }
    }
    length = sqrtf(warp_sum<lanes>(length));
  }
};

template <class Config>
TC_DEVICE void measure_keys(Matrix<const bf16> k, Matrix<const bf16> v, float* head_scales, int tokens) {
  const HeadSizes<Config> sizes(v, k, tokens);
  const float longest = warp_max(sizes.length), largest = warp_max(sizes.largest);
  HeadScales& scales = reinterpret_cast<HeadScales*>(head_scales)[sizes.head];
  if (lane_index() != 0) return;
  atomicMax(reinterpret_cast<uint32_t*>(&scales.longest_value), __float_as_uint(longest));
  raise_scale(&scales.of_keys, __float_as_uint(largest));
}

// Writes the inverse of each query's scale. No score's gradient exceeds half of |dout| |v|, and E5M2 reaches
// 128 times as high as the 448 for which `scale_bits` is made.
template <class Config>
TC_DEVICE void measure_queries(Matrix<const bf16> q, Matrix<const bf16> dout, float* head_scales,
                               Matrix<float> inverse_scales, int tokens) {
  const HeadSizes<Config> sizes(dout, q, tokens);
  HeadScales& scales = reinterpret_cast<HeadScales*>(head_scales)[sizes.head / Config::group];
  const float bound = sizes.length * scales.longest_value * (Config::bound / 128);
  const float scale = __uint_as_float(scale_bits(__float_as_uint(bound)));
  if (threadIdx.x % sizes.lanes == 0) inverse_scales.row(sizes.head)[sizes.token] = inverse_of_scale(scale);
  const float largest = warp_max(sizes.largest * scale);
  if (lane_index() == 0) raise_scale(&scales.of_queries, __float_as_uint(largest));
}

// Writes x.T in E4M3, with zeros up to the end of the last tile. A query's copy carries its scale, which
// cancels that of its score gradients in dk's sum. The grid is (tile, 128 columns).
template <class Config>
TC_DEVICE void transpose_heads(Matrix<const bf16> x, const float* head_scales,
                               Matrix<const float> inverse_scales, Matrix<e4m3> transposed, int tokens) {
  const ThreadTile own(blockIdx.x, blockIdx.y);
  const int head = own.column / Config::head_dim;
  const HeadScales& scales = reinterpret_cast<const HeadScales*>(head_scales)[head / Config::group];
  const float inverse = inverse_of_scale(Config::of_queries ? scales.of_queries : scales.of_keys);
  Vector packed[ThreadTile::rows] = {};
  float factors[ThreadTile::rows];
  if constexpr (Config::of_queries) load(factors, inverse_scales.row(head) + own.row);
#pragma unroll
  for (int i = 0; i < ThreadTile::rows; ++i) {
    if (own.row + i < tokens) packed[i].load(x.row(own.row + i) + own.column);
    factors[i] = Config::of_queries ? inverse_of_scale(factors[i]) : 1.0f;
  }
#pragma unroll
  for (int j = 0; j < ThreadTile::columns; ++j) {
    const auto scaled = [&](int i) {
      return __uint_as_float(half_of_pair(packed[i].at[j / 2], j % 2)) * factors[i] * inverse;
    };
    Words<4> out;
#pragma unroll
    for (int i = 0; i < 8; i += 2) out.at[i / 2] = pack_e4m3(scaled(i), scaled(i + 8), scaled(i + 1), scaled(i + 9));
    out.store(transposed.row(own.column + j) + own.row);
  }
}

}  // namespace tc::attention
