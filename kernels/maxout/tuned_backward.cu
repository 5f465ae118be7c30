// The gradient of maxout is mostly writing, so a thread takes vectors of dx, not an output:
// every store is wide and coalesced, and the zeros need no pass of their own.
#include "../common/vector.cuh"

// Amid so many writes, a small read waits long and makes memory turn round. So one block in
// BATCH prefetches the inputs of as many blocks, which will start PREFETCH_DISTANCE blocks later.
__device__ inline void prefetch_inputs(const T* dy, const int* which, Index outputs, unsigned pieces) {
  constexpr int BATCH = 64;
  constexpr int PER_BLOCK = ITEMS * THREADS * VECTOR;
  constexpr int SECTOR = sizeof(T) == 8 ? 4 : 8;
  if (blockIdx.x % BATCH) return;
  const Index first = (Index(blockIdx.x) + PREFETCH_DISTANCE) * PER_BLOCK / PIECES;
  const Index stop = min(first + BATCH * PER_BLOCK / PIECES + 1, outputs);
  for (Index n = first + threadIdx.x * SECTOR; n < stop; n += THREADS * SECTOR) {
    prefetch(which + n);
    prefetch(dy + n);
  }
}

// A vector holds pieces of at most OUTPUTS_PER_VECTOR outputs. COUNTER is 32 bits wide where that is enough,
// and PIECES is a constant where there are few: both make the division cheap.
extern "C" __global__ void __launch_bounds__(THREADS) maxout_backward(const T* dy, const int* which, T* dx,
                                                                      COUNTER outputs, unsigned pieces) {
  const COUNTER size = outputs * PIECES;
  const COUNTER start = (COUNTER(blockIdx.x) * ITEMS * THREADS + threadIdx.x) * VECTOR;
  if (PREFETCH_DISTANCE) prefetch_inputs(dy, which, outputs, pieces);
  struct Chosen { Real gradient; unsigned element; };
  const auto items = tabulate<ITEMS>([&](int i) {
    const COUNTER first = start + i * THREADS * VECTOR;
    const COUNTER earliest = first / PIECES;
    const unsigned before = first - earliest * PIECES;
    const auto chosen = tabulate<OUTPUTS_PER_VECTOR>([&](int n) {
      const COUNTER output = min(earliest + n, outputs - 1);
      const unsigned piece = __ldg(which + output);
      return Chosen{Vector<1>::load_cached(dy + output)[0], piece < PIECES ? n * PIECES + piece - before : VECTOR};
    });
    return Vector<VECTOR>::of([&](int e) {
      Real value = 0;
      repeat<OUTPUTS_PER_VECTOR>([&](int n) { value = chosen[n].element == e ? chosen[n].gradient : value; });
      return value;
    });
  });
  repeat<ITEMS>([&](int i) {
    const COUNTER first = start + i * THREADS * VECTOR;
    if (first + VECTOR <= size) items[i].store(dx + first);
    else repeat<VECTOR>([&](int e) { if (first + e < size) dx[first + e] = narrow(items[i][e]); });
  });
}
