// The blocks of a group exchange each step's results. In one *turn*, every block writes to every
// block of its group, and then waits until all that is meant for it has arrived.
//
// For example, take 8 hidden units and one sequence. Block A owns h[0..3] and block B owns h[4..7],
// and each needs all of h for its next step. Suppose that A is the faster:
//
//   turn 0   A writes h[0..3] to buffer 0, and waits. B writes h[4..7] there. Both now have all of h.
//   turn 1   A writes its next h[0..3] to buffer 1, while B may still be reading buffer 0.
//            A cannot go further until B has written to buffer 1 too, and by then B is done reading.
//   turn 2   So it is safe for A to write to buffer 0 again.
//
// A block can be only one turn ahead of the slowest, which is why two buffers are enough.
// They are in shared memory if the group is a cluster (SharedExchange), and in global memory if the
// launch is COOPERATIVE (GlobalExchange). In global memory each 16 bytes carry a flag, which is 1 in
// turns 0 and 1, 0 in turns 2 and 3, and so on. In turn 2 above, a reader of buffer 0 that finds the
// flag 1 knows that it sees turn 0's value, and reads again.
//
// Caveats:
// - Every block of the group must take every turn, and write all that the others wait for.
//   Otherwise they wait for ever.
// - Turns count on from one tile of sequences to the next. To begin again at 0 would let an old
//   value pass for a new one.
// - The global buffers must be zeros at the launch, for the same reason.
// - The flag takes the place of the lowest bit of one number in each 16 bytes, which arrives as 0.
// - A reader of global memory spins, so the writer must be running. Only a cooperative launch
//   promises that.
#pragma once
#include "weights.cuh"

constexpr bool CLUSTERED = BLOCKS > 1 && !COOPERATIVE;

// The blocks of a cluster write straight into each other's shared memory, and count the bytes that
// arrive. Without a cluster, a block writes only to its own, and waiting is a plain barrier.
struct SharedExchange {
#if BLOCKS > 1 && !COOPERATIVE
  ByteCounter counter[2];

  // After this, what a block has written to its own shared memory cannot overwrite what others send.
  __device__ void open() {
    if (threadIdx.x == 0) {
      open_counter(&counter[0]);
      open_counter(&counter[1]);
    }
    __syncthreads();
    cluster_arrive();
    cluster_wait();
  }

  // Writes `value` to block `rank`'s copy of the shared variable `slot`.
  template <class Value>
  __device__ void write(int turn, int rank, Value* slot, const Value& value) {
    using Bits = typename Access<smaller(sizeof(Value), 16)>::Bits;
    constexpr int WORDS = sizeof(Value) / sizeof(Bits);
    const auto words = bit_cast<Array<Bits, WORDS>>(value);
    repeat<WORDS>([&](int i) { send(reinterpret_cast<Bits*>(slot) + i, words[i], &counter[turn % 2], rank); });
  }

  // Waits until this block has received `bytes` in this turn.
  __device__ void wait(int turn, int bytes) {
    // The last thread sets the count, because it has the least else to do.
    if (threadIdx.x == THREADS - 1) expect_bytes(&counter[turn % 2], bytes);
    await_bytes(&counter[turn % 2], turn / 2);
  }
#else
  __device__ void open() { __syncthreads(); }

  template <class Value>
  __device__ void write(int, int, Value* slot, const Value& value) { *slot = value; }

  __device__ void wait(int, int) { __syncthreads(); }
#endif
};

// This is one turn's buffer in global memory. A word of 16 bytes moves whole, with its flag in its
// lowest bit, so a reader needs no barrier and no fence: it reads until the flag is right.
struct GlobalExchange {
  static constexpr int WORDS = sizeof(Quad) / 16;
  // A thread asks for this many quads before it looks at any of them.
  static constexpr int IN_FLIGHT = THREADS > 256 || WORDS > 1 ? 4 : 8;
  uint4* words;
  unsigned flag;

  // `buffers` has two for each group of blocks, of `size` quads each.
  __device__ GlobalExchange(uint4* buffers, int size, int turn)
      : words(buffers + Index(blockIdx.x / BLOCKS * 2 + turn % 2) * size * WORDS), flag(~turn >> 1 & 1) {}

  __device__ void write(int slot, const Quad& quad) const {
    auto parts = bit_cast<Array<uint4, WORDS>>(quad);
    repeat<WORDS>([&](int i) {
      parts[i].x = (parts[i].x & ~1u) | flag;
      store_visibly(words + slot * WORDS + i, parts[i]);
    });
  }

  // Calls take(slot, quad), in order, for every `stride`-th slot from `first` up to `end`.
  template <class F>
  __device__ void read(int first, int stride, int end, F take) const {
#pragma unroll 1
    for (; first < end; first += IN_FLIGHT * stride) {
      const auto address = [&](int n) { return words + (first + n / WORDS * stride) * WORDS + n % WORDS; };
      // A word starts with the wrong flag, so that it is loaded. One past `end` starts with the right one.
      auto seen = tabulate<IN_FLIGHT * WORDS>([&](int n) {
        const bool wanted = first + n / WORDS * stride < end;
        return uint4{wanted ? ~flag : flag, 0, 0, 0};
      });
      for (bool waiting = true; waiting;) {
        repeat<IN_FLIGHT * WORDS>([&](int n) {
          if ((seen[n].x ^ flag) & 1) seen[n] = load_afresh(address(n));
        });
        waiting = false;
        repeat<IN_FLIGHT * WORDS>([&](int n) {
          if ((seen[n].x ^ flag) & 1) {
            waiting = true;
            idle_while(address(n), seen[n]);
          }
        });
      }
      repeat<IN_FLIGHT>([&](int n) {
        const auto parts = tabulate<WORDS>([&](int i) {
          seen[n * WORDS + i].x &= ~1u;
          return seen[n * WORDS + i];
        });
        if (first + n * stride < end) take(first + n * stride, bit_cast<Quad>(parts));
      });
    }
  }
};
