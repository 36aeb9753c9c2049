// Wide loads and stores between memory, global or shared, and arrays of floats.
#pragma once

#include "common/math.cuh"

namespace tc {

constexpr int kVectorBytes = 16;
constexpr int kVectorSize = kVectorBytes / sizeof(bf16);

// Moves `Count` words in the widest accesses that divide them. Memory must be aligned to that width.
template <int Count>
struct Words {
  static constexpr int width = Count % 4 == 0 ? 4 : Count % 2 == 0 ? 2 : 1;
  uint32_t at[Count];

  TC_DEVICE void load(const void* source) {
#pragma unroll
    for (int i = 0; i < Count; i += width) {
      if constexpr (width == 4) {
        const uint4 v = static_cast<const uint4*>(source)[i / 4];
        at[i] = v.x, at[i + 1] = v.y, at[i + 2] = v.z, at[i + 3] = v.w;
      } else if constexpr (width == 2) {
        const uint2 v = static_cast<const uint2*>(source)[i / 2];
        at[i] = v.x, at[i + 1] = v.y;
      } else {
        at[i] = static_cast<const uint32_t*>(source)[i];
      }
    }
  }

  TC_DEVICE void store(void* destination) const {
#pragma unroll
    for (int i = 0; i < Count; i += width) {
      if constexpr (width == 4) {
        // As one integer: at some addresses nvcc 13.0 splits the store of a uint4 into four.
        const uint4 v = make_uint4(at[i], at[i + 1], at[i + 2], at[i + 3]);
        static_cast<__uint128_t*>(destination)[i / 4] = __builtin_bit_cast(__uint128_t, v);
      } else if constexpr (width == 2) {
        static_cast<uint64_t*>(destination)[i / 2] =
            __builtin_bit_cast(uint64_t, make_uint2(at[i], at[i + 1]));
      } else {
        static_cast<uint32_t*>(destination)[i] = at[i];
      }
    }
  }
};

// `Words<N / 2>` holds N bf16 values in half the registers that floats would take.
template <int N>
TC_DEVICE void unpack(float (&values)[N], const Words<N / 2>& pairs) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    const float2 pair = unpack(pairs.at[i]);
    values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
  }
}

template <int N>
TC_DEVICE Words<N / 2> pack(const float (&values)[N]) {
  Words<N / 2> pairs;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) pairs.at[i] = pack(values[2 * i], values[2 * i + 1]);
  return pairs;
}

template <int N>
TC_DEVICE void load(float (&values)[N], const bf16* source) {
  if constexpr (N == 1) {
    values[0] = __bfloat162float(*source);
  } else {
    static_assert(N % 2 == 0);
    Words<N / 2> pairs;
    pairs.load(source);
    unpack(values, pairs);
  }
}

template <int N>
TC_DEVICE void store(bf16* destination, const float (&values)[N]) {
  if constexpr (N == 1) {
    *destination = __float2bfloat16_rn(values[0]);
  } else {
    static_assert(N % 2 == 0);
    pack(values).store(destination);
  }
}

template <int N>
TC_DEVICE void load(float (&values)[N], const float* source) {
  Words<N> words;
  words.load(source);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = __uint_as_float(words.at[i]);
}

template <int N>
TC_DEVICE void store(float* destination, const float (&values)[N]) {
  Words<N> words;
#pragma unroll
  for (int i = 0; i < N; ++i) words.at[i] = __float_as_uint(values[i]);
  words.store(destination);
}

}  // namespace tc
