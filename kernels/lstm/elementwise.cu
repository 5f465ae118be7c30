// The small jobs round an LSTM's recurrence, a thread to each element.
#include "cell.cuh"

__device__ inline Index element() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

// Copies `from`, or zeros if it is null, into another type. With `lengths`, a row of `width`
// whose length is out of range becomes NaN.
template <class From, class To>
__global__ void convert(const From* from, To* to, Index size, const int* lengths, int longest, int width) {
  const Index i = element();
  if (i >= size) return;
  const bool spoiled = lengths && length_of(lengths, i / width) > longest;
  to[i] = narrow<To>(spoiled ? __uint_as_float(0x7fffffff) : from ? widen(from[i]) : 0);
}

// The padding's gradient is zero, but zero times a NaN left there would still spoil dw_ih.
extern "C" __global__ void clear_padding(const T* x, T* cleared, Index size, const int* lengths, int first,
                                         int batch, int width) {
  const Index i = element(), row = i / width;
  if (i < size) cleared[i] = first + row / batch < length_of(lengths, row % batch) ? x[i] : T{};
}

extern "C" __global__ void ones(T* out, Index size) {
  if (element() < size) out[element()] = narrow(1);
}

// Stacks the transposes of w_ih and w_hh into one (inputs + hidden, 4 hidden) matrix: the stand-in
// for the discussion's repacking between its own layout and cuDNN's.
extern "C" __global__ void repack(const T* w_ih, const T* w_hh, T* packed, Index size, int inputs, int hidden) {
  const Index i = element(), row = i / (4 * hidden), gate = i % (4 * hidden);
  if (i < size) packed[i] = row < inputs ? w_ih[gate * inputs + row] : w_hh[gate * hidden + row - inputs];
}
