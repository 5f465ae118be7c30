// A tile is the piece of an array that a group of threads keeps in registers.
//
// The array is seen as (outer, length, inner). A *slice* is the `length` elements that are
// reduced together. A *team* of TEAM threads shares a slice, and each holds ITEMS vectors of it.
//
//   rows (inner = 1)      A vector runs along the slice. A tile is one slice.
//   columns (inner > 1)   A vector runs across VECTOR slices, and LANES teams sit side by side,
//                         so that neighbouring threads still read neighbouring bytes.
//
// A slice too long for one team is cut into parts. With RAGGED, rows need not start or end on a
// vector's boundary: the few elements outside whole vectors are held singly, one to a thread.
// The host's planner defines all the names in capitals.
#pragma once
#include "reduce.cuh"

constexpr int TILES = THREADS / (TEAM * LANES);  // tiles in a block
constexpr int SLICES = COLUMNS ? VECTOR : 1;     // slices that a thread has a share of
constexpr int EDGE = ITEMS;                      // the item number of the single element

template <class Value>
using PerSlice = Array<Value, SLICES>;

struct Shape { Index outer, length, inner; };

// Names one element among those that a thread holds.
struct At {
  int item, element;
  __device__ int slice() const { return COLUMNS ? element : 0; }
};

// A thread's share of one array.
struct Held {
  Vector<VECTOR> items[ITEMS];
  Real edge;

  __device__ Real operator[](At at) const { return at.item == EDGE ? edge : items[at.item][at.element]; }
  __device__ void keep_packed() { repeat<ITEMS>([&](int i) { items[i].keep_packed(); }); }
};

struct Tile {
  Index origin;    // where this thread's (first) slice starts in the array
  Index pitch;     // elements in the array from one step along the slice to the next
  Index position;  // elements from the origin to this thread's first item
  Index edge;      // elements from the origin to this thread's single element, or -1
  Index skipped = 0;  // elements of the row that come before the origin
  int steps;       // steps that the team holds: vectors of a row, or rows of a column
  int singles;     // single elements that the team holds
  bool exists;     // false past the array's end: such threads read its first slice and store nothing

  __device__ static int lane() { return threadIdx.x % LANES; }
  __device__ static int member() { return threadIdx.x / LANES % TEAM; }

  // Tile `number`, cut down to at most `most` steps from step `first` on.
  __device__ Tile(Shape shape, Index number, Index first = 0, int most = TEAM * ITEMS) {
    Index whole = shape.length;
    int head = 0;
    edge = -1, singles = 0;
    if constexpr (COLUMNS) {
      const unsigned across = (unsigned long long)(shape.inner + LANES * VECTOR - 1) / (LANES * VECTOR);
      const unsigned outer = unsigned(number) / across;
      const Index column = (Index(unsigned(number) - outer * across) * LANES + lane()) * VECTOR;
      exists = outer < shape.outer && column < shape.inner;
      origin = exists ? outer * shape.length * shape.inner + column : 0;
      pitch = shape.inner;
    } else {
      exists = number < shape.outer;
      origin = exists ? number * shape.length : 0;
      pitch = VECTOR;
      if (RAGGED) head = -origin & (VECTOR - 1);
      whole = (unsigned long long)shape.length / VECTOR - RAGGED;  // as many, whatever the head
      if (RAGGED && first == 0) {
        singles = shape.length - whole * VECTOR;
        if (member() < singles) edge = member() < head ? member() : whole * VECTOR + member();
      }
    }
    const Index left = whole - first;
    steps = left < 0 ? 0 : left < most ? left : most;
    position = head + (first + member()) * pitch;
  }

  // A tile of a window in shared memory.
  __device__ Tile(int origin, int pitch, int steps, bool exists, Index skipped = 0)
      : origin(origin), pitch(pitch), position(member() * pitch), edge(-1), skipped(skipped), steps(steps),
        singles(0), exists(exists) {}

  // Every thread holds its first SURE items, which spares those a test.
  __device__ bool holds(int item) const { return item < SURE || member() + item * TEAM < steps; }
  __device__ bool holds_edge() const { return RAGGED && edge >= 0; }
  __device__ Index offset(int item) const {
    return STAGED ? int(position) + item * TEAM * int(pitch) : position + item * TEAM * pitch;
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

  // The element of a row-long array, such as a weight, that lines up with `at`.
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
  __device__ static Array<Real, N> across_team(const Array<Real, N>& mine) {
    return block_reduce<ROUND, THREADS, TEAM, LANES>(mine, Elementwise<Combine>{});
  }

  // For each slice, combines term(at) over all that the team holds.
  template <int ROUND, class Combine, class F>
  __device__ PerSlice<Real> reduce(F term) const {
    auto mine = tabulate<SLICES>([](int) { return Combine::identity; });
    each([&](At at) { mine[at.slice()] = Combine{}(mine[at.slice()], term(at)); });
    return across_team<ROUND, Combine>(mine);
  }
};
