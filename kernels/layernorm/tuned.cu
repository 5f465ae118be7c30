// Layernorm with the row held in registers, those of a whole cluster if it is long:
// one read and one write.
#include "normalise.cuh"

SLICE_KERNEL layernorm(const T* x, const T* weight, const T* bias, T* y, Real eps, Shape shape, Cut cut,
                       void* workspace) {
  Layernorm op = {{{x}, y}, weight, bias, eps};
  for_each_slice(op, shape, cut, workspace);
}
