// This kernel takes every step of the recurrence in one launch. The products with the input were made
// beforehand, for all steps at once. In each step, a block multiplies its units' rows of w_hh by the
// whole of h, updates those units, and sends their new h to every block of its group.
//
// `gates` comes in with the input's products, and goes out with the activations that backward needs.
#include "group.cuh"

// A cluster's blocks meet no barrier between one step and the next, so steps alternate between two buffers.
constexpr int BUFFERS = CLUSTERED ? 2 : 1;

struct Shared {
  Vectors h[BUFFERS];
  // With tensor cores, the odd width spreads a warp's stores over the banks.
  Quad sums[BUFFERS][PARTS][BATCH_TILE][UNITS + TENSOR_CORES];
};

extern "C" __global__ void __launch_bounds__(THREADS) lstm_persistent(
    T* gates, const T* w_hh, const T* bias, T* hs, Real* cs, T* y, uint4* exchange_buffers, Word* global_weights,
    Steps steps) {
  extern __shared__ Quad memory[];
  __shared__ SharedExchange shared_exchange;
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int hidden = steps.hidden;
  const int initial_entry = steps.before(steps.time(0));

  // A panel of the weights is the four gates' rows of one unit.
  const Weights weights(&shared + 1, global_weights, [&](int local_unit, int piece) {
    return tabulate<4>([&](int gate) { return four_weights(w_hh, hidden, local_unit, gate, 4 * piece); });
  });
  for (int i = threadIdx.x; i < BUFFERS * BATCH_TILE * PITCH; i += THREADS)
    shared.h[i / (BATCH_TILE * PITCH)].of[i / PITCH % BATCH_TILE][i % PITCH] = {};
  shared_exchange.open();

  int turn = 0;
  for (int first = blockIdx.x / BLOCKS * steps.tile; first < steps.batch; first += gridDim.x / BLOCKS * steps.tile) {
    const Owner me(steps, first);

    // Every block loads the whole of this tile's initial h.
    for (int i = threadIdx.x; i < me.sequences * GROUP_QUADS; i += THREADS) {
      const int unit = i % GROUP_QUADS * 4;
      const T* const from = hs + (Index(initial_entry) * steps.batch + first + i / GROUP_QUADS) * hidden + unit;
      const Quad quad = {tabulate<4>([&](int e) { return unit + e < hidden ? widen(from[e]) : 0; })};
      shared.h[turn % BUFFERS].of[i / GROUP_QUADS][i % GROUP_QUADS] = piece_of(quad);
    }
    const unsigned length = me.exists ? length_of(steps.lengths, me.sequence) : 0;
    const Gates biases = tabulate<4>([&](int k) { return me.exists ? widen(bias[k * hidden + me.unit]) : 0; });
    Cell cell = me.exists ? Cell{widen(hs[me.state(steps, initial_entry)]), cs[me.state(steps, initial_entry)]} : Cell{};

    // A step takes as long as one warp's instructions do, so addresses are advanced and not recomputed.
    T* gate = gates + me.gate(steps, steps.time(0));
    Index state = me.state(steps, steps.time(0));
    const Index stride = steps.stride();
    const Index after = steps.after(0) * (steps.batch * hidden);
    const auto fetch = [&](const T* from) {
      return tabulate<4>([&](int k) { return Preloaded::load(from + k * hidden); });
    };
    Array<Preloaded, 4> from_input = {};
    if (me.exists) from_input = fetch(gate);
    __syncthreads();

    for (int step = 0; step < steps.count; ++step) {
      // Multiply the block's rows of w_hh by h.
      const int time = steps.time(step);
      auto& sums = shared.sums[turn % BUFFERS];
      weights.times(shared.h[turn % BUFFERS], me.sequences, [&](int b, int local_unit, const Quad& quad) {
        sums[Weights::part()][b][local_unit] = quad;
      });
      __syncthreads();

      // Update this thread's unit.
      const bool active = steps.first + time < length;
      const bool last = step + 1 == steps.count;
      Gates activations = {};
      if (active) {
        Gates total = tabulate<4>([&](int k) { return from_input[k] + biases[k]; });
        repeat<PARTS>([&](int part) {
          total = Elementwise<Sum>{}(total, Quad(sums[part][me.local_sequence][me.local_unit]));
        });
        activations = activate(total);
        cell = cell_forward(activations, cell.c);
      }

      // Send the new h. Four neighbouring threads pool their units into a quad. In a cluster,
      // each of them then sends it to a quarter of the blocks.
      const T h = narrow(cell.h);
      Vectors& next_h = shared.h[(turn + 1) % BUFFERS];
      const GlobalExchange global_exchange(exchange_buffers, steps.tile * GROUP_QUADS, turn);
      const Quad quad = {tabulate<4>([&](int e) { return __shfl_sync(0xffffffff, widen(h), e, 4); })};
      if (me.in_tile && !last) {
        if constexpr (COOPERATIVE) {
          if (me.local_unit % 4 == 0) global_exchange.write(me.local_sequence * GROUP_QUADS + me.unit / 4, quad);
        } else {
          repeat<(BLOCKS + 3) / 4>([&](int n) {
            const int rank = 4 * n + me.local_unit % 4;
            if (rank < BLOCKS)
              shared_exchange.write(turn, rank, &next_h.of[me.local_sequence][me.unit / 4], piece_of(quad));
          });
        }
      }

      // While h is on its way, load the next step's inputs and store this step's results.
      if (me.exists) {
        from_input = fetch(last ? gate : gate + 4 * stride);
        repeat<4>([&](int k) { gate[k * hidden] = narrow(activations[k]); });
        hs[state + after] = h;
        cs[state + after] = cell.c;
        if (y) y[state] = active ? h : T{};
        if (step + PREFETCH_STEPS < steps.count)
          prefetch(gate + 4 * PREFETCH_STEPS * stride + me.local_unit % 4 * hidden);
        gate += 4 * stride;
        state += stride;
      }
      if (last) break;

      // Receive the whole of the new h.
      if constexpr (COOPERATIVE) {
        global_exchange.read(threadIdx.x, THREADS, me.sequences * GROUP_QUADS, [&](int slot, const Quad& arrived) {
          next_h.of[slot / GROUP_QUADS][slot % GROUP_QUADS] = piece_of(arrived);
        });
      }
      shared_exchange.wait(turn++, me.sequences * GROUP_QUADS * sizeof(Piece));
    }
  }
}
