// wgmma, from real descriptors. From a matmul's issue until the wait for it, its accumulator reads as NaN,
// and neither that nor the shared memory of its operands may be written.
#include "emulator_sm90.h"
#include "machine.h"

namespace emulator {
namespace {

// A matmul sums over 32 bytes: kDepth values of bf16, or twice as many of E4M3.
constexpr int kRows = 64, kDepth = 16, kMostColumns = 256;

float from_e4m3(uint8_t bits) {
  const int exponent = bits >> 3 & 15, fraction = bits & 7;
  if (exponent == 15 && fraction == 7) return __builtin_nanf("");
  const float magnitude = (exponent ? (8 + fraction) << (exponent - 1) : fraction) / 512.0f;
  return bits & 0x80 ? -magnitude : magnitude;
}

float from_e5m2(uint8_t bits) {
  if ((bits & 0x7f) >= 0x7c) return __builtin_nanf("");  // no kernel makes an infinity
  return __builtin_bit_cast(float, (bits & 0x80u) << 24 | (bits & 0x7fu) << 21) * 0x1p112f;
}

using FromFp8 = float (*)(uint8_t);  // null for bf16

// out[k][i], for the `extent` rows of a or columns of b. The layouts are those of the PTX manual.
template <int Width>
void read_operand(float (&out)[2 * kDepth][Width], int extent, uint64_t descriptor, bool mn_major,
                  FromFp8 from_fp8) {
  const uint32_t start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
  const uint32_t stride = (descriptor >> 32 & 0x3fff) * 16, mode = descriptor >> 62;
  const uint32_t swizzle = mode ? 256 >> mode : 0;
  auto offset = [&](uint32_t i, uint32_t k) {
    if (!swizzle) return i / 8 * stride + k / 8 * leading + (mn_major ? k : i) % 8 * 16;
    if (!mn_major) return i / 8 * stride + i % 8 * swizzle + k * 2;
    return i * 2 / swizzle * leading + i * 2 % swizzle + k / 8 * stride + k % 8 * swizzle;
  };
  Block& block = *current->block;
  // memcheck takes an operand to be dense, whatever its strides, and wants that much to be in bounds.
  shared_pointer(block, start, extent * kDepth * 2);
  std::vector<Reading>& readings = block.products[current->index / kWarpgroup];
  for (int i = 0; i < extent; i += mn_major ? 8 : 1) {
    for (int k = 0; k < kDepth; k += mn_major ? 1 : 8) {
      const uint8_t* chunk = shared_pointer(block, swizzled(start + offset(i, k), swizzle), 16);
      readings.push_back(start_reading(chunk, current->product_groups));
      for (int e = 0; from_fp8 && e < 16; ++e) out[2 * k + e][i] = from_fp8(chunk[e]);
      for (int e = 0; !from_fp8 && e < 8; ++e) {
        (mn_major ? out[k][i + e] : out[k + e][i]) = from_bf16(reinterpret_cast<const uint16_t*>(chunk)[e]);
      }
    }
  }
}

// Where a thread's sums wait until they land.
PendingSum& pending_sum(Thread& thread, float* registers, int count) {
  for (PendingSum& sum : thread.sums) {
    if (sum.registers == registers && sum.count == count) return sum;
    if (sum.registers < registers + count && registers < sum.registers + sum.count) {
      fail("products of different shapes share an accumulator without a wait between them");
    }
  }
  PendingSum& sum = thread.sums.emplace_back(PendingSum{registers, count});
  memcpy(sum.values, registers, count * sizeof(float));
  memset(registers, kPoison, count * sizeof(float));
  return sum;
}

void multiply_warpgroup(void* const* operands) {
  static float a[2 * kDepth][kRows], b[2 * kDepth][kMostColumns], d[kRows][kMostColumns];
  auto of_thread = [&](int thread) -> WarpgroupProduct& {
    if (!operands[thread]) fail("wgmma needs the whole warpgroup");
    return *static_cast<WarpgroupProduct*>(operands[thread]);
  };
  auto first_row = [](int thread) { return thread / kWarp * 16 + thread % kWarp / 4; };
  const WarpgroupProduct& product = of_thread(0);
  const FromFp8 of_b = product.e4m3 ? from_e4m3 : nullptr, of_a = product.a_is_e5m2 ? from_e5m2 : of_b;
  read_operand(b, product.n, product.b, product.mn_major_b, of_b);
  if (!product.a_registers) read_operand(a, kRows, product.a, product.mn_major_a, of_a);
  for (int thread = 0; thread < kWarpgroup; ++thread) {
    const WarpgroupProduct& own = of_thread(thread);
    if (own.a != product.a || own.b != product.b || own.n != product.n || own.add != product.add) {
      fail("the threads of a warpgroup give wgmma different descriptors");
    }
    for (int i = 0; i < 16 && own.a_registers && of_a; ++i) {
      a[thread % 4 * 4 + i / 8 * 16 + i % 4][first_row(thread) + i / 4 % 2 * 8] =
          of_a(own.a_registers[i / 4] >> i % 4 * 8);
    }
    for (int i = 0; i < 8 && own.a_registers && !of_a; ++i) {
      a[thread % 4 * 2 + i / 4 * 8 + i % 2][first_row(thread) + i / 2 % 2 * 8] =
          from_bf16(own.a_registers[i / 2] >> i % 2 * 16);
    }
  }
  for (int m = 0; m < kRows; ++m) {
    for (int first = 0; first < product.n; first += 16) {
      float sums[16] = {};
      for (int k = 0; k < (product.e4m3 ? 2 : 1) * kDepth; ++k) {
        for (int n = 0; n < 16; ++n) sums[n] += a[k][m] * b[k][first + n];
      }
      memcpy(&d[m][first], sums, sizeof sums);
    }
  }
  Thread* const threads = current - current->index % kWarpgroup;
  for (int thread = 0; thread < kWarpgroup; ++thread) {
    PendingSum& sum = pending_sum(threads[thread], of_thread(thread).d, product.n / 2);
    sum.group = threads[thread].product_groups;
    for (int i = 0; i < sum.count; ++i) {
      const float term = d[first_row(thread) + i / 2 % 2 * 8][i / 4 * 8 + thread % 4 * 2 + i % 2];
      sum.values[i] = product.add ? sum.values[i] + term : term;
    }
  }
}

}  // namespace

void wgmma(WarpgroupProduct product) { meet("wgmma", multiply_warpgroup, &product, ~0u, kWarpgroup); }

void wgmma_commit() { ++current->product_groups; }

void wgmma_wait(int pending) {
  meet("the wait for wgmma", nullptr, nullptr);
  const int before = current->product_groups - pending;
  retire(current->block->products[current->index / kWarpgroup], before, "wgmma");
  std::erase_if(current->sums, [&](const PendingSum& sum) {
    if (sum.group >= before) return false;
    for (int i = 0; i < sum.count; ++i) {
      if (__builtin_bit_cast(int, sum.registers[i]) != -1) {
        fail("an accumulator was written during its product");
      }
      sum.registers[i] = sum.values[i];
    }
    return true;
  });
}

void set_registers(int count) {
  if (count % 8 || count < 24 || count > 256) fail("setmaxnreg cannot give %d registers", count);
  int* registers = current->block->registers;
  registers[current->index / kWarpgroup] = count;
  int total = 0;
  for (int group = 0; group < launch.threads / kWarpgroup; ++group) total += registers[group] * kWarpgroup;
  const int at_launch = (65536 / launch.threads / 8 * 8) * launch.threads;
  if (total > at_launch) fail("setmaxnreg asks for %d registers, and the block has %d", total, at_launch);
}

}  // namespace emulator
