// All three gradients from one read of x and dy. A team stays resident and takes row after row,
// adding up its columns of dweight and dbias in registers while the next row is on its way.
// Each team leaves one row of partial sums for sum_partials.cu. No atomics: the bits repeat.
#include "gradient.cuh"

SLICE_KERNEL layernorm_backward(const T* dy, const T* x, const T* weight, T* dx, Real* partials, Real eps,
                                Shape shape) {
  const RowGradient op = {{{dy, x}, dx}, weight, eps};
  const Index team = Index(blockIdx.x) * TILES + threadIdx.x / TEAM, teams = Index(gridDim.x) * TILES;
  Real dweight[ITEMS + 1][VECTOR] = {}, dbias[ITEMS + 1][VECTOR] = {};

  auto next = op.load(Tile(shape, team));
  for (Index done = 0; done < shape.outer; done += teams) {
    const Tile tile(shape, done + team);
    auto in = next;
    next = op.load(Tile(shape, done + teams + team));
    if (AHEAD) {
      const Tile later(shape, done + (AHEAD + 1) * teams + team);
      if (threadIdx.x % 2 == 0) repeat<ITEMS>([&](int i) { if (later.holds(i)) prefetch(dy + later.origin + later.offset(i)), prefetch(x + later.origin + later.offset(i)); });
    }
    op.write(tile, in, op.reduce(tile, in)[0], [&](At at, Real normalised) {
      dweight[at.item][at.element] += in.dy[at] * normalised;
      dbias[at.item][at.element] += in.dy[at];
    });
  }

  const Tile columns(shape, 0);
  Real* const mine = partials + team * 2 * shape.length;
  columns.each([&](At at) {
    mine[columns.offset(at.item) + at.element] = dweight[at.item][at.element];
    mine[columns.offset(at.item) + at.element + shape.length] = dbias[at.item][at.element];
  });
}
