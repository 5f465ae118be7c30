// These are the small jobs before and after an LSTM's recurrence. Each has a thread for each element.
#include "cell.cuh"

__device__ inline Index element() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

// Copies a state's h and c, and writes zeros for one that is null. Bits 0 to 3 of `holds_real` say
// which of the four arrays hold Real, and not T. If `lengths` is given, a row of `width` elements
// becomes NaN where its sequence's length is out of range.
extern "C" __global__ void convert(const void* h, const void* c, void* to_h, void* to_c, Index size,
                                   int holds_real, const int* lengths, int longest, int width) {
  const Index i = element();
  if (i >= size) return;
  const bool bad_length = lengths && length_of(lengths, i / width) > longest;
  repeat<2>([&](int n) {
    const void* const from = n ? c : h;
    void* const to = n ? to_c : to_h;
    Real value;
    if (!from) value = 0;
    else if (holds_real >> n & 1) value = static_cast<const Real*>(from)[i];
    else value = widen(static_cast<const T*>(from)[i]);
    if (bad_length) value = __uint_as_float(0x7fffffff);  // This is NaN.
    if (holds_real >> 2 >> n & 1) static_cast<Real*>(to)[i] = value;
    else static_cast<T*>(to)[i] = narrow(value);
  });
}

// Rounds an array of Real to T.
extern "C" __global__ void narrow_all(const Real* from, T* to, Index size) {
  if (element() < size) to[element()] = narrow(from[element()]);
}

// Copies x with zeros past each sequence's end. The padding's gradient is zero, but zero times a NaN
// that was left there would still spoil dw_ih.
extern "C" __global__ void clear_padding(const T* x, T* cleared, Index size, const int* lengths, int first,
                                         int batch, int width) {
  const Index i = element();
  const Index row = i / width;
  if (i >= size) return;
  const bool in_sequence = first + row / batch < length_of(lengths, row % batch);
  cleared[i] = in_sequence ? x[i] : T{};
}

extern "C" __global__ void ones(T* out, Index size) {
  if (element() < size) out[element()] = narrow(1);
}

// Stacks the transposes of w_ih and w_hh into one matrix of (inputs + hidden, 4 hidden). This stands
// in for the discussion's repacking between its own layout and cuDNN's.
extern "C" __global__ void repack(const T* w_ih, const T* w_hh, T* packed, Index size, int inputs, int hidden) {
  const Index i = element();
  const Index row = i / (4 * hidden);
  const Index gate = i % (4 * hidden);
  if (i < size) packed[i] = row < inputs ? w_ih[gate * inputs + row] : w_hh[gate * hidden + row - inputs];
}
