// These are the discussion's two pointwise kernels, which recompute and saved_state both launch once
// for each step. cuBLAS makes the matrix products between one launch and the next.
//
// A thread takes one unit of one sequence. States are (batch, hidden), and gates are
// (batch, 4, hidden), in PyTorch's order: input, forget, candidate and output.
//
// The host defines T, the element type. Real is T itself, or float if T is a half: widen(x) turns a T
// into a Real, and narrow(x) turns it back.
#include "../common/numbers.cuh"

__device__ inline Real sigmoid(Real x) { return 1 / (1 + exp(-x)); }

// `gates` comes in as the products' sums, and goes out as the activations that backward needs.
// `y` and `lengths` may be null. A negative length counts as long, so that its NaN state spreads.
extern "C" __global__ void lstm_step(T* gates, const T* bias, const T* h_before,
                                     const Real* c_before, T* h, Real* c, T* y,
                                     const unsigned* lengths, int time, int batch, int hidden) {
  const unsigned unit = blockIdx.x * blockDim.x + threadIdx.x;
  const int sequence = unit / hidden;
  const int column = unit % hidden;
  if (sequence >= batch) return;
  T* gate = gates + sequence * 4 * hidden + column;

  Real sums[4];
  for (int k = 0; k < 4; ++k) sums[k] = widen(gate[k * hidden]) + widen(bias[k * hidden + column]);
  const Real old_c = c_before[unit];
  if (lengths && time >= lengths[sequence]) {  // This sequence has ended, and keeps its state.
    h[unit] = h_before[unit];
    c[unit] = old_c;
    if (y) y[unit] = narrow(0);
    return;
  }

  const Real i = sigmoid(sums[0]), f = sigmoid(sums[1]), g = tanh(sums[2]), o = sigmoid(sums[3]);
  const Real new_c = f * old_c + i * g;
  const T new_h = narrow(o * tanh(new_c));
  gate[0 * hidden] = narrow(i);  // These four, h and c are the state of a step.
  gate[1 * hidden] = narrow(f);
  gate[2 * hidden] = narrow(g);
  gate[3 * hidden] = narrow(o);
  h[unit] = new_h;
  c[unit] = new_c;
  if (y) y[unit] = new_h;
}

// Backward fills `dgates`, the gradient of the sums. `dh` and `dc` are carried from step to step.
extern "C" __global__ void lstm_step_backward(const T* dy, const T* gates, const Real* c_before,
                                              const Real* c, T* dgates, Real* dh, Real* dc,
                                              const unsigned* lengths, int time, int batch,
                                              int hidden) {
  const unsigned unit = blockIdx.x * blockDim.x + threadIdx.x;
  const int sequence = unit / hidden;
  const int column = unit % hidden;
  if (sequence >= batch) return;
  const T* gate = gates + sequence * 4 * hidden + column;
  T* dgate = dgates + sequence * 4 * hidden + column;

  Real di = 0, df = 0, dg = 0, d_o = 0;
  if (!lengths || time < lengths[sequence]) {
    const Real i = widen(gate[0 * hidden]), f = widen(gate[1 * hidden]);
    const Real g = widen(gate[2 * hidden]), o = widen(gate[3 * hidden]);
    const Real old_c = c_before[unit];
    const Real dh_total = widen(dy[unit]) + dh[unit];
    const Real dc_after = dc[unit];
    const Real tanh_c = tanh(c[unit]);
    const Real dc_total = dc_after + dh_total * o * (1 - tanh_c * tanh_c);
    di = dc_total * g * i * (1 - i);
    df = dc_total * old_c * f * (1 - f);
    dg = dc_total * i * (1 - g * g);
    d_o = dh_total * tanh_c * o * (1 - o);
    dc[unit] = dc_total * f;
    // With lengths the next product is added to dh, which a sequence that has ended keeps.
    if (lengths) dh[unit] = 0;
  }
  dgate[0 * hidden] = narrow(di);
  dgate[1 * hidden] = narrow(df);
  dgate[2 * hidden] = narrow(dg);
  dgate[3 * hidden] = narrow(d_o);
}
