// The state of a launch. One cluster of blocks runs at a time, with a fiber for each of its threads.
#pragma once

#include <setjmp.h>
#include <string.h>

#include <vector>

#include "emulator.h"

namespace emulator {

constexpr int kWarp = 32, kWarpgroup = 128;
constexpr size_t kSharedStride = 256 << 10;  // between the shared memories of a cluster's blocks
constexpr uint8_t kPoison = 0xff;  // NaN as bf16 and as float, -1 as an integer

// Global memory that a launch may touch. This and `Launch` are mirrored in __init__.py.
struct Region {
  uint8_t* start;
  int64_t rows, row_bytes, pitch_bytes, writable;
};

struct Launch {
  void (*entry)(void** arguments);
  void** arguments;
  uint8_t *argument_bytes, *argument_end;
  uint8_t *static_shared, *static_shared_end;
  Region* regions;
  int64_t region_count, grid[3], threads, cluster, shared_bytes;
};

struct AsyncCopy {
  void* destination;
  uint8_t data[16];
  int bytes, group;
};

// Shared memory that an asynchronous instruction may read at any time until the wait for its group.
struct Reading {
  const uint8_t* chunk;
  uint8_t contents[16];
  int group;
};

struct PendingSum {
  float* registers;
  int count, group;
  float values[128];
};

struct Load {
  int rank;
  uint8_t* destination;
  std::vector<uint8_t> data;
  void* barrier;
  std::vector<AsyncCopy> copies = {};  // without a destination, the barrier gets an arrival after these
};

struct Block;

struct Thread {
  enum State { ready, meeting, watching, paused, returned };
  State state;
  Block* block;
  int index;
  const char* instruction;  // that it is stopped at

  Action action;  // while meeting
  void* operands;
  uint32_t mask;
  int party;

  const uint64_t* watched;  // while watching: it wakes once this is no longer `seen`
  uint64_t seen;

  std::vector<AsyncCopy> copies;
  std::vector<Reading> stores;
  std::vector<PendingSum> sums;
  int copy_groups, store_groups, product_groups;  // committed so far
  jmp_buf context;
};

struct NamedBarrier {
  uint64_t generation;
  int arrived, expected;
};

struct Block {
  uint3 index;
  int rank;  // in its cluster
  int running;
  Thread* threads;
  uint8_t* shared;
  std::vector<uint8_t> static_shared;  // while another block has the library's own
  NamedBarrier barriers[16];
  int votes;
  std::vector<Reading> products[8];  // by warpgroup
  int registers[8];

  // For each 16 bytes of `shared`, the value of `proxy_fences` at the last ordinary store.
  std::vector<int> stored_at;
  int proxy_fences;
};

extern Launch launch;
extern std::vector<Block> blocks;
extern Thread* current;

// scheduler.cpp
void watch(const char* instruction, const uint64_t* word);
bool on_a_stack(const void* pointer);

// memory.cpp
enum Access { reads, writes };
void find_kernel_image();
void check_global(const void* pointer, size_t bytes, Access access, size_t alignment = 1);
void check_shared(const void* pointer, size_t bytes, Access access, size_t alignment = 1);
uint8_t* shared_pointer(Block& block, uint32_t address, size_t bytes);
Reading start_reading(const uint8_t* chunk, int group);
void retire(std::vector<Reading>& readings, int groups_before, const char* reader);

// copy_engine.cpp
extern std::vector<Load> loads_in_flight;
bool land_a_load();

inline uint32_t swizzled(uint32_t address, uint32_t swizzle_bytes) {
  return swizzle_bytes ? address ^ (address >> 3 & (swizzle_bytes - 16)) : address;
}

inline float from_bf16(uint16_t bits) { return __builtin_bit_cast(float, uint32_t{bits} << 16); }

}  // namespace emulator
