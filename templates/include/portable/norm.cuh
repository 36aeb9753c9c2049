// Root-mean-square norms, plain and gated. Each kernel reads and writes every activation once.
#pragma once

#include "portable/column_groups.cuh"

namespace tc {

// y = x * rsqrt(mean(x^2) + eps) * (offset + w), for one group after another.
template <class Config>
struct Norm {
  PackedShare<Config> weights;

  TC_DEVICE explicit Norm(const bf16* w) { weights.load(w); }

  static TC_DEVICE float scale(const Share<Config>& x) { return rsqrtf(x.mean_product(x) + Config::eps); }

  TC_DEVICE Share<Config> gain() const {
    return weights.unpacked().map([](float w) { return Config::offset == 0.0f ? w : Config::offset + w; });
  }

  TC_DEVICE Share<Config> forward(const Share<Config>& x) const { return x * scale(x) * gain(); }
};

// The norm's gradient. Unless Config::frozen, a block adds up dw over its groups, and `sum_columns` then adds up
// the blocks.
template <class Config>
struct NormGradient : Norm<Config> {
  using Norm<Config>::Norm;
  Share<Config> dw = {};
  Share<Config> unit;  // the latest group, scaled to a mean square of 1

  TC_DEVICE Share<Config> backward(const Group<Config>& group, const Share<Config>& dy,
                                   const Share<Config>& x) {
    const float computed = this->scale(x), scale = group.exists ? computed : 0.0f;
    unit = x * scale;
    if constexpr (!Config::frozen) dw = dw + dy * unit;
    // No change to x alters the length of `unit`, so the part of its gradient that lies along it drops out.
    const Share<Config> dunit = dy * this->gain();
    return (dunit + unit * -dunit.mean_product(unit)) * scale;
  }

  // The same for a norm that is multiplied by silu(z). It stores both gradients.
  TC_DEVICE void backward_through_gate(const Group<Config>& group, const Share<Config>& dy, const Share<Config>& x,
                                       const Share<Config>& z, Matrix<bf16> dx, Matrix<bf16> dz) {
    const Share<Config> dy_for_z = dy * z.map(silu_derivative);
    group.store(dx, backward(group, dy * z.map(silu), x));
    group.store(dz, dy_for_z * unit * this->gain());
  }

  TC_DEVICE void store_dw(Matrix<float> partial_dw) const {
    if constexpr (!Config::frozen) store_block_sum(partial_dw, dw);
  }
};

template <class Config>
TC_DEVICE void rms_norm(Matrix<bf16> x, const bf16* w, Matrix<bf16> y, int64_t tokens) {
  const Norm<Config> norm(w);
  for_each_group<Config>(tokens, {x}, [&](const Group<Config>& group, const auto& shares) {
    group.store(y, norm.forward(shares[0]));
  });
}

template <class Config>
TC_DEVICE void rms_norm_grad(Matrix<bf16> dy, Matrix<bf16> x, const bf16* w, Matrix<bf16> dx,
                             Matrix<float> partial_dw, int64_t tokens) {
  NormGradient<Config> norm(w);
  for_each_group<Config>(tokens, {dy, x}, [&](const Group<Config>& group, const auto& shares) {
    const auto& [dy, x] = shares;
    group.store(dx, norm.backward(group, dy, x));
  });
  norm.store_dw(partial_dw);
}

template <class Config>
TC_DEVICE void rms_norm_grad(Matrix<bf16> dy, Matrix<bf16> x, const bf16* w, Matrix<bf16> addend,
                             Matrix<bf16> dx, Matrix<float> partial_dw, int64_t tokens) {
  NormGradient<Config> norm(w);
  for_each_group<Config>(tokens, {dy, x, addend}, [&](const Group<Config>& group, const auto& shares) {
    const auto& [dy, x, addend] = shares;
    group.store(dx, norm.backward(group, dy, x) + addend);
  });
  norm.store_dw(partial_dw);
}

template <class Config>
TC_DEVICE void gated_rms_norm(Matrix<bf16> x, const bf16* w, Matrix<bf16> z, Matrix<bf16> y, int64_t tokens) {
  const Norm<Config> norm(w);
  for_each_group<Config>(tokens, {x, z}, [&](const Group<Config>& group, const auto& shares) {
    const auto& [x, z] = shares;
    group.store(y, norm.forward(x) * z.map(silu));
  });
}

template <class Config>
TC_DEVICE void gated_rms_norm_grad(Matrix<bf16> dy, Matrix<bf16> x, const bf16* w, Matrix<bf16> z,
                                   Matrix<bf16> dx, Matrix<float> partial_dw, Matrix<bf16> dz,
                                   int64_t tokens) {
  NormGradient<Config> norm(w);
  for_each_group<Config>(tokens, {dy, x, z}, [&](const Group<Config>& group, const auto& shares) {
    const auto& [dy, x, z] = shares;
    norm.backward_through_gate(group, dy, x, z, dx, dz);
  });
  norm.store_dw(partial_dw);
}

}  // namespace tc
