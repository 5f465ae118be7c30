// After the change, a thread takes one output. Every thread has work even in a small batch, and
// neighbouring threads read neighbouring groups of pieces. The same change moved the best piece so
// far into registers, so each result is stored once.
#include "discussed.cuh"

extern "C" __global__ void maxout(const T* x, T* best, int* which, COUNTER rows, COUNTER outputs, int pieces) {
  for (COUNTER output = thread_number(); output < rows * outputs; output += thread_count()) {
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
extern "C" __global__ void maxout_backward(const T* dy, const int* which, T* dx, COUNTER rows, COUNTER outputs,
                                           int pieces) {
  for (COUNTER output = thread_number(); output < rows * outputs; output += thread_count())
    route(dy, which, dx, output, pieces);
}
