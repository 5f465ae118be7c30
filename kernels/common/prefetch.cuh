// A block with a large tile loads, reduces and stores in turn, and few such blocks fit on a
// multiprocessor. So memory would often idle. Each block therefore asks the L2 cache for a tile
// that a later block will take, which keeps memory busy and shortens that block's wait.
#pragma once
#include "tile.cuh"

// This many adjacent tiles of columns make a band.
constexpr unsigned BAND = 4;

// Asks for a block's part of one row, which is a single run of bytes.
__device__ inline void prefetch_row(const T* array, const Tile& tile) {
  if (tile.exists && Tile::rank() == 0) prefetch_run(array + tile.origin + tile.position, tile.steps * VECTOR * sizeof(T));
}

// Memory serves long runs best, and a tile of columns is narrow. So the tiles of a band take its
// steps in turn, and each asks for the band's whole width.
__device__ inline void prefetch_columns(const T* array, Shape shape, unsigned number, Index first, Index span) {
  constexpr Index WIDTH = TILE_WIDTH * VECTOR;
  const unsigned across = (unsigned long long)(shape.inner + WIDTH - 1) / WIDTH;
  const unsigned outer = number / across;
  if (outer >= shape.outer) return;
  const unsigned place = number - outer * across;
  const unsigned leftmost = place / BAND * BAND;
  const int sharing = min(BAND, across - leftmost);
  const Index column = leftmost * WIDTH;
  const int bytes = min(sharing * WIDTH, shape.inner - column) * sizeof(T);
  const int steps = min(span, shape.length - first);
  for (int step = place - leftmost + threadIdx.x * sharing; step < steps; step += THREADS * sharing)
    prefetch_run(array + (outer * shape.length + first + step) * shape.inner + column, bytes);
}

// Asks for at most `span` steps of the tile of this `number`, from step `first` on.
__device__ inline void prefetch_tile(const T* array, Shape shape, Index number, Index first, Index span) {
  if constexpr (COLUMNS) prefetch_columns(array, shape, number, first, span);
  else prefetch_row(array, Tile(shape, number, first, span));
}
