// This is the reference for layernorm's dweight and dbias, which need every row of a large array.
// It works in float64 and in three plain passes, and shares no algorithm with the kernels that it
// checks. A thread adds up a run of elements, and then adds that to its total atomically.
#include "../common/numbers.cuh"

struct RowSums { double values, squares; };

__device__ inline Index thread_number() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

// The first pass sums each row. With `centred`, the second sums its squared distances from the mean.
extern "C" __global__ void row_sums(const T* x, Index rows, Index length, Index run, int centred, RowSums* of_row) {
  const Index runs = (length + run - 1) / run;
  const Index row = thread_number() / runs;
  if (row >= rows) return;
  const double mean = centred ? of_row[row].values / length : 0;
  double sum = 0;
  for (Index column = thread_number() % runs; column < length; column += runs) {
    const double distance = widen(x[row * length + column]) - mean;
    sum += centred ? distance * distance : distance;
  }
  atomicAdd(centred ? &of_row[row].squares : &of_row[row].values, sum);
}

extern "C" __global__ void column_sums(const T* dy, const T* x, Index rows, Index length, Index run, double eps,
                                       const RowSums* of_row, double* dweight, double* dbias) {
  const Index runs = (rows + run - 1) / run;
  const Index column = thread_number() % length;
  if (thread_number() / length >= runs) return;
  double weighted = 0, plain = 0;
  for (Index row = thread_number() / length; row < rows; row += runs) {
    const double gradient = widen(dy[row * length + column]);
    const double centred = widen(x[row * length + column]) - of_row[row].values / length;
    weighted += gradient * centred / sqrt(of_row[row].squares / length + eps);
    plain += gradient;
  }
  atomicAdd(dweight + column, weighted);
  atomicAdd(dbias + column, plain);
}
