// These kernels fuse one step's pointwise work: the bias, the gates, the cell and the output. cuBLAS
// makes the products between one launch and the next. A thread takes VECTOR adjacent units of one sequence.
#include "../common/vector.cuh"
#include "cell.cuh"

struct alignas(smaller(16, VECTOR * sizeof(Real))) Reals : Array<Real, VECTOR> {};
using Stored = Vector<VECTOR>;

// This says where the thread's first unit is.
struct Position {
  Index unit;  // This is its offset in an array of (batch, hidden).
  Index gate;  // This is its first gate's offset in an array of (batch, 4, hidden).
  int sequence, column;

  __device__ Position(int hidden) {
    const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
    sequence = thread / (hidden / VECTOR);
    column = thread % (hidden / VECTOR) * VECTOR;
    unit = Index(sequence) * hidden + column;
    gate = Index(sequence) * 4 * hidden + column;
  }
  __device__ Reals& in(Real* array) const { return *reinterpret_cast<Reals*>(array + unit); }
};

// `gates` holds the products' sums, and is overwritten with the activations that backward needs.
extern "C" __global__ void lstm_step(T* gates, const T* bias, const T* h_before, Real* c_before, T* h, Real* c,
                                     T* y, const int* lengths, int time, int batch, int hidden) {
  const Position at(hidden);
  if (at.sequence >= batch) return;
  const auto sums = tabulate<4>([&](int k) { return Stored::load(gates + at.gate + k * hidden); });
  const auto biases = tabulate<4>([&](int k) { return Stored::load(bias + at.column + k * hidden); });
  Reals own_c = at.in(c_before);

  // A sequence that has ended keeps its state, and its output is zero.
  if (time >= length_of(lengths, at.sequence)) {
    Stored::load(h_before + at.unit).store(h + at.unit);
    at.in(c) = own_c;
    if (y) Stored{}.store(y + at.unit);
    return;
  }

  const auto activations = tabulate<VECTOR>([&](int e) {
    return activate(tabulate<4>([&](int k) { return sums[k][e] + biases[k][e]; }));
  });
  const Stored output = Stored::of([&](int e) {
    const Cell cell = cell_forward(activations[e], own_c[e]);
    own_c[e] = cell.c;
    return cell.h;
  });
  repeat<4>([&](int k) {
    const Stored gate = Stored::of([&](int e) { return activations[e][k]; });
    gate.store(gates + at.gate + k * hidden);
  });
  output.store(h + at.unit);
  at.in(c) = own_c;
  if (y) output.store(y + at.unit);
}

// `dh` and `dc` are carried from step to step. With lengths, the next product is added to `dh`,
// so it is cleared here for the sequences that took part and kept for the others.
extern "C" __global__ void lstm_step_backward(const T* dy, const T* gates, Real* c_before, Real* c, T* dgates,
                                              Real* dh, Real* dc, const int* lengths, int time, int batch,
                                              int hidden) {
  const Position at(hidden);
  if (at.sequence >= batch) return;
  Array<Gates, VECTOR> gradient = {};
  if (time < length_of(lengths, at.sequence)) {
    const auto activations = tabulate<4>([&](int k) { return Stored::load(gates + at.gate + k * hidden); });
    const Stored own_dy = Stored::load(dy + at.unit);
    const Reals own_c_before = at.in(c_before);
    const Reals own_c = at.in(c);
    const Reals own_dh = at.in(dh);
    Reals own_dc = at.in(dc);
    repeat<VECTOR>([&](int e) {
      const Gates of_unit = tabulate<4>([&](int k) { return activations[k][e]; });
      gradient[e] = cell_backward(of_unit, own_c_before[e], own_c[e], own_dy[e] + own_dh[e], own_dc[e]);
    });
    at.in(dc) = own_dc;
    if (lengths) at.in(dh) = {};
  }
  repeat<4>([&](int k) {
    const Stored dgate = Stored::of([&](int e) { return gradient[e][k]; });
    dgate.store(dgates + at.gate + k * hidden);
  });
}
