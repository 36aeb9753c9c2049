// A vision tower's kernels, but for its matmuls and attention. A group of columns is a whole row here.
#pragma once

#include "portable/column_groups.cuh"

namespace tc {

template <class Config>
TC_DEVICE PackedShare<Config> share_of(const bf16* row, bool exists = true) {
  PackedShare<Config> share;
  share.load(row, exists);
  return share;
}

// A thread takes one channel of kVectorSize neighbouring pixels.
template <class Config>
TC_DEVICE void normalise_pixels(Matrix<uint8_t> pixels, Matrix<float> levels, Matrix<bf16> out,
                                int64_t patches) {
  constexpr int per_channel = Config::area / kVectorSize, per_patch = Config::channels * per_channel;
  const int64_t index = int64_t{blockIdx.x} * Config::threads + threadIdx.x, patch = index / per_patch;
  if (patch >= patches) return;
  const int channel = index % per_patch / per_channel, first = index % per_channel * kVectorSize;
  float values[kVectorSize];
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    values[i] = levels.row(channel)[pixels.row(patch)[(first + i) * Config::channels + channel]];
  }
#pragma unroll
  for (int frame = 0; frame < Config::frames; ++frame) {
    store(out.row(patch) + (channel * Config::frames + frame) * Config::area + first, values);
  }
}

// Along one axis, the two rows or columns of a table of `Side` between which a patch lies.
template <int Side>
struct Taps {
  int index[2];
  float weight[2];

  TC_DEVICE Taps(int coordinate, int extent) {
    const float source = static_cast<float>(coordinate * (Side - 1)) / max(extent - 1, 1);
    index[0] = source, index[1] = min(index[0] + 1, Side - 1);
    weight[1] = source - index[0], weight[0] = 1.0f - weight[1];
  }
};

template <class Config>
TC_DEVICE void add_positions(Matrix<bf16> x, const bf16* bias, Matrix<bf16> table,
                             Matrix<int32_t> coordinates, Matrix<int32_t> extents, Matrix<bf16> out,
                             int64_t tokens) {
  const auto biases = share_of<Config>(bias);
  for_each_group<Config>(tokens, {x}, [&](const Group<Config>& row, const auto& shares) {
    if (!row.exists) return;
    const Taps<Config::side> down(coordinates.row(0)[row.token], extents.row(0)[row.token]);
    const Taps<Config::side> across(coordinates.row(1)[row.token], extents.row(1)[row.token]);
    Share<Config> sum = shares[0] + biases.unpacked();
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const bf16* entry = table.row(down.index[corner / 2] * Config::side + across.index[corner % 2]);
      sum = sum + share_of<Config>(entry).unpacked() * (down.weight[corner / 2] * across.weight[corner % 2]);
    }
    row.store(out, sum);
  });
}

template <class Config>
TC_DEVICE void layer_norm(Matrix<bf16> x, const bf16* weight, const bf16* bias, Matrix<bf16> out,
                          int64_t tokens) {
  const auto weights = share_of<Config>(weight), biases = share_of<Config>(bias);
  const auto ones = Share<Config>::of([](int v, int) { return Team<Config>::holds(v) ? 1.0f : 0.0f; });
  for_each_group<Config>(tokens, {x}, [&](Group<Config> row, const auto& shares) {
    const Share<Config> centred = shares[0] + ones * -shares[0].mean_product(ones);
    const float scale = rsqrtf(centred.mean_product(centred) + Config::eps);
    row.column = row.token % Config::joined * Config::width;
    row.token /= Config::joined;
    row.store(out, centred * scale * weights.unpacked() + biases.unpacked());
  });
}

template <class Config>
TC_DEVICE void bias_gelu(Matrix<bf16> x, const bf16* bias, Matrix<bf16> out, int64_t tokens) {
  const auto gelu = [](float value) {
    constexpr float kRootOfHalf = 0.70710678f, kRootOfEightOverPi = 1.59576912f;
    if constexpr (Config::by_tanh) {  // (1 + tanh(u)) / 2 is sigmoid(2u)
      return value * sigmoid(kRootOfEightOverPi * value * fmaf(0.044715f * value, value, 1.0f));
    } else {
      return 0.5f * value * (1.0f + erff(value * kRootOfHalf));
    }
  };
  const auto biases = share_of<Config>(bias);
  for_each_group<Config>(tokens, {x}, [&](const Group<Config>& row, const auto& shares) {
    row.store(out, (shares[0] + biases.unpacked()).map(gelu));
  });
}

template <class Config>
TC_DEVICE void bias_residual(Matrix<bf16> x, const bf16* bias, Matrix<bf16> residual, Matrix<bf16> out,
                             int64_t tokens) {
  const auto biases = share_of<Config>(bias);
  for_each_group<Config>(tokens, {x, residual}, [&](const Group<Config>& row, const auto& shares) {
    row.store(out, shares[0] + biases.unpacked() + shares[1]);
  });
}

template <class Config>
TC_DEVICE void bias_scatter(Matrix<bf16> x, const bf16* bias, const int32_t* places, Matrix<bf16> out,
                            int64_t tokens) {
  const auto biases = share_of<Config>(bias);
  for_each_group<Config>(tokens, {x}, [&](Group<Config> row, const auto& shares) {
    if (!row.exists || places[row.token] < 0) return;
    row.token = places[row.token];
    row.store(out, shares[0] + biases.unpacked());
  });
}

template <class Config>
TC_DEVICE void replace_rows(Matrix<bf16> x, const int32_t* chosen, Matrix<bf16> others, Matrix<bf16> out,
                            int64_t tokens) {
  for_each_group<Config>(tokens, {x}, [&](const Group<Config>& row, const auto& shares) {
    const bool is_chosen = row.exists && chosen[row.token];
    row.store(out, is_chosen ? share_of<Config>(others.row(row.token)).unpacked() : shares[0]);
  });
}

template <class Config>
TC_DEVICE void replace_rows(Matrix<bf16> x, const int32_t* chosen, Matrix<bf16> out, int64_t tokens) {
  for_each_group<Config>(tokens, {x}, [&](const Group<Config>& row, const auto& shares) {
    row.store(out, row.exists && chosen[row.token] ? Share<Config>{} : shares[0]);
  });
}

}  // namespace tc
