// Before the change, a thread took a batch row. A batch smaller than the launch leaves threads idle,
// and neighbouring threads read addresses a whole row apart. The best piece so far is kept in the
// result itself, so every better piece costs two more stores to global memory.
//
// The host defines T, the element type, and COUNTER, a 32-bit int as in Thinc unless the array is too
// large for one. widen(x) is x itself, or a float if x is a half.
#include "../common/numbers.cuh"

extern "C" __global__ void maxout(const T* x, T* best, int* which, COUNTER rows, COUNTER outputs,
                                  int pieces) {
  const COUNTER threads = gridDim.x * blockDim.x;
  for (COUNTER row = blockIdx.x * blockDim.x + threadIdx.x; row < rows; row += threads) {
    for (COUNTER column = 0; column < outputs; ++column) {
      const COUNTER output = row * outputs + column;
      const T* candidates = x + output * pieces;
      which[output] = 0;
      best[output] = candidates[0];
      for (int piece = 1; piece < pieces; ++piece) {
        if (widen(candidates[piece]) > widen(best[output])) {
          which[output] = piece;
          best[output] = candidates[piece];
        }
      }
    }
  }
}

// The host has cleared dx, so only the chosen piece is written. A choice out of range writes nothing.
extern "C" __global__ void maxout_backward(const T* dy, const int* which, T* dx, COUNTER rows, COUNTER outputs,
                                           int pieces) {
  const COUNTER threads = gridDim.x * blockDim.x;
  for (COUNTER row = blockIdx.x * blockDim.x + threadIdx.x; row < rows; row += threads) {
    for (COUNTER column = 0; column < outputs; ++column) {
      const COUNTER output = row * outputs + column;
      const int chosen = which[output];
      const T gradient = dy[output];
      if (chosen >= 0 && chosen < pieces) dx[output * pieces + chosen] = gradient;
    }
  }
}
