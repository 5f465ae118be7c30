// Before the change, a thread took a batch row. A batch smaller than the launch leaves threads idle,
// and neighbouring threads read addresses a whole row apart. The best piece so far is kept in the
// result itself, so every better piece costs two more stores to global memory.
#include "discussed.cuh"

extern "C" __global__ void maxout(const T* x, T* best, int* which, COUNTER rows, COUNTER outputs, int pieces) {
  for (COUNTER row = thread_number(); row < rows; row += thread_count()) {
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

extern "C" __global__ void maxout_backward(const T* dy, const int* which, T* dx, COUNTER rows, COUNTER outputs,
                                           int pieces) {
  for (COUNTER row = thread_number(); row < rows; row += thread_count())
    for (COUNTER column = 0; column < outputs; ++column) route(dy, which, dx, row * outputs + column, pieces);
}
