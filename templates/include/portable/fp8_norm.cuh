// The norms whose results go to fp8 matmuls. They find those results' scales as they write them, and their
// gradients can take an fp8 matmul's unscaled sums.
#pragma once

#include "common/fp8.cuh"
#include "portable/fp8_rescale.cuh"
#include "portable/norm.cuh"

namespace tc {

// Writes a result, and raises its scales, which are zero at the launch. The grid must stride by whole rows, so
// that a thread sees the same columns at every step.
template <class Config>
struct ScaledResult {
  static constexpr int slots = Config::groups_per_row == 1 ? 1 : Config::depth;
  Matrix<bf16> destination;
  float *row_scales, *column_scales;
  ColumnMaxima maxima[slots][Config::vectors];
  int next_slot = 0;  // a constant, once a step's groups are unrolled

  // The whole warp must call it.
  TC_DEVICE void store(const Group<Config>& group, const Share<Config>& share) {
    uint32_t of_row = 0;
#pragma unroll
    for (int v = 0; v < Config::vectors; ++v) {
      if (!group.exists || !Team<Config>::holds(v)) continue;
      const Vector vector = pack(share.at[v]);
      vector.store(destination.row(group.token) + group.column + Team<Config>::column(v));
      if constexpr (Config::of_rows) of_row = ptx::larger_magnitudes(of_row, largest_pair(vector));
      if constexpr (Config::of_columns) maxima[next_slot][v].note(vector);
    }
    next_slot = (next_slot + 1) % slots;
    if constexpr (Config::of_rows) {
      constexpr int lanes = Config::lanes < kWarpSize ? Config::lanes : kWarpSize;
      const int largest = warp_max<lanes>(int(larger_of_pair(of_row)));
      if (group.exists && lane_index() % lanes == 0) raise_scale(row_scales + group.token, largest);
    }
  }

  TC_DEVICE void finish() const {
    const uint32_t first = (blockIdx.x * Team<Config>::per_block + Team<Config>::index()) * Config::depth;
#pragma unroll
    for (int slot = 0; Config::of_columns && slot < slots; ++slot) {
#pragma unroll
      for (int v = 0; v < Config::vectors; ++v) {
        const int column = Group<Config>(first, slot, 0).column + Team<Config>::column(v);
        maxima[slot][v].raise_scales(column_scales, Team<Config>::holds(v) ? column : -1);
      }
    }
  }
};

template <class Config>
TC_DEVICE void rms_norm_with_scales(Matrix<bf16> x, const bf16* w, Matrix<bf16> y, float* row_scales,
                                    float* column_scales, int64_t tokens) {
  const Norm<Config> norm(w);
  ScaledResult<Config> result{y, row_scales, column_scales};
  for_each_group<Config>(tokens, {x}, [&](const Group<Config>& group, const auto& shares) {
    result.store(group, norm.forward(shares[0]));
  });
  result.finish();
}

template <class Config>
TC_DEVICE void gated_rms_norm_with_scales(Matrix<bf16> x, const bf16* w, Matrix<bf16> z, Matrix<bf16> y,
                                          float* row_scales, float* column_scales, int64_t tokens) {
  const Norm<Config> norm(w);
  ScaledResult<Config> result{y, row_scales, column_scales};
  for_each_group<Config>(tokens, {x, z}, [&](const Group<Config>& group, const auto& shares) {
    const auto& [x, z] = shares;
    result.store(group, norm.forward(x) * z.map(silu));
  });
  result.finish();
}

template <class Config>
TC_DEVICE void rms_norm_grad_with_scales(Matrix<bf16> dy, Matrix<bf16> x, const bf16* w, Matrix<bf16> addend,
                                         Matrix<bf16> dx, Matrix<float> partial_dw, float* row_scales,
                                         float* column_scales, int64_t tokens) {
  NormGradient<Config> norm(w);
  ScaledResult<Config> result{dx, row_scales, column_scales};
  for_each_group<Config>(tokens, {dy, x, addend}, [&](const Group<Config>& group, const auto& shares) {
    const auto& [dy, x, addend] = shares;
    result.store(group, norm.backward(group, dy, x) + addend);
  });
  result.finish();
  norm.store_dw(partial_dw);
}

// Calls visit(group, dy, x, other), where dy is what `rescale` would have made of `sums`.
template <class Config, class Visit>
TC_DEVICE void for_each_group_of_sums(uint32_t tokens, Matrix<bf16> sums, const Pending<Config>& pending,
                                      Matrix<bf16> x, Matrix<bf16> other, Visit visit) {
  const auto scale_and_visit = [&](const Group<Config>& group, const auto& shares) {
    const float row_scale = pending.row_scales[min(group.token, tokens - 1)];
    const Share<Config>& terms = shares[2 + Pending<Config>::adds];
    const auto scaled = [&](int v, int i) { return pending.scaled(shares[0].at[v][i], row_scale, terms.at[v][i]); };
    auto dy = Share<Config>::of(scaled);
#pragma unroll
    for (int v = 0; v < Config::vectors; ++v) unpack(dy.at[v], pack(dy.at[v]));
    visit(group, dy, shares[1], shares[2]);
  };
  if constexpr (Pending<Config>::adds) {
    for_each_group<Config>(tokens, {sums, x, other, pending.addend}, scale_and_visit);
  } else {
    for_each_group<Config>(tokens, {sums, x, other}, scale_and_visit);
  }
}

template <class Config>
TC_DEVICE void rms_norm_grad_with_scales(Matrix<bf16> sums, Matrix<bf16> x, const bf16* w, Matrix<bf16> addend,
                                         const float* sum_scales, const float* weight_scale,
                                         Matrix<bf16> sum_addend, Matrix<bf16> dx, Matrix<float> partial_dw,
                                         float* row_scales, float* column_scales, int64_t tokens) {
  NormGradient<Config> norm(w);
  ScaledResult<Config> result{dx, row_scales, column_scales};
  const auto visit = [&](const auto& group, const auto& dy, const auto& x, const auto& addend) {
    result.store(group, norm.backward(group, dy, x) + addend);
  };
  for_each_group_of_sums<Config>(tokens, sums, {sum_scales, weight_scale, sum_addend}, x, addend, visit);
  result.finish();
  norm.store_dw(partial_dw);
}

template <class Config>
TC_DEVICE void gated_rms_norm_grad_of_sums(Matrix<bf16> sums, Matrix<bf16> x, const bf16* w, Matrix<bf16> z,
                                           const float* sum_scales, const float* weight_scale,
                                           Matrix<bf16> sum_addend, Matrix<bf16> dx, Matrix<float> partial_dw,
                                           Matrix<bf16> dz, int64_t tokens) {
  NormGradient<Config> norm(w);
  const auto visit = [&](const auto& group, const auto& dy, const auto& x, const auto& z) {
    norm.backward_through_gate(group, dy, x, z, dx, dz);
  };
  for_each_group_of_sums<Config>(tokens, sums, {sum_scales, weight_scale, sum_addend}, x, z, visit);
  norm.store_dw(partial_dw);
}

}  // namespace tc
