// Reductions in a fixed order, so that results never depend on timing. Every thread gets the same bits.
#pragma once

#include "common/math.cuh"

namespace tc {

struct Sum {
  template <class T>
  TC_DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Max {
  TC_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  TC_DEVICE int operator()(int a, int b) const { return max(a, b); }
};

// Over each aligned group of `Lanes` lanes. The whole warp must call it.
template <int Lanes = kWarpSize, class T, class Combine>
TC_DEVICE T warp_reduce(T value, Combine combine) {
  static_assert(Lanes <= kWarpSize && (Lanes & (Lanes - 1)) == 0);
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <int Lanes = kWarpSize, class T>
TC_DEVICE T warp_sum(T value) { return warp_reduce<Lanes>(value, Sum{}); }

template <int Lanes = kWarpSize, class T>
TC_DEVICE T warp_max(T value) { return warp_reduce<Lanes>(value, Max{}); }

// The sum over this lane and those before it.
template <class T>
TC_DEVICE T warp_running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += before;
  }
  return value;
}

// Over a block of `Threads` threads, all of which must call it. Calls may follow each other directly.
template <int Threads, class T, class Combine>
TC_DEVICE T block_reduce(T value, Combine combine) {
  static_assert(Threads % kWarpSize == 0);
  constexpr int warps = Threads / kWarpSize;
  value = warp_reduce(value, combine);
  if constexpr (warps > 1) {
    __shared__ T of_warp[warps];
    __syncthreads();  // the previous call's readers are done
    if (lane_index() == 0) of_warp[warp_index()] = value;
    __syncthreads();
    value = of_warp[0];
#pragma unroll
    for (int warp = 1; warp < warps; ++warp) value = combine(value, of_warp[warp]);
  }
  return value;
}

template <int Threads, class T>
TC_DEVICE T block_sum(T value) { return block_reduce<Threads>(value, Sum{}); }

template <int Threads, class T>
TC_DEVICE T block_max(T value) { return block_reduce<Threads>(value, Max{}); }

}  // namespace tc
