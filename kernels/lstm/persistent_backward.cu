// Every step of the backward recurrence in one launch. A block finds the gradient of its own units'
// gates and multiplies it by their rows of w_hh. That is its share of the gradient of all of h:
// it sends each block the part that belongs there, and adds up the shares that it receives.
#include "team.cuh"

constexpr int MOST_ADDERS = 16;  // threads that collect the shares of one quad, where the team is spread

struct Shared {
  Quad shares[CLUSTERED ? 2 : 1][SPREAD ? THREADS : BATCH * WHOLE];  // by sender, sequence and quad
  Vectors dgates;
};

struct Saved { Array<Early, 4> gates; Early dy; Real c_before; };

extern "C" __global__ void __launch_bounds__(THREADS) lstm_persistent_backward(
    const T* dy, const T* gates, const Real* cs, const T* w_hh, T* dgates, Real* dhs, Real* dcs, uint4* boxes,
    Word* far, Steps steps) {
  extern __shared__ Quad memory[];
  __shared__ Inbox inbox;
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Weights weights(&shared + 1, far, [&](int group, int local_unit) {
    const Tile by_gate = tabulate<4>([&](int gate) { return four_weights(w_hh, steps.hidden, local_unit, gate, 4 * group); });
    return tabulate<4>([&](int row) { return Quad{tabulate<4>([&](int gate) { return by_gate[gate][row]; })}; });
  });
  for (int i = threadIdx.x; i < BATCH * PITCH; i += THREADS) shared.dgates.of[i / PITCH][i % PITCH] = {};
  inbox.open();

  int turn = 0;
  for (int first = blockIdx.x / BLOCKS * steps.take; first < steps.batch; first += gridDim.x / BLOCKS * steps.take) {
    const Owner me(steps, first);
    const int quads = steps.take * OWNED;  // from one block to another
    const int adders = SPREAD ? min(THREADS / quads, smaller(BLOCKS, MOST_ADDERS)) : BLOCKS;
    const unsigned length = me.exists ? length_of(steps.lengths, me.sequence) : 0;
    Real dh = 0, dc = 0, c = 0;
    if (me.exists) {
      dh = dhs[me.state(steps, 0)], dc = dcs[me.state(steps, 0)];
      c = cs[me.state(steps, steps.after(steps.time(steps.count - 1)))];
    }
    // As in forward, these move on from step to step, and a step's inputs are loaded during the one before.
    Index gate = me.gate(steps, steps.time(steps.count - 1)), state = me.state(steps, steps.time(steps.count - 1));
    const Index stride = -steps.stride();
    const Real* const cs_before = cs + steps.before(0) * (steps.batch * steps.hidden);
    const auto fetch = [&](Index ahead) {
      const T* const open = gates + gate + 4 * ahead;
      return Saved{tabulate<4>([&](int k) { return Early::load(open + k * steps.hidden); }),
                   Early::load(dy + state + ahead), cs_before[state + ahead]};
    };
    Saved saved = {};
    if (me.exists) saved = fetch(0);
    const bool adds = threadIdx.x < adders * quads && threadIdx.x % quads < me.sequences * OWNED;

    for (int step = steps.count - 1; step >= 0; --step, ++turn) {
      const bool active = steps.first + steps.time(step) < length;
      Gates gradient = {};
      if (active) {
        const Gates open = tabulate<4>([&](int k) { return Real(saved.gates[k]); });
        gradient = retreat(open, saved.c_before, c, dh + saved.dy, dc);
      }
      c = saved.c_before;
      if (me.exists) {
        shared.dgates.of[me.local_sequence][me.local_unit] = piece_of({gradient});
        saved = fetch(step ? stride : 0);
      }
      __syncthreads();

      Quad* const shares = shared.shares[CLUSTERED ? turn % 2 : 0];
      const Mailbox box(boxes, BLOCKS * BLOCKS * quads, turn);  // by receiver, and then as `shares`
      weights.times(shared.dgates, me.sequences, [&](int b, int group, const Quad& share) {
        const int rank = group / OWNED, place = own_rank() * quads + b * OWNED + group % OWNED;
        SPREAD ? box.post(rank * BLOCKS * quads + place, share) : inbox.post(turn, rank, shares + place, share);
      });
      if (me.exists) {
        repeat<4>([&](int k) { (dgates + gate)[k * steps.hidden] = narrow(gradient[k]); });
        if (step >= AHEAD) {
          prefetch(gates + gate + 4 * AHEAD * stride + me.local_unit % 4 * steps.hidden);
          prefetch(me.local_unit % 2 ? (const void*)(dy + state + AHEAD * stride) : cs_before + state + AHEAD * stride);
        }
        gate += 4 * stride, state += stride;
      }
      if (SPREAD && adds) {
        const int mine = own_rank() * BLOCKS * quads;
        Gates sum = {};
        box.collect(mine + threadIdx.x, adders * quads, mine + BLOCKS * quads, [&](int, const Quad& share) {
          sum = Elementwise<Sum>{}(sum, share);
        });
        shares[threadIdx.x] = {sum};
      }
      // Shares sent to other blocks are not counted here, so their senders may still be reading.
      if (CLUSTERED) __syncthreads();
      inbox.await(turn, me.sequences * WHOLE * sizeof(Quad));
      if (active) {
        dh = 0;
        repeat<SPREAD ? MOST_ADDERS : BLOCKS>([&](int n) { if (n < adders) dh += shares[n * quads + threadIdx.x / 4][threadIdx.x % 4]; });
      }
    }
    if (me.exists) dhs[me.state(steps, 0)] = dh, dcs[me.state(steps, 0)] = dc;
  }
}
