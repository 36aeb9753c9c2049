// Attention among the patches of each image. The causal forward kernels compute it, on heads that are padded
// with zeros from `image_head_dim` to a `head_dim` that they take.
#pragma once

#include "common/attention.cuh"

namespace tc::attention {

// Adds the bias to q, k and v, rotates q and k, and pads every head. A thread writes one vector.
//
// A rotated vector holds four dimensions and their four partners. Queries and keys are reordered alike, so
// their scores do not change.
template <class Config>
TC_DEVICE void pad_heads(Matrix<bf16> qkv, const bf16* bias, Matrix<float> table, Matrix<bf16> padded,
                         int64_t tokens) {
  constexpr int run = kVectorSize / 2, pairs = Config::image_head_dim / 2;
  constexpr int per_head = Config::head_dim / kVectorSize, per_token = 3 * Config::heads * per_head;
  const int64_t index = int64_t{blockIdx.x} * Config::threads + threadIdx.x, token = index / per_token;
  if (token >= tokens) return;
  const int head = index % per_token / per_head, vector = index % per_head;
  float result[kVectorSize] = {};
  if (vector * kVectorSize < Config::image_head_dim) {
    const bool rotates = head < 2 * Config::heads;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int within = rotates ? vector * run + half * pairs : vector * kVectorSize + half * run;
      float values[run], biases[run];
      load(values, qkv.row(token) + head * Config::image_head_dim + within);
      load(biases, bias + head * Config::image_head_dim + within);
#pragma unroll
      for (int i = 0; i < run; ++i) result[half * run + i] = values[i] + biases[i];
    }
    if (rotates) {
      float cosine[run], sine[run];
      load(cosine, table.row(token) + vector * run);
      load(sine, table.row(token) + vector * run + pairs);
#pragma unroll
      for (int i = 0; i < run; ++i) {
        const float low = result[i], high = result[run + i];
        result[i] = low * cosine[i] - high * sine[i], result[run + i] = high * cosine[i] + low * sine[i];
      }
    }
  }
  store(padded.row(token) + head * Config::head_dim + vector * kVectorSize, result);
}

// A tile of patches, each of which sees the whole of its image. Only the heads' own dimensions are stored.
template <class Config>
struct PatchTile : QueryTile<Config> {
  TC_DEVICE PatchTile(Matrix<const int32_t> images, int tokens) : QueryTile<Config>(images, tokens) {
    const int end = images.row(1)[min(this->first_query + Config::tile_queries, tokens) - 1];
    this->stop_key = ceil_div(end, Config::step_keys) * Config::step_keys;
    this->steps = ceil_div(this->stop_key - images.row(0)[this->first_query], Config::step_keys);
  }

  template <int Rows>
  static TC_DEVICE Windows<Rows> windows(Matrix<const int32_t> images, int first_query, int tokens) {
    Windows<Rows> windows;
#pragma unroll
    for (int slot = 0; slot < windows.slots; ++slot) {
      const int query = min(first_query + Accumulator<Rows, 8>::row(slot), tokens - 1);
      windows.first[slot] = images.row(0)[query], windows.stop[slot] = images.row(1)[query];
    }
    return windows;
  }

  static constexpr int out_dim = Config::image_head_dim;
  template <int Rows>
  static TC_DEVICE Accumulator<Rows, out_dim> result(const Accumulator<Rows, Config::head_dim>& sum) {
    Accumulator<Rows, out_dim> own;
#pragma unroll
    for (int i = 0; i < Rows / 16; ++i) {
#pragma unroll
      for (int j = 0; j < out_dim / 2; ++j) own.at[i][j / 4][j % 4] = sum.at[i][j / 4][j % 4];
    }
    return own;
  }
};

}  // namespace tc::attention
