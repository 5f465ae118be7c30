"""The arrays that a contender or a check can reach, as buffers."""

from typing import Any, NamedTuple

from gpukit.device.nearby import arrays_near
from gpukit.measure.check.buffers import Buffer, buffers_of, is_jax

MOST_HOST_BYTES = 2**28  # A larger host array is taken for a data set, not a kernel's argument.


class Reach(NamedTuple):
    """This is what a search found."""

    buffers: list[Buffer]  # These arrays could be read or written.
    has_fixed_arrays: bool  # There are others that cannot be written, as JAX's, or are too large.
    cut_short: bool


def search(root: Any) -> Reach:
    """Find the arrays that a contender or a check can reach."""
    arrays, cut_short = arrays_near(root)
    found = buffers_of((name, array) for name, array in arrays if not is_jax(array))
    kept = [each for each in found if not each.view.on_host or each.view.nbytes <= MOST_HOST_BYTES]
    has_jax = any(is_jax(array) for _, array in arrays)
    return Reach(kept, has_jax or sum(each.can_be_altered for each in kept) < len(found), cut_short)
