// The MLP's matmuls, with SwiGLU and its derivative as their epilogues.
#pragma once

#include "common/compressed.cuh"
#include "common/reduce.cuh"
#include "sm90/matmul_loop.cuh"

namespace tc::sm90 {
namespace gemm {

constexpr int kBlocksPerStrip = kStripColumns / 16;

// The weights of a lane's two rows, by which a mixture of experts scales `hidden`, and their gradients.
template <bool Weighted>
struct RowWeights {
  const Problem& problem;
  float weights[2], gradients[2];

  TC_DEVICE void begin(Place place) {
#pragma unroll
    for (int slot = 0; Weighted && slot < 2; ++slot) {
      weights[slot] = problem.row_weights[min(place.row + Sums::row(slot), problem.rows - 1)];
      gradients[slot] = 0.0f;
    }
  }

  TC_DEVICE float times(float value, int slot) const { return Weighted ? value * weights[slot] : value; }

  // Of two neighbouring elements. Both directions use this, so that they give the same bits.
  TC_DEVICE uint32_t swiglu(float2 gate, float2 up, int slot) const {
    return pack(times(silu(gate.x) * up.x, slot), times(silu(gate.y) * up.y, slot));
  }

  TC_DEVICE void note(float2 dhidden, float2 gate, float2 up, int slot) {
    if constexpr (Weighted) gradients[slot] += dhidden.x * silu(gate.x) * up.x + dhidden.y * silu(gate.y) * up.y;
  }

  TC_DEVICE void store_gradients(Place place) {
#pragma unroll
    for (int slot = 0; Weighted && slot < 2; ++slot) {
      const float sum = warp_sum<4>(gradients[slot]);
      const int row = place.row + Sums::row(slot);
      if (lane_index() % 4 == 0 && row < problem.rows) problem.drow_weights.row(place.column / kColumns)[row] = sum;
    }
  }
};

// An epilogue shows a finder each block of a result. ScaleFinder in matmul_scaling.cuh is the one for fp8.
struct NoScales {
  TC_DEVICE void note_neighbours(const Block&, const Block&, int) {}
  TC_DEVICE void note_halves(const Block&, const Block&, int) {}
  TC_DEVICE void finish(int) {}
};

// Where a staging tile holds this lane's part of a row of a compressed strip of the gate (0) or of up (1).
TC_DEVICE bf16* compressed_part(StagingTile<bf16>& tile, int slot, int half) {
  return tile.pointer(8 * slot, 0, Sums::row(0), (lane_index() % 4 * 2 + half) * kVectorSize);
}

// A tile's left half is 128 columns of the gate, and its right half the same columns of `up`.
template <class Config, class Finder = NoScales>
struct SwigluResult : HeldStrips {
  static constexpr int pairs = kStrips / 2, pauses = pairs * (kBlocksPerStrip + 2 * Config::keep_gate_up);
  const CUtensorMap &hidden, &gate, &up;
  RowWeights<Config::weighted> weights;
  Finder finder;

  // Past its last column, an expert's `up` runs on into the next one's gate, which must raise no scale.
  static TC_DEVICE bool is_beyond_group(int column) {
    return Config::group_stride % kColumns != 0 && column >= Config::group_stride / 2;
  }

  static TC_DEVICE void compress(StagingTile<bf16>& tile, const Strip& strip, int half) {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const auto pair = [&](int i) { return strip.at[0][i / 2][i % 2 * 2 + slot]; };
      Compressed::of(pair).words.store(compressed_part(tile, slot, half));
    }
  }

  template <class Pause>
  TC_DEVICE void drain(Staging<bf16>& staging, Place place, Pause pause) {
    weights.begin(place);
#pragma unroll
    for (int i = 0; i < pairs; ++i) {
      const int column = place.column + i * kStripColumns;
      Strip &gates = held[i], &ups = held[pairs + i];
      if constexpr (Config::compressed) {
        pause();
        staging.await_sent<1>();
        compress(staging.tiles[0], gates, 0);
        pause();
        compress(staging.tiles[0], ups, 1);
        staging.send(0, gate, place.row, 2 * column);
      } else if constexpr (Config::keep_gate_up) {
        pause();
        send_strip(staging, i % 2, gates, gate, place.row, column);
        pause();
        send_strip(staging, 1 - i % 2, ups, up, place.row, column);
      }
#pragma unroll
      for (int block = 0; block < kBlocksPerStrip; ++block) {
        pause();
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          uint32_t& pair = gates.at[0][block][j];
          pair = weights.swiglu(unpack(pair), unpack(ups.at[0][block][j]), j % 2);
          if (is_beyond_group(column + 16 * block)) pair = 0;
          ptx::pin(pair);
        }
        if (block % 2) {
          finder.note_neighbours(gates.at[0][block - 1], gates.at[0][block], column + 16 * (block - 1));
        }
      }
      send_strip(staging, Config::compressed ? 1 : i % 2, gates, hidden, place.row, column);
    }
    finder.finish(place.row);
  }
};

// The sums are the gradient of `hidden`. The staging tiles take gate and up in, and their gradients out.
// An fp8 tile has `FewSteps`, so a pause is too short to cover a transfer, and it takes several for each.
template <class Config, bool FewSteps = false, class GradientFinder = NoScales,
          class HiddenFinder = NoScales>
struct SwigluGradResult : HeldStrips {
  static constexpr int pauses = kStrips * (kBlocksPerStrip + 1 + Config::keep_hidden + 3 * FewSteps);
  const CUtensorMap &gate, &up, &dgate, &dup, &hidden;
  RowWeights<Config::weighted> weights;
  GradientFinder of_gradient;
  HiddenFinder of_hidden;

  // A compressed strip fills one tile, and must be in registers before its gradients take both.
  struct CompressedStrip {
    Compressed parts[2][2];  // [gate or up][slot]
    float steps[2][2];

    TC_DEVICE void load(StagingTile<bf16>& tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        parts[i / 2][i % 2].words.load(compressed_part(tile, i % 2, i / 2));
        steps[i / 2][i % 2] = parts[i / 2][i % 2].step();
      }
      __syncwarp();
    }

    TC_DEVICE float2 pair(int half, int block, int j) const {
      return parts[half][j % 2].pair(2 * block + j / 2, steps[half][j % 2]);
    }
  };

  // Replaces a block of gate and of up with their gradients, and the gradient of `hidden` with `hidden`.
  TC_DEVICE void differentiate(Staging<bf16>& staging, const CompressedStrip& kept, int column, int block,
                               Block& dhidden) {
    const auto gate_block = staging.tiles[0].at(0, 16 * block), up_block = staging.tiles[1].at(0, 16 * block);
    Operand<16, 16> gates, ups;
    if constexpr (!Config::compressed) load(gates, gate_block), load(ups, up_block);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 g = Config::compressed ? kept.pair(0, block, j) : unpack(gates.at[0][0][j]);
      const float2 u = Config::compressed ? kept.pair(1, block, j) : unpack(ups.at[0][0][j]);
      const float2 given = unpack(dhidden[j]);
      const float2 d = make_float2(weights.times(given.x, j % 2), weights.times(given.y, j % 2));
      weights.note(given, g, u, j % 2);
      gates.at[0][0][j] = pack(d.x * u.x * silu_derivative(g.x), d.y * u.y * silu_derivative(g.y));
      ups.at[0][0][j] = pack(d.x * silu(g.x), d.y * silu(g.y));
      if constexpr (Config::keep_hidden) {
        dhidden[j] = weights.swiglu(g, u, j % 2);
        ptx::pin(dhidden[j]);
      }
    }
    store_matrix(gate_block, gates);
    store_matrix(up_block, ups);
    of_gradient.note_halves(gates.at[0][0], ups.at[0][0], column + 16 * block);
  }

  template <class Pause>
  TC_DEVICE void drain(Staging<bf16>& staging, Place place, Pause pause) {
    weights.begin(place);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const int column = place.column + i * kStripColumns;
      pause();
      if constexpr (FewSteps) pause();
      staging.fetch<2 - Config::compressed>(place.row, gate, column << Config::compressed, up, column);
      CompressedStrip kept;
      if constexpr (FewSteps) pause(), pause();
#pragma unroll
      for (int block = 0; block < kBlocksPerStrip; ++block) {
        pause();
        if (block == 0) staging.await_fetched();
        if (block == 0 && Config::compressed) kept.load(staging.tiles[0]);
        differentiate(staging, kept, column, block, held[i].at[0][block]);
      }
      staging.send(0, dgate, place.row, column);
      staging.send(1, dup, place.row, column);
      if constexpr (Config::keep_hidden) {
        pause();
        send_strip(staging, 0, held[i], hidden, place.row, column);
#pragma unroll
        for (int block = 0; block < kBlocksPerStrip; block += 2) {
          of_hidden.note_neighbours(held[i].at[0][block], held[i].at[0][block + 1], column + 16 * block);
        }
      }
    }
    weights.store_gradients(place);
    of_gradient.finish(place.row);
  }
};

}  // namespace gemm

// a = x[T, H]; b = weight[2F, H], with the gate's F = `width` rows first.
template <class Config, class... Optional>
TC_DEVICE void swiglu_matmul(const CUtensorMap& a, const CUtensorMap& b, int* next_ticket, int down,
                             int across, int steps, int band, bool stream_b, int width,
                             const CUtensorMap& hidden, const CUtensorMap& gate, const CUtensorMap& up,
                             const Optional&... optional) {
  using namespace gemm;
  Problem problem{a, b, next_ticket, {down, across, steps, band}, kHalf, width, stream_b};
  problem.with(optional...);
  run<Config>(problem, SwigluResult<Config>{{}, hidden, gate, up, {problem}});
}

// a = dy[T, H]; b = the down projection's weight[H, F].
template <class Config, class... Optional>
TC_DEVICE void swiglu_grad_matmul(const CUtensorMap& a, const CUtensorMap& b, int* next_ticket, int down,
                                  int across, int steps, int band, bool stream_b, const CUtensorMap& gate,
                                  const CUtensorMap& up, const CUtensorMap& dgate, const CUtensorMap& dup,
                                  const CUtensorMap& hidden, const Optional&... optional) {
  using namespace gemm;
  Problem problem{a, b, next_ticket, {down, across, steps, band}, kColumns, kHalf, stream_b};
  problem.with(optional...);
  run<Config>(problem, SwigluGradResult<Config>{{}, gate, up, dgate, dup, hidden, {problem}});
}

}  // namespace tc::sm90
