// A tile is the piece of an array that a group of threads keeps in registers.
//
// The array is seen as (outer, length, inner). A *slice* is the `length` elements that are
// reduced together. THREADS_PER_SLICE threads share a slice, and each holds ITEMS vectors of it.
// A *step* is a place along the slice: a vector of a row, or an element of a column.
//
//   rows (inner = 1)      A vector runs along the slice. A tile is one slice.
//   columns (inner > 1)   A vector runs across VECTOR slices, and TILE_WIDTH vectors lie side by side,
//                         so that neighbouring threads still read neighbouring bytes.
//
// A slice too long for one block is cut into parts. With RAGGED, rows need not start or end on a
// vector's boundary: the few elements outside whole vectors are held singly, one to a thread.
// The host's planner defines all the names in capitals.
#pragma once
#include "reduce.cuh"

constexpr int TILES = THREADS / (THREADS_PER_SLICE * TILE_WIDTH);  // A block has this many tiles.
constexpr int SLICES = COLUMNS ? VECTOR : 1;  // A thread has a share of this many slices.
constexpr int EDGE = ITEMS;                   // This item number stands for a thread's single element.

template <class Value>
using PerSlice = Array<Value, SLICES>;

struct Shape { Index outer, length, inner; };

// This names one element among those that a thread holds.
struct At {
  int item, element;
  __device__ int slice() const { return COLUMNS ? element : 0; }
};

// This is a thread's share of one array.
struct Held {
  Vector<VECTOR> items[ITEMS];
  Real edge;

  __device__ Real operator[](At at) const { return at.item == EDGE ? edge : items[at.item][at.element]; }
  __device__ void keep_packed() { repeat<ITEMS>([&](int i) { items[i].keep_packed(); }); }
};

struct Tile {
  // All places are counted in elements.
  Index origin;       // This thread's first slice starts here in the array.
  Index pitch;        // One step along the slice is this far from the next.
  Index position;     // This thread's first item lies this far from the origin.
  Index edge;         // Its single element lies this far from the origin. Without one, this is -1.
  Index skipped = 0;  // This much of the row comes before the origin.
  int steps;          // The tile has this many steps.
  int singles;        // The tile has this many single elements.
  bool exists;        // Threads past the array's end read its first slice, and store nothing.

  // These return the thread's place across the tile, and its rank among those that share its slice.
  __device__ static int lane() { return threadIdx.x % TILE_WIDTH; }
  __device__ static int rank() { return threadIdx.x / TILE_WIDTH % THREADS_PER_SLICE; }

  // Makes the tile of this `number`, cut down to at most `most` steps from step `first` on.
  __device__ Tile(Shape shape, Index number, Index first = 0, int most = THREADS_PER_SLICE * ITEMS) {
    Index whole = shape.length;
    int head = 0;
    edge = -1;
    singles = 0;
    if constexpr (COLUMNS) {
      const unsigned across = (unsigned long long)(shape.inner + TILE_WIDTH * VECTOR - 1) / (TILE_WIDTH * VECTOR);
      const unsigned outer = unsigned(number) / across;
      const Index column = (Index(unsigned(number) - outer * across) * TILE_WIDTH + lane()) * VECTOR;
      exists = outer < shape.outer && column < shape.inner;
      origin = exists ? outer * shape.length * shape.inner + column : 0;
      pitch = shape.inner;
    } else {
      exists = number < shape.outer;
      origin = exists ? number * shape.length : 0;
      pitch = VECTOR;
      if (RAGGED) head = -origin & (VECTOR - 1);
      // A ragged row gives up one vector, so that every row has as many, wherever it starts.
      whole = (unsigned long long)shape.length / VECTOR - RAGGED;
      if (RAGGED && first == 0) {
        singles = shape.length - whole * VECTOR;
        if (rank() < singles) edge = rank() < head ? rank() : whole * VECTOR + rank();
      }
    }
    const Index left = whole - first;
    steps = left < 0 ? 0 : left < most ? left : most;
    position = head + (first + rank()) * pitch;
  }

  // Makes a tile of a window in shared memory.
  __device__ Tile(int origin, int pitch, int steps, bool exists, Index skipped = 0)
      : origin(origin), pitch(pitch), position(rank() * pitch), edge(-1), skipped(skipped), steps(steps),
        singles(0), exists(exists) {}

  // Every thread holds its first MIN_ITEMS items, so those need no test.
  __device__ bool holds(int item) const { return item < MIN_ITEMS || rank() + item * THREADS_PER_SLICE < steps; }
  __device__ bool holds_edge() const { return RAGGED && edge >= 0; }
  __device__ Index offset(int item) const {
    return STAGED ? int(position) + item * THREADS_PER_SLICE * int(pitch) : position + item * THREADS_PER_SLICE * pitch;
  }
  __device__ int count() const { return steps * (COLUMNS ? 1 : VECTOR) + singles; }

  // All loads are issued before any is used: bytes in flight are what fills the memory bus.
  __device__ Held load(const T* array) const {
    Held held = {};
    repeat<ITEMS>([&](int i) {
      if (holds(i)) held.items[i] = Vector<VECTOR>::load(array + origin + offset(i));
    });
    if (holds_edge()) held.edge = widen(array[origin + edge]);
    return held;
  }

  template <class F>
  __device__ void each(F visit) const {
    repeat<ITEMS>([&](int i) {
      if (holds(i)) repeat<VECTOR>([&](int e) { visit(At{i, e}); });
    });
    if (holds_edge()) visit(At{EDGE, 0});
  }

  template <class F>
  __device__ Held map(F value) const {
    Held held = {};
    repeat<ITEMS>([&](int i) {
      if (holds(i)) held.items[i] = Vector<VECTOR>::of([&](int e) { return value(At{i, e}); });
    });
    if (holds_edge()) held.edge = value(At{EDGE, 0});
    return held;
  }

  template <class F>
  __device__ void store(T* array, F value) const {
    if (!exists) return;
    repeat<ITEMS>([&](int i) {
      const auto vector = Vector<VECTOR>::of([&](int e) { return value(At{i, e}); });
      if (holds(i)) STAGED ? vector.store_shared(array + origin + offset(i)) : vector.store(array + origin + offset(i));
    });
    if (holds_edge()) array[origin + edge] = narrow(value(At{EDGE, 0}));
  }

  // Returns the element of a row-long array, such as a weight, that lines up with `at`.
  __device__ Real along_row(const T* array, At at) const {
    if (at.item == EDGE) return Vector<1>::load_cached(array + edge)[0];
    const Index item = skipped + (holds(at.item) ? offset(at.item) : 0);
    if constexpr (RAGGED) {
      const int phase = position & (VECTOR - 1);
      return Vector<VECTOR>::load_straddling(array + (item & -VECTOR), phase)[at.element];
    }
    return Vector<VECTOR>::load_cached(array + item)[at.element];
  }

  template <int ROUND, class Combine, int N>
  __device__ static Array<Real, N> across_slice(const Array<Real, N>& mine) {
    return block_reduce<ROUND, THREADS, THREADS_PER_SLICE, TILE_WIDTH>(mine, Elementwise<Combine>{});
  }

  // For each slice, this combines term(at) over all that the slice's threads hold.
  template <int ROUND, class Combine, class F>
  __device__ PerSlice<Real> reduce(F term) const {
    auto mine = tabulate<SLICES>([](int) { return Combine::identity; });
    each([&](At at) { mine[at.slice()] = Combine{}(mine[at.slice()], term(at)); });
    return across_slice<ROUND, Combine>(mine);
  }
};
