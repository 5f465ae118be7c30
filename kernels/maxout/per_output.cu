// After the change: a thread per output. Every thread has work even in a small batch,
// and neighbouring threads read neighbouring groups of pieces.
#include "discussed.cuh"

extern "C" __global__ void maxout(const T* x, T* best, int* which, Index rows, Index outputs, int pieces) {
  for (Index o = thread_number(); o < rows * outputs; o += thread_count()) choose(x, best, which, o, pieces);
}

extern "C" __global__ void maxout_backward(const T* dy, const int* which, T* dx, Index rows, Index outputs,
                                           int pieces) {
  for (Index o = thread_number(); o < rows * outputs; o += thread_count()) route(dy, which, dx, o, pieces);
}
