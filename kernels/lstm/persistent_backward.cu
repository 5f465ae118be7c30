// This kernel takes every step of the backward recurrence in one launch. In each step, a block finds
// the gradient of its own units' gates and multiplies it by their rows of w_hh. That is its *share*
// of the gradient of all of h. It sends each block the part that belongs to that block's units,
// and adds up the shares that it receives.
//
// `dhs` and `dcs` come in as the gradient of the final state, and go out as that of the initial one.
#include "group.cuh"

// In a COOPERATIVE launch, up to this many threads read and add up the shares of one quad.
constexpr int MOST_ADDERS = 16;

struct Shared {
  // The shares are ordered by sender, then by sequence, and then by quad.
  // In a COOPERATIVE launch, each adder's sum takes the place of a sender's share.
  Quad shares[CLUSTERED ? 2 : 1][COOPERATIVE ? THREADS : BATCH_TILE * GROUP_QUADS];
  Vectors dgates;
};

struct StepInputs {
  Array<Preloaded, 4> gates;
  Preloaded dy;
  Real c_before;
};

extern "C" __global__ void __launch_bounds__(THREADS) lstm_persistent_backward(
    const T* dy, const T* gates, const Real* cs, const T* w_hh, T* dgates, Real* dhs, Real* dcs,
    uint4* exchange_buffers, Word* global_weights, Steps steps) {
  extern __shared__ Quad memory[];
  __shared__ SharedExchange shared_exchange;
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  // The weights are transposed: a panel is four columns of w_hh, and a piece is one unit's four gates.
  const Weights weights(&shared + 1, global_weights, [&](int panel, int local_unit) {
    const Square by_gate = tabulate<4>([&](int gate) {
      return four_weights(w_hh, steps.hidden, local_unit, gate, 4 * panel);
    });
    return tabulate<4>([&](int row) { return Quad{tabulate<4>([&](int gate) { return by_gate[gate][row]; })}; });
  });
  for (int i = threadIdx.x; i < BATCH_TILE * PITCH; i += THREADS) shared.dgates.of[i / PITCH][i % PITCH] = {};
  shared_exchange.open();

  int turn = 0;
  for (int first = blockIdx.x / BLOCKS * steps.tile; first < steps.batch; first += gridDim.x / BLOCKS * steps.tile) {
    const Owner me(steps, first);
    const int quads = steps.tile * BLOCK_QUADS;  // One block sends this many to another.
    const int adders = COOPERATIVE ? min(THREADS / quads, smaller(BLOCKS, MOST_ADDERS)) : BLOCKS;
    const unsigned length = me.exists ? length_of(steps.lengths, me.sequence) : 0;
    Real dh = 0, dc = 0, c = 0;
    if (me.exists) {
      dh = dhs[me.state(steps, 0)];
      dc = dcs[me.state(steps, 0)];
      c = cs[me.state(steps, steps.after(steps.time(steps.count - 1)))];
    }

    // As in forward, addresses are advanced, and a step's inputs are loaded during the step before.
    Index gate = me.gate(steps, steps.time(steps.count - 1));
    Index state = me.state(steps, steps.time(steps.count - 1));
    const Index stride = -steps.stride();
    const Real* const cs_before = cs + steps.before(0) * (steps.batch * steps.hidden);
    const auto fetch = [&](Index offset) {
      const T* const activations = gates + gate + 4 * offset;
      return StepInputs{tabulate<4>([&](int k) { return Preloaded::load(activations + k * steps.hidden); }),
                        Preloaded::load(dy + state + offset),
                        cs_before[state + offset]};
    };
    StepInputs inputs = {};
    if (me.exists) inputs = fetch(0);
    const bool is_adder = threadIdx.x < adders * quads && threadIdx.x % quads < me.sequences * BLOCK_QUADS;

    for (int step = steps.count - 1; step >= 0; --step, ++turn) {
      // Find the gradient of this thread's gates.
      const bool active = steps.first + steps.time(step) < length;
      Gates gradient = {};
      if (active) {
        const Gates activations = tabulate<4>([&](int k) { return Real(inputs.gates[k]); });
        gradient = cell_backward(activations, inputs.c_before, c, dh + inputs.dy, dc);
      }
      c = inputs.c_before;
      if (me.exists) {
        shared.dgates.of[me.local_sequence][me.local_unit] = piece_of({gradient});
        inputs = fetch(step ? stride : 0);
      }
      __syncthreads();

      // Multiply by w_hh, and send each share to the block that owns its units.
      // The global buffer is ordered by receiver, and then as `shares` is.
      Quad* const shares = shared.shares[CLUSTERED ? turn % 2 : 0];
      const GlobalExchange global_exchange(exchange_buffers, BLOCKS * BLOCKS * quads, turn);
      weights.times(shared.dgates, me.sequences, [&](int b, int panel, const Quad& share) {
        const int rank = panel / BLOCK_QUADS;
        const int slot = own_rank() * quads + b * BLOCK_QUADS + panel % BLOCK_QUADS;
        if constexpr (COOPERATIVE) global_exchange.write(rank * BLOCKS * quads + slot, share);
        else shared_exchange.write(turn, rank, shares + slot, share);
      });

      // While the shares are on their way, store this step's results.
      if (me.exists) {
        repeat<4>([&](int k) { (dgates + gate)[k * steps.hidden] = narrow(gradient[k]); });
        if (step >= PREFETCH_STEPS) {
          // Neighbouring threads share cache lines, so each asks for a different array's.
          prefetch(gates + gate + 4 * PREFETCH_STEPS * stride + me.local_unit % 4 * steps.hidden);
          prefetch(me.local_unit % 2 ? (const void*)(dy + state + PREFETCH_STEPS * stride)
                                     : cs_before + state + PREFETCH_STEPS * stride);
        }
        gate += 4 * stride;
        state += stride;
      }

      // Receive the shares, and add them up.
      if (COOPERATIVE && is_adder) {
        const int mine = own_rank() * BLOCKS * quads;
        Gates sum = {};
        global_exchange.read(mine + threadIdx.x, adders * quads, mine + BLOCKS * quads, [&](int, const Quad& share) {
          sum = Elementwise<Sum>{}(sum, share);
        });
        shares[threadIdx.x] = {sum};
      }
      // The wait counts only the shares that come to this block. Threads that send to other blocks
      // may still be reading shared.dgates, which the next step overwrites.
      if (CLUSTERED) __syncthreads();
      shared_exchange.wait(turn, me.sequences * GROUP_QUADS * sizeof(Quad));
      if (active) {
        dh = 0;
        repeat<COOPERATIVE ? MOST_ADDERS : BLOCKS>([&](int n) {
          if (n < adders) dh += shares[n * quads + threadIdx.x / 4][threadIdx.x % 4];
        });
      }
    }
    if (me.exists) {
      dhs[me.state(steps, 0)] = dh;
      dcs[me.state(steps, 0)] = dc;
    }
  }
}
