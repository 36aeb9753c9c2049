// The delta rule's kernels on wgmma and TMA. portable/delta_rule.cuh describes the members of a tier.
#pragma once

#include "common/delta_gradients.cuh"
#include "common/delta_scan.cuh"
#include "sm90/tile.cuh"

namespace tc::delta {

template <>
struct Tier<CUtensorMap> {
  template <int Depth, int Columns, class Left, class Right>
  static TC_DEVICE void multiply_add(Accumulator<16, Columns>& sum, Left&& a, const Right& b) {
    sm90::pin(sum);
    start<Depth>(sum, a, b, true);
  }

  template <int Depth, int Columns, class Left, class Right>
  static TC_DEVICE void multiply(Accumulator<16, Columns>& product, Left&& a, const Right& b) {
    start<Depth>(product, a, b, false);
  }

  template <int Depth, int Columns, class Left, class Right>
  static TC_DEVICE void start(Accumulator<16, Columns>& sum, Left& a, const Right& b, bool add) {
    if constexpr (requires { a.tile; }) sm90::begin_products();
    else sm90::begin_products(a);
    sm90::multiply_async<Depth>(sum, a, b, add);
    sm90::commit_products();
  }

  template <int Pending, class... Results>
  static TC_DEVICE void await(Results&... results) { sm90::await_products<Pending>(results...); }

  template <class View, int Columns>
  static TC_DEVICE void store(View view, const Operand<16, Columns>& rows) { sm90::store_matrix(view, rows); }

  static TC_DEVICE void publish() { ptx::fence_async_proxy(); }

  // Only the first warp takes part. The maps know where their matrices end.
  template <int Threads, int Stages>
  struct Copier {
    uint64_t (&landed)[Stages];
    const bool active;
    sm90::Cursor<Stages> newest, oldest;
    int bytes = 0;  // of the newest group

    TC_DEVICE Copier(uint64_t (&barriers)[Stages], int thread)
        : landed(barriers), active(uniform(thread) == 0) {
      if (issues()) {
        for (uint64_t& barrier : landed) ptx::mbarrier_init(&barrier, 1);
        ptx::fence_mbarrier_init();
      }
      __syncwarp();
    }

    TC_DEVICE bool issues() const { return active && ptx::elect_one(); }

    template <class Tile>
    TC_DEVICE void load(Tile& tile, const CUtensorMap& source, int row, int column, int = 0) {
      auto& barrier = reinterpret_cast<sm90::Barrier&>(landed[newest.stage]);
      if (issues()) sm90::load_async(tile, source, row, column, barrier);
      bytes += Tile::bytes;
    }

    template <class Record>
    TC_DEVICE void load_record(Record& record, const float* source) {
      if (issues()) ptx::bulk_load(&record, source, sizeof(Record), &landed[newest.stage]);
      bytes += sizeof(Record);
    }

    // Bytes may land before they are expected: the phase cannot end until this arrival.
    TC_DEVICE void commit_loads() {
      if (issues()) ptx::mbarrier_arrive_expecting(&landed[newest.stage], bytes);
      bytes = 0;
      newest.advance();
    }

    template <int Pending>
    TC_DEVICE void await_loads() {
      if (active) ptx::mbarrier_wait(&landed[oldest.stage], oldest.phase);
      oldest.advance();
    }

    template <class Tile>
    TC_DEVICE void store(const CUtensorMap& destination, int row, int column, Tile& tile, int = 0) {
      if (issues()) sm90::store_async(destination, row, column, tile);
    }

    TC_DEVICE void await_stores() {
      if (!issues()) return;
      ptx::tma_store_commit();
      ptx::tma_store_wait<0>();
    }
  };
};

}  // namespace tc::delta
