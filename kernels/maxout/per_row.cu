// Before the change: a thread per batch row. A batch smaller than the launch leaves threads idle,
// and neighbouring threads read addresses a whole row apart.
#include "discussed.cuh"

extern "C" __global__ void maxout(const T* x, T* best, int* which, Index rows, Index outputs, int pieces) {
  for (Index row = thread_number(); row < rows; row += thread_count())
    for (Index o = 0; o < outputs; ++o) choose(x, best, which, row * outputs + o, pieces);
}

extern "C" __global__ void maxout_backward(const T* dy, const int* which, T* dx, Index rows, Index outputs,
                                           int pieces) {
  for (Index row = thread_number(); row < rows; row += thread_count())
    for (Index o = 0; o < outputs; ++o) route(dy, which, dx, row * outputs + o, pieces);
}
