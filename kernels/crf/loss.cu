// The forward algorithm: alpha[t][j] = emission[t][j] + logsumexp_i(alpha[t - 1][i] + transition[i][j]).
// One launch takes the steps from `first` to `last`: all of them for `tuned`, one for `per_step`.
// It saves each logsumexp's peak and 1 / sum, from which backward rebuilds any term's share.
#include "chain.cuh"

// The score of the given tags, by one warp. A tag out of range clears `valid`.
__device__ inline double score_of_path(const Real* emissions, const int* tags, const Real* transitions,
                                       Sequence sequence, int length, bool& valid) {
  double score = 0;
  for (int time = threadIdx.x % WARP; time < length; time += WARP) {
    const unsigned tag = tags[sequence.row(time)], before = time ? tags[sequence.row(time - 1)] : 0;
    if (tag >= TAGS || before >= TAGS) valid = false;
    else score += double(emissions[sequence.row(time) * TAGS + tag]) + (time ? transitions[before * TAGS + tag] : 0);
  }
  valid = __all_sync(0xffffffff, valid);
  return warp_reduce<WARP>(score, [](double a, double b) { return a + b; });
}

extern "C" __global__ void __launch_bounds__(THREADS) crf_loss(
    const Real* emissions, const int* tags, const Real* transitions, const Real* start, const Real* end,
    const int* lengths, Real* alphas, Real* peaks, Real* inverses, double* levels, int* usable, Real* final,
    Real* loss, int longest, int batch, int first, int last) {
  __shared__ Vectors alpha;
  const Sequence sequence = {batch};
  const Transitions into(transitions, 1, TAGS);
  const int length = checked_length(lengths, longest), stop = min(last, length);
  double level = first ? levels[own_sequence()] : 0;

  alpha.pad(impossible());
  Meeting meeting;
  const int known = first ? min(first, length) - 1 : 0;
  if (leads() && length > 0) {
    Real& stored = alphas[sequence.mine(known)];
    if (first == 0) stored = emissions[sequence.mine(0)] + (start ? start[own_tag()] : 0);
    alpha[known][own_tag()] = stored;
  }
  int time = max(first, 1);
  for (int t = time; t < min(time + AHEAD, stop); ++t) prefetch(emissions + sequence.mine(t));
  Real next = time < stop ? emissions[sequence.mine(time)] : 0;
  meeting.share(alpha[known]);

  for (; time < stop; ++time) {
    const Real emission = next, *before = alpha[time - 1];
    if (time + 1 < stop) next = emissions[sequence.mine(time + 1)];
    if (time + AHEAD < stop) prefetch(emissions + sequence.mine(time + AHEAD));
    const Real taken = level_of(before);
    Real peak = LOWEST, sum = 0;
    into.each([&](int from, Real score, int) { peak = fmax(peak, before[from] + score); });
    peak = warp_reduce<SPLIT>(peak, Max{});
    into.each([&](int from, Real score, int) { sum += exponential(before[from] + score - peak); });
    sum = warp_reduce<SPLIT>(sum, Sum{});
    level += taken;
    if (leads()) {
      const Index at = sequence.mine(time);
      alphas[at] = alpha[time][own_tag()] = (peak - taken) + logarithm(sum) + emission;
      peaks[at] = peak, inverses[at] = sum == 0 ? 0 : 1 / sum;
    }
    meeting.share(alpha[time]);
  }
  if (!concludes()) return;
  if (last < longest) {
    if (threadIdx.x == 0) levels[own_sequence()] = level;
    return;
  }

  bool valid = length >= 0;
  double gold = score_of_path(emissions, tags, transitions, sequence, length, valid), log_z = 0;
  if (valid && length > 0) {
    const auto closed = [&](int tag) { return alpha[length - 1][tag] + (end ? end[tag] : 0); };
    const Real peak = over_tags<Max>(closed), sum = over_tags<Sum>([&](int tag) { return exponential(closed(tag) - peak); });
    for (int tag = threadIdx.x; tag < TAGS; tag += WARP)  // the last tag's distribution, where backward begins
      final[Index(own_sequence()) * TAGS + tag] = sum == 0 ? 0 : exponential(closed(tag) - peak) / sum;
    log_z = level + peak + log(double(sum));
    gold += double(start ? start[tags[sequence.row(0)]] : 0) + (end ? end[tags[sequence.row(length - 1)]] : 0);
  }
  if (threadIdx.x) return;
  usable[own_sequence()] = valid ? length : -1;
  loss[own_sequence()] = !valid ? not_a_number() : gold == impossible() ? -gold : log_z - gold;
}
