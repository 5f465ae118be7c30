// A matrix that stays on chip, times a few vectors in shared memory.
//
// The matrix has GROUPS groups of four rows. SPLIT threads share a group, and each has RUNS runs of
// its columns. The block takes its groups in ROUNDS rounds. A thread's first HELD runs are in
// registers, and the rest in shared memory. If that is too small, the last FAR come from L2 each time.
//
// With TENSOR, halves go through the tensor cores. A warp then has eight groups, four threads to each,
// and a group's further threads are in other warps, which deliver PARTS sums to be added up.
// Otherwise one load from a vector feeds 16 multiply-adds, and a group's threads add up by shuffles.
#pragma once
#include "../common/reduce.cuh"

struct alignas(16) Quad : Array<Real, 4> {};
using Tile = Array<Quad, 4>;  // four rows of four columns

#if TENSOR
using Piece = uint2;  // four elements of a vector
using Word = uint4;
__device__ inline Piece piece_of(const Quad& quad) { return Vector<4>::of([&](int e) { return quad[e]; }).bits; }
#else
using Piece = Quad;
using Word = Quad;
__device__ inline Piece piece_of(const Quad& quad) { return quad; }
#endif

constexpr int PIECES = sizeof(Word) / sizeof(Piece);  // in a run
constexpr int LANES = TENSOR ? 4 : SPLIT, PARTS = SPLIT / LANES;
// The tensor cores read two vectors at once, so these start half of the banks apart.
constexpr int PITCH = (RUNS * SPLIT + (TENSOR && RUNS * SPLIT % 8 == 0) * 4) * PIECES;

struct alignas(16) Vectors { Piece of[BATCH][PITCH]; };  // padded with zeros

struct Weights {
  using Run = Array<Word, 4>;
  Run held[HELD];
  Word *spilled, *far;

  __device__ static int group(int round) { return round * (THREADS / SPLIT) + threadIdx.x / LANES % (THREADS / SPLIT); }
  __device__ static int part() { return PARTS > 1 ? threadIdx.x / (THREADS / PARTS) : 0; }
  __device__ static int first_piece(int run) { return (run * SPLIT + part() * LANES + threadIdx.x % LANES) * PIECES; }
  __device__ Word& stored(int n, int word) const {
    constexpr int NEAR = ROUNDS * RUNS - FAR;
    return FAR && n >= NEAR ? far[((n - NEAR) * 4 + word) * THREADS] : spilled[((n - HELD) * 4 + word) * THREADS + threadIdx.x];
  }
  __device__ Run get(int n) const { return n < HELD ? held[n] : tabulate<4>([&](int word) { return stored(n, word); }); }

  // `tile(group, piece)` gives a group's rows at the columns of one piece.
  template <class F>
  __device__ Weights(void* shared, Word* global, F tile)
      : spilled(static_cast<Word*>(shared)), far(global + blockIdx.x * (FAR * 4 * THREADS) + threadIdx.x) {
    const auto load = [&](int n) {
      return arranged(tabulate<PIECES>([&](int i) { return tile(group(n / RUNS), first_piece(n % RUNS) + i); }));
    };
    repeat<HELD>([&](int n) { held[n] = load(n); });
#pragma unroll 2
    for (int n = HELD; n < ROUNDS * RUNS; ++n) {
      const Run run = load(n);
      repeat<4>([&](int word) { stored(n, word) = run[word]; });
    }
  }

  // Calls deliver(vector, group, four sums) for the first `count` vectors: once in each part.
  template <int N = AT_ONCE, class F>
  __device__ void times(const Vectors& vectors, int count, F deliver, int first = 0) const {
    constexpr int FEWEST = TENSOR ? 8 : 1;
#pragma unroll 1
    for (; first + N - FEWEST < count; first += N) {
      repeat<ROUNDS>([&](int round) {
        multiply<N>(vectors, first, round, [&](int b, const Quad& sums) {
          if (first + b < count && group(round) < GROUPS) deliver(first + b, group(round), sums);
        });
      });
    }
    if constexpr (N > FEWEST) times<N / 2>(vectors, count, deliver, first);
  }

#if TENSOR
  // The instruction's left operands: for each piece, rows 0 and 1 and then rows 2 and 3.
  __device__ static Run arranged(const Array<Tile, 2>& tiles) {
    return tabulate<4>([&](int word) {
      const Piece upper = piece_of(tiles[word / 2][word % 2 * 2]), lower = piece_of(tiles[word / 2][word % 2 * 2 + 1]);
      return Word{upper.x, lower.x, upper.y, lower.y};
    });
  }

  template <int N, class F>
  __device__ void multiply(const Vectors& vectors, int first, int round, F deliver) const {
    // One instruction must wait for the last into the same sums, so there are always four lots.
    float sums[2][2][4] = {};
    const int lane = threadIdx.x % WARP;
    repeat<RUNS>([&](int run) {
      const Run weights = get(round * RUNS + run);
      repeat<N / 8>([&](int n) {
        const Word x = reinterpret_cast<const Word&>(vectors.of[min(first + 8 * n + lane / 4, BATCH - 1)][first_piece(run)]);
        repeat<4>([&](int word) {
          const Piece piece = word < 2 ? Piece{x.x, x.y} : Piece{x.z, x.w};
          multiply_add<same<T, BFloat>>(sums[N == 8 ? word / 2 : n][word % 2], weights[word], piece);
        });
      });
    });
    if (N == 8) repeat<8>([&](int i) { sums[0][i / 4][i % 4] += sums[1][i / 4][i % 4]; });
    repeat<N / 4>([&](int i) {
      deliver(i / 2 * 8 + lane % 4 * 2 + i % 2, Quad{tabulate<4>([&](int row) { return sums[i / 2][row / 2][row % 2 * 2 + i % 2]; })});
    });
  }
#else
  __device__ static Run arranged(const Array<Tile, 1>& tiles) { return tiles[0]; }

  template <int N, class F>
  __device__ void multiply(const Vectors& vectors, int first, int round, F deliver) const {
    Array<Array<Real, 4>, N> sums = {};
    repeat<RUNS>([&](int run) {
      const Run rows = get(round * RUNS + run);
      repeat<N>([&](int b) {
        const Quad x = vectors.of[first + b][first_piece(run)];
        repeat<4>([&](int e) { repeat<4>([&](int row) { sums[b][row] += rows[row][e] * x[e]; }); });
      });
    });
    add_up<SPLIT / 2>(sums, 0, deliver);
  }

  // Partners swap halves, each going on with half of the vectors: far fewer shuffles than
  // adding up every vector in every thread.
  template <int DISTANCE, int N, class F>
  __device__ static void add_up(Array<Array<Real, 4>, N> sums, int first, F deliver) {
    const Elementwise<Sum> add;
    if constexpr (DISTANCE > 0 && N > 1) {
      const bool upper = threadIdx.x & DISTANCE;
      const auto kept = tabulate<N / 2>([&](int b) {
        const auto half = [&](bool high) { return tabulate<4>([&](int k) { return high ? sums[N / 2 + b][k] : sums[b][k]; }); };
        return add(half(upper), from_partner(half(!upper), DISTANCE));
      });
      add_up<DISTANCE / 2>(kept, first + upper * (N / 2), deliver);
    } else {
      constexpr int REST = DISTANCE ? 2 * DISTANCE : 1;
      repeat<N>([&](int b) {
        const Quad total = {warp_reduce<REST>(sums[b], add)};
        if (threadIdx.x % REST == 0) deliver(first + b, total);
      });
    }
  }
#endif
};
