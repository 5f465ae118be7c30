// Every step of the backward recurrence in one launch. A block finds the gradient of its own units'
// gates and multiplies it by their rows of w_hh. That is its share of the gradient of all of h:
// it sends each block the part that belongs there, and adds up the shares that it receives.
#include "resident.cuh"

struct Shared {
  Quad shares[2][CLUSTER][BATCH][UNITS / 4];
  Quad dgates[BATCH][DEPTH];
};

struct Saved { Array<T, 4> gates; T dy; Real c_before; };

extern "C" __global__ void __launch_bounds__(THREADS) lstm_persistent_backward(const T* dy, const T* gates,
                                                                               const Real* cs, const T* w_hh, T* dgates,
                                                                               Real* dhs, Real* dcs, Steps steps) {
  extern __shared__ Quad memory[];
  __shared__ Mail mail;
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Owner me(steps);
  const int hidden = steps.hidden;
  const Weights weights(reinterpret_cast<Quad*>(&shared + 1), [&](int group, int row, int column) {
    const int local = column / 4, gate = column % 4, unit = me.rank * UNITS + local, target = 4 * group + row;
    return local < UNITS && unit < hidden && target < hidden ? widen(w_hh[Index(gate * hidden + unit) * hidden + target]) : 0;
  });

  for (int i = threadIdx.x; i < BATCH * DEPTH; i += THREADS) shared.dgates[i / DEPTH][i % DEPTH] = {};
  const unsigned length = me.exists ? length_of(steps.lengths, me.sequence) : 0;
  Real dh = 0, dc = 0, c = 0;
  if (me.exists) {
    dh = dhs[me.state(steps, 0)], dc = dcs[me.state(steps, 0)];
    c = cs[me.state(steps, steps.after(steps.time(steps.count - 1)))];
  }
  const auto fetch = [&](int step) {
    if (!me.exists || step < 0) return Saved{};
    const int time = steps.time(step);
    return Saved{tabulate<4>([&](int k) { return gates[me.gate(steps, time, k)]; }), dy[me.state(steps, time)],
                 cs[me.state(steps, steps.before(time))]};
  };
  Saved next = fetch(steps.count - 1);
  mail.open();

  for (int turn = 0; turn < steps.count; ++turn) {
    const int step = steps.count - 1 - turn, time = steps.time(step);
    const Saved saved = next;
    next = fetch(step - 1);  // a step ahead, so that nobody waits for memory

    const bool active = steps.first + time < length;
    Gates gradient = {};
    if (active) {
      const Gates open = tabulate<4>([&](int k) { return widen(saved.gates[k]); });
      gradient = retreat(open, saved.c_before, c, dh + widen(saved.dy), dc);
    }
    c = saved.c_before;
    if (me.exists) shared.dgates[me.local_sequence][me.local_unit] = {gradient};
    __syncthreads();

    auto& shares = shared.shares[turn % 2];
    weights.times(shared.dgates, [&](int b, int group, const Quad& share) {
      mail.post(turn, group / (UNITS / 4), &shares[me.rank][b][group % (UNITS / 4)], share);
    });
    if (me.exists) repeat<4>([&](int k) { dgates[me.gate(steps, time, k)] = narrow(gradient[k]); });
    // Shares sent to other blocks are not counted here, so their senders may still be reading.
    if (CLUSTER > 1) __syncthreads();
    mail.await(turn);
    if (active) {
      dh = 0;
      repeat<CLUSTER>([&](int rank) { dh += shares[rank][me.local_sequence][me.local_unit / 4][me.local_unit % 4]; });
    }
  }
  if (me.exists) dhs[me.state(steps, 0)] = dh, dcs[me.state(steps, 0)] = dc;
}
