// These small kernels make a timing fair.
#include "../common/ptx.cuh"

// Holds the stream until the host has queued the work behind it and raised `signals[0]` to
// `ticket`. If that takes too long, as when the host itself waits for the GPU, it gives way
// and leaves its ticket in `signals[1]`.
extern "C" __global__ void gate(volatile long long* signals, long long ticket, long long patience_ns) {
  const unsigned long long start = nanoseconds();
  while (signals[0] < ticket) {
    if (nanoseconds() - start > patience_ns) {
      signals[1] = ticket;
      return;
    }
  }
}

// Empties the L2 cache by reading a buffer of zeros several times its size. Writing would leave
// dirty lines, and the next kernel would be charged for flushing them.
extern "C" __global__ void evict(uint4* zeros, long long count) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const uint4 v = zeros[i];
  if (v.x | v.y | v.z | v.w) zeros[i].x = 0;  // This is never true, but it keeps the compiler from dropping the load.
}
