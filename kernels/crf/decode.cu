// Viterbi's algorithm is the forward recurrence with a maximum in place of the sum. Each step notes
// which tag gave the maximum, and a walk back along those notes finds the best path.
// One launch takes the steps from `first` up to `last`.
#include "chain.cuh"

struct Choice { Real score; int tag; };

// The lower tag wins a tie, and NaN wins over all, so that it reaches the result.
struct Better {
  __device__ Choice operator()(Choice a, Choice b) const {
    return a.score > b.score || a.score != a.score || (a.score == b.score && a.tag < b.tag) ? a : b;
  }
};

// `carried` and `total_shifts` hold the scores between one launch and the next.
extern "C" __global__ void __launch_bounds__(THREADS) crf_decode(
    const Real* emissions, const Real* transitions, const Real* start, const Real* end, const int* lengths,
    Real* carried, double* total_shifts, short* came_from, int* tags, Real* scores, int longest, int batch,
    int first, int last) {
  __shared__ Vectors best;  // For each tag, this has the score of the best path that ends there.
  const Sequence sequence = {batch};
  const Transitions incoming(transitions, 1, TAGS);
  const int length = checked_length(lengths, longest);
  const int stop = min(last, length);
  const Index slot = Index(own_sequence()) * TAGS + own_tag();
  double total_shift = first ? total_shifts[own_sequence()] : 0;

  // Begin with the scores of step 0, or with those that the previous launch left.
  best.pad(impossible());
  StepBarrier barrier;
  const int known = first ? min(first, length) - 1 : 0;
  if (writes_tag() && length > 0) {
    Real score;
    if (first) score = carried[slot];
    else score = emissions[sequence.mine(0)] + (start ? start[own_tag()] : 0);
    best[known][own_tag()] = score;
  }
  int time = max(first, 1);
  for (int t = time; t < min(time + PREFETCH_STEPS, stop); ++t) prefetch(emissions + sequence.mine(t));
  Real next_emission = time < stop ? emissions[sequence.mine(time)] : 0;
  barrier.all_gather(best[known]);

  for (; time < stop; ++time) {
    const Real emission = next_emission;
    const Real* before = best[time - 1];
    if (time + 1 < stop) next_emission = emissions[sequence.mine(time + 1)];
    if (time + PREFETCH_STEPS < stop) prefetch(emissions + sequence.mine(time + PREFETCH_STEPS));
    const Real shift = shift_of(before);
    Choice choice = {impossible(), 0};
    incoming.each([&](int from, Real score, int) {
      const Real candidate = before[from] + score;
      if (candidate > choice.score || candidate != candidate) choice = {candidate, from};
    });
    choice = warp_reduce<THREADS_PER_TAG>(choice, Better{});
    total_shift += shift;
    if (writes_tag()) {
      best[time][own_tag()] = choice.score - shift + emission;
      came_from[sequence.mine(time)] = choice.tag;
    }
    barrier.all_gather(best[time]);
  }
  if (last < longest) {  // Another launch follows.
    if (writes_tag() && length > 0) carried[slot] = best[stop - 1][own_tag()];
    if (in_first_warp() && threadIdx.x == 0) total_shifts[own_sequence()] = total_shift;
    return;
  }

  // The walk back reads the other blocks' notes. The vector that is sent only says that they are there.
  if (CLUSTER > 1 && length > 0) {
    __threadfence();
    barrier.all_gather(best[length]);
    __threadfence();
  }
  if (!in_first_warp()) return;

  // Choose the last tag. An empty sequence scores 0, and one whose length is out of range scores NaN.
  Choice choice = {impossible(), 0};
  if (length <= 0) choice.score = length ? not_a_number() : 0;
  for (int tag = threadIdx.x; tag < TAGS && length > 0; tag += WARP)
    choice = Better{}(choice, {best[length - 1][tag] + (end ? end[tag] : 0), tag});
  choice = warp_reduce<WARP>(choice, Better{});
  const int decoded = choice.score > impossible() ? length : 0;  // No step gets a tag if no path is allowed.
  for (int t = decoded + threadIdx.x; t < longest; t += WARP) tags[sequence.row(t)] = -1;

  // One thread walks back.
  if (threadIdx.x != 0) return;
  scores[own_sequence()] = total_shift + choice.score;
  for (int t = decoded - 1, tag = choice.tag; t >= 0; --t) {
    tags[sequence.row(t)] = tag;
    if (t) tag = came_from[sequence.row(t) * TAGS + tag];
  }
}
