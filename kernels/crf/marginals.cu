// This is backward's recurrence. Each tag's probability flows back to the tags before it, in the shares
// that they had in its logsumexp. All of these lie between 0 and 1, so nothing overflows, and what
// underflows did not matter. An emission's gradient is its tag's probability, less 1 for the given tag.
// One launch takes the steps from `last - 1` down to `first`.
#include "chain.cuh"

// What flows from one tag to another is also that transition's gradient. With FUSE_PAIRS, threads add
// it up as they go, and `flows` gets a matrix for each sequence. Otherwise `flows` gets each
// probability times its 1 / sum, for pairs.cu. `carried` holds the probabilities between launches.
extern "C" __global__ void __launch_bounds__(THREADS) crf_marginals(
    const Real* alphas, const Real* peaks, const Real* inverses, const Real* final, const int* tags,
    const int* usable, const Real* transitions, int own_pitch, int other_pitch, const Real* dloss, Real* carried,
    Real* flows, Real* demissions, int batch, int first, int last) {
  __shared__ Vectors flow, peak;
  const Sequence sequence = {batch};
  const Transitions outgoing(transitions, own_pitch, other_pitch);
  const int length = usable[own_sequence()];
  const int latest = min(last, length) - 1;
  const Real weight = dloss ? dloss[own_sequence()] : 1;

  // The gradient is zero past the sequence's end, and NaN throughout a sequence that cannot be used.
  for (int time = max(first, length); time < last; ++time)
    if (writes_tag()) demissions[sequence.mine(time)] = length < 0 ? not_a_number() : 0;
  Real* const pairs = flows + Index(own_sequence()) * TAGS * TAGS;
  Real pair_sums[FUSE_PAIRS ? TERMS : 1] = {};
  if (latest < first) {
    if constexpr (FUSE_PAIRS) {
      for (int pair = threadIdx.x; pair < TAGS * TAGS; pair += THREADS) pairs[pair] = 0;
    }
    return;
  }

  // What forward saved of a step is loaded during the step before it is used.
  struct Saved { Real alpha_before, peak, inverse; int tag; };
  const auto fetch = [&](int time) {
    if (time < 1) return Saved{0, 0, 0, tags[sequence.row(0)]};
    const Index at = sequence.mine(time);
    return Saved{alphas[sequence.mine(time - 1)], peaks[at], inverses[at], tags[sequence.row(time)]};
  };
  const Index slot = Index(own_sequence()) * TAGS + min(own_tag(), TAGS - 1);
  Real probability = (latest == length - 1 ? final : carried)[slot];
  Saved next = fetch(latest);
  flow.pad(0);
  peak.pad(0);
  StepBarrier barrier;

  for (int time = latest; time >= first; --time) {
    const Saved saved = next;
    next = fetch(time - 1);
    if (writes_tag()) {
      demissions[sequence.mine(time)] = weight * (probability - (saved.tag == own_tag()));
      flow[time][own_tag()] = probability * saved.inverse;
      if (!FUSE_PAIRS) flows[sequence.mine(time)] = probability * saved.inverse;
      peak[time][own_tag()] = saved.peak;
    }
    if (time == 0) break;
    barrier.all_gather(flow[time], peak[time]);

    // Find the probability of this thread's tag one step earlier.
    probability = 0;
    outgoing.each([&](int to, Real score, int term) {
      const Real share = exponential(saved.alpha_before + score - peak[time][to]);
      probability += flow[time][to] * share;
      if constexpr (FUSE_PAIRS) pair_sums[term] += flow[time][to] * share;
    });
    probability = warp_reduce<THREADS_PER_TAG>(probability, Sum{});
  }
  if (writes_tag() && first > 0) carried[slot] = probability;

  if constexpr (FUSE_PAIRS) {
    repeat<TERMS>([&](int term) {
      if (own_tag() < TAGS && other_tag(term) < TAGS)
        pairs[own_tag() * TAGS + other_tag(term)] = weight * pair_sums[term];
    });
    __syncthreads();
    // Subtract the given pairs. Every addition is of the same number, so their order cannot change a bit.
    for (int time = 1 + threadIdx.x; time < length; time += THREADS)
      atomicAdd(pairs + tags[sequence.row(time - 1)] * TAGS + tags[sequence.row(time)], -weight);
  }
}
