// This is the forward algorithm:
//   alpha[t][j] = emission[t][j] + logsumexp_i(alpha[t - 1][i] + transition[i][j]).
// The loss is the logsumexp of the last alphas, less the score of the given tags.
// One launch takes the steps from `first` up to `last`: all of them for `tuned`, one for `per_step`.
// It saves each logsumexp's peak and 1 / sum, from which backward rebuilds any term's share.
#include "chain.cuh"

// One warp adds up the emissions and transitions of the given tags. A tag out of range clears `valid`.
__device__ inline double score_of_path(const Real* emissions, const int* tags, const Real* transitions,
                                       Sequence sequence, int length, bool& valid) {
  double score = 0;
  for (int time = threadIdx.x % WARP; time < length; time += WARP) {
    const unsigned tag = tags[sequence.row(time)];
    const unsigned before = time ? tags[sequence.row(time - 1)] : 0;
    if (tag >= TAGS || before >= TAGS) valid = false;
    else score += double(emissions[sequence.row(time) * TAGS + tag]) + (time ? transitions[before * TAGS + tag] : 0);
  }
  valid = __all_sync(0xffffffff, valid);
  return warp_reduce<WARP>(score, [](double a, double b) { return a + b; });
}

// `total_shifts` is carried from one launch to the next. For backward, `final` gets the last tag's
// distribution, and `usable` gets each sequence's length, or -1 if that or a tag is out of range.
extern "C" __global__ void __launch_bounds__(THREADS) crf_loss(
    const Real* emissions, const int* tags, const Real* transitions, const Real* start, const Real* end,
    const int* lengths, Real* alphas, Real* peaks, Real* inverses, double* total_shifts, int* usable, Real* final,
    Real* loss, int longest, int batch, int first, int last) {
  __shared__ Vectors alpha;
  const Sequence sequence = {batch};
  const Transitions incoming(transitions, 1, TAGS);
  const int length = checked_length(lengths, longest);
  const int stop = min(last, length);
  double total_shift = first ? total_shifts[own_sequence()] : 0;

  // Begin with the alphas of step 0, or with those that the previous launch left.
  alpha.pad(impossible());
  StepBarrier barrier;
  const int known = first ? min(first, length) - 1 : 0;
  if (writes_tag() && length > 0) {
    Real& stored = alphas[sequence.mine(known)];
    if (first == 0) stored = emissions[sequence.mine(0)] + (start ? start[own_tag()] : 0);
    alpha[known][own_tag()] = stored;
  }
  int time = max(first, 1);
  for (int t = time; t < min(time + PREFETCH_STEPS, stop); ++t) prefetch(emissions + sequence.mine(t));
  Real next_emission = time < stop ? emissions[sequence.mine(time)] : 0;
  barrier.all_gather(alpha[known]);

  for (; time < stop; ++time) {
    const Real emission = next_emission;
    const Real* before = alpha[time - 1];
    if (time + 1 < stop) next_emission = emissions[sequence.mine(time + 1)];
    if (time + PREFETCH_STEPS < stop) prefetch(emissions + sequence.mine(time + PREFETCH_STEPS));
    const Real shift = shift_of(before);

    // The logsumexp takes two passes over the terms: one for their peak, and one for the sum.
    Real peak = LOWEST;
    Real sum = 0;
    incoming.each([&](int from, Real score, int) { peak = fmax(peak, before[from] + score); });
    peak = warp_reduce<THREADS_PER_TAG>(peak, Max{});
    incoming.each([&](int from, Real score, int) { sum += exponential(before[from] + score - peak); });
    sum = warp_reduce<THREADS_PER_TAG>(sum, Sum{});

    total_shift += shift;
    if (writes_tag()) {
      const Index at = sequence.mine(time);
      const Real value = (peak - shift) + logarithm(sum) + emission;
      alpha[time][own_tag()] = value;
      alphas[at] = value;
      peaks[at] = peak;
      inverses[at] = sum == 0 ? 0 : 1 / sum;
    }
    barrier.all_gather(alpha[time]);
  }
  if (!in_first_warp()) return;
  if (last < longest) {  // Another launch follows.
    if (threadIdx.x == 0) total_shifts[own_sequence()] = total_shift;
    return;
  }

  bool valid = length >= 0;
  double given_score = score_of_path(emissions, tags, transitions, sequence, length, valid);
  double log_z = 0;
  if (valid && length > 0) {
    const auto with_end = [&](int tag) { return alpha[length - 1][tag] + (end ? end[tag] : 0); };
    const Real peak = over_tags<Max>(with_end);
    const Real sum = over_tags<Sum>([&](int tag) { return exponential(with_end(tag) - peak); });
    for (int tag = threadIdx.x; tag < TAGS; tag += WARP)
      final[Index(own_sequence()) * TAGS + tag] = sum == 0 ? 0 : exponential(with_end(tag) - peak) / sum;
    log_z = total_shift + peak + log(double(sum));
    given_score += double(start ? start[tags[sequence.row(0)]] : 0) + (end ? end[tags[sequence.row(length - 1)]] : 0);
  }
  if (threadIdx.x != 0) return;
  usable[own_sequence()] = valid ? length : -1;
  double result;
  if (!valid) result = not_a_number();
  else if (given_score == impossible()) result = -given_score;  // This is +inf, even if log_z is -inf too.
  else result = log_z - given_score;
  loss[own_sequence()] = result;
}
