// The gradient of the transitions: each pair of tags' probability, less one where the pair is the
// given one, added up over all steps. No step waits for another, so the whole GPU shares the work,
// and the pairs of one step are never stored. A thread takes 4 by 4 pairs of every gridDim.z-th
// step, and crf_totals adds up what the blocks leave, in a fixed order.
#include "../common/reduce.cuh"

extern "C" __global__ void __launch_bounds__(256) crf_pairs(
    const Real* alphas, const Real* peaks, const Real* flows, const int* tags, const int* usable,
    const Real* transitions, const Real* dloss, Real* partials, int longest, int batch) {
  const int to = (blockIdx.x * blockDim.x + threadIdx.x) * 4, from = (blockIdx.y * blockDim.y + threadIdx.y) * 4;
  if (from >= TAGS || to >= TAGS) return;
  const auto four = [](const Real* row, int first) { return tabulate<4>([&](int e) { return row[min(first + e, TAGS - 1)]; }); };
  const auto scores = tabulate<4>([&](int i) { return four(transitions + min(from + i, TAGS - 1) * TAGS, to); });

  Real sums[4][4] = {};
  for (unsigned row = batch + blockIdx.z; row < unsigned(longest) * batch; row += gridDim.z) {
    const int time = row / batch, sequence = row % batch;
    const auto alpha = four(alphas + Index(row - batch) * TAGS, from);
    const auto peak = four(peaks + Index(row) * TAGS, to), flow = four(flows + Index(row) * TAGS, to);
    const int given_from = tags[row - batch], given_to = tags[row];
    const Real weight = dloss ? dloss[sequence] : 1;
    if (time >= usable[sequence]) continue;  // after the loads, so that they need not wait for this one
    repeat<4>([&](int i) {
      repeat<4>([&](int j) { sums[i][j] += weight * flow[j] * exponential(alpha[i] + scores[i][j] - peak[j]); });
    });
    if (given_from / 4 == from / 4 && given_to / 4 == to / 4) {
      repeat<16>([&](int pair) { sums[pair / 4][pair % 4] -= pair == given_from % 4 * 4 + given_to % 4 ? weight : 0; });
    }
  }
  repeat<16>([&](int pair) {
    const int i = from + pair / 4, j = to + pair % 4;
    if (i < TAGS && j < TAGS) partials[(Index(blockIdx.z) * TAGS + i) * TAGS + j] = sums[pair / 4][pair % 4];
  });
}

// The start and end scores have the gradients of each sequence's first and last emissions.
// A TEAM of threads shares each sum.
extern "C" __global__ void __launch_bounds__(512) crf_totals(const Real* partials, const Real* demissions,
                                                             const int* usable, Real* dtransitions, Real* dstart,
                                                             Real* dend, int parts, int batch) {
  constexpr int LANES = 16;
  const int thread = blockIdx.x * 512 + threadIdx.x, member = thread / LANES % TEAM;
  const int entry = thread / (TEAM * LANES) * LANES + thread % LANES;
  const int edge = entry / TAGS - TAGS, tag = entry % TAGS;  // edge 0 is the start, and 1 the end
  Real sum = 0;
  if (edge < 0) {
#pragma unroll 8
    for (int part = member; part < parts; part += TEAM) sum += partials[Index(part) * TAGS * TAGS + entry];
  } else if (edge < 2) {
#pragma unroll 4
    for (int b = member; b < batch; b += TEAM)
      if (usable[b] > 0) sum += demissions[(Index(edge ? usable[b] - 1 : 0) * batch + b) * TAGS + tag];
  }
  sum = block_reduce<0, 512, TEAM, LANES>(sum, Sum{});
  if (member == 0 && edge < 2) (edge < 0 ? dtransitions[entry] : edge ? dend[tag] : dstart[tag]) = sum;
}
