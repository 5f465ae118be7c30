"""A one-layer LSTM over a batch of sequences, and its gradients."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpukit.device import transfer
from gpukit.device.arrays import View, address, allocate, read_again
from gpukit.device.current import current
from gpukit.device.watch import span
from gpukit.ops.arguments import choose, floating, integer, lengths_of, like, operation, returned
from gpukit.ops.lstm_recurrence import (
    Cell,
    Problem,
    Segment,
    chore,
    convert,
    converted,
    narrowed,
    persistent_backward,
    persistent_forward,
    stepwise_backward,
    stepwise_forward,
)
from gpukit.ops.matmul import product
from gpukit.ops.planners.lstm import Layer, LstmPlan, plan
from gpukit.reference import Lstm, LstmGradients


class Variant(NamedTuple):
    discussed: bool  # If true, it goes step by step with repacked weights, as in the discussion.
    keeps_steps: bool


VARIANTS = {
    "recompute": Variant(discussed=True, keeps_steps=False),  # Backward runs forward again.
    "saved_state": Variant(discussed=True, keeps_steps=True),  # Forward keeps every step's state.
    "checkpoint": Variant(discussed=False, keeps_steps=False),  # It keeps every k-th state.
    "tuned": Variant(discussed=False, keeps_steps=True),  # It keeps every step's state too.
}


class _Run(NamedTuple):
    """A run of steps, with all that forward made of them or only the state that they start from."""

    times: range
    kept: Segment | None
    start: tuple[View | None, View | None] = (None, None)


@dataclass(frozen=True, repr=False)
class LstmState:
    """What ``lstm_backward`` needs. It refers to device inputs, so leave those unchanged."""

    _problem: Problem
    _variant: str
    _runs: list[_Run]
    _on_host: bool

    @property
    def nbytes(self) -> int:
        """The device memory that it holds beyond the inputs."""
        steps = [view for run in self._runs if run.kept for view in run.kept[1:4]]
        starts = [view for run in self._runs[1:] for view in run.start if view]
        return sum(view.nbytes for view in steps + starts)

    def __repr__(self) -> str:
        return f"<state of a {self._variant} LSTM, {self.nbytes:,} bytes>"


@operation
def lstm(
    x: Any,
    w_ih: Any,
    w_hh: Any,
    bias: Any,
    h0: Any = None,
    c0: Any = None,
    *,
    lengths: Any = None,
    reverse: bool = False,
    variant: str = "tuned",
    checkpoint_every: int | None = None,
) -> Lstm:
    """``x`` is (T, B, D), ``w_ih`` (4H, D), ``w_hh`` (4H, H) and ``bias`` (4H,), gates i, f, g, o.

    Each sequence runs for its length as if alone, and its output is zero past that.
    ``checkpoint_every`` is for the ``checkpoint`` variant, and is about the root of T by default.

    The state holds six numbers for each step and unit, with the cell in float32 for halves. That of
    ``checkpoint`` holds two for every ``checkpoint_every`` steps.
    """
    discussed, keeps_steps = choose(VARIANTS, variant)
    given = floating(x, "x")
    recurrent = floating(w_hh, "w_hh")
    if len(given.shape) != 3:
        raise ValueError(f"x must have shape (time, batch, inputs), not {given.shape}")
    if len(recurrent.shape) != 2:
        raise ValueError(f"w_hh must have shape (4 * hidden, hidden), not {recurrent.shape}")
    time, batch, inputs = given.shape
    hidden = recurrent.shape[1]
    dtype = given.dtype
    if max(time * batch, batch * 4 * hidden, inputs) >= 2**31:
        raise ValueError("x is too large: time * batch and batch * 4 * hidden must be under 2^31")
    weights = [
        like(w_ih, "w_ih", dtype, (4 * hidden, inputs)),
        like(recurrent, "w_hh", dtype, (4 * hidden, hidden)),
        like(bias, "bias", dtype, (4 * hidden,)),
    ]
    initial = _states({"h0": h0, "c0": c0}, dtype, (batch, hidden))
    valid = lengths_of(lengths, batch, time)
    every = _run_length(variant, checkpoint_every, time)

    arrays = [given, *weights, *filter(None, [*initial, valid])]
    dense: list[Any] = [view and transfer.dense(view) for view in (given, *weights, valid)]
    problem = Problem(bool(reverse), *dense)
    y = allocate((time, batch, hidden), dtype)
    h, c = (view and transfer.dense(view) for view in initial)
    runs = []
    firsts = range(0, max(time, 1), every)
    for first in reversed(firsts) if reverse else firsts:
        times = range(first, min(first + every, time))
        segment = _forward(problem, times, h, c, y, discussed)
        runs.append(_Run(times, segment) if keeps_steps else _Run(times, None, (h, c)))
        last = len(runs) == len(firsts)
        h, c = converted(segment.end, dtype, dtype if last else problem.real)
        del segment  # Otherwise the next segment would be allocated beside this one.

    assert h and c
    state = LstmState(problem, variant, runs, all(view.on_host for view in arrays))
    return Lstm(returned(y, arrays), returned(h, arrays), returned(c, arrays), state)


@operation
def lstm_backward(
    dy: Any, state: LstmState, dh: Any = None, dc: Any = None, *, variant: str | None = None
) -> LstmGradients:
    """Return every input's gradient, given those of ``y`` and, if any, the final ``h`` and ``c``.

    The state is not changed. It decides the variant: ``variant``, if given, must agree.
    """
    if not isinstance(state, LstmState):
        raise TypeError(
            f"state must be the one that gpukit.lstm returned, not {type(state).__name__}"
        )
    if variant not in (None, state._variant):
        raise ValueError(f"variant must be the state's own, {state._variant!r}, not {variant!r}")
    problem = state._problem
    discussed = VARIANTS[state._variant].discussed
    dtype = problem.dtype
    shape = (problem.batch, problem.hidden)
    given = like(dy, "dy", dtype, (problem.time, *shape))
    final = _states({"dh": dh, "dc": dc}, dtype, shape)

    read_again(state._runs, *vars(problem).values())
    gradient = transfer.dense(given)
    h, c = (view and transfer.dense(view) for view in final)
    carried = convert(h, c, Cell(allocate(shape, problem.real), allocate(shape, problem.real)))
    # Halves are added up over several runs of steps in float32.
    sums = problem.real if len(state._runs) > 1 else dtype
    weights = (allocate(view.shape, sums) for view in (problem.w_ih, problem.w_hh, problem.bias))
    into = Gradients(allocate(problem.x.shape, dtype), *weights)
    for done, run in enumerate(reversed(state._runs)):
        h, c = run.start
        segment = run.kept or _forward(problem, run.times, h, c, None, discussed)
        _backward(problem, segment, gradient, carried, into, done > 0, discussed)
        del segment

    initial = carried if dtype == problem.real else converted(carried, dtype, dtype)
    results = [*(narrowed(view, dtype) for view in into), *initial]
    arrays = [given, *filter(None, final), *([] if state._on_host else [problem.x])]
    return LstmGradients(*(returned(view, arrays) for view in results))


def kept_by(state: LstmState) -> list[Any]:
    """Return the arrays of a ``tuned`` state, for a library that wants to hold them itself."""
    (run,) = state._runs
    assert run.kept
    return [view.owner for view in (run.kept.gates, run.kept.hs, run.kept.cs)]


def state_from(reverse: bool, inputs: list[Any], kept: list[View]) -> LstmState:
    """Rebuild a state from what ``kept_by`` gave, and from x, w_ih, w_hh, bias and lengths."""
    problem = Problem(reverse, *(view and transfer.dense(view) for view in inputs))
    gates, hs, cs = map(transfer.dense, kept)
    run = _Run(range(problem.time), Segment(0, gates, hs, cs, reverse))
    return LstmState(problem, "tuned", [run], False)


def _states(named: dict[str, Any], dtype: Any, shape: tuple[int, int]) -> list[View | None]:
    return [None if a is None else like(a, name, dtype, shape) for name, a in named.items()]


def _run_length(variant: str, every: int | None, time: int) -> int:
    if every is None:
        return max(math.isqrt(time) if variant == "checkpoint" else time, 1)
    if variant != "checkpoint" or integer(every, "checkpoint_every") < 1:
        raise ValueError("checkpoint_every must be at least 1, and needs variant='checkpoint'")
    return int(every)


# Forward and backward over a run of steps, by the discussion's method or by ours.


class Gradients(NamedTuple):
    dx: View
    dw_ih: View
    dw_hh: View
    dbias: View


def _plan(problem: Problem, backward: bool) -> LstmPlan | None:
    layer = Layer(problem.hidden, problem.dtype.itemsize, backward, current().limits)
    return plan(layer, problem.batch)


def _forward(
    problem: Problem, times: range, h: View | None, c: View | None, y: View | None, discussed: bool
) -> Segment:
    segment = Segment.starting_from(problem, times, h, c)
    output = y and segment.part_of(y)
    if not segment.gates.size:
        return segment
    if discussed:
        stepwise_forward(problem, segment, output, discussed=True)
        return segment
    with span("whole-sequence products"):
        product(segment.part_of(problem.x), problem.w_ih, segment.gates, transpose_b=True)
    if chosen := _plan(problem, backward=False):
        with span("persistent recurrence"):
            persistent_forward(chosen, problem, segment, output)
    else:
        stepwise_forward(problem, segment, output)
    return segment


def _backward(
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
        stepwise_backward(problem, segment, dy, dgates, carried, dx)
    elif dgates.size and (chosen := _plan(problem, backward=True)):
        with span("persistent recurrence"):
            persistent_backward(chosen, problem, segment, dy, dgates, carried)
    elif dgates.size:
        stepwise_backward(problem, segment, dy, dgates, carried)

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
