// dq, dk, dbeta and dg, for all chunks at once, from what the scans left. A block takes one chunk of one key
// head and sums over its value heads, a slice at a time. Each of its two warpgroups owns half of the key
// features of dq and dk, and one side of the products within the chunk: Q K^T, or K K^T.
#pragma once

#include "common/delta_decay_gradient.cuh"

namespace tc::delta {
namespace differentiating {

enum Side { kQueries, kKeys };

template <class Config>
struct Stage {
  SliceTile sources[2];  // by side: dout and dv
  SliceTile errors;
  StateTile<Config> state, dstate;
  Gates gates;
};

template <class Config>
struct Storage {
  KeyTile<Config> rows[2];  // by side: q and k, and at the end dq and dk
  Stage<Config> stages[Config::stages];
  DecayTerms terms;
  float radial[2][2][kChunk];  // [q or k][warpgroup]: each row's dot with its gradient
  uint64_t barriers[Config::stages];
};

using Square = Accumulator<16, kChunk>;

template <class Tier, class Config>
struct Chunk {
  static constexpr int half = Config::key_dim / 2;
  using Rows = Accumulator<16, half>;

  Storage<Config>& s;
  const int side = uniform(threadIdx.x / kWarpgroup), left = side * half;
  int starts[2];                 // of the documents of this lane's two rows
  Operand<16, kChunk> products;  // this side's, of the raw rows
  Square dproducts;              // summed over the heads
  Rows dq, dk;                   // at fixed norms
  // Of the current head.
  Square dweights;  // dout errors^T, or dv errors^T
  float read[2], written[2], carried;

  static TC_DEVICE int row(int slot) { return warp_row() + Square::row(slot); }

  TC_DEVICE Chunk(Storage<Config>& s, Matrix<const int32_t> documents, int chunk, int tokens) : s(s) {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) starts[slot] = document_start(documents, chunk, row(slot), tokens);
    dproducts.fill(0.0f), dq.fill(0.0f), dk.fill(0.0f);
  }

  TC_DEVICE Rows raw_rows(Side of) const {
    Operand<16, half> rows;
    load(rows, s.rows[of].at(warp_row(), left));
    return to_accumulator(rows);
  }

  // Adds this lane's part of each row's dot with its row of q or k.
  TC_DEVICE void add_dots(float (&dots)[2], const Rows& x, Side of) const {
    const Rows raw = raw_rows(of);
#pragma unroll
    for (int i = 0; i < half / 2; ++i) dots[i / 2 % 2] += x.at[0][i / 4][i % 4] * raw.at[0][i / 4][i % 4];
  }

  // Adds sign * factors[row] * term to dq or dk, and the gradient of the factors' logarithms to `dlogs`.
  TC_DEVICE void absorb(Side of, const Rows& term, const float* factors, float sign, float (&dlogs)[2]) {
    const float factor[2] = {sign * factors[row(0)], sign * factors[row(1)]};
    float dots[2] = {};
    add_dots(dots, term, of);
    dlogs[0] += factor[0] * dots[0], dlogs[1] += factor[1] * dots[1];
    Rows& sum = of == kQueries ? dq : dk;
#pragma unroll
    for (int i = 0; i < half / 2; ++i) sum.at[0][i / 4][i % 4] += factor[i / 2 % 2] * term.at[0][i / 4][i % 4];
  }

  TC_DEVICE void multiply_rows() {
    Square exact;
    Tier::template multiply<Config::key_dim>(exact, s.rows[side].view(), s.rows[kKeys].transposed());
    Tier::template await<0>(exact);
    products = to_operand(exact);
  }

  TC_DEVICE void start_head() {
    dweights.fill(0.0f);
    read[0] = read[1] = written[0] = written[1] = carried = 0.0f;
  }

  TC_DEVICE void add_slice(Stage<Config>& in) {
    Rows term;
    Tier::template multiply<kSlice>(term, in.sources[kQueries].view(), in.state.at(0, left));
    carried += partial_dot<Config::threads>(in.state, in.dstate);
    Tier::template await<0>(term);
    absorb(kQueries, term, in.gates.query_read, 1.0f, read);
    Tier::template multiply<kSlice>(term, in.sources[kKeys].view(), in.state.at(0, left));
    Tier::template await<0>(term);
    absorb(kKeys, term, in.gates.key_read, -1.0f, read);
    Tier::template multiply<kSlice>(term, in.errors.view(), in.dstate.at(0, left));
    Tier::template multiply_add<kSlice>(dweights, in.sources[side].view(), in.errors.transposed());
    Tier::template await<1>(term);
    absorb(kKeys, term, in.gates.write, 1.0f, written);
    Tier::template await<0>(dweights);
  }

  // Adds the head's share to `dproducts`, and leaves its terms of dg and its dbeta in `s.terms`.
  TC_DEVICE void finish_head(const Gates& gates) {
    const bool keys = side == kKeys;
    float row_factor[2], row_log_decay[2], diagonal[2] = {}, column_sums[kChunk / 8][2] = {};
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      row_factor[slot] = keys ? -gates.key_scale[row(slot)] : gates.query_scale[row(slot)];
      row_log_decay[slot] = gates.log_decay[row(slot)];
    }
    const Square exact_products = to_accumulator(products);
#pragma unroll
    for (int block = 0; block < kChunk / 8; ++block) {
      float log_decay[2], strength[2];
      load(log_decay, gates.log_decay + Square::column(block));
      load(strength, gates.strength + Square::column(block));
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int slot = e / 2, i = row(slot), j = Square::column(block) + e % 2;
        const float between = decay(j >= starts[slot] && j < i, row_log_decay[slot] - log_decay[e % 2]);
        const float dproduct = dweights.at[0][block][e] * row_factor[slot] * strength[e % 2] * between;
        const float span = dproduct * exact_products.at[0][block][e];
        dproducts.at[0][block][e] += dproduct;
        column_sums[block][e % 2] += span;
        written[slot] -= span;
        if (i == j) diagonal[slot] = dweights.at[0][block][e];
      }
    }
    s.terms.record(column_sums, read, written, carried * gates.carried[kChunk - 1]);
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int i = row(slot);
      const float own = warp_sum<4>(diagonal[slot]);
      own_score[slot] += own * row_factor[slot] * gates.strength[i];
      if (keys && lane_index() % 4 == 0) s.terms.dbeta[i] = own * gates.key_scale[i] / gates.strength[i];
    }
  }

  // A token's score with itself does not decay, so it is kept apart from the sums that make dg.
  float own_score[2] = {};

  // Carries `dproducts` through to dq and dk. The stages must be free.
  TC_DEVICE void add_products() {
    if (side == kQueries) {
      dproducts.for_each([&](float& value, int slot, int j) { value = j == row(slot) ? own_score[slot] : value; });
    }
    auto& [of_queries, of_keys] = s.stages[0].sources;
    Tier::store(s.stages[0].sources[side].at(warp_row(), 0), to_operand(dproducts));
    Tier::publish();
    __syncthreads();
    const auto q = s.rows[kQueries].at(0, left), k = s.rows[kKeys].at(0, left);
    Tier::template multiply_add<kChunk>(dq, of_queries.view(), k);
    Tier::template multiply_add<kChunk>(dk, of_queries.transposed(), q);
    Tier::template multiply_add<kChunk>(dk, of_keys.view(), k);
    Tier::template multiply_add<kChunk>(dk, of_keys.transposed(), k);
    Tier::template await<0>(dq, dk);
  }

  TC_DEVICE void share_radial(Side of, const Rows& gradient) {
    float dots[2] = {};
    add_dots(dots, gradient, of);
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const float dot = warp_sum<4>(dots[slot]);
      if (lane_index() % 4 == 0) s.radial[of][side][row(slot)] = dot;
    }
  }

  // The normalisation's gradient takes away the part along the row itself. The result replaces the row.
  TC_DEVICE void remove_radial(Side of, Rows& gradient, const float* scales, float squared_length) {
    const Rows raw = raw_rows(of);
    float along[2];
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int i = row(slot);
      along[slot] = (s.radial[of][0][i] + s.radial[of][1][i]) * scales[i] * scales[i] / squared_length;
    }
#pragma unroll
    for (int i = 0; i < half / 2; ++i) gradient.at[0][i / 4][i % 4] -= along[i / 2 % 2] * raw.at[0][i / 4][i % 4];
    __syncwarp();
    Tier::store(s.rows[of].at(warp_row(), left), to_operand(gradient));
  }

  TC_DEVICE void finish() {
    add_products();
    share_radial(kQueries, dq), share_radial(kKeys, dk);
    __syncthreads();
    const Gates& gates = s.stages[0].gates;  // any head's has the scales
    remove_radial(kQueries, dq, gates.query_scale, 1.0f / Config::key_dim);
    remove_radial(kKeys, dk, gates.key_scale, 1.0f);
    Tier::publish();
    __syncthreads();
  }
};

}  // namespace differentiating

template <class Config, class Global>
TC_DEVICE void gradients(const Global& q, const Global& k, const Global& dout, const Global& dv,
                         const Global& errors, const Global& states, const Global& dstates,
                         Matrix<const float> gates, Matrix<const int32_t> documents, const Global& dq,
                         const Global& dk, Matrix<float> dbeta, Matrix<float> dg, int tokens) {
  using namespace differentiating;
  static_assert(Config::threads == 2 * kWarpgroup && sizeof(Storage<Config>) <= Config::shared_bytes);
  constexpr int slices = Config::value_dim / kSlice, ahead = Config::stages - 1;
  auto& s = shared_storage<Storage<Config>>();
  const int chunk = blockIdx.x / Config::key_heads, key_head = blockIdx.x % Config::key_heads;
  const int first = chunk * kChunk, valid_rows = tokens - first, first_head = key_head * Config::group;
  typename Tier<Global>::template Copier<Config::threads, Config::stages> copier(s.barriers, threadIdx.x);

  const auto load_slice = [&](int step) {
    if (step < Config::group * slices) {
      Stage<Config>& stage = s.stages[step % Config::stages];
      const int record = record_index<Config>(chunk, first_head + step / slices);
      const int row = slice_row<Config>(record, step % slices), column = (first_head * slices + step) * kSlice;
      copier.load(stage.sources[kQueries], dout, first, column, valid_rows);
      copier.load(stage.sources[kKeys], dv, first, column, valid_rows);
      copier.load(stage.errors, errors, row, 0);
      copier.load(stage.state, states, row, 0);
      copier.load(stage.dstate, dstates, row, 0);
      copier.load_record(stage.gates, gates.row(record));
    }
    copier.commit_loads();
  };
  copier.load(s.rows[kQueries], q, first, key_head * Config::key_dim, valid_rows);
  copier.load(s.rows[kKeys], k, first, key_head * Config::key_dim, valid_rows);
  for (int step = 0; step < ahead; ++step) load_slice(step);

  Chunk<Tier<Global>, Config> sums(s, documents, chunk, tokens);
  const int starts[2] = {document_start(documents, chunk, lane_index(), tokens),
                         document_start(documents, chunk, kWarpSize + lane_index(), tokens)};
  const bool writes_gates = uniform(warp_index()) == kWarps - 1;
#pragma unroll 1
  for (int h = 0; h < Config::group; ++h) {
    sums.start_head();
#pragma unroll 1
    for (int step = h * slices; step < (h + 1) * slices; ++step) {
      copier.template await_loads<ahead - 1>();
      __syncthreads();
      load_slice(step + ahead);
      if (step == 0) sums.multiply_rows();
      sums.add_slice(s.stages[step % Config::stages]);
    }
    sums.finish_head(s.stages[((h + 1) * slices - 1) % Config::stages].gates);
    __syncthreads();
    if (writes_gates) {
      s.terms.write(dbeta.at(first, first_head + h), dg.at(first, first_head + h), starts, valid_rows);
    }
  }
  sums.finish();
  copier.store(dq, first, key_head * Config::key_dim, s.rows[kQueries], valid_rows);
  copier.store(dk, first, key_head * Config::key_dim, s.rows[kKeys], valid_rows);
  copier.await_stores();
}

}  // namespace tc::delta
