// Runs a launch on the CPU. A CUDA thread is a fiber that runs until it must wait for others.
//
// Each block of a cluster has an OS thread, whose thread-local storage is its shared memory, but
// only one runs at a time. Warps and blocks run as far ahead as their barriers allow, in an order
// that alternates, so a missing barrier gives a wrong answer rather than a lucky one.
// The check also asks for two other orders, which are as lawful: see Order.
#define GPUKIT_EMULATOR_RUNTIME
#include "cuda.h"
#include "hooks.h"

#include <link.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

namespace {
enum Status { DONE, ILLEGAL_ADDRESS, MISALIGNED_OR_OUT_OF_BOUNDS, DEADLOCK };
constexpr size_t STACK = 128 << 10, ALL_STACKS = 16 * 1024 * STACK;
char* stacks;

// REVERSED runs the last thread first. INTERLEAVED lets all other threads run before each store, so
// an update that is not atomic gets lost.
enum Order { USUAL, REVERSED, INTERLEAVED } order;
bool blocks_are_independent;  // Only then are the blocks reversed too.
constexpr unsigned PATIENCE = 1 << 14;  // After this many loads a thread may be spinning, and gives way.

// Threads that have returned count as arrived, as on a GPU.
struct Barrier {
  unsigned expected = 0, arrived = 0, phase = 0;
  void settle() { if (arrived && arrived >= expected) arrived = 0, ++phase; }
  unsigned arrive() { const unsigned joined = phase; ++arrived, settle(); return joined; }
  void leave() { --expected, settle(); }
};

struct Warp { Barrier barrier; unsigned long long slots[2][32]; unsigned votes[2]; };

struct Copy { void* to; const void* from; unsigned group; };

struct Fiber {
  emulator::Thread place;
  ucontext_t start;
  sigjmp_buf resume;
  const unsigned* awaited;  // the fiber sleeps while this word holds `unwanted`
  unsigned unwanted, cluster_phase, number, loads;
  bool started, finished;
  std::vector<Copy> copies;  // asynchronous ones that have not landed
  unsigned committed;
  bool can_run() const { return !finished && (!awaited || *awaited != unwanted); }
};

struct Block {
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  std::vector<std::max_align_t> dynamic_shared;
  Barrier barrier;
  char* anchor;  // a thread-local of the kernel's library: its other ones lie at fixed distances
  char* static_shared;  // the library's thread-locals that have no initial value
  size_t static_shared_bytes;
  bool gave_way;  // a fiber stopped although it could go on
  sigjmp_buf scheduler, escape;
};

struct Launch {
  char* (*entry)(const char*);
  const char* arguments;
  dim3 grid, size;
  std::vector<Block> blocks;
  Barrier cluster;
  Status status = DONE;
  std::mutex mutex;
  std::condition_variable changed;
  int turn = -1;  // the rank that may run, or -1 for the launching thread
  bool progressed = false, over = false;
  bool starting = false;  // in this turn, a block only poisons its shared memory
} * launch;

thread_local Block* block;
thread_local Fiber* fiber;
bool in_varied_launch;
struct sigaction previous[NSIG];

void wait(const Barrier& barrier, unsigned phase) { emulator::wait_while(barrier.phase, phase); }

void fiber_main() {
  launch->entry(launch->arguments);
  fiber->finished = true;
  block->warps[fiber->number / 32].barrier.leave(), block->barrier.leave(), launch->cluster.leave();
  siglongjmp(block->scheduler, 1);
}

void resume(Fiber& next) {
  fiber = &next;
  if (sigsetjmp(block->scheduler, 0)) return;
  if (next.started) siglongjmp(next.resume, 1);
  next.started = true;
  setcontext(&next.start);
}

void give_way() {
  fiber->awaited = nullptr;
  block->gave_way = true;
  if (!sigsetjmp(fiber->resume, 0)) siglongjmp(block->scheduler, 1);
}

// Returns whether any thread of the warp could run.
bool run_warp(size_t warp) {
  bool ran = false;
  for (size_t lane = 0; lane < 32; ++lane) {
    const size_t thread = 32 * warp + (order == REVERSED ? 31 - lane : lane);
    if (thread >= block->fibers.size() || !block->fibers[thread].can_run()) continue;
    resume(block->fibers[thread]);
    ran = launch->progressed = true;
  }
  return ran;
}

void run_until_stuck() {
  const size_t warps = block->warps.size();
  const bool backwards = block->fibers[0].place.block.x % 2 != (order == REVERSED);
  do {
    block->gave_way = false;
    for (size_t i = 0; i < warps;) {
      const bool ran = run_warp(backwards ? warps - 1 - i : i);
      i = ran && !block->gave_way ? 0 : i + 1;
    }
  } while (block->gave_way);
}

// Finds the block's static shared memory, which lies among the same thread-locals as its anchor.
int find_static_shared(dl_phdr_info* library, size_t, void*) {
  char* const start = static_cast<char*>(library->dlpi_tls_data);
  for (int i = 0; start && i < library->dlpi_phnum; ++i) {
    const auto& part = library->dlpi_phdr[i];
    if (part.p_type != PT_TLS || block->anchor < start || block->anchor >= start + part.p_memsz) continue;
    block->static_shared = start + part.p_filesz;
    block->static_shared_bytes = part.p_memsz - part.p_filesz;
    return 1;
  }
  return 0;
}

void on_fault(int signal) {
  if (!block) return (void)sigaction(signal, &previous[signal], nullptr);  // not ours: it recurs
  launch->status = signal == SIGSEGV || signal == SIGBUS ? ILLEGAL_ADDRESS : MISALIGNED_OR_OUT_OF_BOUNDS;
  siglongjmp(block->escape, 1);
}

void serve(int rank) {
  std::unique_lock lock(launch->mutex);
  block = &launch->blocks[rank];
  block->anchor = launch->entry(nullptr);
  dl_iterate_phdr(find_static_shared, nullptr);
  while (true) {
    launch->changed.wait(lock, [&] { return launch->turn == rank || launch->over; });
    if (launch->over) return;
    if (launch->starting) memset(block->static_shared, 0xff, block->static_shared_bytes);
    else if (!sigsetjmp(block->escape, 1)) run_until_stuck();
    launch->turn = -1;
    launch->changed.notify_all();
  }
}

void prepare(Block& fresh, dim3 index, char* stacks) {
  const dim3 size = launch->size;
  const unsigned threads = fresh.fibers.size();
  fresh.barrier = {threads};
  for (unsigned w = 0; w < fresh.warps.size(); ++w) fresh.warps[w] = {{std::min(32u, threads - 32 * w)}};
  memset(fresh.dynamic_shared.data(), 0xff, fresh.dynamic_shared.size() * sizeof(std::max_align_t));
  for (unsigned t = 0; t < threads; ++t) {
    Fiber& f = fresh.fibers[t];
    f.place = {{t % size.x, t / size.x % size.y, t / size.x / size.y}, index, size, launch->grid};
    f.number = t, f.awaited = nullptr, f.started = f.finished = false;
    f.copies.clear(), f.committed = f.loads = 0;
    if (!f.start.uc_stack.ss_sp) getcontext(&f.start);
    f.start.uc_stack = {.ss_sp = stacks + t * STACK, .ss_size = STACK};
    makecontext(&f.start, fiber_main, 0);
  }
}

void give_turn(int rank, std::unique_lock<std::mutex>& lock) {
  launch->turn = rank;
  launch->changed.notify_all();
  launch->changed.wait(lock, [] { return launch->turn < 0; });
}

void run_cluster(unsigned long long first) {
  const int ranks = launch->blocks.size();
  const dim3 grid = launch->grid;
  const unsigned threads = launch->blocks[0].fibers.size();
  std::unique_lock lock(launch->mutex);
  for (int rank = 0; rank < ranks; ++rank) {
    const auto n = first + rank;
    const dim3 index = {unsigned(n % grid.x), unsigned(n / grid.x % grid.y), unsigned(n / grid.x / grid.y)};
    prepare(launch->blocks[rank], index, stacks + rank * threads * STACK);
  }
  launch->cluster = {ranks * threads};
  launch->starting = true;
  for (int rank = 0; rank < ranks; ++rank) give_turn(rank, lock);
  launch->starting = false;
  while (launch->cluster.expected && !launch->status) {
    launch->progressed = false;
    for (int i = 0; i < ranks && !launch->status; ++i) give_turn(first / ranks % 2 ? ranks - 1 - i : i, lock);
    if (!launch->progressed && !launch->status) launch->status = DEADLOCK;
  }
}
}  // namespace

namespace emulator {
void before_load() {
  if (in_varied_launch && fiber && ++fiber->loads % PATIENCE == 0) give_way();
}

void before_store(const void* address) {
  if (!in_varied_launch || order != INTERLEAVED || !fiber) return;
  const bool is_local = address >= stacks && address < stacks + ALL_STACKS;
  if (!is_local) give_way();
}

const Thread& self() { return fiber->place; }
int lane() { return fiber->number % 32; }
void* dynamic_shared() { return block->dynamic_shared.data(); }
void sync_block() { wait(block->barrier, block->barrier.arrive()); }
void cluster_arrive() { fiber->cluster_phase = launch->cluster.arrive(); }
void cluster_wait() { wait(launch->cluster, fiber->cluster_phase); }

// An asynchronous copy spoils its target at once, and lands as late as it may.
void start_copy(void* to, const void* from) { memset(to, 0xff, 16), fiber->copies.push_back({to, from, fiber->committed}); }
void commit_copies() { ++fiber->committed; }
void finish_copies(unsigned pending) {
  auto& copies = fiber->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + pending < fiber->committed; ++copy) memcpy(copy->to, copy->from, 16);
  copies.erase(copies.begin(), copy);
}

void wait_while(const unsigned& word, unsigned value) {
  fiber->awaited = &word, fiber->unwanted = value;
  if (!sigsetjmp(fiber->resume, 0)) siglongjmp(block->scheduler, 1);
}

void sync_warp() {
  Barrier& barrier = block->warps[fiber->number / 32].barrier;
  wait(barrier, barrier.arrive());
}

// Slots alternate, so that a lane may start the next exchange while others still read this one.
const unsigned long long* exchange(unsigned long long mine) {
  Warp& warp = block->warps[fiber->number / 32];
  auto& slots = warp.slots[warp.barrier.phase % 2];
  slots[lane()] = mine;
  sync_warp();
  return slots;
}

unsigned ballot(bool mine) {
  Warp& warp = block->warps[fiber->number / 32];
  unsigned& votes = warp.votes[warp.barrier.phase % 2];
  votes = (warp.barrier.arrived ? votes : 0) | unsigned(mine) << lane();
  sync_warp();
  return votes;
}

void* in_block(void* mine, int rank) {
  const Block& other = launch->blocks.at(rank);
  const size_t into = static_cast<char*>(mine) - static_cast<char*>(dynamic_shared());
  if (into < other.dynamic_shared.size() * sizeof(std::max_align_t)) return (char*)other.dynamic_shared.data() + into;
  return other.anchor + (static_cast<char*>(mine) - block->anchor);
}
}  // namespace emulator

extern "C" void gpukit_choose_order(int chosen, int independent) {
  order = Order(chosen);
  blocks_are_independent = independent;
}

// `geometry` is the grid, the block, the bytes of dynamic shared memory and the cluster's size.
extern "C" int gpukit_launch(char* (*entry)(const char*), const char* arguments, const unsigned* geometry) {
  static std::mutex one_at_a_time;
  std::lock_guard guard(one_at_a_time);
  Launch current = {entry, arguments, {geometry[0], geometry[1], geometry[2]}, {geometry[3], geometry[4], geometry[5]}};
  launch = &current;
  const unsigned threads = geometry[3] * geometry[4] * geometry[5], ranks = geometry[7];
  current.blocks.resize(ranks);
  for (Block& b : current.blocks) {
    b.fibers.resize(threads), b.warps.resize((threads + 31) / 32);
    b.dynamic_shared.resize(geometry[6] / sizeof(std::max_align_t) + 1);
  }
  const int sparse = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  if (!stacks) stacks = static_cast<char*>(mmap(nullptr, ALL_STACKS, PROT_READ | PROT_WRITE, sparse, -1, 0));
  in_varied_launch = order != USUAL;

  struct sigaction handler = {};
  handler.sa_handler = on_fault;
  const auto faults = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};
  for (int signal : faults) sigaction(signal, &handler, &previous[signal]);
  std::vector<std::thread> servers;
  for (unsigned rank = 0; rank < ranks; ++rank) servers.emplace_back(serve, rank);
  const auto blocks = 1ull * geometry[0] * geometry[1] * geometry[2];
  const bool backwards = order == REVERSED && blocks_are_independent;
  for (auto done = 0ull; done < blocks && !current.status; done += ranks) run_cluster(backwards ? blocks - ranks - done : done);
  in_varied_launch = false;
  {
    std::lock_guard lock(current.mutex);
    current.over = true;
  }
  current.changed.notify_all();
  for (auto& server : servers) server.join();
  for (int signal : faults) sigaction(signal, &previous[signal], nullptr);
  return current.status;
}
