// The gradient of maxout is mostly writing, so a thread takes vectors of dx, not an output:
// every store is wide and coalesced, and the zeros need no pass of their own.
#include "../common/vector.cuh"

// VECTOR divides `size`. COUNTER is 32 bits wide where that is enough, and PIECES is a constant
// where there are few: both make the division cheap.
extern "C" __global__ void __launch_bounds__(THREADS) maxout_backward(const T* dy, const int* which, T* dx,
                                                                      COUNTER size, unsigned pieces) {
  const COUNTER start = (COUNTER(blockIdx.x) * ITEMS * THREADS + threadIdx.x) * VECTOR;
  const auto items = tabulate<ITEMS>([&](int i) {
    const COUNTER wanted = start + i * THREADS * VECTOR, first = wanted < size ? wanted : 0;
    return Vector<VECTOR>::of([&](int e) {
      const COUNTER output = (first + e) / PIECES;
      const Real gradient = Vector<1>::load_cached(dy + output)[0];
      return __ldg(which + output) == int(first + e - output * PIECES) ? gradient : Real(0);
    });
  });
  repeat<ITEMS>([&](int i) {
    const COUNTER first = start + i * THREADS * VECTOR;
    if (first < size) items[i].store(dx + first);
  });
}
