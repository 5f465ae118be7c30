"""An LSTM's arrays on the device, and the small operations that all its variants use."""

import functools
import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpukit.device.arrays import C_TYPES, View, address, allocate
from gpukit.device.interface import Geometry
from gpukit.device.kernel import Builtin, builtin, geometry_of
from gpukit.ops.arguments import real_dtype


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
    return kernel, geometry_of(-(-size // 256), 256)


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
