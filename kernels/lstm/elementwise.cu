// The small jobs round an LSTM's recurrence, a thread to each element.
#include "cell.cuh"

__device__ inline Index element() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

// Copies a state's h and c, or zeros for one that is null. The bits of `wide` say which of the four
// arrays hold Real, and not T. With `lengths`, a row of `width` whose length is out of range becomes NaN.
extern "C" __global__ void convert(const void* h, const void* c, void* to_h, void* to_c, Index size, int wide,
                                   const int* lengths, int longest, int width) {
  const Index i = element();
  if (i >= size) return;
  const bool spoiled = lengths && length_of(lengths, i / width) > longest;
  repeat<2>([&](int n) {
    const void* const from = n ? c : h;
    void* const to = n ? to_c : to_h;
    Real value = !from ? 0 : wide >> n & 1 ? static_cast<const Real*>(from)[i] : widen(static_cast<const T*>(from)[i]);
    if (spoiled) value = __uint_as_float(0x7fffffff);
    if (wide >> 2 >> n & 1) static_cast<Real*>(to)[i] = value;
    else static_cast<T*>(to)[i] = narrow(value);
  });
}

extern "C" __global__ void narrow_all(const Real* from, T* to, Index size) {
  if (element() < size) to[element()] = narrow(from[element()]);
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
