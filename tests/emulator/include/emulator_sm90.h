// Hopper's part of the machine.
#pragma once

#include "emulator.h"

// The emulator's own encoding, which __init__.py writes.
struct alignas(64) CUtensorMap {
  uint8_t* start;
  int64_t pitch_bytes, item_bytes, columns, rows, box_columns, box_rows, swizzle_bytes, is_float;
};

namespace emulator {

int cluster_rank();
void cluster_sync();
void set_registers(int count);
void fence_async_proxy();

void mbarrier_init(uint64_t* barrier, int arrivals);
void mbarrier_arrive(uint64_t* barrier, int rank, int expected_bytes);
void mbarrier_arrive_after_copies(uint64_t* barrier);
void mbarrier_wait(uint64_t* barrier, uint32_t parity);
void store_remote(int* word, int value, uint64_t* barrier, int rank);

void tma_load(void* shared, const CUtensorMap& map, int x, int y, uint64_t* barrier, uint32_t blocks);
void tma_store(const CUtensorMap& map, int x, int y, const void* shared, bool add);
void bulk_load(void* shared, const void* global, int bytes, uint64_t* barrier);
void tma_store_commit();
void tma_store_wait(int pending);

struct WarpgroupProduct {
  float* d;
  int n;
  const uint32_t* a_registers;  // or null, for the descriptor
  uint64_t a, b;
  bool mn_major_a, mn_major_b, add;
  bool e4m3 = false;  // or bf16
  bool a_is_e5m2 = false;
};

void wgmma(WarpgroupProduct product);
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace emulator
