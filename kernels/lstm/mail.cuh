// How the blocks of a team pass each step's results to each other. In a *turn*, every block sends to
// every other. Turns alternate between two boxes: a block can be only one turn ahead of the slowest,
// since it needs that one's mail to go on.
#pragma once
#include "weights.cuh"

constexpr bool CLUSTERED = BLOCKS > 1 && !SPREAD;

// A team that is a cluster, or one block, writes straight into shared memory.
struct Inbox {
#if BLOCKS > 1 && !SPREAD
  ByteCounter counter[2];

  // What the block has written to its own shared memory is in place before any other block's.
  __device__ void open() {
    if (threadIdx.x == 0) open_counter(&counter[0]), open_counter(&counter[1]);
    __syncthreads();
    cluster_arrive(), cluster_wait();
  }
  template <class Value>
  __device__ void post(int turn, int rank, Value* slot, const Value& value) {
    using Bits = typename Access<smaller(sizeof(Value), 16)>::Bits;
    const auto words = bit_cast<Array<Bits, sizeof(Value) / sizeof(Bits)>>(value);
    repeat<sizeof(Value) / sizeof(Bits)>([&](int i) { send(reinterpret_cast<Bits*>(slot) + i, words[i], &counter[turn % 2], rank); });
  }
  __device__ void await(int turn, int bytes) {
    if (threadIdx.x == THREADS - 1) expect_bytes(&counter[turn % 2], bytes);  // which has least else to do
    await_bytes(&counter[turn % 2], turn / 2);
  }
#else
  __device__ void open() { __syncthreads(); }
  template <class Value>
  __device__ void post(int, int, Value* slot, const Value& value) { *slot = value; }
  __device__ void await(int, int) { __syncthreads(); }
#endif
};

// A team that is SPREAD over the chip writes to global memory, which starts as zeros. The lowest bit
// of every 16 bytes says which turn they are from, so a reader needs no barrier and no fence: it
// reads until that bit is right. The launch is cooperative, so the writer is sure to be running.
struct Mailbox {
  static constexpr int WORDS = sizeof(Quad) / 16;
  static constexpr int IN_FLIGHT = THREADS > 256 || WORDS > 1 ? 4 : 8;  // quads that a thread asks for at once
  uint4* words;
  unsigned mark;

  // This team's box for a turn, of `size` quads.
  __device__ Mailbox(uint4* all, int size, int turn)
      : words(all + Index(blockIdx.x / BLOCKS * 2 + turn % 2) * size * WORDS), mark(~turn >> 1 & 1) {}

  __device__ void post(int place, const Quad& quad) const {
    auto parts = bit_cast<Array<uint4, WORDS>>(quad);
    repeat<WORDS>([&](int i) { parts[i].x = parts[i].x & ~1u | mark, store_visibly(words + place * WORDS + i, parts[i]); });
  }

  // Calls take(place, quad), in order, for every `stride`-th place from `first` up to `end`.
  template <class F>
  __device__ void collect(int first, int stride, int end, F take) const {
#pragma unroll 1
    for (; first < end; first += IN_FLIGHT * stride) {
      const auto at = [&](int n) { return words + (first + n / WORDS * stride) * WORDS + n % WORDS; };
      auto seen = tabulate<IN_FLIGHT * WORDS>([&](int n) { return uint4{first + n / WORDS * stride < end ? ~mark : mark, 0, 0, 0}; });
      for (bool waiting = true; waiting;) {
        repeat<IN_FLIGHT * WORDS>([&](int n) { if ((seen[n].x ^ mark) & 1) seen[n] = load_afresh(at(n)); });
        waiting = false;
        repeat<IN_FLIGHT * WORDS>([&](int n) { if ((seen[n].x ^ mark) & 1) waiting = true, idle_while(at(n), seen[n]); });
      }
      repeat<IN_FLIGHT>([&](int n) {
        const auto parts = tabulate<WORDS>([&](int i) { return seen[n * WORDS + i].x &= ~1u, seen[n * WORDS + i]; });
        if (first + n * stride < end) take(first + n * stride, bit_cast<Quad>(parts));
      });
    }
  }
};
