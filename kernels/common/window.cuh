// A window is the piece of an array that a block copies into shared memory, and later out again.
//
// The copies move aligned runs of 16 bytes whatever the shape, because an element keeps its
// *phase*, its place within such a run. Threads then pick their elements from shared memory, where
// odd lengths, tiny slices and misaligned starts cost little.
//
//   FLAT        whole (length, inner) panels, or some steps of one: a single run of elements
//   otherwise   some columns of one panel: a run for each step
#pragma once
#include "tile.cuh"

constexpr int PER_TURN = THREADS / TEAM;  // slices, or vectors of them, that a block holds at once

struct Cut {
  Index windows;  // for each part
  int parts;      // that a slice is cut into
  int span;       // steps in a part
  int longer;     // the first so many parts have one step more
  int take;       // panels in a FLAT window, or else columns
  int across;     // windows side by side in a panel, unless FLAT
  int turns;      // in which a block works through a window
  int pitch;      // of runs in shared memory: it differs from `inner` by a multiple of WIDE
  int room;       // elements in a buffer of shared memory
};

struct Window {
  Shape shape;
  Cut cut;
  Index start;    // in the array
  Index skipped;  // steps of each slice that come before the window
  Index first;    // the number of the window's first slice
  int slices, steps, runs, width;

  __device__ Window(Shape whole, Cut cut, unsigned number, int part) : shape(whole), cut(cut) {
    if (!COLUMNS) shape.inner = 1;
    const Index step = COLUMNS ? shape.inner : VECTOR;
    skipped = Index(part) * cut.span + min(part, cut.longer);
    steps = cut.span + (part < cut.longer);
    Index panel, column = 0;
    if constexpr (FLAT) {
      panel = Index(number) * cut.take;
      const int panels = min(Index(cut.take), shape.outer - panel);
      slices = panels * int(shape.inner) / SLICES;
      runs = 1, width = (panels - 1) * shape.length * shape.inner + steps * step;
    } else {
      const unsigned across = cut.across;
      panel = number / across, column = Index(number % across) * cut.take;
      runs = steps, width = min(Index(cut.take), shape.inner - column);
      slices = width / SLICES;
    }
    start = panel * shape.length * shape.inner + skipped * step + column;
    first = (panel * shape.inner + column) / SLICES;
  }

  // The slice that this thread has a share of in a turn, counted within the window.
  __device__ static unsigned slice(int turn) {
    return turn * PER_TURN + threadIdx.x / (TEAM * LANES) * LANES + Tile::lane();
  }

  __device__ Tile tile(int turn) const {
    const bool exists = slice(turn) < slices;
    const unsigned mine = exists ? slice(turn) : 0, length = shape.length, inner = shape.inner;
    if constexpr (!COLUMNS) return Tile(mine * length, VECTOR, steps, exists, skipped * VECTOR);
    else if constexpr (!FLAT) return Tile(mine * VECTOR, cut.pitch, steps, exists);
    else return Tile(mine * VECTOR + mine * VECTOR / inner * (length - 1) * inner, inner, steps, exists);
  }

  // Where the window of `array` lies in a buffer.
  __device__ T* within(T* buffer, const T* array) const { return buffer + phase_of(array + start); }

  // Starts the copy into `buffer`. It reads whole vectors, also where they jut out of the window.
  __device__ void fetch(const T* array, T* buffer) const {
    const Index size = shape.outer * shape.length * shape.inner;
    each_vector(array, [&](Index there, int here, int) {
      if (there >= 0 && there + WIDE <= size) copy_async(buffer + here, array + there);
      else Vector<WIDE>::load_between(array + there, array, array + size).store_shared(buffer + here);
    });
  }

  __device__ void flush(const T* buffer, T* array) const {
    each_vector(array, [&](Index there, int here, int along) {
      if (along >= 0 && along + WIDE <= width) Vector<WIDE>::load(buffer + here).store(array + there);
    });
    // The elements at both ends of a run that fill no vector.
    const int phase = phase_of(array + start);
    if (!FLAT && (phase | width | cut.pitch) % WIDE == 0) return;
    for (unsigned n = threadIdx.x; n < runs * 2 * WIDE; n += THREADS) {
      const int run = n / (2 * WIDE), single = n % (2 * WIDE), here = phase + run * cut.pitch;
      const int head = -here & (WIDE - 1);
      const int along = single < head ? single : single + (max(width - head, 0) & -WIDE);
      if (along < width) array[start + run * shape.inner + along] = buffer[here + along];
    }
  }

  // Shares out the aligned vectors that touch the window. `visit` gets a vector's place in the
  // array, in a buffer, and in its run.
  template <class F>
  __device__ void each_vector(const T* array, F visit) const {
    const int phase = phase_of(array + start);
    const unsigned across = FLAT ? THREADS : min((cut.pitch + WIDE - 1) / WIDE, THREADS), down = THREADS / across;
    if (threadIdx.x >= across * down) return;
#pragma unroll 2
    for (int run = FLAT ? 0 : threadIdx.x / across; run < runs; run += down) {
      const int here = phase + run * cut.pitch;
      const Index there = start + run * shape.inner;
#pragma unroll FLAT ? 4 : 1
      for (int along = threadIdx.x % across * WIDE - (here & (WIDE - 1)); along < width; along += across * WIDE)
        visit(there + along, here + along, along);
    }
  }
};
