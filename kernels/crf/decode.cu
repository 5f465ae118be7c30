// Viterbi's algorithm: the forward recurrence with a maximum in place of the sum, noting which tag
// gave it, and then a walk back along those notes. One launch takes the steps from `first` to `last`.
#include "chain.cuh"

struct Choice { Real score; int tag; };

// The lower tag wins a tie, and NaN wins over all, so that it reaches the result.
struct Better {
  __device__ Choice operator()(Choice a, Choice b) const {
    return a.score > b.score || a.score != a.score || (a.score == b.score && a.tag < b.tag) ? a : b;
  }
};

// `carried` and `levels` hold the scores between launches.
extern "C" __global__ void __launch_bounds__(THREADS) crf_decode(
    const Real* emissions, const Real* transitions, const Real* start, const Real* end, const int* lengths,
    Real* carried, double* levels, short* came_from, int* tags, Real* scores, int longest, int batch, int first,
    int last) {
  __shared__ Vectors best;
  const Sequence sequence = {batch};
  const Transitions into(transitions, 1, TAGS);
  const int length = checked_length(lengths, longest), stop = min(last, length);
  const Index slot = Index(own_sequence()) * TAGS + own_tag();
  double level = first ? levels[own_sequence()] : 0;

  best.pad(impossible());
  Meeting meeting;
  const int known = first ? min(first, length) - 1 : 0;
  if (leads() && length > 0)
    best[known][own_tag()] = first ? carried[slot] : emissions[sequence.mine(0)] + (start ? start[own_tag()] : 0);
  int time = max(first, 1);
  for (int t = time; t < min(time + AHEAD, stop); ++t) prefetch(emissions + sequence.mine(t));
  Real next = time < stop ? emissions[sequence.mine(time)] : 0;
  meeting.share(best[known]);

  for (; time < stop; ++time) {
    const Real emission = next, *before = best[time - 1];
    if (time + 1 < stop) next = emissions[sequence.mine(time + 1)];
    if (time + AHEAD < stop) prefetch(emissions + sequence.mine(time + AHEAD));
    const Real taken = level_of(before);
    Choice choice = {impossible(), 0};
    into.each([&](int from, Real score, int) {
      const Real candidate = before[from] + score;
      if (candidate > choice.score || candidate != candidate) choice = {candidate, from};
    });
    choice = warp_reduce<SPLIT>(choice, Better{});
    level += taken;
    if (leads()) best[time][own_tag()] = choice.score - taken + emission, came_from[sequence.mine(time)] = choice.tag;
    meeting.share(best[time]);
  }
  if (last < longest) {
    if (leads() && length > 0) carried[slot] = best[stop - 1][own_tag()];
    if (concludes() && threadIdx.x == 0) levels[own_sequence()] = level;
    return;
  }
  // The walk back reads the other blocks' notes. The vector that is sent only says that they are there.
  if (CLUSTER > 1 && length > 0) __threadfence(), meeting.share(best[length]), __threadfence();
  if (!concludes()) return;

  Choice choice = {length > 0 ? impossible() : length ? not_a_number() : 0, 0};
  for (int tag = threadIdx.x; tag < TAGS && length > 0; tag += WARP)
    choice = Better{}(choice, {best[length - 1][tag] + (end ? end[tag] : 0), tag});
  choice = warp_reduce<WARP>(choice, Better{});
  const int decoded = choice.score > impossible() ? length : 0;  // none, if no path is allowed
  for (int t = decoded + threadIdx.x; t < longest; t += WARP) tags[sequence.row(t)] = -1;
  if (threadIdx.x) return;
  scores[own_sequence()] = level + choice.score;
  for (int t = decoded - 1, tag = choice.tag; t >= 0; --t) {
    tags[sequence.row(t)] = tag;
    if (t) tag = came_from[sequence.row(t) * TAGS + tag];
  }
}
