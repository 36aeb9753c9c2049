// Stands in for templates/include/common/ptx.cuh.
#pragma once

#include "common/types.cuh"

namespace tc::ptx {

using emulator::cp_async_commit;
using emulator::dynamic_shared;
using emulator::shared_address;
using emulator::transpose_8x8;

inline float flush_subnormal(float x) { return fabsf(x) < __FLT_MIN__ ? 0.0f * x : x; }
inline float exp2(float x) { return flush_subnormal(exp2f(x)); }
inline float log2(float x) { return log2f(flush_subnormal(x)); }
inline float reciprocal(float x) { return flush_subnormal(1.0f / flush_subnormal(x)); }

inline void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma(d, a, b0, b1, false);
}

inline void mma_tf32(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma(d, a, b0, b1, true);
}

inline void ldmatrix(uint32_t (&out)[4], const void* row) { emulator::ldmatrix(out, row, false); }
inline void ldmatrix_transposed(uint32_t (&out)[4], const void* row) { emulator::ldmatrix(out, row, true); }

inline void cp_async(void* shared, const void* global, bool valid = true) {
  emulator::cp_async(shared, global, 16, valid);
}

template <int Pending>
void cp_async_wait() { emulator::cp_async_wait(Pending); }

inline void barrier_sync(int id, int threads) { emulator::barrier(id, threads, true); }
inline void barrier_arrive(int id, int threads) { emulator::barrier(id, threads, false); }

}  // namespace tc::ptx
