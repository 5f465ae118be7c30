// Every step of the recurrence in one launch. The products with the input were made beforehand,
// for all steps at once. A block multiplies its units' rows of w_hh by the whole of h, updates
// those units, and sends their new h to every block of the cluster.
#include "resident.cuh"

struct Shared {
  Quad h[2][BATCH][DEPTH];
  Quad sums[2][BATCH][UNITS];  // steps alternate, so that a barrier lies between a read and the next write
};

extern "C" __global__ void __launch_bounds__(THREADS) lstm_persistent(T* gates, const T* w_hh, const T* bias, T* hs,
                                                                      Real* cs, T* y, Steps steps) {
  extern __shared__ Quad memory[];
  __shared__ Mail mail;
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Owner me(steps);
  const int hidden = steps.hidden, start = steps.before(steps.time(0));
  const Weights weights(reinterpret_cast<Quad*>(&shared + 1), [&](int local, int gate, int column) {
    const int unit = me.rank * UNITS + local;
    return local < UNITS && unit < hidden && column < hidden ? widen(w_hh[Index(gate * hidden + unit) * hidden + column]) : 0;
  });

  for (int i = threadIdx.x; i < BATCH * DEPTH * 4; i += THREADS) {
    const int b = i / (DEPTH * 4), unit = i % (DEPTH * 4), sequence = blockIdx.x / CLUSTER * BATCH + b;
    const bool real = unit < hidden && sequence < steps.batch;
    shared.h[0][b][unit / 4][unit % 4] = real ? widen(hs[(Index(start) * steps.batch + sequence) * hidden + unit]) : 0;
    if (unit >= CLUSTER * UNITS) shared.h[1][b][unit / 4][unit % 4] = 0;  // padding, which nobody sends
  }
  const unsigned length = me.exists ? length_of(steps.lengths, me.sequence) : 0;
  const Gates biases = tabulate<4>([&](int k) { return me.exists ? widen(bias[k * hidden + me.unit]) : 0; });
  Cell cell = me.exists ? Cell{widen(hs[me.state(steps, start)]), cs[me.state(steps, start)]} : Cell{};
  const auto fetch = [&](int step) {
    return tabulate<4>([&](int k) { return me.exists && step < steps.count ? gates[me.gate(steps, steps.time(step), k)] : T{}; });
  };
  auto next = fetch(0);
  mail.open();

  for (int step = 0; step < steps.count; ++step) {
    const int time = steps.time(step);
    const auto from_input = next;
    next = fetch(step + 1);  // a step ahead, so that nobody waits for memory
    weights.times(shared.h[step % 2], [&](int b, int local, const Quad& sums) { shared.sums[step % 2][b][local] = sums; });
    __syncthreads();

    const bool active = steps.first + time < length;
    Gates open = {};
    if (active) {
      const Quad from_state = shared.sums[step % 2][me.local_sequence][me.local_unit];
      open = activate(tabulate<4>([&](int k) { return from_state[k] + widen(from_input[k]) + biases[k]; }));
      cell = advance(open, cell.c);
    }
    const T h = narrow(cell.h);
    if (step + 1 < steps.count) {
      // Four neighbours pool their units into a quad, and share out the blocks to send it to.
      const Quad quad = {tabulate<4>([&](int e) { return __shfl_sync(0xffffffff, widen(h), e, 4); })};
      for (int rank = threadIdx.x % 4; me.in_tile && rank < CLUSTER; rank += 4)
        mail.post(step, rank, &shared.h[(step + 1) % 2][me.local_sequence][me.unit / 4], quad);
    }
    if (me.exists) {
      repeat<4>([&](int k) { gates[me.gate(steps, time, k)] = narrow(open[k]); });
      hs[me.state(steps, steps.after(time))] = h, cs[me.state(steps, steps.after(time))] = cell.c;
      if (y) y[me.state(steps, time)] = active ? h : T{};
    }
    if (step + 1 < steps.count) mail.await(step);
  }
}
