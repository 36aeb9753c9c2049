// Hopper's raw instructions: mbarriers, clusters, TMA and wgmma. Each has a twin in the tests' emulator.
#pragma once

#include <cuda.h>

#include "common/ptx.cuh"

namespace tc::ptx {

// True in one lane of a converged warp. Unlike a test of the lane, it lets ptxas use uniform registers.
TC_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A whole warpgroup gives registers up, or takes them. A block has 65,536 in all.
template <int Count>
TC_DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)); }

template <int Count>
TC_DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)); }

// The reverse of ldmatrix.
TC_DEVICE void stmatrix(void* row, const uint32_t (&in)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
}

TC_DEVICE void stmatrix_transposed(void* row, const uint32_t (&in)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(row)), "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
}

// Between a thread's stores to shared memory and the barrier after which TMA or wgmma reads them.
TC_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Clusters

TC_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

TC_DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of the cluster's block `rank`.
TC_DEVICE uint32_t remote_address(const void* pointer, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Stores a word in block `rank`, and counts its 4 bytes at that block's `barrier`.
TC_DEVICE void store_remote(int* word, int value, uint64_t* barrier, int rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               ::"r"(remote_address(word, rank)), "r"(value), "r"(remote_address(barrier, rank))
               : "memory");
}

// ---- mbarriers

TC_DEVICE void mbarrier_init(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

// Between the last mbarrier_init and the __syncthreads or cluster_sync that publishes it.
TC_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

TC_DEVICE void mbarrier_arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

TC_DEVICE void mbarrier_arrive_remote(uint64_t* barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_address(barrier, rank))
               : "memory");
}

TC_DEVICE void mbarrier_arrive_expecting(uint64_t* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

// A cp.async of the 16 bytes at `start + row * pitch + offset`, or of zeros if `row` is negative. Spelt out
// so, it needs few enough registers for several to be under way at once.
TC_DEVICE void cp_async_row(void* shared, const void* start, int pitch, int row, int offset) {
  asm volatile("{ .reg .pred p; .reg .s64 from; setp.lt.s32 p, %3, 0; mad.wide.s32 from, %3, %2, %1;"
               " add.s64 from, from, %4; cp.async.cg.shared.global [%0], [from], 16, p; }"
               ::"r"(shared_address(shared)), "l"(start), "r"(pitch), "r"(row), "l"(int64_t{offset})
               : "memory");
}

// One of the expected arrivals, made once all of this thread's earlier cp.async copies have landed.
TC_DEVICE void mbarrier_arrive_after_copies(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Until the phase of this parity is over. A wait of many seconds is a fault, and ends the launch by a
// store to address zero: after a `trap`, ptxas no longer lets wgmma use the registers of setmaxnreg.
TC_DEVICE void mbarrier_wait(uint64_t* barrier, uint32_t parity) {
  asm volatile(
      "{\n"
      "  .reg .pred p;\n"
      "  .reg .u32 tries;\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "  @p bra DONE;\n"
      "  mov.u32 tries, 0;\n"
      "AGAIN:\n"
      "  add.u32 tries, tries, 1;\n"
      "  setp.eq.u32 p, tries, 0x1000000;\n"
      "  @p st.volatile.global.u32 [%2], tries;\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "  @!p bra AGAIN;\n"
      "DONE:\n"
      "}" ::"r"(shared_address(barrier)), "r"(parity), "l"(uint64_t{0})
      : "memory");
}

// ---- TMA. One thread issues a copy. Coordinates are innermost first, and may lie outside the tensor.

// How soon L2 may drop the lines that a copy touches; the values are those that createpolicy makes.
enum class Evict : uint64_t {
  normal = 0x1000000000000000,
  first = 0x12f0000000000000,
  last = 0x14f0000000000000,
};

TC_DEVICE void tma_load(void* shared, const CUtensorMap& map, int x, int y, uint64_t* barrier,
                        Evict evict = Evict::normal) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)), "l"(&map), "r"(x), "r"(y),
               "r"(shared_address(barrier)), "l"(uint64_t(evict))
               : "memory");
}

// To the same place, and the same barrier, in each block of the cluster whose bit is set in `blocks`.
TC_DEVICE void tma_multicast(void* shared, const CUtensorMap& map, int x, int y, uint64_t* barrier,
                             uint16_t blocks, Evict evict = Evict::normal) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;"
               ::"r"(shared_address(shared)), "l"(&map), "r"(x), "r"(y), "r"(shared_address(barrier)),
               "h"(blocks), "l"(uint64_t(evict))
               : "memory");
}

TC_DEVICE void tma_store(const CUtensorMap& map, int x, int y, const void* shared,
                         Evict evict = Evict::normal) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint"
               " [%0, {%1, %2}], [%3], %4;" ::"l"(&map), "r"(x), "r"(y), "r"(shared_address(shared)),
               "l"(uint64_t(evict))
               : "memory");
}

// Adds to what is there. Results are repeatable only if a launch adds to each element once.
TC_DEVICE void tma_add(const CUtensorMap& map, int x, int y, const void* shared,
                       Evict evict = Evict::normal) {
  asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group.L2::cache_hint"
               " [%0, {%1, %2}], [%3], %4;" ::"l"(&map), "r"(x), "r"(y), "r"(shared_address(shared)),
               "l"(uint64_t(evict))
               : "memory");
}

// Plain runs of bytes. Addresses and sizes are multiples of 16.
TC_DEVICE void bulk_load(void* shared, const void* global, int bytes, uint64_t* barrier,
                         Evict evict = Evict::normal) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)), "l"(global), "r"(bytes),
               "r"(shared_address(barrier)), "l"(uint64_t(evict))
               : "memory");
}

TC_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all of this thread's groups of stores, but the newest `Pending`, have read their shared memory.
// A block must not end before they have.
template <int Pending>
TC_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// ---- wgmma

TC_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TC_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
TC_DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory"); }

// Keeps the compiler from moving the work on a register past this point, either way.
TC_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
TC_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// `Wgmma<N>::issue<...>(d, a, b, add)`: d[64, N] = a[64, 16] @ b[16, N] + (add ? d : 0), for N a multiple
// of 16. `b` is a descriptor, and `a` a descriptor or registers. An operand is K-major if the sum runs
// along its stored rows, and MN-major if it runs down its columns.
template <int N>
struct Wgmma;

// An asm statement must spell out each of the N / 2 registers of d, so these macros list their numbers.
#define TC_D16(EIGHT, AND) EIGHT(0, 1, 2, 3, 4, 5, 6, 7)
#define TC_D32(EIGHT, AND) TC_D16(EIGHT, AND) AND() EIGHT(8, 9, 10, 11, 12, 13, 14, 15)
#define TC_D48(EIGHT, AND) TC_D32(EIGHT, AND) AND() EIGHT(16, 17, 18, 19, 20, 21, 22, 23)
#define TC_D64(EIGHT, AND) TC_D48(EIGHT, AND) AND() EIGHT(24, 25, 26, 27, 28, 29, 30, 31)
#define TC_D80(EIGHT, AND) TC_D64(EIGHT, AND) AND() EIGHT(32, 33, 34, 35, 36, 37, 38, 39)
#define TC_D96(EIGHT, AND) TC_D80(EIGHT, AND) AND() EIGHT(40, 41, 42, 43, 44, 45, 46, 47)
#define TC_D112(EIGHT, AND) TC_D96(EIGHT, AND) AND() EIGHT(48, 49, 50, 51, 52, 53, 54, 55)
#define TC_D128(EIGHT, AND) TC_D112(EIGHT, AND) AND() EIGHT(56, 57, 58, 59, 60, 61, 62, 63)
#define TC_D144(EIGHT, AND) TC_D128(EIGHT, AND) AND() EIGHT(64, 65, 66, 67, 68, 69, 70, 71)
#define TC_D160(EIGHT, AND) TC_D144(EIGHT, AND) AND() EIGHT(72, 73, 74, 75, 76, 77, 78, 79)
#define TC_D176(EIGHT, AND) TC_D160(EIGHT, AND) AND() EIGHT(80, 81, 82, 83, 84, 85, 86, 87)
#define TC_D192(EIGHT, AND) TC_D176(EIGHT, AND) AND() EIGHT(88, 89, 90, 91, 92, 93, 94, 95)
#define TC_D208(EIGHT, AND) TC_D192(EIGHT, AND) AND() EIGHT(96, 97, 98, 99, 100, 101, 102, 103)
#define TC_D224(EIGHT, AND) TC_D208(EIGHT, AND) AND() EIGHT(104, 105, 106, 107, 108, 109, 110, 111)
#define TC_D240(EIGHT, AND) TC_D224(EIGHT, AND) AND() EIGHT(112, 113, 114, 115, 116, 117, 118, 119)
#define TC_D256(EIGHT, AND) TC_D240(EIGHT, AND) AND() EIGHT(120, 121, 122, 123, 124, 125, 126, 127)
#define TC_NAMES(a, b, c, d, e, f, g, h) "%" #a ",%" #b ",%" #c ",%" #d ",%" #e ",%" #f ",%" #g ",%" #h
#define TC_VALUES(i, ...)                                                                                    \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]),                \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define TC_COMMA() ,
#define TC_COMMA_TEXT() ","
#define TC_WGMMA_START(N, add)                                                                               \
  "{ .reg .pred p; setp.ne.b32 p, %" #add ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16"    \
  " {" TC_D##N(TC_NAMES, TC_COMMA_TEXT) "}, "

// The arguments after N number the operands that follow d.
#define TC_WGMMA(N, ADD, B, B_MAJOR, A0, A1, A2, A3)                                                         \
  template <>                                                                                                \
  struct Wgmma<N> {                                                                                          \
    template <bool MnMajorA, bool MnMajorB>                                                                  \
    static TC_DEVICE void issue(float* d, uint64_t a, uint64_t b, bool add) {                                \
      asm volatile(TC_WGMMA_START(N, ADD) "%" #A0 ", %" #B ", p, 1, 1, %" #A1 ", %" #B_MAJOR "; }"           \
                   : TC_D##N(TC_VALUES, TC_COMMA)                                                            \
                   : "r"(int{add}), "l"(b), "n"(int{MnMajorB}), "l"(a), "n"(int{MnMajorA}));                 \
    }                                                                                                        \
    template <bool MnMajorB>                                                                                 \
    static TC_DEVICE void issue(float* d, const uint32_t (&a)[4], uint64_t b, bool add) {                    \
      asm volatile(TC_WGMMA_START(N, ADD) "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B                   \
                   ", p, 1, 1, %" #B_MAJOR "; }"                                                             \
                   : TC_D##N(TC_VALUES, TC_COMMA)                                                            \
                   : "r"(int{add}), "l"(b), "n"(int{MnMajorB}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); \
    }                                                                                                        \
  };

TC_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
TC_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
TC_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
TC_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
TC_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
TC_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
TC_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
TC_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
TC_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
TC_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
TC_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
TC_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
TC_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
TC_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
TC_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
TC_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

// d[64, 256] = a[64, 32] @ b[32, 256] + (add ? d : 0), for K-major operands in E4M3.
TC_DEVICE void wgmma_e4m3(float* d, uint64_t a, uint64_t b, bool add) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %128, 0; wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3"
               " {" TC_D256(TC_NAMES, TC_COMMA_TEXT) "}, %129, %130, p, 1, 1; }"
               : TC_D256(TC_VALUES, TC_COMMA)
               : "r"(int{add}), "l"(a), "l"(b));
}

// d += the same, with a in E5M2: from a descriptor, or from registers that lie as for mma_e4m3.
#define TC_WGMMA_E5M2_E4M3                                                                                   \
  "wgmma.mma_async.sync.aligned.m64n256k32.f32.e5m2.e4m3 {" TC_D256(TC_NAMES, TC_COMMA_TEXT) "}, "

TC_DEVICE void wgmma_e5m2_e4m3(float* d, uint64_t a, uint64_t b) {
  asm volatile(TC_WGMMA_E5M2_E4M3 "%128, %129, 1, 1, 1;" : TC_D256(TC_VALUES, TC_COMMA) : "l"(a), "l"(b));
}

TC_DEVICE void wgmma_e5m2_e4m3(float* d, const uint32_t (&a)[4], uint64_t b) {
  asm volatile(TC_WGMMA_E5M2_E4M3 "{%128, %129, %130, %131}, %132, 1, 1, 1;"
               : TC_D256(TC_VALUES, TC_COMMA)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

}  // namespace tc::ptx
