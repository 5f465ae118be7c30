// After the change, a thread takes one output. Every thread has work even in a small batch, and
// neighbouring threads read neighbouring groups of pieces. The same change moved the best piece so
// far into registers, so each result is stored once.
//
// The host defines T, the element type, and COUNTER, a 32-bit int as in Thinc unless the array is too
// large for one. widen(x) is x itself, or a float if x is a half.
#include "../common/numbers.cuh"

extern "C" __global__ void maxout(const T* x, T* best, int* which, COUNTER rows, COUNTER outputs,
                                  int pieces) {
  const COUNTER threads = gridDim.x * blockDim.x;
  const COUNTER first = blockIdx.x * blockDim.x + threadIdx.x;
  for (COUNTER output = first; output < rows * outputs; output += threads) {
    const T* candidates = x + output * pieces;
    T winner = candidates[0];
    int position = 0;
    for (int piece = 1; piece < pieces; ++piece) {
      if (widen(candidates[piece]) > widen(winner)) {
        winner = candidates[piece];
        position = piece;
      }
    }
    which[output] = position;
    best[output] = winner;
  }
}

// The discussion left backward alone. This is what the same change would have made of it.
// The host has cleared dx, so only the chosen piece is written. A choice out of range writes nothing.
extern "C" __global__ void maxout_backward(const T* dy, const int* which, T* dx, COUNTER rows, COUNTER outputs,
                                           int pieces) {
  const COUNTER threads = gridDim.x * blockDim.x;
  const COUNTER first = blockIdx.x * blockDim.x + threadIdx.x;
  for (COUNTER output = first; output < rows * outputs; output += threads) {
    const int chosen = which[output];
    const T gradient = dy[output];
    if (chosen >= 0 && chosen < pieces) dx[output * pieces + chosen] = gradient;
  }
}
