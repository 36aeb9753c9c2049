// A rank's shard of weights as E4M3. ops/fp8/weights.py says why its scale is random, and gives the same bits.
#pragma once

#include "common/fp8.cuh"
#include "portable/settings.cuh"

namespace tc {

// MurmurHash3's finaliser.
TC_DEVICE uint32_t mix(uint32_t word) {
  word = (word ^ word >> 16) * 0x85ebca6b;
  word = (word ^ word >> 13) * 0xc2b2ae35;
  return word ^ word >> 16;
}

// The fraction bits of about 2^(draw / 2^16), for this update's draw of 16 bits.
TC_DEVICE uint32_t stretch_bits(const double* settings, const int64_t* seed, uint32_t salt) {
  const uint32_t step = reinterpret_cast<const Settings*>(settings)->step;
  const uint32_t draw = mix(mix(mix(mix(*seed) + (*seed >> 32)) + step) + salt) >> 16;
  return draw * (43008 + (22528 * draw >> 16)) >> 9;
}

// The elements of this rank's shard that one of the group's scales covers. A row of the grid takes a scale.
template <class Config>
struct ScaleSpan {
  static constexpr int64_t per_block = Config::threads * Config::elements;
  int index = 0;
  int64_t begin = 0, end;

  TC_DEVICE ScaleSpan(const int32_t* rank, int64_t size) : end(size) {
    if constexpr (Config::experts > 1) {
      index = blockIdx.y;
      const int64_t start = int64_t{index} * Config::expert_size - *rank % Config::ranks * size;
      begin = max(start, int64_t{0});
      if (index < Config::experts - 1) end = min(start + Config::expert_size, size);
    }
  }
};

// Blocks stride over the span. The scales are zero at the launch.
template <class Config, class Stored>
TC_DEVICE void shard_scale(const Stored* shard, const int32_t* rank, float* scales, int64_t size) {
  const ScaleSpan<Config> span(rank, size);
  uint32_t largest = 0;
  for (int64_t first = span.begin + blockIdx.x * span.per_block + threadIdx.x * Config::elements;
       first < span.end; first += gridDim.x * span.per_block) {
    float values[Config::elements];
    load(values, shard + first);
#pragma unroll
    for (const float value : values) largest = max(largest, __float_as_uint(value) & kMagnitudeBits);
  }
  largest = __reduce_max_sync(kAllLanes, largest);
  if (lane_index() == 0) raise_scale(scales + *rank % Config::ranks * Config::experts + span.index, largest);
}

// Blocks stride over an expert's span. With one scale in all, the grid covers the shard.
template <class Config, class Stored>
TC_DEVICE void quantise_shard(const Stored* shard, const int32_t* rank, const float* scales,
                              const double* settings, const int64_t* seed, e4m3* slots, float* group_scales,
                              int64_t size, uint32_t salt) {
  const ScaleSpan<Config> span(rank, size);
  uint32_t largest = 0;
  for (int i = lane_index(); i < Config::ranks; i += kWarpSize) {
    largest = max(largest, __float_as_uint(scales[i * Config::experts + span.index]));
  }
  const uint32_t stretch = stretch_bits(settings, seed, salt);
  const float scale = __uint_as_float(__reduce_max_sync(kAllLanes, largest) | stretch);
  const int64_t own = (int64_t{blockIdx.x} * Config::threads + threadIdx.x) * Config::elements;
  if (own == 0) group_scales[span.index] = scale;

  for (int64_t first = span.begin + own; first < span.end; first += gridDim.x * span.per_block) {
    float values[Config::elements];
    load(values, shard + first);
    for (float& value : values) value *= 1.0f / scale;
    Words<Config::elements / 4> out;
#pragma unroll
    for (int i = 0; i < Config::elements; i += 4) {
      out.at[i / 4] = pack_e4m3(values[i], values[i + 1], values[i + 2], values[i + 3]);
    }
    out.store(slots + *rank % Config::ranks * size + first);
    if constexpr (Config::experts == 1) break;
  }
}

}  // namespace tc
