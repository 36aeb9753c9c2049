// Runs threads in the order least kind to a kernel that lacks a barrier: each warp goes as far as it can
// before the next one starts, and every other cluster takes its warps and lanes in reverse.
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "emulator_sm90.h"
#include "machine.h"

namespace emulator {

Launch launch;
std::vector<Block> blocks;
Thread* current;

namespace {

constexpr int kMaxCluster = 8, kMaxThreads = 1024 * kMaxCluster, kMaxIdlePolls = 10000;
constexpr size_t kStackBytes = (256 << 10) + 320;  // not a power of two, or all stacks share cache sets

uint8_t* reserve(size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return static_cast<uint8_t*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0));
}

uint8_t* const stacks = reserve(kMaxThreads * kStackBytes);
uint8_t* const shared_memories = reserve(kMaxCluster * kSharedStride);
Thread threads[kMaxThreads];
int fibers;  // how many of `threads` stand at the top of `fiber`'s loop
jmp_buf scheduler, abandon;
Block* resident;  // whose static shared memory the library holds
NamedBarrier cluster_barrier;
char message[4096];

[[gnu::noinline]] void switch_context(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void suspend(Thread::State state, const char* instruction) {
  current->state = state;
  current->instruction = instruction;
  switch_context(current->context, scheduler);
}

void release_if_complete(Block& block, NamedBarrier& barrier) {
  if (barrier.arrived > 0 && barrier.arrived == (barrier.expected ? barrier.expected : block.running)) {
    barrier.arrived = 0;
    ++barrier.generation;
  }
}

void release_cluster_if_complete() {
  cluster_barrier.expected = 0;
  for (const Block& block : blocks) cluster_barrier.expected += block.running;
  release_if_complete(*current->block, cluster_barrier);
}

void fiber() {
  for (;;) {
    suspend(Thread::returned, "the end");
    launch.entry(launch.arguments);
    if (!current->stores.empty()) fail("returns before the wait for its TMA stores");
    if (!current->sums.empty()) fail("returns before the wait for its wgmma");
    --current->block->running;
    release_cluster_if_complete();
    release_if_complete(*current->block, current->block->barriers[0]);
  }
}

[[gnu::noinline]] void start_fiber(int index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks + index * kStackBytes, .ss_size = kStackBytes};
  makecontext(&context, fiber, 0);
  current = &threads[index];
  if (!_setjmp(scheduler)) setcontext(&context);
}

void make_resident(Block& block) {
  if (resident == &block) return;
  if (resident) resident->static_shared.assign(launch.static_shared, launch.static_shared_end);
  memcpy(launch.static_shared, block.static_shared.data(), block.static_shared.size());
  resident = &block;
}

// Carries out the instruction that `host` stands at, if everyone else who takes part stands there too.
bool conclude_meeting(Thread& host) {
  Thread* const party = &host - host.index % host.party;
  void* operands[kWarpgroup];
  auto takes_part = [&](int i) {
    const bool exists = party->index + i < launch.threads && party[i].state != Thread::returned;
    return exists && host.mask >> i % kWarp & 1;
  };
  for (int i = 0; i < host.party; ++i) {
    const Thread& guest = party[i];
    operands[i] = takes_part(i) ? guest.operands : nullptr;
    const bool alike = guest.action == host.action && guest.mask == host.mask;
    if (takes_part(i) && !(guest.state == Thread::meeting && alike)) return false;
  }
  current = &host;
  if (host.action) host.action(operands);
  for (int i = 0; i < host.party; ++i) {
    if (takes_part(i)) party[i].state = Thread::ready;
  }
  return true;
}

bool advance_warp(Thread* warp, int lanes, bool reversed) {
  for (bool moved = false;; moved = true) {
    bool stepped = false;
    for (int i = 0; i < lanes; ++i) {
      Thread& thread = warp[reversed ? lanes - 1 - i : i];
      const bool woken = thread.state == Thread::watching && *thread.watched != thread.seen;
      if (thread.state == Thread::ready || woken) {
        make_resident(*thread.block);
        current = &thread;
        switch_context(scheduler, thread.context);
        stepped = true;
      }
    }
    for (int i = 0; i < lanes; ++i) {
      if (warp[i].state != Thread::meeting) continue;
      stepped |= conclude_meeting(warp[i]);
      if (warp[i].mask == ~0u && warp[i].party == kWarpgroup) break;  // the other lanes would fare the same
    }
    if (!stepped) return moved;
  }
}

bool wake_paused(int count) {
  bool any = false;
  for (int i = 0; i < count; ++i) {
    if (threads[i].state == Thread::paused) threads[i].state = Thread::ready, any = true;
  }
  return any;
}

[[noreturn]] void report_deadlock(int count) {
  char text[3000];
  size_t length = 0;
  for (int first = 0, last; first < count && length < sizeof text - 200; first = last + 1) {
    const Thread& thread = threads[first];
    auto alike = [&](const Thread& other) {
      return other.block == thread.block && !strcmp(other.instruction, thread.instruction) &&
             (thread.state != Thread::watching || other.watched == thread.watched);
    };
    for (last = first; last + 1 < count && alike(threads[last + 1]);) ++last;
    length += sprintf(text + length, "\n  block %u, threads %d to %d: at %s", thread.block->index.x,
                      thread.index, threads[last].index, thread.instruction);
    const size_t offset = reinterpret_cast<const uint8_t*>(thread.watched) - thread.block->shared;
    if (thread.state == Thread::watching && offset < kSharedStride) {
      length += sprintf(text + length, " on byte %zu of shared memory", offset);
    }
  }
  fail("deadlock%s", text);
}

void start_cluster(uint3 first) {
  blocks.assign(launch.cluster, {});
  resident = nullptr;
  cluster_barrier = {};
  loads_in_flight.clear();
  for (int rank = 0; rank < launch.cluster; ++rank) {
    Block& block = blocks[rank];
    block.index = {first.x + rank, first.y, first.z};
    block.rank = rank;
    block.running = launch.threads;
    block.threads = threads + rank * launch.threads;
    block.shared = shared_memories + rank * kSharedStride;
    memset(block.shared, kPoison, launch.shared_bytes);
    block.static_shared.assign(launch.static_shared_end - launch.static_shared, kPoison);
    block.stored_at.assign(launch.shared_bytes / 16 + 1, -1);
    for (int i = 0; i < launch.threads; ++i) {
      Thread& thread = block.threads[i];
      thread.state = Thread::ready, thread.block = &block, thread.index = i;
      thread.copies.clear(), thread.stores.clear(), thread.sums.clear();
      thread.copy_groups = thread.store_groups = thread.product_groups = 0;
    }
  }
}

void run_cluster(uint3 first, bool reversed) {
  start_cluster(first);
  const int count = launch.cluster * launch.threads, warps = (launch.threads + kWarp - 1) / kWarp;
  for (int polls = 0;;) {
    bool moved = false;
    for (int i = 0; i < launch.cluster * warps; ++i) {
      const int warp = reversed ? launch.cluster * warps - 1 - i : i, lane_0 = warp % warps * kWarp;
      const int lanes = launch.threads - lane_0 < kWarp ? launch.threads - lane_0 : kWarp;
      moved |= advance_warp(blocks[warp / warps].threads + lane_0, lanes, reversed);
    }
    if (!moved && !land_a_load() && !(++polls < kMaxIdlePolls && wake_paused(count))) break;
  }
  for (const Block& block : blocks) {
    if (block.running) report_deadlock(count);
  }
}

void run_grid() {
  const auto [width, height, depth] = launch.grid;
  if (launch.threads > 1024 || launch.cluster > kMaxCluster || width % launch.cluster || height > 65535 ||
      depth > 65535 || width * height * depth <= 0) {
    fail("no GPU launches this grid of blocks");
  }
  find_kernel_image();
  for (; fibers < launch.cluster * launch.threads; ++fibers) start_fiber(fibers);
  bool reversed = false;
  for (unsigned z = 0; z < depth; ++z) {
    for (unsigned y = 0; y < height; ++y) {
      for (unsigned x = 0; x < width; x += launch.cluster, reversed = !reversed) {
        run_cluster({x, y, z}, reversed);
      }
    }
  }
}

}  // namespace

uint3 thread_index() { return {unsigned(current->index), 0, 0}; }
uint3 block_index() { return current->block->index; }
uint3 block_size() { return {unsigned(launch.threads), 1, 1}; }
uint3 grid_size() { return {unsigned(launch.grid[0]), unsigned(launch.grid[1]), unsigned(launch.grid[2])}; }

bool on_a_stack(const void* pointer) {
  return size_t(static_cast<const uint8_t*>(pointer) - stacks) < kMaxThreads * kStackBytes;
}

void fail(const char* format, ...) {
  int length = 0;
  if (current) {
    const auto [x, y, z] = block_index();
    length = sprintf(message, "block (%u, %u, %u), thread %d: ", x, y, z, current->index);
  }
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + length, sizeof message - length, format, arguments);
  va_end(arguments);
  fibers = 0;
  _longjmp(abandon, 1);
}

void meet(const char* instruction, Action action, void* operands, uint32_t mask, int threads) {
  if (!(mask >> current->index % kWarp & 1)) fail("%s with a mask that leaves this lane out", instruction);
  current->action = action, current->operands = operands, current->mask = mask, current->party = threads;
  suspend(Thread::meeting, instruction);
}

void watch(const char* instruction, const uint64_t* word) {
  current->watched = word, current->seen = *word;
  suspend(Thread::watching, instruction);
}

void pause() { suspend(Thread::paused, "a loop that polls memory"); }

void barrier(int id, int threads, bool wait) {
  if (id < 0 || id > 15 || threads % kWarp) fail("barrier %d for %d threads", id, threads);
  NamedBarrier& named = current->block->barriers[id];
  if (named.arrived && named.expected != threads) fail("threads disagree on the size of barrier %d", id);
  const uint64_t generation = named.generation;
  named.expected = threads;
  ++named.arrived;
  release_if_complete(*current->block, named);
  if (wait && named.generation == generation) {
    watch(id ? "a named barrier" : "__syncthreads", &named.generation);
  }
}

void cluster_sync() {
  const uint64_t generation = cluster_barrier.generation;
  ++cluster_barrier.arrived;
  release_cluster_if_complete();
  if (cluster_barrier.generation == generation) watch("the cluster's barrier", &cluster_barrier.generation);
}

int barrier_count(bool predicate) {
  int& votes = current->block->votes;
  const int before = votes;
  barrier(0, 0, true);
  votes += predicate;
  barrier(0, 0, true);
  const int count = votes - before;
  barrier(0, 0, true);
  return count;
}

}  // namespace emulator

// Null, or what went wrong.
extern "C" const char* emulator_run(const emulator::Launch* launch) {
  emulator::launch = *launch;
  emulator::current = nullptr;
  if (_setjmp(emulator::abandon)) return emulator::message;
  emulator::run_grid();
  return nullptr;
}
