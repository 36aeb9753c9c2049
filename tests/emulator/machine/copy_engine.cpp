// mbarriers and TMA. A load poisons its destination at once, and lands only when no thread can go on.
#include "emulator_sm90.h"
#include "machine.h"

namespace emulator {
namespace {

struct Mbarrier {
  int64_t pending : 16, arrivals : 16, bytes : 24;
  uint64_t phase : 1, uninitialised : 1;  // which poison sets
};

Block& block_of_rank(int rank) {
  if (rank < 0 || rank >= launch.cluster) fail("the cluster has no block %d", rank);
  if (!blocks[rank].running) {
    fail("touches the shared memory of block %d of the cluster, which has ended", rank);
  }
  return blocks[rank];
}

uint8_t* in_block(int rank, const void* pointer, size_t bytes) {
  return shared_pointer(block_of_rank(rank), shared_address(pointer), bytes);
}

Mbarrier& initialised(void* word) {
  Mbarrier& barrier = *static_cast<Mbarrier*>(word);
  if (barrier.uninitialised) fail("uses an mbarrier before it is initialised");
  return barrier;
}

void count(void* word, int arrivals, int bytes) {
  Mbarrier& barrier = initialised(word);
  if (barrier.pending < arrivals) fail("an mbarrier gets more arrivals than its phase expects");
  barrier.pending -= arrivals;
  barrier.bytes += bytes;
  if (barrier.pending == 0 && barrier.bytes == 0) barrier.pending = barrier.arrivals, barrier.phase ^= 1;
}

void start_load(int rank, const void* shared, const std::vector<uint8_t>& data, uint64_t* barrier) {
  uint8_t* destination = in_block(rank, shared, data.size());
  memset(destination, kPoison, data.size());
  uint8_t* word = in_block(rank, barrier, sizeof *barrier);
  initialised(word);
  loads_in_flight.push_back({rank, destination, data, word});
}

void start_store(const void* shared, size_t bytes) {
  const uint8_t* source = in_block(cluster_rank(), shared, bytes);
  for (size_t offset = 0; offset < bytes; offset += 16) {
    current->stores.push_back(start_reading(source + offset, current->store_groups));
  }
}

// visit(offset in the shared box, global element) for each element of a box that lies within the tensor.
template <class Visit>
void for_each_element(const CUtensorMap& map, int x, int y, const void* shared, Access access, Visit visit) {
  const uint32_t base = shared_address(shared);
  if (base % (map.swizzle_bytes ? 8 * map.swizzle_bytes : 128)) {
    fail("a TMA box is not aligned in shared memory");
  }
  if (x * map.item_bytes % 16) fail("a TMA box starts at column %d, which is not on 16 bytes", x);
  for (int64_t row = y < 0 ? 0 : y; row < y + map.box_rows && row < map.rows; ++row) {
    for (int64_t column = x < 0 ? 0 : x; column < x + map.box_columns && column < map.columns; ++column) {
      uint8_t* global = map.start + row * map.pitch_bytes + column * map.item_bytes;
      if (column == x || column == 0 || column + 1 == x + map.box_columns || column + 1 == map.columns) {
        check_global(global, map.item_bytes, access);
      }
      const uint32_t offset = ((row - y) * map.box_columns + column - x) * map.item_bytes;
      visit(swizzled(base + offset, map.swizzle_bytes) - base, global);
    }
  }
}

size_t box_bytes(const CUtensorMap& map) { return map.box_rows * map.box_columns * map.item_bytes; }

}  // namespace

std::vector<Load> loads_in_flight;

bool land_a_load() {
  if (loads_in_flight.empty()) return false;
  auto awaited = [](const Load& load) {
    const Thread* threads = blocks[load.rank].threads;
    for (const Thread* thread = threads; thread < threads + launch.threads; ++thread) {
      if (thread->state == Thread::watching && thread->watched == load.barrier) return true;
    }
    return false;
  };
  auto load = loads_in_flight.begin();
  while (load != loads_in_flight.end() && !awaited(*load)) ++load;
  if (load == loads_in_flight.end()) load = loads_in_flight.begin();
  Block& block = block_of_rank(load->rank);
  if (load->destination) memcpy(load->destination, load->data.data(), load->data.size());
  for (const AsyncCopy& copy : load->copies) {
    memcpy(copy.destination, copy.data, copy.bytes);
    block.stored_at[(static_cast<uint8_t*>(copy.destination) - block.shared) / 16] = block.proxy_fences;
  }
  count(load->barrier, !load->destination, -int(load->data.size()));
  loads_in_flight.erase(load);
  return true;
}

int cluster_rank() { return current->block->rank; }
void fence_async_proxy() { ++current->block->proxy_fences; }

void mbarrier_init(uint64_t* barrier, int arrivals) {
  *reinterpret_cast<Mbarrier*>(in_block(cluster_rank(), barrier, 8)) = {arrivals, arrivals, 0, 0, 0};
}

void mbarrier_arrive(uint64_t* barrier, int rank, int expected_bytes) {
  count(in_block(rank, barrier, 8), 1, expected_bytes);
}

void mbarrier_arrive_after_copies(uint64_t* barrier) {
  uint8_t* word = in_block(cluster_rank(), barrier, sizeof *barrier);
  loads_in_flight.push_back({cluster_rank(), nullptr, {}, word, current->copies});
  current->copies.clear();
}

void mbarrier_wait(uint64_t* barrier, uint32_t parity) {
  while (initialised(barrier).phase == parity) watch("an mbarrier", barrier);
}

void store_remote(int* word, int value, uint64_t* barrier, int rank) {
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(&value);
  start_load(rank, word, {bytes, bytes + sizeof value}, barrier);
}

void tma_load(void* shared, const CUtensorMap& map, int x, int y, uint64_t* barrier, uint32_t ranks) {
  std::vector<uint8_t> box(box_bytes(map));
  for_each_element(map, x, y, shared, reads, [&](uint32_t offset, const uint8_t* global) {
    for (int i = 0; i < map.item_bytes; ++i) box[offset + i] = global[i];
  });
  for (int rank = 0; ranks >> rank; ++rank) {
    if (ranks >> rank & 1) start_load(rank, shared, box, barrier);
  }
}

void tma_store(const CUtensorMap& map, int x, int y, const void* shared, bool add) {
  if (x < 0 || y < 0) fail("a TMA store starts at a negative coordinate");
  if (add && !map.is_float) fail("only f32 is added by TMA here");
  start_store(shared, box_bytes(map));
  for_each_element(map, x, y, shared, writes, [&](uint32_t offset, uint8_t* global) {
    const uint8_t* element = static_cast<const uint8_t*>(shared) + offset;
    if (add) *reinterpret_cast<float*>(global) += *reinterpret_cast<const float*>(element);
    else memcpy(global, element, map.item_bytes);
  });
}

void bulk_load(void* shared, const void* global, int bytes, uint64_t* barrier) {
  if (bytes <= 0 || bytes % 16 || shared_address(shared) % 16) fail("a bulk copy is not in whole 16 bytes");
  check_global(global, bytes, reads, 16);
  const uint8_t* source = static_cast<const uint8_t*>(global);
  start_load(cluster_rank(), shared, {source, source + bytes}, barrier);
}

void tma_store_commit() { ++current->store_groups; }

void tma_store_wait(int pending) { retire(current->stores, current->store_groups - pending, "a TMA store"); }

}  // namespace emulator
