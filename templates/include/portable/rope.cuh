// Rotary position embeddings. A table's row holds a token's `pairs` cosines and then its `pairs` sines.
#pragma once

#include "portable/norm.cuh"

namespace tc {

// A thread for each token and frequency. documents[0] says where each token's document starts.
template <class Config>
TC_DEVICE void rope_table(Matrix<int32_t> documents, Matrix<float> table, int64_t tokens) {
  constexpr double kInversePi = 0.318309886183790671538;
  const int64_t index = int64_t{blockIdx.x} * Config::threads + threadIdx.x, token = index / Config::pairs;
  const int pair = index % Config::pairs;
  if (token >= tokens) return;
  const float angle = static_cast<float>(token - documents.row(0)[token]) * Config::frequency(pair);
  // Angles pass 1e5, where only a double tells which part of a turn is left.
  double sine, cosine;
  sincospi(angle * kInversePi, &sine, &cosine);
  table.row(token)[pair] = cosine;
  table.row(token)[Config::pairs + pair] = sine;
}

// Rotates dimensions i and i + pairs of a head. All of them are in the lanes' first vectors, so a lane gets
// its partners' values from one other lane.
template <class Config, bool Inverse>
TC_DEVICE Share<Config> rotated(Share<Config> x, const Run<Config>& run, Matrix<float> table) {
  constexpr int half = Config::pairs / kVectorSize;  // lanes
  static_assert(Config::pairs % kVectorSize == 0 && 2 * half <= Config::lanes && Config::lanes <= kWarpSize);
  const int lane = Team<Config>::lane();
  const bool low = lane < half, rotates = run.exists && lane < 2 * half;
  float partner[kVectorSize];
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    partner[i] = __shfl_sync(kAllLanes, x.at[0][i], lane_index() + (low ? half : -half));
  }
  if (rotates) {
    const float* angles = table.row(run.token) + lane % half * kVectorSize;
    float cosine[kVectorSize], sine[kVectorSize];
    load(cosine, angles);
    load(sine, angles + Config::pairs);
    const float sign = low == Inverse ? 1.0f : -1.0f;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) x.at[0][i] = x.at[0][i] * cosine[i] + sign * partner[i] * sine[i];
  }
  return x;
}

template <class Config>
TC_DEVICE void rope(Matrix<bf16> x, Matrix<float> table, Matrix<bf16> y, int64_t tokens) {
  for_each_run<Config>(tokens, {x}, [&](const Run<Config>& run, const auto& shares) {
    run.store(y, rotated<Config, Config::inverse>(shares[0], run, table));
  });
}

template <class Config>
TC_DEVICE void norm_rope(Matrix<bf16> x, const bf16* w, Matrix<float> table, Matrix<bf16> y, int64_t tokens) {
  const Norm<Config> norm(w);
  for_each_run<Config>(tokens, {x}, [&](const Run<Config>& run, const auto& shares) {
    run.store(y, rotated<Config, false>(norm.forward(shares[0]), run, table));
  });
}

template <class Config>
TC_DEVICE void norm_rope_grad(Matrix<bf16> dy, Matrix<bf16> x, const bf16* w, Matrix<float> table,
                              Matrix<bf16> dx, Matrix<float> partial_dw, int64_t tokens) {
  NormGradient<Config> norm(w);
  for_each_run<Config>(tokens, {dy, x}, [&](const Run<Config>& run, const auto& shares) {
    const auto& [dy, x] = shares;
    run.store(dx, norm.backward(run, rotated<Config, true>(dy, run, table), x));
  });
  norm.finish(partial_dw);
}

}  // namespace tc
