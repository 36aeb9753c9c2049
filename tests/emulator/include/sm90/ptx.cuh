// Stands in for templates/include/sm90/ptx.cuh.
#pragma once

#include "common/ptx.cuh"
#include "emulator_sm90.h"

namespace tc::ptx {

using emulator::cluster_rank;
using emulator::cluster_sync;
using emulator::fence_async_proxy;
using emulator::mbarrier_arrive_after_copies;
using emulator::mbarrier_init;
using emulator::mbarrier_wait;
using emulator::store_remote;
using emulator::tma_store_commit;
using emulator::wgmma_commit;

inline bool elect_one() {
  __syncwarp();
  return threadIdx.x % 32 == 0;
}

template <int Count> void shrink_registers() { emulator::set_registers(Count); }
template <int Count> void grow_registers() { emulator::set_registers(Count); }

inline void stmatrix(void* row, const uint32_t (&in)[4]) { emulator::stmatrix(row, in, false); }
inline void stmatrix_transposed(void* row, const uint32_t (&in)[4]) { emulator::stmatrix(row, in, true); }

inline void fence_mbarrier_init() {}
inline void mbarrier_arrive(uint64_t* barrier) { emulator::mbarrier_arrive(barrier, cluster_rank(), 0); }

inline void mbarrier_arrive_remote(uint64_t* barrier, int rank) {
  emulator::mbarrier_arrive(barrier, rank, 0);
}

inline void mbarrier_arrive_expecting(uint64_t* barrier, int bytes) {
  emulator::mbarrier_arrive(barrier, cluster_rank(), bytes);
}

inline void cp_async_row(void* shared, const void* start, int pitch, int row, int offset) {
  cp_async(shared, static_cast<const uint8_t*>(start) + int64_t{row} * pitch + offset, row >= 0);
}

enum class Evict { normal, first, last };

inline void tma_load(void* shared, const CUtensorMap& map, int x, int y, uint64_t* barrier, Evict = {}) {
  emulator::tma_load(shared, map, x, y, barrier, 1 << cluster_rank());
}

inline void tma_multicast(void* shared, const CUtensorMap& map, int x, int y, uint64_t* barrier,
                          uint16_t blocks, Evict = {}) {
  emulator::tma_load(shared, map, x, y, barrier, blocks);
}

inline void tma_store(const CUtensorMap& map, int x, int y, const void* shared, Evict = {}) {
  emulator::tma_store(map, x, y, shared, false);
}

inline void tma_add(const CUtensorMap& map, int x, int y, const void* shared, Evict = {}) {
  emulator::tma_store(map, x, y, shared, true);
}

inline void bulk_load(void* shared, const void* global, int bytes, uint64_t* barrier, Evict = {}) {
  emulator::bulk_load(shared, global, bytes, barrier);
}

template <int Pending> void tma_store_wait() { emulator::tma_store_wait(Pending); }

inline void wgmma_fence() {}
template <int Pending> void wgmma_wait() { emulator::wgmma_wait(Pending); }
inline void pin(float&) {}
inline void pin(uint32_t&) {}

template <int N>
struct Wgmma {
  static_assert(N % 16 == 0 && N <= 256);

  template <bool MnMajorA, bool MnMajorB>
  static void issue(float* d, uint64_t a, uint64_t b, bool add) {
    emulator::wgmma({d, N, nullptr, a, b, MnMajorA, MnMajorB, add});
  }

  template <bool MnMajorB>
  static void issue(float* d, const uint32_t (&a)[4], uint64_t b, bool add) {
    emulator::wgmma({d, N, a, 0, b, false, MnMajorB, add});
  }
};

inline void wgmma_e4m3(float* d, uint64_t a, uint64_t b, bool add) {
  emulator::wgmma({d, 256, nullptr, a, b, false, false, add, true});
}

inline void wgmma_e5m2_e4m3(float* d, uint64_t a, uint64_t b) {
  emulator::wgmma({d, 256, nullptr, a, b, false, false, true, true, true});
}

inline void wgmma_e5m2_e4m3(float* d, const uint32_t (&a)[4], uint64_t b) {
  emulator::wgmma({d, 256, a, 0, b, false, false, true, true, true});
}

}  // namespace tc::ptx
