// What nvcc gives every source without being asked.
#pragma once

#include "emulator.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// These are a kernel's only statics, so the machine finds them as its library's .bss section.
#define __shared__ static

#define threadIdx (emulator::thread_index())
#define blockIdx (emulator::block_index())
#define blockDim (emulator::block_size())
#define gridDim (emulator::grid_size())
#define INFINITY (__builtin_inff())
constexpr int warpSize = 32;

#define VECTOR_TYPES(name, T)                                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                              \
  struct alignas(16) name##4 { T x, y, z, w; };                                   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                      \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTOR_TYPES(float, float)
VECTOR_TYPES(double, double)
VECTOR_TYPES(int, int)
VECTOR_TYPES(uint, unsigned)
#undef VECTOR_TYPES

#define UNARY(name) float name##f(float) noexcept; double name(double) noexcept;
#define BINARY(name) float name##f(float, float) noexcept; double name(double, double) noexcept;
extern "C" {
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p) UNARY(sqrt) UNARY(fabs)
UNARY(sin) UNARY(cos) UNARY(tanh) UNARY(erf) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(trunc) UNARY(round)
BINARY(pow) BINARY(fmax) BINARY(fmin) BINARY(fmod) BINARY(copysign)
float fmaf(float, float, float) noexcept;
double fma(double, double, double) noexcept;
void sincosf(float, float*, float*) noexcept;
void sincos(double, double*, double*) noexcept;
void* memcpy(void*, const void*, size_t) noexcept;
}
#undef UNARY
#undef BINARY

constexpr double kEmulatedPi = 3.14159265358979323846;
inline void sincospi(double x, double* s, double* c) { sincos(kEmulatedPi * x, s, c); }
inline void sincospif(float x, float* s, float* c) { *s = sin(kEmulatedPi * x), *c = cos(kEmulatedPi * x); }
inline void __sincosf(float x, float* s, float* c) { sincosf(x, s, c); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class A, class B> auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> auto max(A a, B b) { return a < b ? b : a; }

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> void __stcs(T* address, T value) { *address = value; }
template <class T> void __stcg(T* address, T value) { *address = value; }

// Threads switch only where they wait, so these are atomic as they stand.
template <class T, class U>
T atomicExch(T* address, U value) {
  static_assert(T(0.5) == 0, "floating-point atomics would make results depend on timing");
  const T old = *address;
  *address = value;
  return old;
}
template <class T, class U> T atomicAdd(T* address, U value) { return atomicExch(address, *address + value); }
template <class T, class U> T atomicOr(T* address, U value) { return atomicExch(address, *address | value); }
template <class T, class U> T atomicMin(T* address, U v) { return atomicExch(address, min(*address, v)); }
template <class T, class U> T atomicMax(T* address, U v) { return atomicExch(address, max(*address, v)); }

inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __nanosleep(unsigned) { emulator::pause(); }
inline void __builtin_assume(bool) {}
[[noreturn]] inline void __trap() { emulator::fail("trapped"); }

inline void __syncthreads() { emulator::barrier(0, 0, true); }
inline int __syncthreads_count(int predicate) { return emulator::barrier_count(predicate); }
inline int __syncthreads_or(int predicate) { return emulator::barrier_count(predicate) > 0; }
inline int __syncthreads_and(int predicate) { return emulator::barrier_count(!predicate) == 0; }
inline void __syncwarp(uint32_t mask = ~0u) { emulator::meet("__syncwarp", nullptr, nullptr, mask); }
inline uint32_t __ballot_sync(uint32_t mask, int predicate) { return emulator::ballot(mask, predicate); }
inline int __any_sync(uint32_t mask, int predicate) { return emulator::ballot(mask, predicate) != 0; }
inline int __all_sync(uint32_t mask, int predicate) { return emulator::ballot(mask, !predicate) == 0; }

template <class T>
T __shfl_sync(uint32_t mask, T value, int source, int width = 32) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle(mask, bits, threadIdx.x % 32 / width * width + (source & (width - 1)));
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(uint32_t mask, T value, int flip, int width = 32) {
  return __shfl_sync(mask, value, threadIdx.x ^ flip, width);
}

template <class T>
T __shfl_up_sync(uint32_t mask, T value, int distance, int width = 32) {
  const int lane = threadIdx.x % width;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane, width);
}

template <class T>
T __shfl_down_sync(uint32_t mask, T value, int distance, int width = 32) {
  const int lane = threadIdx.x % width;
  return __shfl_sync(mask, value, lane + distance < width ? lane + distance : lane, width);
}

template <class T> T __reduce_max_sync(uint32_t mask, T value) {
  for (int flip = 16; flip > 0; flip /= 2) value = max(value, __shfl_xor_sync(mask, value, flip));
  return value;
}
