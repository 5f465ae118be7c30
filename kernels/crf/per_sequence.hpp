// This is the discussion's CRF. It runs on the CPU, in plain loops on one core, one sequence at a time.
//
// It works on exponentials of the scores, and divides each step's by their sum so that they stay in
// range. `factors` holds exp(transitions), with exp(start) and exp(end) as two more rows.
// Emissions are (time, batch, tags). A sequence whose length is under 1 is left alone.
#include <math.h>

// Divides the values by their sum, and returns that sum.
static T normalise(T* values, int count) {
  T sum = 0;
  for (int i = 0; i < count; ++i) sum += values[i];
  const T scale = 1 / sum;
  for (int i = 0; i < count; ++i) values[i] *= scale;
  return sum;
}

// Fills `exps` and `alpha`, which backward needs. `log_z` must start as zeros, and gets the logarithm of
// the sum over all paths.
void crf_forward(const T* emissions, const T* factors, const int* lengths, int batch, int tags,
                 T* exps, T* alpha, double* log_z) {
  const long long step = 1ll * batch * tags;
  const T* start = factors + tags * tags;
  const T* end = start + tags;
  for (int sequence = 0; sequence < batch; ++sequence) {
    for (int t = 0; t < lengths[sequence]; ++t) {
      const long long here = t * step + 1ll * sequence * tags;
      T peak = emissions[here];
      for (int tag = 1; tag < tags; ++tag)
        peak = emissions[here + tag] > peak ? emissions[here + tag] : peak;
      for (int tag = 0; tag < tags; ++tag) {
        T incoming = t == 0 ? start[tag] : 0;
        for (int from = 0; t > 0 && from < tags; ++from)
          incoming += alpha[here - step + from] * factors[from * tags + tag];
        exps[here + tag] = exp(emissions[here + tag] - peak);
        alpha[here + tag] = incoming * exps[here + tag];
      }
      log_z[sequence] += peak + log(double(normalise(alpha + here, tags)));
      if (t < lengths[sequence] - 1) continue;
      T outgoing = 0;
      for (int tag = 0; tag < tags; ++tag) outgoing += alpha[here + tag] * end[tag];
      log_z[sequence] += log(double(outgoing));
    }
  }
}

// Finds the gradients of the weighted sum of log_z. A step goes over every pair of tags three times:
// for `beta`, for the pairs' sum, and to add each pair's share. Forward goes over them once.
void crf_gradient(const T* exps, const T* factors, const T* alpha, const int* lengths, const T* weights, int batch,
                  int tags, T* beta, T* demissions, T* dtransitions) {
  const long long step = 1ll * batch * tags;
  const T* end = factors + (tags + 1) * tags;
  for (int sequence = 0; sequence < batch; ++sequence) {
    for (int t = lengths[sequence] - 1; t >= 0; --t) {
      const long long here = t * step + 1ll * sequence * tags;
      const long long next = here + step;
      const bool last = t == lengths[sequence] - 1;
      for (int tag = 0; tag < tags; ++tag) {
        T outgoing = last ? end[tag] : 0;
        for (int to = 0; !last && to < tags; ++to)
          outgoing += factors[tag * tags + to] * exps[next + to] * beta[next + to];
        beta[here + tag] = outgoing;
      }
      normalise(beta + here, tags);

      for (int tag = 0; tag < tags; ++tag) demissions[here + tag] = alpha[here + tag] * beta[here + tag];
      normalise(demissions + here, tags);
      for (int tag = 0; tag < tags; ++tag) demissions[here + tag] *= weights[sequence];
      if (last) continue;

      const auto pair = [&](int from, int to) {
        return alpha[here + from] * factors[from * tags + to] * exps[next + to] * beta[next + to];
      };
      T sum = 0;
      for (int from = 0; from < tags; ++from)
        for (int to = 0; to < tags; ++to) sum += pair(from, to);
      const T scale = weights[sequence] / sum;
      for (int from = 0; from < tags; ++from)
        for (int to = 0; to < tags; ++to) dtransitions[from * tags + to] += scale * pair(from, to);
    }
  }
}

// Returns the first tag with the highest `best[tag] + scores[tag * stride]`, and leaves that sum in `highest`.
static int best_tag(const T* best, const T* scores, int stride, int tags, T& highest) {
  int winner = 0;
  highest = best[0] + scores[0];
  for (int tag = 1; tag < tags; ++tag) {
    const T score = best[tag] + scores[tag * stride];
    if (score > highest || score != score) {
      highest = score;
      winner = tag;
    }
  }
  return winner;
}

// Runs Viterbi's algorithm on the scores themselves. `scores` is laid out as `factors` is.
// `best` and `came_from` are scratch arrays of (time, tags). A sequence with no possible path gets no tags.
void crf_viterbi(const T* emissions, const T* scores, const int* lengths, int batch, int tags, T* best, int* came_from,
                 int* paths, T* path_scores) {
  const T* start = scores + tags * tags;
  const T* end = start + tags;
  for (int sequence = 0; sequence < batch; ++sequence) {
    const long long length = lengths[sequence];
    if (length < 1) continue;
    for (long long t = 0; t < length; ++t) {
      const T* emitted = emissions + (t * batch + sequence) * tags;
      for (int tag = 0; tag < tags; ++tag) {
        T incoming = start[tag];
        if (t > 0) came_from[t * tags + tag] = best_tag(best + (t - 1) * tags, scores + tag, tags, tags, incoming);
        best[t * tags + tag] = incoming + emitted[tag];
      }
    }
    int tag = best_tag(best + (length - 1) * tags, end, 1, tags, path_scores[sequence]);
    if (!(path_scores[sequence] > -INFINITY)) continue;
    for (long long t = length - 1; t >= 0; --t) {
      paths[t * batch + sequence] = tag;
      if (t > 0) tag = came_from[t * tags + tag];
    }
  }
}
