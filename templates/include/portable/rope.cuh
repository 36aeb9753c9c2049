// Rotary position embeddings. A table's row holds a token's `pairs` cosines and then its `pairs` sines.
#pragma once

#include "portable/norm.cuh"

namespace tc {

// The positions by which a frequency turns: the only ones, or those along its axis.
template <class Config>
TC_DEVICE const int32_t* positions_for(const int32_t* positions, int) {
  return positions;
}

template <class Config>
TC_DEVICE const int32_t* positions_for(Matrix<int32_t> positions, int pair) {
  return positions.row(Config::axis(pair));
}

// A thread for each token and frequency.
template <class Config, class Positions>
TC_DEVICE void rope_table(Positions positions, Matrix<float> table, int64_t tokens) {
  constexpr double kInversePi = 0.318309886183790671538;
  const int64_t index = int64_t{blockIdx.x} * Config::threads + threadIdx.x, token = index / Config::pairs;
  const int pair = index % Config::pairs;
  if (token >= tokens) return;
  const float position = positions_for<Config>(positions, pair)[token];
  const float angle = position * Config::frequency(pair);
  // Angles pass 1e5, where only a double tells which part of a turn is left.
  double sine, cosine;
  sincospi(angle * kInversePi, &sine, &cosine);
  table.row(token)[pair] = cosine * Config::scale;
  table.row(token)[Config::pairs + pair] = sine * Config::scale;
}

// Rotates dimensions i and i + pairs of a head. All of them are in the lanes' first vectors, so a lane gets
// its partners' values from one other lane. Make it early: the table's loads then overlap the head's.
template <class Config>
struct Rotation {
  static constexpr int half = Config::pairs / kVectorSize;  // lanes
  static_assert(Config::pairs % kVectorSize == 0 && 2 * half <= Config::lanes && Config::lanes <= kWarpSize);
  float cosine[kVectorSize] = {}, sine[kVectorSize] = {};

  static TC_DEVICE bool rotates() { return Team<Config>::lane() < 2 * half; }

  TC_DEVICE Rotation(Matrix<float> table, const Group<Config>& group) {
    if (group.exists && rotates()) {
      const float* angles = table.row(group.token) + Team<Config>::lane() % half * kVectorSize;
      load(cosine, angles);
      load(sine, angles + Config::pairs);
    }
  }

  TC_DEVICE Share<Config> apply(Share<Config> x, bool inverse) const {
    const bool low = Team<Config>::lane() < half;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      const float partner = __shfl_sync(kAllLanes, x.at[0][i], lane_index() + (low ? half : -half));
      if (rotates()) x.at[0][i] = x.at[0][i] * cosine[i] + (low == inverse ? partner : -partner) * sine[i];
    }
    return x;
  }
};

template <class Config>
TC_DEVICE void rope(Matrix<bf16> x, Matrix<float> table, Matrix<bf16> y, int64_t tokens) {
  for_each_group<Config>(tokens, {x}, [&](const Group<Config>& group, const auto& shares) {
    group.store(y, Rotation<Config>(table, group).apply(shares[0], Config::inverse));
  });
}

template <class Config>
TC_DEVICE void norm_rope(Matrix<bf16> x, const bf16* w, Matrix<float> table, Matrix<bf16> y, int64_t tokens) {
  const Norm<Config> norm(w);
  for_each_group<Config>(tokens, {x}, [&](const Group<Config>& group, const auto& shares) {
    const Rotation<Config> rotation(table, group);
    group.store(y, rotation.apply(norm.forward(shares[0]), /*inverse=*/false));
  });
}

template <class Config>
TC_DEVICE void norm_rope_grad(Matrix<bf16> dy, Matrix<bf16> x, const bf16* w, Matrix<float> table,
                              Matrix<bf16> dx, Matrix<float> partial_dw, int64_t tokens) {
  NormGradient<Config> norm(w);
  for_each_group<Config>(tokens, {dy, x}, [&](const Group<Config>& group, const auto& shares) {
    const auto& [dy, x] = shares;
    group.store(dx, norm.backward(group, Rotation<Config>(table, group).apply(dy, /*inverse=*/true), x));
  });
  norm.store_dw(partial_dw);
}

}  // namespace tc
