"""Forward and backward over a run of steps, by the discussion's method or by ours."""

from typing import NamedTuple

from gpukit.device.arrays import View, address, allocate
from gpukit.device.current import current
from gpukit.device.spans import span
from gpukit.ops.lstm import persistent, stepwise
from gpukit.ops.lstm.plan import Layer, Plan, plan
from gpukit.ops.lstm.problem import Cell, Problem, Segment, chore
from gpukit.ops.matmul import product


class Gradients(NamedTuple):
    dx: View
    dw_ih: View
    dw_hh: View
    dbias: View


def _plan(problem: Problem, backward: bool) -> Plan | None:
    layer = Layer(problem.hidden, problem.dtype.itemsize, backward, current().limits)
    return plan(layer, problem.batch)


def forward(
    problem: Problem, times: range, h: View | None, c: View | None, y: View | None, discussed: bool
) -> Segment:
    segment = Segment.starting_from(problem, times, h, c)
    output = y and segment.part_of(y)
    if not segment.gates.size:
        return segment
    if discussed:
        stepwise.forward(problem, segment, output, discussed=True)
        return segment
    with span("whole-sequence products"):
        product(segment.part_of(problem.x), problem.w_ih, segment.gates, transpose_b=True)
    if chosen := _plan(problem, backward=False):
        with span("persistent recurrence"):
            persistent.forward(chosen, problem, segment, output)
    else:
        stepwise.forward(problem, segment, output)
    return segment


def backward(
    problem: Problem,
    segment: Segment,
    dy: View,
    carried: Cell,
    into: Gradients,
    add: bool,
    discussed: bool,
) -> None:
    """Take ``carried`` back to the segment's start. ``add`` is for the weights' gradients."""
    dgates = allocate(segment.gates.shape, problem.dtype)
    x, dy, dx = (segment.part_of(array) for array in (problem.x, dy, into.dx))
    step_by_step = discussed and dgates.size
    if step_by_step:
        stepwise.backward(problem, segment, dy, dgates, carried, dx)
    elif dgates.size and (chosen := _plan(problem, backward=True)):
        with span("persistent recurrence"):
            persistent.backward(chosen, problem, segment, dy, dgates, carried)
    elif dgates.size:
        stepwise.backward(problem, segment, dy, dgates, carried)

    if problem.lengths:
        sizes = (address(problem.lengths), segment.first, *x.shape[1:])
        x = chore("clear_padding", problem.dtype, [x], allocate(x.shape, x.dtype), *sizes)
    ones = chore("ones", problem.dtype, [], allocate((*x.shape[:2], 1), x.dtype))
    h_before = segment.hs.rows(segment.reverse, len(segment.times))
    if not step_by_step:
        with span("whole-sequence products"):
            product(dgates, problem.w_ih, dx)
    for left, right, result in [
        (dgates, x, into.dw_ih),
        (dgates, h_before, into.dw_hh),
        (ones, dgates, into.dbias),
    ]:
        with span("whole-sequence products"):
            product(left, right, result, transpose_a=True, add=add)
