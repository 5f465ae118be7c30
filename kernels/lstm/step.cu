// One step's pointwise work, fused: bias, gates, cell and output. cuBLAS does the products between
// one launch and the next. A thread takes VECTOR adjacent units of one sequence.
#include "../common/vector.cuh"
#include "cell.cuh"

struct alignas(smaller(16, VECTOR * sizeof(Real))) Reals : Array<Real, VECTOR> {};
using Stored = Vector<VECTOR>;

struct Place {
  Index unit, gate;  // offsets into arrays of (batch, hidden) and (batch, 4, hidden)
  int sequence, column;

  __device__ Place(int hidden) {
    const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
    sequence = thread / (hidden / VECTOR), column = thread % (hidden / VECTOR) * VECTOR;
    unit = Index(sequence) * hidden + column, gate = Index(sequence) * 4 * hidden + column;
  }
  __device__ Reals& of(Real* array) const { return *reinterpret_cast<Reals*>(array + unit); }
};

// `gates` holds the products' sums, and is overwritten with the activations that backward needs.
extern "C" __global__ void lstm_step(T* gates, const T* bias, const T* h_before, Real* c_before, T* h, Real* c,
                                     T* y, const int* lengths, int time, int batch, int hidden) {
  const Place at(hidden);
  if (at.sequence >= batch) return;
  const auto sums = tabulate<4>([&](int k) { return Stored::load(gates + at.gate + k * hidden); });
  const auto biases = tabulate<4>([&](int k) { return Stored::load(bias + at.column + k * hidden); });
  Reals memory = at.of(c_before);
  if (time >= length_of(lengths, at.sequence)) {
    Stored::load(h_before + at.unit).store(h + at.unit), at.of(c) = memory;
    if (y) Stored{}.store(y + at.unit);
    return;
  }
  const auto open = tabulate<VECTOR>([&](int e) {
    return activate(tabulate<4>([&](int k) { return sums[k][e] + biases[k][e]; }));
  });
  const Stored output = Stored::of([&](int e) {
    const Cell cell = advance(open[e], memory[e]);
    memory[e] = cell.c;
    return cell.h;
  });
  repeat<4>([&](int k) { Stored::of([&](int e) { return open[e][k]; }).store(gates + at.gate + k * hidden); });
  output.store(h + at.unit), at.of(c) = memory;
  if (y) output.store(y + at.unit);
}

// `dh` and `dc` are carried from step to step. With lengths, the next product is added to `dh`,
// so it is cleared here for the sequences that took part and kept for the others.
extern "C" __global__ void lstm_step_backward(const T* dy, const T* gates, Real* c_before, Real* c, T* dgates,
                                              Real* dh, Real* dc, const int* lengths, int time, int batch,
                                              int hidden) {
  const Place at(hidden);
  if (at.sequence >= batch) return;
  Array<Gates, VECTOR> gradient = {};
  if (time < length_of(lengths, at.sequence)) {
    const auto open = tabulate<4>([&](int k) { return Stored::load(gates + at.gate + k * hidden); });
    const Stored from_output = Stored::load(dy + at.unit);
    const Reals before = at.of(c_before), after = at.of(c), from_later = at.of(dh);
    Reals carried = at.of(dc);
    repeat<VECTOR>([&](int e) {
      gradient[e] = retreat(tabulate<4>([&](int k) { return open[k][e]; }), before[e], after[e],
                            from_output[e] + from_later[e], carried[e]);
    });
    at.of(dc) = carried;
    if (lengths) at.of(dh) = {};
  }
  repeat<4>([&](int k) { Stored::of([&](int e) { return gradient[e][k]; }).store(dgates + at.gate + k * hidden); });
}
