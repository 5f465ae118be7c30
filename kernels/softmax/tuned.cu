// Softmax with the slice held in registers: one read and one write, along any axis.
// With LOG, log-softmax. See common/slices.cuh for how slices meet threads.
#include "../common/slices.cuh"

struct Softmax : Arrays<1> {
  // `sum` adds up exp(x - peak). The peak is never below LOWEST, so a part that is all -inf
  // has sum 0, not NaN, and does not spoil the rest of its slice.
  struct Stats { Real peak, sum; };

  struct Merge {
    __device__ static Stats identity() { return {LOWEST, 0}; }
    __device__ Stats operator()(Stats a, Stats b) const {
      const Stats high = a.peak > b.peak ? a : b, low = a.peak > b.peak ? b : a;
      return {high.peak, high.sum + low.sum * exponential(low.peak - high.peak)};
    }
  };

  __device__ Held load(const Tile& tile) const { return tile.load(inputs[0]); }

  __device__ PerSlice<Stats> reduce(const Tile& tile, Held& x) const {
    const auto peak = tile.reduce<0, Max>([&](At at) { return x[at]; });
    x.keep_packed();
    const auto sum = tile.reduce<1, Sum>([&](At at) { return exponential(x[at] - peak[at.slice()]); });
    x.keep_packed();
    return tabulate<SLICES>([&](int s) { return Stats{peak[s], sum[s]}; });
  }

  __device__ void rescale(const Tile& tile, const Held& x, PerSlice<Stats> whole) const {
    const auto scale = tabulate<SLICES>([&](int s) {
      return LOG ? logarithm(whole[s].sum) : inverse(whole[s].sum);
    });
    tile.store(output, [&](At at) {
      const Real shifted = x[at] - whole[at.slice()].peak;
      return LOG ? shifted - scale[at.slice()] : exponential(shifted) * scale[at.slice()];
    });
  }
};

SLICE_KERNEL softmax(const T* x, T* y, Shape shape, Cut cut, void* workspace) {
  Softmax op = {{{x}, y}};
  for_each_slice(op, shape, cut, workspace);
}
