// SwiGLU and its derivative between fp8 matmuls. Config has a flag for each result, which says if it is written.
#pragma once

#include "common/compressed.cuh"
#include "portable/fp8_quantise.cuh"
#include "portable/fp8_rescale.cuh"
#include "portable/fp8_scales.cuh"
#include "portable/pointwise.cuh"

namespace tc::swiglu {

constexpr int kGroup = 2 * kVectorSize;  // the values that are compressed together

TC_DEVICE Words<2> to_e4m3(const Vector& vector, float scale) {
  float x[kVectorSize];
  unpack(x, vector);
  const float inverse = inverse_of_scale(scale);
#pragma unroll
  for (float& value : x) value *= inverse;
  return {pack_e4m3(x[0], x[1], x[2], x[3]), pack_e4m3(x[4], x[5], x[6], x[7])};
}

// A block takes a row, and a thread one group of its columns after another.
template <class Config>
TC_DEVICE void forward(Matrix<const bf16> gate_up, const float* sum_scales, const float* weight_scale,
                       Matrix<const bf16> sum_addend, Matrix<bf16> hidden, float* scales, Matrix<e4m3> copy,
                       Matrix<uint8_t> compressed) {
  constexpr int width = Config::width, groups = width / kGroup;
  using Group = Words<kGroup / 2>;
  struct Row {
    Vector at[2][groups];
  };
  static_assert(!Config::hidden_e4m3_rows || sizeof(Row) <= Config::shared_bytes);
  const int row = blockIdx.x;
  const Pending<Config> pending(sum_scales, weight_scale, sum_addend);
  uint32_t largest = 0;
#pragma unroll 1
  for (int group = threadIdx.x; group < groups; group += Config::threads) {
    const int column = group * kGroup;
    const auto gate_sums = pending.template read<kGroup>(gate_up, row, column);
    const auto up_sums = pending.template read<kGroup>(gate_up, row, width + column);
    const Group gate = pending.scaled(gate_sums), up = pending.scaled(up_sums);
    if constexpr (Config::gate_up_compressed) {
      Compressed::of([&](int i) { return gate.at[i]; }).words.store(compressed.row(row) + column);
      Compressed::of([&](int i) { return up.at[i]; }).words.store(compressed.row(row) + width + column);
    }
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      Vector result;
#pragma unroll
      for (int i = 0; i < kVectorSize / 2; ++i) {
        const float2 g = unpack(gate.at[4 * v + i]), u = unpack(up.at[4 * v + i]);
        result.at[i] = pack(silu(g.x) * u.x, silu(g.y) * u.y);
      }
      if constexpr (Config::hidden_bf16) result.store(hidden.row(row) + column + v * kVectorSize);
      if constexpr (Config::hidden_e4m3_rows) result.store(&shared_storage<Row>().at[v][group]);
      largest = ptx::larger_magnitudes(largest, largest_pair(result));
    }
  }
  if constexpr (Config::hidden_scales_rows) {
    const float scale = __uint_as_float(scale_bits(block_max<Config::threads>(int(larger_of_pair(largest)))));
    if (threadIdx.x == 0) scales[row] = scale;
    for (int group = threadIdx.x; Config::hidden_e4m3_rows && group < groups; group += Config::threads) {
      Vector halves[2];
      for (int v = 0; v < 2; ++v) halves[v].load(&shared_storage<Row>().at[v][group]);
      const auto left = to_e4m3(halves[0], scale), right = to_e4m3(halves[1], scale);
      Words<4>{left.at[0], left.at[1], right.at[0], right.at[1]}.store(copy.row(row) + group * kGroup);
    }
  }
}

// The derivative at a vector of columns. `Kept` is bf16, or a byte if gate_up is compressed.
template <class Config, class Kept>
struct Derivative {
  enum { kGate, kUp, kHidden, kResults };
  static constexpr bool compressed = sizeof(Kept) == 1;
  struct Operands {
    typename Pending<Config>::template Sums<kVectorSize> dhidden;
    Vector gate, up;  // if compressed, the whole groups
  };
  struct Results {
    Vector at[kResults];
  };

  Matrix<const bf16> dhidden;
  Matrix<Kept> gate_up;
  Pending<Config> pending;
  int width;

  TC_DEVICE Operands read(int row, int column) const {
    Operands operands{pending.template read<kVectorSize>(dhidden, row, column)};
    const Kept* gate = gate_up.row(row) + (compressed ? column & -kGroup : column);
    operands.gate.load(gate);
    operands.up.load(gate + width);
    return operands;
  }

  static TC_DEVICE void widen(float (&values)[kVectorSize], const Vector& kept, int column) {
    if constexpr (compressed) {
      const bool second = column & kVectorSize;
      const Compressed own{{second ? kept.at[2] : kept.at[0], second ? kept.at[3] : kept.at[1]}};
      const float step = Compressed{kept}.step();
#pragma unroll
      for (int i = 0; i < kVectorSize / 2; ++i) {
        const float2 pair = own.pair(i, step);
        values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
      }
    } else {
      unpack(values, kept);
    }
  }

  TC_DEVICE Results operator()(const Operands& operands, int column) const {
    float dy[kVectorSize], gate[kVectorSize], up[kVectorSize], results[kResults][kVectorSize];
    unpack(dy, pending.scaled(operands.dhidden));
    widen(gate, operands.gate, column);
    widen(up, operands.up, column);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      results[kGate][i] = functions::silu_grad(dy[i] * up[i], gate[i]);
      results[kUp][i] = dy[i] * silu(gate[i]);
      results[kHidden][i] = silu(gate[i]) * up[i];
    }
    return {{pack(results[kGate]), pack(results[kUp]), pack(results[kHidden])}};
  }
};

template <bool OfRows>
struct RowScan {
  static constexpr int threads = 128;
  static constexpr bool of_rows = OfRows, of_columns = false;
};

// Finds the scales, which are zero at the launch. A thread reads its vectors of a row before it writes there,
// so the bf16 results may take the inputs' places.
template <class Config, class Kept>
TC_DEVICE void backward(Matrix<const bf16> dhidden, Matrix<Kept> gate_up, const float* sum_scales,
                        const float* weight_scale, Matrix<const bf16> sum_addend, Matrix<bf16> dgate_up,
                        float* row_scales, float* column_scales, Matrix<bf16> hidden, float* hidden_scales,
                        int rows, int columns, int batches) {
  using Scan = RowScan<Config::dgate_up_scales_rows>;
  static_assert(Scan::threads == Config::threads);
  const Derivative<Config, Kept> derivative{dhidden, gate_up, {sum_scales, weight_scale, sum_addend}, columns};
  ColumnMaxima of_gate, of_up, of_hidden;
  const auto read = [&](int row, int column) { return derivative.read(row, column); };
  const auto finish = [&](const auto& operands, int row, int column) {
    const auto results = derivative(operands, column);
    const auto& [dgate, dup, again] = results.at;
    if constexpr (Config::dgate_up_bf16) {
      dgate.store(dgate_up.row(row) + column);
      dup.store(dgate_up.row(row) + columns + column);
    }
    if constexpr (Config::hidden_bf16) again.store(hidden.row(row) + column);
    of_gate.note(dgate), of_up.note(dup), of_hidden.note(again);
    ColumnMaxima of_both{dgate};
    of_both.note(dup);
    return of_both.pairs;
  };
  scan_for_scales<Scan, 4>(row_scales, nullptr, rows, columns, batches, read, finish);
  const int first = (blockIdx.x * Config::threads + threadIdx.x) * kVectorSize, own = first < columns ? first : -1;
  if constexpr (Config::dgate_up_scales_columns) {
    of_gate.raise_scales(column_scales, own);
    of_up.raise_scales(column_scales + columns, own);
  }
  if constexpr (Config::hidden_scales_columns) of_hidden.raise_scales(hidden_scales, own);
}

struct TransposedCopy {
  static constexpr bool by_rows = false, by_columns = true;
};

// A block derives a tile of each result. Its threads write the plain copy as they go, and then a warp writes
// each transposed one from shared memory. The grid is (tiles down a band, tiles across, bands).
template <class Config, class Kept>
TC_DEVICE void quantise_backward(Matrix<const bf16> dhidden, Matrix<Kept> gate_up, const float* sum_scales,
                                 const float* weight_scale, Matrix<const bf16> sum_addend,
                                 const float* row_scales, const float* column_scales, Matrix<e4m3> plain,
                                 Matrix<e4m3> transposed, const float* hidden_scales,
                                 Matrix<e4m3> transposed_hidden, int rows, int columns) {
  using Of = Derivative<Config, Kept>;
  constexpr int tile = 64, band = 32, across = tile / kVectorSize;
  constexpr int stride = Config::threads / across, steps = tile / stride;
  static_assert(Config::threads >= Of::kResults * kWarpSize && tile % stride == 0);
  __shared__ __align__(kVectorBytes) Vector tiles[Of::kResults][tile][across];
  const Of derivative{dhidden, gate_up, {sum_scales, weight_scale, sum_addend}, columns};
  const int top = (blockIdx.z * band + blockIdx.x) * tile, first = threadIdx.x / across;
  const int vector = threadIdx.x % across, column = blockIdx.y * tile + vector * kVectorSize;
  if (top >= rows) return;
  const auto is_transposed = [](int result) {
    return result < Of::kHidden ? Config::dgate_up_e4m3_columns : result == Of::kHidden && Config::hidden_e4m3_columns;
  };

  // Past an edge a thread repeats the last row or vector, and writes none of it out.
  const int within = min(column, columns - kVectorSize);
  typename Of::Operands operands[steps];
  float of_row[steps];
#pragma unroll
  for (int i = 0; i < steps; ++i) {
    const int row = min(top + first + i * stride, rows - 1);
    operands[i] = derivative.read(row, within);
    if constexpr (Config::dgate_up_e4m3_rows) of_row[i] = row_scales[row];
  }
#pragma unroll
  for (int i = 0; i < steps; ++i) {
    const int row = top + first + i * stride;
    const auto results = derivative(operands[i], within);
#pragma unroll
    for (int k = 0; k < Of::kResults; ++k) {
      if (is_transposed(k)) results.at[k].store(&tiles[k][row - top][vector]);
      if (Config::dgate_up_e4m3_rows && k < Of::kHidden && row < rows && column < columns) {
        to_e4m3(results.at[k], of_row[i]).store(plain.row(row) + k * columns + column);
      }
    }
  }
  __syncthreads();

  const int result = warp_index(), down = lane_index() / across * ThreadTile::rows;
  if (!is_transposed(result) || top + down >= rows || column >= columns) return;
  Vector packed[ThreadTile::rows];
#pragma unroll
  for (int i = 0; i < ThreadTile::rows; ++i) packed[i].load(&tiles[result][down + i][vector]);
  if (result == Of::kHidden) column_scales = hidden_scales, transposed = transposed_hidden;
  const auto own = ThreadTile::at(top + down, result == Of::kUp ? columns + column : column);
  store_copies<TransposedCopy>(packed, own, nullptr, column_scales, plain, transposed);
}

}  // namespace tc::swiglu
