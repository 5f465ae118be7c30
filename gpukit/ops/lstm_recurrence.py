"""An LSTM's arrays on the device, and the two ways to launch its recurrence."""

import functools
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpukit.device.arrays import C_TYPES, View, address, allocate
from gpukit.device.current import current
from gpukit.device.interface import Geometry, Limits
from gpukit.device.kernel import Builtin, builtin, ceil_div, geometry_of
from gpukit.device.watch import span
from gpukit.ops.arguments import alignment, real_dtype
from gpukit.ops.matmul import product
from gpukit.ops.planners.lstm import LstmPlan, share_out
from gpukit.ops.planners.reduction import widest_vector


@dataclass
class Problem:
    reverse: bool
    x: View  # Its shape is (time, batch, inputs).
    w_ih: View
    w_hh: View
    bias: View
    lengths: View | None

    def __post_init__(self) -> None:
        self.time, self.batch, _ = self.x.shape
        self.hidden = self.w_hh.shape[1]
        self.dtype = self.x.dtype
        self.real = real_dtype(self.x.dtype)


class Cell(NamedTuple):
    """The state between two steps, or its gradient."""

    h: View
    c: View


class Segment(NamedTuple):
    """What forward keeps of the steps from ``first`` on: six numbers for each unit and step.

    ``hs`` and ``cs`` have an entry more than ``gates``, and are in the order of time.
    """

    first: int
    gates: View
    hs: View
    cs: View
    reverse: bool

    @classmethod
    def starting_from(
        cls, problem: Problem, times: range, h: View | None, c: View | None
    ) -> "Segment":
        sizes = (len(times) + 1, problem.batch, problem.hidden)
        gates = allocate((len(times), problem.batch, 4 * problem.hidden), problem.dtype)
        hs = allocate(sizes, problem.dtype)
        cs = allocate(sizes, problem.real)
        segment = cls(times.start, gates, hs, cs, problem.reverse)
        convert(h, c, segment.start, problem)
        return segment

    @property
    def times(self) -> range:
        """The times count from ``first``, and come in the order in which forward takes them."""
        return range(self.gates.shape[0])[:: -1 if self.reverse else 1]

    def entry(self, index: int) -> Cell:
        return Cell(self.hs.row(index), self.cs.row(index))

    def before(self, time: int) -> Cell:
        return self.entry(time + self.reverse)

    def after(self, time: int) -> Cell:
        return self.entry(time + 1 - self.reverse)

    @property
    def start(self) -> Cell:
        return self.entry(len(self.times) * self.reverse)

    @property
    def end(self) -> Cell:
        return self.entry(0 if self.reverse else len(self.times))

    def part_of(self, array: View) -> View:
        return array.rows(self.first, len(self.times))

    def steps(self, problem: Problem, take: int = 0) -> bytes:
        """Pack the struct ``Steps`` of kernels/lstm/group.cuh."""
        sizes = (self.first, len(self.times), self.reverse, problem.batch, problem.hidden)
        return struct.pack("Q6i", address(problem.lengths), *sizes, take)


@functools.lru_cache(maxsize=1024)
def _elementwise(name: str, dtype: np.dtype, size: int) -> tuple[Builtin, Geometry]:
    kernel = builtin("lstm/elementwise.cu", name, T=C_TYPES[dtype])
    return kernel, geometry_of(ceil_div(size, 256), 256)


def chore(name: str, dtype: np.dtype, inputs: list[View | None], result: View, *sizes: int) -> View:
    """Run a kernel of elementwise.cu over every element of ``result``."""
    if size := result.size:
        kernel, geometry = _elementwise(name, dtype, size)
        kernel.launch(geometry, *map(address, inputs), result.ptr, size, *sizes)
    return result


def convert(h: View | None, c: View | None, target: Cell, spoiling: Problem | None = None) -> Cell:
    """None stands for zeros. With ``spoiling``, sequences of a length out of range become NaN."""
    arrays = [h, c, *target]
    halves = [view.dtype for view in arrays if view and view.dtype.itemsize == 2]
    wide = sum(1 << n for n, view in enumerate(arrays) if view and view.dtype.itemsize > 2)
    checks = (address(spoiling.lengths), spoiling.time, spoiling.hidden) if spoiling else (0, 0, 0)
    chore("convert", halves[0] if halves else target.c.dtype, arrays[:3], target.c, wide, *checks)
    return target


def converted(cell: Cell, h_dtype: np.dtype, c_dtype: np.dtype) -> Cell:
    return convert(*cell, Cell(allocate(cell.h.shape, h_dtype), allocate(cell.c.shape, c_dtype)))


def narrowed(source: View, dtype: np.dtype) -> View:
    if source.dtype == dtype:
        return source
    return chore("narrow_all", dtype, [source], allocate(source.shape, dtype))


# The recurrence as a product and a fused pointwise kernel for each step.

# The discussion's calls were cuDNN's, which makes the products outside the recurrence for several
# steps at once. Its source is closed. These sizes are what the discussion's counts of calls imply.
STEPS_TO_AN_INPUT_PRODUCT = 2
STEPS_TO_A_GRADIENT_PRODUCT = 4


def _groups(times: range, size: int) -> list[range]:
    return [times[first : first + size] for first in range(0, len(times), size)]


def _step_kernel(
    name: str, problem: Problem, array: View, discussed: bool
) -> tuple[Builtin, Geometry]:
    """``array`` is the caller's own, and so may not be aligned for vectors."""
    units = problem.batch * problem.hidden
    if discussed:
        kernel = builtin("lstm/pointwise.cu", name, T=C_TYPES[problem.dtype])
        return kernel, geometry_of(ceil_div(units, 128), 128)
    limits = current().limits
    aligned = alignment(address(array))
    # A small step is over as soon as its slowest thread is, so each should have little to do.
    most = 4 if units >= 1024 * limits.multiprocessors else 1
    vector = min(widest_vector(problem.dtype.itemsize, aligned, problem.hidden), most)
    kernel = builtin("lstm/step.cu", name, T=C_TYPES[problem.dtype], VECTOR=vector)
    return kernel, geometry_of(ceil_div(units // vector, 128), 128)


def _repacked(problem: Problem) -> tuple[View, View]:
    inputs = problem.x.shape[2]
    hidden = problem.hidden
    packed = allocate((inputs + hidden, 4 * hidden), problem.dtype)
    with span("repacking"):
        chore("repack", problem.dtype, [problem.w_ih, problem.w_hh], packed, inputs, hidden)
    return packed.rows(0, inputs), packed.rows(inputs, hidden)


def stepwise_forward(
    problem: Problem, segment: Segment, y: View | None, discussed: bool = False
) -> None:
    """Run the steps. If ``discussed``, repack the weights and make the input's product on the way.

    Otherwise that product is already in ``segment.gates``, and the steps are replayed from a graph.
    """
    kernel, geometry = _step_kernel("lstm_step", problem, problem.bias, discussed)
    sizes = (problem.batch, problem.hidden)
    w_ih, w_hh = _repacked(problem) if discussed else (None, problem.w_hh)

    def steps(times: range = segment.times) -> None:
        for time in times:
            gates = segment.gates.row(time)
            before = segment.before(time)
            with span("step products"):
                product(before.h, w_hh, gates, transpose_b=not discussed, add=True)
            arrays = (gates, problem.bias, *before, *segment.after(time), y and y.row(time))
            with span("forward pointwise"):
                pointers = map(address, (*arrays, problem.lengths))
                kernel.launch(geometry, *pointers, segment.first + time, *sizes)

    if w_ih:
        x = segment.part_of(problem.x)
        for group in _groups(segment.times, STEPS_TO_AN_INPUT_PRODUCT):
            first = min(group)
            count = len(group)
            with span("step products"):
                product(x.rows(first, count), w_ih, segment.gates.rows(first, count))
            steps(group)
        return
    arrays = (*segment[1:4], w_hh, problem.bias, y)
    with span("replayed steps"):
        current().replay((kernel.function, segment.steps(problem), *map(address, arrays)), steps)


def stepwise_backward(
    problem: Problem,
    segment: Segment,
    dy: View,
    dgates: View,
    carried: Cell,
    dx: View | None = None,
) -> None:
    """Fill ``dgates`` and update ``carried``. With ``dx``, go as the discussion did and fill it."""
    kernel, geometry = _step_kernel("lstm_step_backward", problem, dy, discussed=dx is not None)
    sizes = (problem.batch, problem.hidden)

    def steps(times: range = segment.times[::-1]) -> None:
        for time in times:
            gradient = dgates.row(time)
            cells = (segment.before(time).c, segment.after(time).c)
            arrays = (dy.row(time), segment.gates.row(time), *cells, gradient, *carried)
            with span("backward pointwise"):
                pointers = map(address, (*arrays, problem.lengths))
                kernel.launch(geometry, *pointers, segment.first + time, *sizes)
            with span("step products"):
                product(gradient, problem.w_hh, carried.h, add=problem.lengths is not None)

    if dx:
        for group in _groups(segment.times[::-1], STEPS_TO_A_GRADIENT_PRODUCT):
            first = min(group)
            count = len(group)
            steps(group)
            with span("step products"):
                product(dgates.rows(first, count), problem.w_ih, dx.rows(first, count))
        return
    arrays = (segment.gates, segment.cs, problem.w_hh, dy, dgates, *carried)
    with span("replayed steps"):
        current().replay((kernel.function, segment.steps(problem), *map(address, arrays)), steps)


# The recurrence as one kernel, where the weights fit on chip.

_BYTE = np.dtype("uint8")


@functools.lru_cache(maxsize=1024)
def _persistent_launcher(
    file: str, chosen: LstmPlan, batch: int, dtype: np.dtype, aligned: bool, limits: Limits
) -> Callable[..., None]:
    defines = {name.upper(): size for name, size in chosen._asdict().items()}
    kernel = builtin(
        f"lstm/{file}.cu", f"lstm_{file}", T=C_TYPES[dtype], ALIGNED=aligned, **defines
    )
    blocks = chosen.blocks
    cluster = 1 if chosen.cooperative else chosen.blocks
    one_group = geometry_of(blocks, chosen.threads, chosen.shared_bytes, cluster)
    groups = limits.multiprocessors // blocks
    if not chosen.cooperative:
        # Blocks share a multiprocessor only if that spares a wave.
        most = kernel.function.capacity(one_group) // blocks
        groups = most if batch > groups * chosen.batch_tile else min(groups, most)
    groups = max(groups, 1)
    tile, _ = share_out(batch, chosen.batch_tile, groups)
    groups = min(groups, ceil_div(batch, tile))
    geometry = one_group._replace(grid=(groups * blocks, 1, 1), cooperative=chosen.cooperative)
    senders = blocks if file.endswith("backward") else 1
    number_bytes = max(dtype.itemsize, 4)
    exchange_bytes = 2 * groups * senders * tile * blocks * chosen.units * number_bytes
    weight_bytes = groups * blocks * chosen.threads * chosen.in_global * 16 * number_bytes

    def launch(problem: Problem, segment: Segment, *arrays: View | None) -> None:
        exchange = None
        if chosen.cooperative:
            exchange = allocate((exchange_bytes,), _BYTE)
            current().fill(exchange.ptr, 0, exchange_bytes)
        weights = allocate((weight_bytes,), _BYTE) if weight_bytes else None
        addresses = map(address, (*arrays, exchange, weights))
        kernel.launch(geometry, *addresses, segment.steps(problem, tile))

    return launch


def _launch_persistent(
    file: str, chosen: LstmPlan, problem: Problem, *rest: Segment | View | None
) -> None:
    aligned = problem.hidden % 4 == 0 and problem.w_hh.ptr % 16 == 0
    _persistent_launcher(file, chosen, problem.batch, problem.dtype, aligned, current().limits)(
        problem, *rest
    )


def persistent_forward(
    chosen: LstmPlan, problem: Problem, segment: Segment, y: View | None
) -> None:
    arrays = (segment.gates, problem.w_hh, problem.bias, segment.hs, segment.cs, y)
    _launch_persistent("persistent", chosen, problem, segment, *arrays)


def persistent_backward(
    chosen: LstmPlan, problem: Problem, segment: Segment, dy: View, dgates: View, carried: Cell
) -> None:
    arrays = (dy, segment.gates, segment.cs, problem.w_hh, dgates, *carried)
    _launch_persistent("persistent_backward", chosen, problem, segment, *arrays)
