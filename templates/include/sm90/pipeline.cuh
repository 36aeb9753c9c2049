// How warps with different roles hand shared memory to each other.
#pragma once

#include "common/math.cuh"
#include "sm90/ptx.cuh"

namespace tc::sm90 {

constexpr int kWarpgroupSize = 128;

// These pass through a shuffle, which tells the compiler that the whole warp has the same value.
TC_DEVICE int warpgroup_index() { return __shfl_sync(kAllLanes, int(threadIdx.x / kWarpgroupSize), 0); }
TC_DEVICE int uniform_warp_index() { return __shfl_sync(kAllLanes, warp_index(), 0); }

// An mbarrier, in dynamic shared memory. A phase ends once all its arrivals and expected bytes have come.
struct Barrier {
  uint64_t word;

  TC_DEVICE void init(int arrivals) { ptx::mbarrier_init(&word, arrivals); }
  TC_DEVICE void arrive() { ptx::mbarrier_arrive(&word); }
  TC_DEVICE void arrive_in_block(int rank) { ptx::mbarrier_arrive_remote(&word, rank); }
  TC_DEVICE void arrive_expecting(int bytes) { ptx::mbarrier_arrive_expecting(&word, bytes); }
  // Once the thread's cp.async copies so far have landed.
  TC_DEVICE void arrive_after_copies() { ptx::mbarrier_arrive_after_copies(&word); }
  // Phases count from 0; only the parity matters.
  TC_DEVICE void wait(uint32_t phase) { ptx::mbarrier_wait(&word, phase & 1); }
};

// Every thread calls this once, after one of them has initialised the barriers.
template <int ClusterSize = 1>
TC_DEVICE void publish_barriers() {
  ptx::fence_mbarrier_init();
  if constexpr (ClusterSize > 1) ptx::cluster_sync();
  else __syncthreads();
}

// A role's own place in a ring.
template <int Stages>
struct Cursor {
  uint32_t stage = 0, phase = 0;

  TC_DEVICE void advance() {
    if (++stage == Stages) stage = 0, phase ^= 1;
  }
};

// The barriers of `Stages` buffers that a producer fills and consumers drain, in turn:
//   producer: Barrier& landed = ring.acquire(at, bytes); load(..., landed); at.advance();
//   consumer: ring.wait(at); ...; ring.release(at); at.advance();
template <int Stages>
struct Ring {
  Barrier full[Stages], empty[Stages];

  // The numbers of threads that call `release` on a stage, and that arrive at its `full`.
  TC_DEVICE void init(int consumers, int producers = 1) {
    for (int stage = 0; stage < Stages; ++stage) full[stage].init(producers), empty[stage].init(consumers);
  }

  TC_DEVICE void wait_until_empty(Cursor<Stages> at) { empty[at.stage].wait(at.phase ^ 1); }

  TC_DEVICE Barrier& acquire(Cursor<Stages> at, int bytes) {
    wait_until_empty(at);
    full[at.stage].arrive_expecting(bytes);
    return full[at.stage];
  }

  TC_DEVICE void wait(Cursor<Stages> at) { full[at.stage].wait(at.phase); }
  TC_DEVICE void release(Cursor<Stages> at) { empty[at.stage].arrive(); }
  TC_DEVICE void release_in_block(Cursor<Stages> at, int rank) { empty[at.stage].arrive_in_block(rank); }
};

}  // namespace tc::sm90
