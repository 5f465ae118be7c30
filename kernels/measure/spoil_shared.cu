// This fills shared memory with NaN, so that a kernel which reads some that it never wrote shows it.
// Each block takes all that a multiprocessor has, so no two blocks can share one.
extern "C" __global__ void spoil_shared(int words) {
  extern __shared__ volatile int cells[];
  for (int i = threadIdx.x; i < words; i += blockDim.x) cells[i] = -1;
  // A block that ended at once could be followed by one meant for elsewhere. The wait also keeps the GPU
  // with this process until the contender's kernel is queued.
  __nanosleep(200000);
}
