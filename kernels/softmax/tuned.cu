// This softmax holds the slice in registers, so it makes one read and one write, along any axis.
// With LOG, it is log-softmax. common/slices.cuh explains how slices meet threads.
#include "../common/slices.cuh"

struct Softmax : Arrays<1> {
  // `sum` adds up exp(x - peak). The peak is never below LOWEST, so a part that is all -inf
  // has sum 0, not NaN, and does not spoil the rest of its slice.
  struct Stats { Real peak, sum; };

  struct Merge {
    __device__ static Stats identity() { return {LOWEST, 0}; }
    __device__ Stats operator()(Stats a, Stats b) const {
      const Stats high = a.peak > b.peak ? a : b;
      const Stats low = a.peak > b.peak ? b : a;
      return {high.peak, high.sum + low.sum * exponential(low.peak - high.peak)};
    }
  };

  // A float64 exponential costs more than the bytes that it comes from, so it is worked out once,
  // in place. If other parts then have a higher peak, one factor for each slice mends that.
  static constexpr bool IN_PLACE = sizeof(T) == 8 && !LOG;
  struct Part {
    Held x;
    bool exponentiated;
    PerSlice<Real> peak;
  };

  __device__ Part load(const Tile& tile) const { return {tile.load(inputs[0]), false, {}}; }

  __device__ PerSlice<Stats> reduce(const Tile& tile, Part& part) const {
    Held& x = part.x;
    const auto peak = part.peak = tile.reduce<0, Max>([&](At at) { return x[at]; });
    const auto power = [&](At at) { return exponential(x[at] - peak[at.slice()]); };
    x.keep_packed();
    if constexpr (IN_PLACE) {
      x = tile.map(power);
      part.exponentiated = true;
    }
    const auto sum = tile.reduce<1, Sum>([&](At at) { return IN_PLACE ? x[at] : power(at); });
    x.keep_packed();
    return tabulate<SLICES>([&](int s) { return Stats{peak[s], sum[s]}; });
  }

  __device__ void rescale(const Tile& tile, const Part& part, PerSlice<Stats> whole) const {
    const auto scale = tabulate<SLICES>([&](int s) {
      if (LOG) return logarithm(whole[s].sum);
      const bool has_own_peak = part.exponentiated && (CLUSTER > 1 || SPREAD);
      return inverse(whole[s].sum) * (has_own_peak ? exponential(part.peak[s] - whole[s].peak) : 1);
    });
    tile.store(output, [&](At at) {
      const Real shifted = part.x[at] - whole[at.slice()].peak;
      if (LOG) return shifted - scale[at.slice()];
      return (part.exponentiated ? part.x[at] : exponential(shifted)) * scale[at.slice()];
    });
  }
};

SLICE_KERNEL softmax(const T* x, T* y, Shape shape, Cut cut, void* workspace) {
  Softmax op = {{{x}, y}};
  for_each_slice(op, shape, cut, workspace);
}
