// What an emulated kernel may ask of the machine. Kept free of the C++ library, which is slow to compile.
#pragma once

#include <stddef.h>
#include <stdint.h>

struct uint3 {
  unsigned x, y, z;
};

namespace emulator {

[[gnu::const]] uint3 thread_index();
[[gnu::const]] uint3 block_index();
[[gnu::const]] uint3 block_size();
[[gnu::const]] uint3 grid_size();

// Ends the launch; the test fails with this message and the thread's place.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

// A collective instruction. Once the lanes of `mask` have all come, `action` runs once with each lane's
// `operands`, null for a lane that takes no part. The four warps of a warpgroup meet with `threads` = 128.
using Action = void (*)(void* const* operands);
void meet(const char* instruction, Action action, void* operands, uint32_t mask = ~0u, int threads = 32);

// Lets the other threads run, for a loop that polls memory.
void pause();

// `threads` = 0 means all of the block's threads that have not returned.
void barrier(int id, int threads, bool wait);
int barrier_count(bool predicate);

uint8_t* dynamic_shared();
uint32_t shared_address(const void* pointer);

uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane);
uint32_t ballot(uint32_t mask, bool predicate);

void mma(float* d, const uint32_t* a, uint32_t b0, uint32_t b1, bool tf32);
void ldmatrix(uint32_t* out, const void* row, bool transposed);
void stmatrix(void* row, const uint32_t* in, bool transposed);
uint32_t transpose_8x8(uint32_t pair);

void cp_async(void* shared, const void* global, int bytes, bool valid);
void cp_async_commit();
void cp_async_wait(int pending);

// Calls a kernel with an array of pointers to its arguments, as cuLaunchKernel does.
template <class... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
  [&]<size_t... Index>() {
    kernel(*static_cast<Parameters*>(arguments[Index])...);
  }.template operator()<__integer_pack(sizeof...(Parameters))...>();
}

}  // namespace emulator
