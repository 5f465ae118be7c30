// A block keeps a matrix on chip, and multiplies it by a few vectors in shared memory at each step.
//
// The matrix is cut into PANELS *panels* of four rows. THREADS_PER_PANEL threads share a panel, so the
// block needs ROUNDS rounds to take them all. Along the columns, a *piece* is four elements, and a
// *fragment* is the part of a panel that a thread takes at once: one piece wide, or two with tensor
// cores. A thread has FRAGMENTS fragments in each round. Counted over all rounds, its first
// IN_REGISTERS fragments are in registers and the rest in shared memory. If that is too small,
// the last IN_GLOBAL are in global memory, and come from L2 at each step.
//
// With TENSOR_CORES, a warp has eight panels and four threads for each. A panel's further threads are
// in other warps, so its result comes as PARTS partial sums, which the caller adds up.
// Without them, one load from a vector feeds 16 multiply-adds, and a panel's threads add up by shuffles.
#pragma once
#include "../common/reduce.cuh"

struct alignas(16) Quad : Array<Real, 4> {};
using Square = Array<Quad, 4>;  // This is one piece of one panel: four rows of four columns.

// A Piece holds four elements of a vector, and a Word holds a quarter of a fragment.
#if TENSOR_CORES
using Piece = uint2;
using Word = uint4;
__device__ inline Piece piece_of(const Quad& quad) { return Vector<4>::of([&](int e) { return quad[e]; }).bits; }
#else
using Piece = Quad;
using Word = Quad;
__device__ inline Piece piece_of(const Quad& quad) { return quad; }
#endif

constexpr int FRAGMENT_PIECES = sizeof(Word) / sizeof(Piece);
constexpr int PANEL_LANES = TENSOR_CORES ? 4 : THREADS_PER_PANEL;  // A panel has this many threads in one warp.
constexpr int PARTS = THREADS_PER_PANEL / PANEL_LANES;
constexpr int PANELS_PER_ROUND = THREADS / THREADS_PER_PANEL;

// Vectors lie PITCH pieces apart. The tensor cores read two vectors at once, so padding makes
// neighbours start in different banks.
constexpr int VECTOR_WORDS = FRAGMENTS * THREADS_PER_PANEL;
constexpr int PADDING_WORDS = TENSOR_CORES && VECTOR_WORDS % 8 == 0 ? 4 : 0;
constexpr int PITCH = (VECTOR_WORDS + PADDING_WORDS) * FRAGMENT_PIECES;

// There is a vector for each sequence of the tile. It must be zero past its last element.
struct alignas(16) Vectors { Piece of[BATCH_TILE][PITCH]; };

struct Weights {
  using Fragment = Array<Word, 4>;
  Fragment in_registers[IN_REGISTERS];
  Word* in_shared;
  Word* in_global;

  // These say which panel, which partial sum and which columns are this thread's.
  __device__ static int panel(int round) { return round * PANELS_PER_ROUND + threadIdx.x / PANEL_LANES % PANELS_PER_ROUND; }
  __device__ static int part() { return PARTS > 1 ? threadIdx.x / (THREADS / PARTS) : 0; }
  __device__ static int first_piece(int fragment) {
    return (fragment * THREADS_PER_PANEL + part() * PANEL_LANES + threadIdx.x % PANEL_LANES) * FRAGMENT_PIECES;
  }

  // Returns the place of one word of the thread's n-th fragment, which is not in registers.
  __device__ Word& in_memory(int n, int word) const {
    constexpr int ON_CHIP = ROUNDS * FRAGMENTS - IN_GLOBAL;
    return IN_GLOBAL > 0 && n >= ON_CHIP ? in_global[((n - ON_CHIP) * 4 + word) * THREADS]
                                         : in_shared[((n - IN_REGISTERS) * 4 + word) * THREADS + threadIdx.x];
  }
  __device__ Fragment get(int n) const {
    return n < IN_REGISTERS ? in_registers[n] : tabulate<4>([&](int word) { return in_memory(n, word); });
  }

  // Loads the matrix, of which square(panel, piece) returns one Square.
  template <class F>
  __device__ Weights(void* shared, Word* global, F square)
      : in_shared(static_cast<Word*>(shared)), in_global(global + blockIdx.x * (IN_GLOBAL * 4 * THREADS) + threadIdx.x) {
    const auto load = [&](int n) {
      return fragment_of(tabulate<FRAGMENT_PIECES>([&](int i) {
        return square(panel(n / FRAGMENTS), first_piece(n % FRAGMENTS) + i);
      }));
    };
    repeat<IN_REGISTERS>([&](int n) { in_registers[n] = load(n); });
#pragma unroll 2
    for (int n = IN_REGISTERS; n < ROUNDS * FRAGMENTS; ++n) {
      const Fragment fragment = load(n);
      repeat<4>([&](int word) { in_memory(n, word) = fragment[word]; });
    }
  }

  // Multiplies the matrix by the first `count` vectors, and calls deliver(vector, panel, four sums)
  // once in each part. A pass over the weights takes N vectors. Those left over get passes of N / 2,
  // then of N / 4, and so on.
  template <int N = VECTORS_PER_PASS, class F>
  __device__ void times(const Vectors& vectors, int count, F deliver, int first = 0) const {
    constexpr int FEWEST = TENSOR_CORES ? 8 : 1;
#pragma unroll 1
    for (; first + N - FEWEST < count; first += N) {
      repeat<ROUNDS>([&](int round) {
        multiply<N>(vectors, first, round, [&](int b, const Quad& sums) {
          if (first + b < count && panel(round) < PANELS) deliver(first + b, panel(round), sums);
        });
      });
    }
    if constexpr (N > FEWEST) times<N / 2>(vectors, count, deliver, first);
  }

#if TENSOR_CORES
  // Each word is one left operand of the instruction. A piece makes two: rows 0 and 1, and rows 2 and 3.
  __device__ static Fragment fragment_of(const Array<Square, 2>& squares) {
    return tabulate<4>([&](int word) {
      const Piece upper = piece_of(squares[word / 2][word % 2 * 2]);
      const Piece lower = piece_of(squares[word / 2][word % 2 * 2 + 1]);
      return Word{upper.x, lower.x, upper.y, lower.y};
    });
  }

  // Multiplies one round's panels by N vectors, where N is 8 or 16.
  template <int N, class F>
  __device__ void multiply(const Vectors& vectors, int first, int round, F deliver) const {
    // An instruction must wait for the last one into the same accumulator, so four are always in use:
    // one for each pair of rows, times one for each eight vectors or, if N is 8, for each piece.
    float sums[2][2][4] = {};
    const int lane = threadIdx.x % WARP;
    repeat<FRAGMENTS>([&](int fragment) {
      const Fragment weights = get(round * FRAGMENTS + fragment);
      repeat<N / 8>([&](int n) {
        const int vector = min(first + 8 * n + lane / 4, BATCH_TILE - 1);
        const Word x = reinterpret_cast<const Word&>(vectors.of[vector][first_piece(fragment)]);
        repeat<4>([&](int word) {
          const Piece piece = word < 2 ? Piece{x.x, x.y} : Piece{x.z, x.w};
          multiply_add<same<T, BFloat>>(sums[N == 8 ? word / 2 : n][word % 2], weights[word], piece);
        });
      });
    });
    if (N == 8) repeat<8>([&](int i) { sums[0][i / 4][i % 4] += sums[1][i / 4][i % 4]; });
    // A thread now has its panel's sums for two of each eight vectors.
    repeat<N / 4>([&](int i) {
      const int vector = i / 2 * 8 + lane % 4 * 2 + i % 2;
      deliver(vector, Quad{tabulate<4>([&](int row) { return sums[i / 2][row / 2][row % 2 * 2 + i % 2]; })});
    });
  }
#else
  __device__ static Fragment fragment_of(const Array<Square, 1>& squares) { return squares[0]; }

  // Multiplies one round's panels by N vectors.
  template <int N, class F>
  __device__ void multiply(const Vectors& vectors, int first, int round, F deliver) const {
    Array<Array<Real, 4>, N> sums = {};
    repeat<FRAGMENTS>([&](int fragment) {
      const Fragment rows = get(round * FRAGMENTS + fragment);
      repeat<N>([&](int b) {
        const Quad x = vectors.of[first + b][first_piece(fragment)];
        repeat<4>([&](int e) {
          repeat<4>([&](int row) { sums[b][row] += rows[row][e] * x[e]; });
        });
      });
    });
    add_up<THREADS_PER_PANEL / 2>(sums, 0, deliver);
  }

  // Adds up the sums of a panel's threads. Two threads DISTANCE apart trade sums, and each goes on with
  // half of the vectors. That takes far fewer shuffles than adding up every vector in every thread.
  template <int DISTANCE, int N, class F>
  __device__ static void add_up(Array<Array<Real, 4>, N> sums, int first, F deliver) {
    const Elementwise<Sum> add;
    if constexpr (DISTANCE > 0 && N > 1) {
      const bool upper = threadIdx.x & DISTANCE;
      const auto kept = tabulate<N / 2>([&](int b) {
        const auto half = [&](bool high) {
          return tabulate<4>([&](int k) { return high ? sums[N / 2 + b][k] : sums[b][k]; });
        };
        return add(half(upper), from_partner(half(!upper), DISTANCE));
      });
      add_up<DISTANCE / 2>(kept, first + upper * (N / 2), deliver);
    } else {
      constexpr int SHARING = DISTANCE ? 2 * DISTANCE : 1;  // This many threads still share each sum.
      repeat<N>([&](int b) {
        const Quad total = {warp_reduce<SHARING>(sums[b], add)};
        if (threadIdx.x % SHARING == 0) deliver(first + b, total);
      });
    }
  }
#endif
};
