// Shuffles, mma.sync, ldmatrix and cp.async, with the layouts of the PTX manual.
#include "machine.h"

namespace emulator {
namespace {

template <class Operands>
Operands& of_lane(void* const* operands, int lane) {
  if (!operands[lane]) fail("%s needs the whole warp, but lane %d has returned", current->instruction, lane);
  return *static_cast<Operands*>(operands[lane]);
}

struct Exchange {
  uint64_t given, received;
  int source;
};

struct Product {
  float* d;
  const uint32_t* a;
  uint32_t b[2];
};

template <bool Tf32>
void multiply(void* const* operands) {
  constexpr int depth = Tf32 ? 8 : 16;
  float a[16][depth], b[depth][8], d[16][8] = {};
  auto truncated = [](uint32_t bits) { return __builtin_bit_cast(float, bits & 0xffffe000); };
  for (int lane = 0; lane < kWarp; ++lane) {
    const Product& own = of_lane<Product>(operands, lane);
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 4; ++i) {
      float* row = a[g + i % 2 * 8];
      if (Tf32) row[t + i / 2 * 4] = truncated(own.a[i]);
      for (int e = 0; e < 2 && !Tf32; ++e) row[2 * t + i / 2 * 8 + e] = from_bf16(own.a[i] >> 16 * e);
    }
    for (int i = 0; i < 2; ++i) {
      if (Tf32) b[t + 4 * i][g] = truncated(own.b[i]);
      for (int e = 0; e < 2 && !Tf32; ++e) b[2 * t + 8 * i + e][g] = from_bf16(own.b[i] >> 16 * e);
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < depth; ++k) {
      for (int n = 0; n < 8; ++n) d[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    float* own = of_lane<Product>(operands, lane).d;
    for (int i = 0; i < 4; ++i) own[i] += d[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

struct MatrixMove {
  uint16_t* registers;
  uint16_t* row;
};

template <Access Direction, bool Transposed>
void move_matrices(void* const* operands) {
  for (int lane = 0; lane < kWarp; ++lane) {
    uint16_t* registers = of_lane<MatrixMove>(operands, lane).registers;
    for (int i = 0; i < 8; ++i) {
      const int down = lane / 4, right = lane % 4 * 2 + i % 2;
      const MatrixMove& pointing = of_lane<MatrixMove>(operands, i / 2 * 8 + (Transposed ? right : down));
      uint16_t& element = pointing.row[Transposed ? down : right];
      if (Direction == reads) registers[i] = element;
      else element = registers[i];
    }
  }
}

}  // namespace

uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane) {
  Exchange own{value, 0, source_lane};
  meet("a shuffle", [](void* const* operands) {
    for (int lane = 0; lane < kWarp; ++lane) {
      if (!operands[lane]) continue;
      Exchange& taker = of_lane<Exchange>(operands, lane);
      taker.received = operands[taker.source] ? of_lane<Exchange>(operands, taker.source).given : ~0ull;
    }
  }, &own, mask);
  return own.received;
}

uint32_t ballot(uint32_t mask, bool predicate) {
  uint32_t own = predicate;
  meet("a vote", [](void* const* operands) {
    uint32_t votes = 0;
    for (int lane = 0; lane < kWarp; ++lane) {
      if (operands[lane]) votes |= of_lane<uint32_t>(operands, lane) << lane;
    }
    for (int lane = 0; lane < kWarp; ++lane) {
      if (operands[lane]) of_lane<uint32_t>(operands, lane) = votes;
    }
  }, &own, mask);
  return own;
}

void mma(float* d, const uint32_t* a, uint32_t b0, uint32_t b1, bool tf32) {
  Product own{d, a, {b0, b1}};
  meet("mma.sync", tf32 ? multiply<true> : multiply<false>, &own);
}

void ldmatrix(uint32_t* out, const void* row, bool transposed) {
  check_shared(row, 16, reads, 16);
  MatrixMove own{(uint16_t*)out, (uint16_t*)row};
  meet("ldmatrix", transposed ? move_matrices<reads, true> : move_matrices<reads, false>, &own);
}

void stmatrix(void* row, const uint32_t* in, bool transposed) {
  check_shared(row, 16, writes, 16);
  MatrixMove own{(uint16_t*)in, (uint16_t*)row};
  meet("stmatrix", transposed ? move_matrices<writes, true> : move_matrices<writes, false>, &own);
}

uint32_t transpose_8x8(uint32_t pair) {
  const int lane = current->index % kWarp, source = lane % 4 * 8 + lane / 8, shift = lane / 4 % 2 * 16;
  const uint32_t first = shuffle(~0u, pair, source), second = shuffle(~0u, pair, source + 4);
  return (first >> shift & 0xffff) | (second >> shift) << 16;
}

// The destination is garbage from the copy's start until the wait for it.
void cp_async(void* shared, const void* global, int bytes, bool valid) {
  check_shared(shared, bytes, writes, bytes);
  AsyncCopy copy{shared, {}, bytes, current->copy_groups};
  if (valid) {
    check_global(global, bytes, reads, bytes);
    memcpy(copy.data, global, bytes);
  }
  memset(shared, kPoison, bytes);
  current->copies.push_back(copy);
}

void cp_async_commit() { ++current->copy_groups; }

void cp_async_wait(int pending) {
  std::vector<AsyncCopy>& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < current->copy_groups - pending; ++copy) {
    check_shared(copy->destination, copy->bytes, writes);
    memcpy(copy->destination, copy->data, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace emulator
