// Every step of the recurrence in one launch. The products with the input were made beforehand,
// for all steps at once. A block multiplies its units' rows of w_hh by the whole of h, updates
// those units, and sends their new h to every block of its team.
#include "team.cuh"

// A cluster's blocks meet no barrier between one step and the next, so steps alternate between two.
constexpr int COPIES = CLUSTERED ? 2 : 1;

struct Shared {
  Vectors h[COPIES];
  Quad sums[COPIES][PARTS][BATCH][UNITS + TENSOR];  // the odd width spreads a warp's stores over the banks
};

extern "C" __global__ void __launch_bounds__(THREADS) lstm_persistent(T* gates, const T* w_hh, const T* bias, T* hs,
                                                                      Real* cs, T* y, uint4* boxes, Word* far, Steps steps) {
  extern __shared__ Quad memory[];
  __shared__ Inbox inbox;
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int hidden = steps.hidden, start = steps.before(steps.time(0));
  const Weights weights(&shared + 1, far, [&](int local_unit, int piece) {
    return tabulate<4>([&](int gate) { return four_weights(w_hh, hidden, local_unit, gate, 4 * piece); });
  });
  for (int i = threadIdx.x; i < COPIES * BATCH * PITCH; i += THREADS) shared.h[i / (BATCH * PITCH)].of[i / PITCH % BATCH][i % PITCH] = {};
  inbox.open();

  int turn = 0;
  for (int first = blockIdx.x / BLOCKS * steps.take; first < steps.batch; first += gridDim.x / BLOCKS * steps.take) {
    const Owner me(steps, first);
    for (int i = threadIdx.x; i < me.sequences * WHOLE; i += THREADS) {
      const int unit = i % WHOLE * 4;
      const T* const from = hs + (Index(start) * steps.batch + first + i / WHOLE) * hidden + unit;
      shared.h[turn % COPIES].of[i / WHOLE][i % WHOLE] = piece_of({tabulate<4>([&](int e) { return unit + e < hidden ? widen(from[e]) : 0; })});
    }
    const unsigned length = me.exists ? length_of(steps.lengths, me.sequence) : 0;
    const Gates biases = tabulate<4>([&](int k) { return me.exists ? widen(bias[k * hidden + me.unit]) : 0; });
    Cell cell = me.exists ? Cell{widen(hs[me.state(steps, start)]), cs[me.state(steps, start)]} : Cell{};
    // A step takes as long as one warp's instructions do, so addresses move on and are not worked out.
    T* gate = gates + me.gate(steps, steps.time(0));
    Index state = me.state(steps, steps.time(0));
    const Index stride = steps.stride(), after = steps.after(0) * (steps.batch * hidden);
    const auto fetch = [&](const T* from) { return tabulate<4>([&](int k) { return Early::load(from + k * hidden); }); };
    Array<Early, 4> from_input = {};
    if (me.exists) from_input = fetch(gate);
    __syncthreads();

    for (int step = 0; step < steps.count; ++step) {
      const int time = steps.time(step);
      auto& sums = shared.sums[turn % COPIES];
      weights.times(shared.h[turn % COPIES], me.sequences, [&](int b, int local_unit, const Quad& quad) {
        sums[Weights::part()][b][local_unit] = quad;
      });
      __syncthreads();

      const bool active = steps.first + time < length, last = step + 1 == steps.count;
      Gates open = {};
      if (active) {
        Gates total = tabulate<4>([&](int k) { return from_input[k] + biases[k]; });
        repeat<PARTS>([&](int part) { total = Elementwise<Sum>{}(total, Quad(sums[part][me.local_sequence][me.local_unit])); });
        open = activate(total), cell = advance(open, cell.c);
      }
      const T h = narrow(cell.h);
      Vectors& coming = shared.h[(turn + 1) % COPIES];
      const Mailbox box(boxes, steps.take * WHOLE, turn);
      // Four neighbours pool their units into a quad, and share out the blocks to send it to.
      const Quad quad = {tabulate<4>([&](int e) { return __shfl_sync(0xffffffff, widen(h), e, 4); })};
      if (me.in_tile && !last) {
        if (SPREAD && me.local_unit % 4 == 0) box.post(me.local_sequence * WHOLE + me.unit / 4, quad);
        repeat<SPREAD ? 0 : (BLOCKS + 3) / 4>([&](int n) {
          if (const int rank = 4 * n + me.local_unit % 4; rank < BLOCKS)
            inbox.post(turn, rank, &coming.of[me.local_sequence][me.unit / 4], piece_of(quad));
        });
      }
      if (me.exists) {  // while the mail is on its way
        from_input = fetch(last ? gate : gate + 4 * stride);
        repeat<4>([&](int k) { gate[k * hidden] = narrow(open[k]); });
        hs[state + after] = h, cs[state + after] = cell.c;
        if (y) y[state] = active ? h : T{};
        if (step + AHEAD < steps.count) prefetch(gate + 4 * AHEAD * stride + me.local_unit % 4 * hidden);
        gate += 4 * stride, state += stride;
      }
      if (last) break;
      if constexpr (SPREAD) {
        box.collect(threadIdx.x, THREADS, me.sequences * WHOLE, [&](int place, const Quad& arrived) {
          coming.of[place / WHOLE][place % WHOLE] = piece_of(arrived);
        });
      }
      inbox.await(turn++, me.sequences * WHOLE * sizeof(Piece));
    }
  }
}
