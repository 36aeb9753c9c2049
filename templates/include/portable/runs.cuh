// Streams matrices of bf16 through registers, one run of `width` columns at a time: a row, or a head.
//
// A team of `lanes` threads takes a run, and each of them `vectors` 16-byte vectors of it. A team is either
// a power-of-two part of a warp or the whole block. The grid may be any size: blocks stride over the runs.
#pragma once

#include "common/reduce.cuh"
#include "common/vector.cuh"

namespace tc {

template <class Config>
struct Team {
  static constexpr int lanes = Config::lanes, per_block = Config::threads / lanes;
  static_assert(lanes <= kWarpSize ? kWarpSize % lanes == 0 : lanes == Config::threads);
  static_assert(Config::width % kVectorSize == 0 && lanes * Config::vectors * kVectorSize >= Config::width);

  static TC_DEVICE int index() { return threadIdx.x / lanes; }
  static TC_DEVICE int lane() { return threadIdx.x % lanes; }

  // Where this thread's `vector`-th vector starts in a run, and whether the run reaches that far.
  static TC_DEVICE int column(int vector) { return (vector * lanes + lane()) * kVectorSize; }
  static TC_DEVICE bool holds(int vector) {
    return (vector + 1) * lanes * kVectorSize <= Config::width || column(vector) < Config::width;
  }

  static TC_DEVICE float sum(float value) {
    if constexpr (lanes <= kWarpSize) return warp_sum<lanes>(value);
    else return block_sum<lanes>(value);
  }
};

// A thread's share of a run, as floats.
template <class Config>
struct Share {
  float at[Config::vectors][kVectorSize];

  // The share whose elements are element(vector, i).
  template <class Element>
  static TC_DEVICE Share of(Element element) {
    Share result;
#pragma unroll
    for (int v = 0; v < Config::vectors; ++v) {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) result.at[v][i] = element(v, i);
    }
    return result;
  }

  template <class Function>
  TC_DEVICE Share map(Function function) const {
    return of([&](int v, int i) { return function(at[v][i]); });
  }
  TC_DEVICE Share operator+(const Share& other) const {
    return of([&](int v, int i) { return at[v][i] + other.at[v][i]; });
  }
  TC_DEVICE Share operator*(const Share& other) const {
    return of([&](int v, int i) { return at[v][i] * other.at[v][i]; });
  }
  TC_DEVICE Share operator*(float factor) const {
    return of([&](int v, int i) { return at[v][i] * factor; });
  }

  // The mean of the products over the whole run. The whole block must call it.
  TC_DEVICE float mean_product(const Share& other) const {
    float sum = 0.0f;
#pragma unroll
    for (int v = 0; v < Config::vectors; ++v) {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) sum = fmaf(at[v][i], other.at[v][i], sum);
    }
    return Team<Config>::sum(sum) * (1.0f / Config::width);
  }
};

// A share as it lies in memory, in half the registers. What is outside the matrix is zero.
template <class Config>
struct PackedShare {
  Words<kVectorSize / 2> vectors[Config::vectors];

  TC_DEVICE void load(const bf16* run, bool exists = true) {
#pragma unroll
    for (int v = 0; v < Config::vectors; ++v) {
      vectors[v] = {};
      if (exists && Team<Config>::holds(v)) vectors[v].load(run + Team<Config>::column(v));
    }
  }

  TC_DEVICE Share<Config> unpacked() const {
    Share<Config> share;
#pragma unroll
    for (int v = 0; v < Config::vectors; ++v) unpack(share.at[v], vectors[v]);
    return share;
  }
};

// The `index`-th run, counted along rows. Teams past the last one still take part in shuffles and barriers.
template <class Config>
struct Run {
  uint32_t token, column;
  bool exists;

  TC_DEVICE Run(uint32_t index, uint32_t tokens)
      : token(index / Config::runs_per_row),
        column(index % Config::runs_per_row * Config::width),
        exists(token < tokens) {}

  TC_DEVICE void store(Matrix<bf16> destination, const Share<Config>& share) const {
    bf16* run = destination.row(token) + column;
#pragma unroll
    for (int v = 0; v < Config::vectors; ++v) {
      if (exists && Team<Config>::holds(v)) tc::store(run + Team<Config>::column(v), share.at[v]);
    }
  }
};

// Calls visit(run, shares) with this thread's share of each source. A thread has read its share of a run
// before it is asked to write any, so results may take the place of sources.
template <class Config, int Count, class Visit>
TC_DEVICE void for_each_run(uint32_t tokens, const Matrix<const bf16> (&sources)[Count], Visit visit) {
  constexpr int teams = Team<Config>::per_block, depth = Config::depth;
  const uint32_t runs = tokens * Config::runs_per_row, stride = gridDim.x * teams * depth;
  const auto run_at = [&](uint32_t first, int slot) {
    return Run<Config>(first + slot * teams + Team<Config>::index(), tokens);
  };

  // Loads are issued `depth` runs ahead, so that memory stays busy while a run is reduced.
  PackedShare<Config> pending[depth][Count];
  const auto request = [&](uint32_t first, int slot) {
    const Run<Config> run = run_at(first, slot);
#pragma unroll
    for (int k = 0; k < Count; ++k) pending[slot][k].load(sources[k].row(run.token) + run.column, run.exists);
  };

  uint32_t first = blockIdx.x * teams * depth;
  if constexpr (Config::prefetch) {
#pragma unroll
  for (int slot = 0; slot < depth; ++slot) request(first, slot);
  }
#pragma unroll 1
  for (; first < runs; first += stride) {
  if constexpr (!Config::prefetch) {
#pragma unroll
  for (int slot = 0; slot < depth; ++slot) request(first, slot);
  }
#pragma unroll
    for (int slot = 0; slot < depth; ++slot) {
      Share<Config> shares[Count];
#pragma unroll
      for (int k = 0; k < Count; ++k) shares[k] = pending[slot][k].unpacked();
      if constexpr (Config::prefetch) request(first + stride, slot);
      visit(run_at(first, slot), shares);
    }
  }
}

}  // namespace tc
