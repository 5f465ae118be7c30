"""The ``composed`` softmax runs reductions and broadcasts, one after another."""

from collections.abc import Callable

from gpukit.device.arrays import C_TYPES, View, address, allocate
from gpukit.device.current import current
from gpukit.device.kernel import WARP, builtin, ceil_div, geometry_of, power_of_two
from gpukit.ops.arguments import real_dtype
from gpukit.ops.reduction.plan import Slices

_FILE = "softmax/composed.cu"
# That file has the same two constants.
_THREADS = 256
_UNROLL = 4


def softmax(inputs: list[View], result: View, slices: Slices, log: bool) -> None:
    def broadcast(step: str, a: View, b: View | None, totals: View | None) -> None:
        counter = "unsigned" if result.size < 2**31 else "Index"
        kernel = builtin(_FILE, "broadcast", T=C_TYPES[a.dtype], STEP=step, COUNTER=counter)
        geometry = geometry_of(ceil_div(result.size, _THREADS * _UNROLL), _THREADS)
        pointers = [address(view) for view in (a, b, totals, result)]
        panel_size = slices.length * slices.inner
        kernel.launch(geometry, *pointers, result.size, panel_size, slices.inner)

    run_steps(inputs, result, log, lambda step, x: _reduce(step, x, slices), broadcast)


def run_steps(
    inputs: list[View],
    result: View,
    log: bool,
    reduce: Callable[[str, View], View],
    broadcast: Callable[[str, View, View | None, View | None], None],
) -> None:
    """Run forward from ``[x]``, or backward from ``[dy, y]``, by the formulas of steps.cuh.

    ``reduce`` returns each slice's total. ``broadcast`` takes two inputs and totals, and writes
    ``result``.
    """
    match inputs, log:
        case [x], False:
            broadcast("SubtractExp", x, None, reduce("Largest", x))
            broadcast("Divide", result, None, reduce("Total", result))
        case [x], True:
            broadcast("Subtract", x, None, reduce("Largest", x))
            broadcast("SubtractLog", result, None, reduce("TotalExp", result))
        case [dy, y], False:
            broadcast("Multiply", dy, y, None)
            broadcast("Gradient", dy, y, reduce("Total", result))
        case [dy, y], True:
            broadcast("LogGradient", dy, y, reduce("Total", dy))


def joining(step: str) -> str:
    """Return the reduction that joins the totals of a slice's parts."""
    return "Largest" if step == "Largest" else "Total"


def _reduce(step: str, x: View, slices: Slices, may_split: bool = True) -> View:
    """Return each slice's total. Few, long slices are split, so that the whole GPU has work."""
    outer, length, inner = slices
    # A block takes some adjacent columns of one or more (length, inner) panels.
    columns = min(power_of_two(inner), WARP)
    threads_per_slice = min(power_of_two(ceil_div(length, 2 * _UNROLL)), _THREADS // columns)
    panels = min(_THREADS // (columns * threads_per_slice), 64)
    tiles = ceil_div(inner, columns) * ceil_div(outer, panels)

    parts = 1
    if may_split:
        to_fill_the_gpu = 8 * current().limits.multiprocessors // tiles
        with_enough_work = length // (threads_per_slice * 8 * _UNROLL)
        parts = max(min(to_fill_the_gpu, with_enough_work), 1)

    totals = allocate((outer, parts, inner), real_dtype(x.dtype))
    kernel = builtin(_FILE, "reduce", T=C_TYPES[x.dtype], STEP=step)
    geometry = geometry_of(tiles * parts, (columns, threads_per_slice, panels))
    kernel.launch(geometry, x.ptr, totals.ptr, *slices, parts)
    if parts == 1:
        return totals
    return _reduce(joining(step), totals, Slices(outer, parts, inner), may_split=False)
