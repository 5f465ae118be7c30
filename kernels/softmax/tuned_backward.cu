// The gradient of softmax holds both inputs in registers, so it makes two reads and one write.
//   softmax       dx = y (dy - sum(dy y))
//   log-softmax   dx = dy - exp(y) sum(dy)
#include "../common/slices.cuh"

struct SoftmaxBackward : Arrays<2> {
  using Stats = Real;
  struct Merge : Sum {
    __device__ static Stats identity() { return 0; }
  };
  struct Inputs { Held dy, y; };

  __device__ Inputs load(const Tile& tile) const { return {tile.load(inputs[0]), tile.load(inputs[1])}; }

  __device__ PerSlice<Stats> reduce(const Tile& tile, Inputs& in) const {
    const auto sum = tile.reduce<0, Sum>([&](At at) { return LOG ? in.dy[at] : in.dy[at] * in.y[at]; });
    in.dy.keep_packed();
    in.y.keep_packed();
    return sum;
  }

  __device__ void rescale(const Tile& tile, const Inputs& in, PerSlice<Stats> sum) const {
    tile.store(output, [&](At at) {
      if (LOG) return in.dy[at] - exponential(in.y[at]) * sum[at.slice()];
      return in.y[at] * (in.dy[at] - sum[at.slice()]);
    });
  }
};

SLICE_KERNEL softmax_backward(const T* dy, const T* y, T* dx, Shape shape, Cut cut, void* workspace) {
  SoftmaxBackward op = {{{dy, y}, dx}};
  for_each_slice(op, shape, cut, workspace);
}
