// A window is the piece of an array that a block copies into shared memory, and later out again.
//
// The copies move aligned runs of 16 bytes whatever the shape, because an element keeps its
// *phase*, its place within such a run. Threads then pick their elements from shared memory, where
// odd lengths, tiny slices and misaligned starts cost little.
//
// A *panel* is one (length, inner) matrix of the array. A FLAT window is some whole panels, or some
// steps of one, and so a single run of elements. Any other window is some columns of one panel, and
// has a run for each step.
#pragma once
#include "tile.cuh"

constexpr int PER_TURN = THREADS / THREADS_PER_SLICE;  // A block holds this many slices, or vectors of them, at once.

struct Cut {
  Index windows;       // Each part has this many windows.
  int parts;           // A slice is cut into this many parts.
  int span;            // A part has this many steps.
  int longer_parts;    // The first so many parts have one step more.
  int extent;          // A FLAT window has this many panels, and any other this many columns.
  int windows_across;  // Unless they are FLAT, this many windows lie side by side in a panel.
  int turns;           // A block works through a window in this many turns.
  int pitch;           // Runs lie this far apart in shared memory: `inner` plus a multiple of WIDE.
  int buffer_size;     // A buffer in shared memory has this many elements.
};

struct Window {
  Shape shape;
  Cut cut;
  Index start;    // The window starts here in the array.
  Index skipped;  // This many steps of each slice come before the window.
  Index first;    // This is the number of the window's first slice.
  int slices, steps, runs, width;

  __device__ Window(Shape whole, Cut cut, unsigned number, int part) : shape(whole), cut(cut) {
    if (!COLUMNS) shape.inner = 1;
    const Index step = COLUMNS ? shape.inner : VECTOR;
    skipped = Index(part) * cut.span + min(part, cut.longer_parts);
    steps = cut.span + (part < cut.longer_parts);
    Index panel;
    Index column = 0;
    if constexpr (FLAT) {
      panel = Index(number) * cut.extent;
      const int panels = min(Index(cut.extent), shape.outer - panel);
      slices = panels * int(shape.inner) / SLICES;
      runs = 1;
      width = (panels - 1) * shape.length * shape.inner + steps * step;
    } else {
      const unsigned across = cut.windows_across;
      panel = number / across;
      column = Index(number % across) * cut.extent;
      runs = steps;
      width = min(Index(cut.extent), shape.inner - column);
      slices = width / SLICES;
    }
    start = panel * shape.length * shape.inner + skipped * step + column;
    first = (panel * shape.inner + column) / SLICES;
  }

  // Returns the slice that this thread has a share of in a turn, counted within the window.
  __device__ static unsigned slice(int turn) {
    return turn * PER_TURN + threadIdx.x / (THREADS_PER_SLICE * TILE_WIDTH) * TILE_WIDTH + Tile::lane();
  }

  __device__ Tile tile(int turn) const {
    const bool exists = slice(turn) < slices;
    const unsigned mine = exists ? slice(turn) : 0;
    const unsigned length = shape.length;
    const unsigned inner = shape.inner;
    if constexpr (!COLUMNS) return Tile(mine * length, VECTOR, steps, exists, skipped * VECTOR);
    else if constexpr (!FLAT) return Tile(mine * VECTOR, cut.pitch, steps, exists);
    else return Tile(mine * VECTOR + mine * VECTOR / inner * (length - 1) * inner, inner, steps, exists);
  }

  // Returns where the window of `array` lies in a buffer.
  __device__ T* within(T* buffer, const T* array) const { return buffer + phase_of(array + start); }

  // Starts the copy into `buffer`. It reads whole vectors, also where they jut out of the window.
  __device__ void fetch(const T* array, T* buffer) const {
    const Index size = shape.outer * shape.length * shape.inner;
    const Index end = start + (runs - 1) * shape.inner + width;
    if (start >= WIDE && end + WIDE <= size)
      return each_vector(array, [&](const T* there, int here, int) { copy_async(buffer + here, there); });
    // Only at the ends of the array can a vector jut out of that too.
    each_vector<false>(array, [&](const T* there, int here, int) {
      if (there >= array && there + WIDE <= array + size) copy_async(buffer + here, there);
      else Vector<WIDE>::load_between(there, array, array + size).store_shared(buffer + here);
    });
  }

  __device__ void flush(const T* buffer, T* array) const {
    each_vector(array, [&](T* there, int here, int along) {
      if (along >= 0 && along + WIDE <= width) Vector<WIDE>::load(buffer + here).store(there);
    });
    // The elements at both ends of a run fill no vector, so they are stored one by one.
    const int phase = phase_of(array + start);
    if (!FLAT && (phase | width | cut.pitch) % WIDE == 0) return;
    for (unsigned n = threadIdx.x; n < runs * 2 * WIDE; n += THREADS) {
      const int run = n / (2 * WIDE);
      const int single = n % (2 * WIDE);
      const int here = phase + run * cut.pitch;
      const int head = -here & (WIDE - 1);
      const int along = single < head ? single : single + (max(width - head, 0) & -WIDE);
      if (along < width) array[start + run * shape.inner + along] = buffer[here + along];
    }
  }

  // Shares out the aligned vectors that touch the window. `visit` gets a vector's address in
  // the array, and its place in a buffer and in its run.
  template <bool UNROLLED = true, class Element, class F>
  __device__ void each_vector(Element* array, F visit) const {
    const int phase = phase_of(array + start);
    const unsigned across = FLAT ? THREADS : min((cut.pitch + WIDE - 1) / WIDE, THREADS);
    const unsigned down = THREADS / across;
    if (threadIdx.x >= across * down) return;
    int run = FLAT ? 0 : threadIdx.x / across;
    Element* there = array + start + run * shape.inner;
#pragma unroll UNROLLED ? 2 : 1
    for (; run < runs; run += down, there += down * shape.inner) {
      const int here = phase + run * cut.pitch;
#pragma unroll UNROLLED && FLAT ? 4 : 1
      for (int along = threadIdx.x % across * WIDE - (here & (WIDE - 1)); along < width; along += across * WIDE)
        visit(there + along, here + along, along);
    }
  }
};
