// A transition's gradient is the probability of its pair of tags, less 1 where that pair is the given
// one, added up over all steps. No step waits for another, so the whole GPU shares the work, and the
// pairs of one step are never stored. In crf_pairs, a thread takes 4 by 4 pairs of every gridDim.z-th
// step. crf_totals then adds up the blocks' partial sums, in a fixed order.
#include "../common/reduce.cuh"

extern "C" __global__ void __launch_bounds__(256) crf_pairs(
    const Real* alphas, const Real* peaks, const Real* flows, const int* tags, const int* usable,
    const Real* transitions, const Real* dloss, Real* partials, int longest, int batch) {
  const int to = (blockIdx.x * blockDim.x + threadIdx.x) * 4;
  const int from = (blockIdx.y * blockDim.y + threadIdx.y) * 4;
  if (from >= TAGS || to >= TAGS) return;
  const auto load_four = [](const Real* row, int first) {
    return tabulate<4>([&](int e) { return row[min(first + e, TAGS - 1)]; });
  };
  const auto scores = tabulate<4>([&](int i) { return load_four(transitions + min(from + i, TAGS - 1) * TAGS, to); });

  // A row is one step of one sequence. Time 0 has no pairs, so the rows begin at `batch`.
  Real sums[4][4] = {};
  for (unsigned row = batch + blockIdx.z; row < unsigned(longest) * batch; row += gridDim.z) {
    const int time = row / batch;
    const int sequence = row % batch;
    const auto alpha = load_four(alphas + Index(row - batch) * TAGS, from);
    const auto peak = load_four(peaks + Index(row) * TAGS, to);
    const auto flow = load_four(flows + Index(row) * TAGS, to);
    const int given_from = tags[row - batch];
    const int given_to = tags[row];
    const Real weight = dloss ? dloss[sequence] : 1;
    // This test comes after the loads above, so that they need not wait for its own.
    if (time >= usable[sequence]) continue;
    repeat<4>([&](int i) {
      repeat<4>([&](int j) { sums[i][j] += weight * flow[j] * exponential(alpha[i] + scores[i][j] - peak[j]); });
    });
    if (given_from / 4 == from / 4 && given_to / 4 == to / 4) {
      // Registers cannot be indexed, so all 16 pairs are visited to subtract from one.
      const int given_pair = given_from % 4 * 4 + given_to % 4;
      repeat<16>([&](int pair) { sums[pair / 4][pair % 4] -= pair == given_pair ? weight : 0; });
    }
  }
  repeat<16>([&](int pair) {
    const int i = from + pair / 4;
    const int j = to + pair % 4;
    if (i < TAGS && j < TAGS) partials[(Index(blockIdx.z) * TAGS + i) * TAGS + j] = sums[pair / 4][pair % 4];
  });
}

// The entries to be summed are the TAGS rows of dtransitions, then dstart, and then dend. The last two
// are the gradients of each sequence's first and last emissions. THREADS_PER_SUM threads share each sum.
extern "C" __global__ void __launch_bounds__(512) crf_totals(
    const Real* partials, const Real* demissions, const int* usable, Real* dtransitions, Real* dstart, Real* dend,
    int parts, int batch) {
  constexpr int ADJACENT = 16;  // This many neighbouring threads take adjacent entries, so that loads coalesce.
  const int thread = blockIdx.x * 512 + threadIdx.x;
  const int member = thread / ADJACENT % THREADS_PER_SUM;
  const int entry = thread / (THREADS_PER_SUM * ADJACENT) * ADJACENT + thread % ADJACENT;
  const int edge = entry / TAGS - TAGS;  // This is negative for a transition, 0 for the start and 1 for the end.
  const int tag = entry % TAGS;
  Real sum = 0;
  if (edge < 0) {
#pragma unroll 8
    for (int part = member; part < parts; part += THREADS_PER_SUM) sum += partials[Index(part) * TAGS * TAGS + entry];
  } else if (edge < 2) {
#pragma unroll 4
    for (int b = member; b < batch; b += THREADS_PER_SUM) {
      if (usable[b] > 0) {
        const int time = edge ? usable[b] - 1 : 0;
        sum += demissions[(Index(time) * batch + b) * TAGS + tag];
      }
    }
  }
  sum = block_reduce<0, 512, THREADS_PER_SUM, ADJACENT>(sum, Sum{});
  if (member == 0 && edge < 2) {
    Real* result;
    if (edge < 0) result = &dtransitions[entry];
    else result = edge ? &dend[tag] : &dstart[tag];
    *result = sum;
  }
}
