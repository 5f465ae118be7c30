// This is layernorm backward as a pipeline, in which no warp waits for the row that it has just reduced.
// With n the normalised row and g = dy weight,
//   dx = (g - mean(g) - n mean(g n)) / deviation.
//
// In turn i, a warp measures its strip of row i and posts what it found. Then it finishes row i - 1,
// whose letters have come meanwhile, and starts to fetch a later row into that row's slot.
// Each group leaves one row of partial sums for sum_partials.cu. Every sum has a fixed order, so
// the bits are the same on every run.
//
// In halves the kernel is bound by issuing instructions, so the loops over elements have no masks.
#include "mailbox.cuh"
#include "moments.cuh"

using Weights = Array<Wide, ITEMS>;
using ColumnSums = Array<Array<Real, WIDE>, ITEMS>;

// Returns a number near the elements of the warp's strip, and pads the strip with it. Measured
// from there, a large common offset costs no precision, and a constant row is exactly zero.
__device__ inline Real choose_origin(const Place& place, Strip x) {
  const int count = place.count_of(place.strip);
  // The median of three elements is no outlier, unless two of them are.
  const T* const strip = reinterpret_cast<const T*>(x.mine - place.lane);
  __syncwarp();
  const Real first = widen(strip[0]), middle = widen(strip[unsigned(count) / 2]), last = widen(strip[max(count - 1, 0)]);
  __syncwarp();
  Real origin = count ? fmax(fmin(first, middle), fmin(fmax(first, middle), last)) : 0;
  if (place.at_edge) x.pad(place, narrow(origin));
  // If two are, the variance keeps only four digits, which is more than halves have.
  // The wider types have the time for another pass, and measure from the strip's mean.
  if constexpr (sizeof(T) > 2) {
    Real sum = 0;
    repeat<ITEMS>([&](int i) {
      const Wide values = x[i];
      repeat<WIDE>([&](int e) { sum += values[e] - origin; });
    });
    origin += warp_reduce<WARP>(sum, Sum{}) * inverse(Real(max(count, 1)));
    if (place.at_edge) x.pad(place, narrow(origin));
  }
  return origin;
}

// Returns this thread's share of its warp's letter.
__device__ inline Letter measure(const Place& place, Slot slot, Weights& weights) {
  if (place.at_edge) slot.dy.pad(place, T{});
  const Real origin = choose_origin(place, slot.x);
  Sums sums = {};
  repeat<ITEMS>([&](int i) {
    const Wide x = slot.x[i];
    const Wide dy = slot.dy[i];
    if (WEIGHT) weights[i].keep_packed();
    repeat<WIDE>([&](int e) {
      const Real distance = x[e] - origin;
      const Real g = WEIGHT ? dy[e] * weights[i][e] : dy[e];
      sums[DISTANCES] += distance;
      sums[SQUARES] += distance * distance;
      sums[G] += g;
      sums[G_DISTANCES] += g * distance;
    });
  });
  return {origin, sums};
}

struct RowStats {
  Moments moments;
  Real g, g_centred;  // These are the sums of g and of g (x - mean).
};

// Joins a row's letters. Each lane reads its share of them, and every lane gets the result.
__device__ inline RowStats join(const Place& place, const Letter* letters) {
  constexpr int LANES = smaller(next_power_of_two(STRIPS), WARP);
  const auto each_letter = [&](auto visit) {
    repeat<(STRIPS + LANES - 1) / LANES>([&](int i) {
      const int strip = i * LANES + place.lane % LANES;
      const bool exists = (i + 1) * LANES <= STRIPS || strip < STRIPS;
      visit(exists ? letters[strip] : Letter{}, Real(place.count_of(strip)));
    });
  };
  const Real origin = letters[0].origin;
  Real distances = 0;
  each_letter([&](Letter letter, Real count) { distances += count * (letter.origin - origin) + letter.sums[DISTANCES]; });
  const Real mean = warp_reduce<LANES>(distances, Sum{}) * place.share;

  // Measured from the row's mean, each distance in a strip is longer by the same gap.
  Array<Real, 3> sums = {};
  each_letter([&](Letter letter, Real count) {
    const Real gap = (letter.origin - origin) - mean;
    sums[0] += letter.sums[SQUARES] + gap * (2 * letter.sums[DISTANCES] + count * gap);
    sums[1] += letter.sums[G];
    sums[2] += letter.sums[G_DISTANCES] + gap * letter.sums[G];
  });
  sums = warp_reduce<LANES>(sums, Elementwise<Sum>{});
  return {{Real(place.length), origin, mean, sums[0]}, sums[1], sums[2]};
}

// Writes the thread's vectors of a row of dx, and adds that row to its dweight and dbias.
__device__ inline void finish(const Place& place, Slot slot, Weights& weights, RowStats stats, Real eps, T* dx,
                              ColumnSums& dweight, ColumnSums& dbias) {
  const Real scale = stats.moments.inverse_deviation(eps, place.share);
  // A row's dx is g scale + (x - mean) slope + intercept.
  const Real intercept = -stats.g * place.share * scale;
  const Real slope = -stats.g_centred * place.share * scale * scale * scale;
  repeat<ITEMS>([&](int i) {
    const Wide x = slot.x[i];
    const Wide dy = slot.dy[i];
    if (WEIGHT) weights[i].keep_packed();
    place.store(dx, i, Wide::of([&](int e) {
      const Real centred = stats.moments.centred(x[e]);
      const Real scaled = dy[e] * scale;
      dweight[i][e] += scaled * centred;
      dbias[i][e] += dy[e];
      return (WEIGHT ? scaled * weights[i][e] : scaled) + (centred * slope + intercept);
    }));
  });

  // A constant row's gradient is g / sqrt(eps), which a tiny eps takes past float16's range.
  // There alone it saturates: elsewhere, loss scaling relies on seeing the overflow.
  if (!same<T, Half> || stats.moments.squares != 0) return;
  repeat<ITEMS>([&](int i) {
    const Wide dy = slot.dy[i];
    if (WEIGHT) weights[i].keep_packed();
    place.store(dx, i, Wide::of([&](int e) {
      const Real value = (WEIGHT ? dy[e] * weights[i][e] : dy[e]) * scale + intercept;
      return fabs(value) > 65504 ? copysign(Real(65504), value) : value;
    }));
  });
}

// The block's teams add up their sums in shared memory, which the rings no longer need.
// So the partial sums take one row for each group, however many teams it has.
__device__ inline void write_partials(const Place& place, const ColumnSums& dweight, const ColumnSums& dbias,
                                      Real* partials) {
  constexpr int RUN = 16 / sizeof(Real);  // One access moves this many sums.
  struct alignas(16) Run { Array<Real, RUN> sums; };
  static_assert(2 * STRIP * sizeof(Real) <= STAGES * Slot::VECTORS * sizeof(Wide), "a warp's sums fit in its ring");
  const auto run_at = [](int warp, int which, int column) -> Run& {
    return reinterpret_cast<Run*>(ring_of(warp))[(which * STRIP + column) / RUN];
  };

  __syncwarp();
  repeat<ITEMS>([&](int i) {
    repeat<WIDE / RUN>([&](int run) {
      const int column = i * STRIDE + place.lane * WIDE + run * RUN;
      run_at(place.warp, 0, column) = {tabulate<RUN>([&](int e) { return dweight[i][run * RUN + e]; })};
      run_at(place.warp, 1, column) = {tabulate<RUN>([&](int e) { return dbias[i][run * RUN + e]; })};
    });
  });
  __syncthreads();

  // The warps that held the same strip share out its columns.
  const int first_warp = place.warp - place.team * TEAM_WARPS;
  for (int at = (place.team * WARP + place.lane) * RUN; at < STRIP; at += TEAMS * WARP * RUN) {
    const int column = place.strip * STRIP + at;
    if (column >= place.length) break;
    repeat<2>([&](int which) {
      Run total = run_at(first_warp, which, at);
      repeat<TEAMS - 1>([&](int other) {
        const Run more = run_at(first_warp + (other + 1) * TEAM_WARPS, which, at);
        total.sums = Elementwise<Sum>{}(total.sums, more.sums);
      });
      *reinterpret_cast<Run*>(partials + Index(2 * place.group + which) * place.length + column) = total;
    });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
layernorm_backward(const T* dy, const T* x, const T* weight, T* dx, Real* partials, Real eps, Index rows, int length) {
  static_assert(STAGES >= 3, "one row is measured, one is finished, and the others are on their way");
  const Place place(length);
  const int turns = place.turns(rows);
  Wide* const ring = in_register(ring_of(place.warp) + place.lane);

  Index reading = place.first_element();
  const auto fetch = [&](int turn, Slot slot) {
    if (turn < turns) {
      slot.x.fetch(place, x + reading);
      slot.dy.fetch(place, dy + reading);
    }
    commit_copies();
    reading += place.elements_per_turn();
  };
  repeat<STAGES - 1>([&](int turn) { fetch(turn, Slot(ring, turn)); });

  Weights weights = {};
  if (WEIGHT) weights = place.load(weight);
  __shared__ Mailbox mailboxes[TEAMS];
  Mailbox& mailbox = *in_register(&mailboxes[place.team]);
  mailbox.open(place);

  ColumnSums dweight = {}, dbias = {};
  T* writing = dx + place.first_element();
  int stage = 0, stage_before = STAGES - 1;
#pragma unroll 1
  for (int turn = 0; turn <= turns; ++turn) {
    if (turn < turns) {
      await_copies<STAGES - 2>();
      mailbox.post(place, turn, measure(place, Slot(ring, stage), weights));
    }
    if (turn > 0) {
      const RowStats stats = join(place, mailbox.collect(turn - 1));
      finish(place, Slot(ring, stage_before), weights, stats, eps, writing, dweight, dbias);
      writing += place.elements_per_turn();
    }
    fetch(turn + STAGES - 1, Slot(ring, stage_before));
    stage_before = stage;
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
  write_partials(place, dweight, dbias, partials);
}
