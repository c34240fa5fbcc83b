// Runs a kernel's blocks one after another, and a block's threads as fibers. A thread runs until it has to wait, and
// blocks alternate between first-to-last and last-to-first, so a missing barrier gives wrong results.
#undef _FORTIFY_SOURCE  // It forbids longjmp between stacks, which unlike swapcontext needs no system call.

#include <setjmp.h>
#include <ucontext.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <vector>

struct Coordinate {
  unsigned x;
};
Coordinate threadIdx, blockIdx;
char* shared_bytes;

namespace {

constexpr int kThreads = 256, kWarp = 32, kSharedLimit = 256 << 10, kSharedGuard = 4096;

struct Copy {
  float* destination;
  const float* source;
  int count, group;
};

struct Barrier {
  int arrived = 0;
  unsigned generation = 0;
};

struct Fiber {
  jmp_buf resume;
  bool is_done;
  const Barrier* barrier;
  unsigned generation;
  int groups;
  std::vector<Copy> copies;
};

std::array<Fiber, kThreads> fibers;
Barrier block_barrier, warp_barriers[kThreads / kWarp];
unsigned exchanged[2][kThreads][8];
alignas(16) char shared_storage[kSharedLimit + kSharedGuard];
jmp_buf scheduler;
void (*kernel)(const void*);
const void* argument;
size_t shared_size;
const char* failure;
std::map<uintptr_t, uintptr_t> allocations;  // From end to start.

void yield() {
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

[[noreturn]] void fail(const char* message) {
  failure = message;
  _longjmp(scheduler, 1);
}

void wait_at(Barrier& barrier, int count) {
  fibers[threadIdx.x].barrier = &barrier;
  fibers[threadIdx.x].generation = barrier.generation;
  if (++barrier.arrived == count) barrier = {0, barrier.generation + 1};
  yield();
}

void fiber_main() {
  for (;;) {
    yield();
    kernel(argument);
    fibers[threadIdx.x].is_done = true;
  }
}

[[gnu::noinline]] void create_fiber(unsigned thread) {
  static char stacks[kThreads][128 << 10];
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread];
  context.uc_stack.ss_size = sizeof stacks[thread];
  makecontext(&context, fiber_main, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

[[gnu::noinline]] void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

bool can_run(const Fiber& fiber) {
  return !fiber.is_done && !(fiber.barrier && fiber.barrier->generation == fiber.generation);
}

void run_block(bool backwards) {
  std::memset(shared_storage, 0xff, shared_size + kSharedGuard);  // NaN.
  block_barrier = {};
  for (Barrier& barrier : warp_barriers) barrier = {};
  for (Fiber& fiber : fibers) fiber.is_done = false, fiber.barrier = nullptr, fiber.groups = 0, fiber.copies.clear();
  for (bool moved = true; moved && !failure;) {
    moved = false;
    for (int i = 0; i < kThreads && !failure; ++i) {
      const int thread = backwards ? kThreads - 1 - i : i;
      if (can_run(fibers[thread])) resume(thread), moved = true;
    }
  }
  for (const Fiber& fiber : fibers) {
    if (!failure && !fiber.is_done) failure = "some threads wait at a barrier that others never reach";
  }
  for (int i = 0; i < kSharedGuard; ++i) {
    if (shared_storage[shared_size + i] != char(0xff)) failure = "a write past the end of shared memory";
  }
}

}  // namespace

void __syncthreads() { wait_at(block_barrier, kThreads); }

// Every lane's words. Two sets take turns, since a lane may reach the next exchange before another has read this one.
const unsigned (*exchange_in_warp(const unsigned* words, int count))[8] {
  const int warp = threadIdx.x / kWarp;
  const auto set = exchanged[warp_barriers[warp].generation % 2];
  std::memcpy(set[threadIdx.x], words, count * sizeof(unsigned));
  wait_at(warp_barriers[warp], kWarp);
  return set + warp * kWarp;
}

void check_access(const void* address, unsigned long size, unsigned long alignment) {
  const auto start = reinterpret_cast<uintptr_t>(address), shared = reinterpret_cast<uintptr_t>(shared_storage);
  if (start % alignment) fail("a misaligned access");
  if (start >= shared && start + size <= shared + shared_size) return;
  const auto found = allocations.lower_bound(start + size);
  if (found == allocations.end() || found->second > start) fail("an access outside all allocations");
}

// The destination holds NaN until the copy has been awaited.
void queue_copy(float* destination, const float* source, int count, bool inside) {
  check_access(destination, 4 * count, 4 * count);
  if (inside) check_access(source, 4 * count, 4 * count);
  std::memset(destination, 0xff, 4 * count);
  Fiber& fiber = fibers[threadIdx.x];
  fiber.copies.push_back({destination, inside ? source : nullptr, count, fiber.groups});
}

void commit_copies() { ++fibers[threadIdx.x].groups; }

void finish_copies(int pending) {
  Fiber& fiber = fibers[threadIdx.x];
  auto copy = fiber.copies.begin();
  for (; copy != fiber.copies.end() && copy->group < fiber.groups - pending; ++copy) {
    for (int i = 0; i < copy->count; ++i) copy->destination[i] = copy->source ? copy->source[i] : 0;
  }
  fiber.copies.erase(fiber.copies.begin(), copy);
}

extern "C" void add_allocation(uintptr_t start, uintptr_t size) { allocations[start + size] = start; }
extern "C" void remove_allocation(uintptr_t start, uintptr_t size) { allocations.erase(start + size); }
extern "C" void forget_allocations() { allocations.clear(); }

// Returns what went wrong, or null.
extern "C" const char* run_grid(void (*function)(const void*), const void* addresses, unsigned blocks, size_t shared) {
  static bool has_fibers = false, backwards = false;
  for (int thread = 0; thread < kThreads && !has_fibers; ++thread) create_fiber(thread);
  kernel = function, shared_bytes = shared_storage, shared_size = shared, failure = nullptr;
  argument = addresses;
  for (blockIdx.x = blocks; blockIdx.x-- > 0 && !failure;) run_block(backwards = !backwards);
  has_fibers = !failure;
  return failure;
}
