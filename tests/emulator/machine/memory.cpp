// Checks every address that a kernel touches. Kernels are compiled with g++'s thread and alignment
// sanitizers, but linked against the hooks at the end of this file instead of those sanitizers' libraries.
#include <link.h>

#include "machine.h"

namespace emulator {
namespace {

// Where the two kinds of shared memory lie in the 32-bit shared window.
constexpr uint32_t kDynamicBase = 1024, kStaticBase = 1 << 20;

const uint8_t *image, *image_end;  // the kernel's library, which holds its constants

bool within(const void* pointer, size_t bytes, const uint8_t* start, const uint8_t* end) {
  const uint8_t* first = static_cast<const uint8_t*>(pointer);
  return first >= start && first < end && bytes <= size_t(end - first);
}

bool in_dynamic_shared(const void* pointer, size_t bytes) {
  return within(pointer, bytes, current->block->shared, current->block->shared + launch.shared_bytes);
}

bool in_static_shared(const void* pointer, size_t bytes) {
  return within(pointer, bytes, launch.static_shared, launch.static_shared_end);
}

bool holds(const Region& region, const void* pointer, int64_t bytes) {
  const int64_t offset = static_cast<const uint8_t*>(pointer) - region.start;
  if (offset < 0 || offset + bytes > (region.rows - 1) * region.pitch_bytes + region.row_bytes) return false;
  return region.pitch_bytes == region.row_bytes || offset % region.pitch_bytes + bytes <= region.row_bytes;
}

void check_alignment(const void* pointer, size_t alignment) {
  if (reinterpret_cast<uintptr_t>(pointer) % alignment) {
    fail("an access is not aligned to %zu bytes", alignment);
  }
}

const char* verb(Access access) { return access == writes ? "writes" : "reads"; }

void check(const void* pointer, size_t bytes, Access access) {
  if (on_a_stack(pointer)) return;
  const uint8_t* shared = current->block->shared;
  if (within(pointer, 1, shared, shared + kSharedStride)) return check_shared(pointer, bytes, access);
  if (in_static_shared(pointer, bytes)) return;
  const bool constant = within(pointer, bytes, image, image_end) ||
                        within(pointer, bytes, launch.argument_bytes, launch.argument_end);
  if (access == writes || !constant) check_global(pointer, bytes, access);
}

}  // namespace

void find_kernel_image() {
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void*) {
        image = image_end = reinterpret_cast<const uint8_t*>(library->dlpi_addr);
        for (int i = 0; i < library->dlpi_phnum; ++i) {
          const auto& segment = library->dlpi_phdr[i];
          if (segment.p_type == PT_LOAD) image_end = image + segment.p_vaddr + segment.p_memsz;
        }
        return int(image && within(reinterpret_cast<void*>(launch.entry), 1, image, image_end));
      },
      nullptr);
}

void check_global(const void* pointer, size_t bytes, Access access, size_t alignment) {
  check_alignment(pointer, alignment);
  const Region* nearest = launch.regions;
  const uint8_t* first = static_cast<const uint8_t*>(pointer);
  for (const Region* region = launch.regions; region < launch.regions + launch.region_count; ++region) {
    if (holds(*region, pointer, bytes) && (access == reads || region->writable)) return;
    if (region->start <= first && (region->start > nearest->start || nearest->start > first)) {
      nearest = region;
    }
  }
  const int64_t offset = first - nearest->start;
  fail("%s %zu bytes out of bounds, at row %ld, byte %ld of tensor %ld, which is%s %ld rows of %ld bytes",
       verb(access), bytes, offset / nearest->pitch_bytes, offset % nearest->pitch_bytes,
       nearest - launch.regions, nearest->writable ? "" : " read-only and", nearest->rows,
       nearest->row_bytes);
}

void check_shared(const void* pointer, size_t bytes, Access access, size_t alignment) {
  check_alignment(pointer, alignment);
  Block& block = *current->block;
  const int64_t offset = static_cast<const uint8_t*>(pointer) - block.shared;
  if (in_dynamic_shared(pointer, bytes)) {
    if (access == writes) block.stored_at[offset / 16] = block.proxy_fences;
  } else if (!in_static_shared(pointer, bytes)) {
    fail("%s out of bounds, at byte %ld of %ld of shared memory", verb(access), offset, launch.shared_bytes);
  }
}

Reading start_reading(const uint8_t* chunk, int group) {
  const Block& block = *current->block;
  if (block.stored_at[(chunk - block.shared) / 16] == block.proxy_fences) {
    fail("TMA or wgmma reads byte %ld of shared memory with no proxy fence after the store to it",
         chunk - block.shared);
  }
  Reading reading{chunk, {}, group};
  memcpy(reading.contents, chunk, sizeof reading.contents);
  return reading;
}

void retire(std::vector<Reading>& readings, int groups_before, const char* reader) {
  auto reading = readings.begin();
  for (; reading != readings.end() && reading->group < groups_before; ++reading) {
    if (memcmp(reading->chunk, reading->contents, sizeof reading->contents)) {
      fail("byte %ld of shared memory was overwritten before the wait for %s that reads it",
           reading->chunk - current->block->shared, reader);
    }
  }
  readings.erase(readings.begin(), reading);
}

uint8_t* dynamic_shared() { return current->block->shared; }

uint32_t shared_address(const void* pointer) {
  const uint8_t* byte = static_cast<const uint8_t*>(pointer);
  if (in_static_shared(pointer, 1)) return kStaticBase + (byte - image);
  check_shared(pointer, 1, reads);
  return kDynamicBase + (byte - current->block->shared);
}

uint8_t* shared_pointer(Block& block, uint32_t address, size_t bytes) {
  if (address < kDynamicBase || address - kDynamicBase + bytes > size_t(launch.shared_bytes)) {
    fail("the address %u is out of the bounds of dynamic shared memory", address);
  }
  return block.shared + (address - kDynamicBase);
}

}  // namespace emulator

#define HOOKS(suffix, parameters, bytes)                                                           \
  void __tsan_read##suffix parameters { emulator::check(pointer, bytes, emulator::reads); }        \
  void __tsan_write##suffix parameters { emulator::check(pointer, bytes, emulator::writes); }

extern "C" {
HOOKS(1, (void* pointer), 1)
HOOKS(2, (void* pointer), 2)
HOOKS(4, (void* pointer), 4)
HOOKS(8, (void* pointer), 8)
HOOKS(16, (void* pointer), 16)
HOOKS(_range, (void* pointer, size_t bytes), bytes)
void __tsan_init() {}

struct SourceLocation {
  const char* file;
  uint32_t line;
};

void __ubsan_handle_type_mismatch_v1_abort(const SourceLocation* where, void*) {
  emulator::fail("an access is not aligned, at %s:%u", where->file, where->line);
}
}
