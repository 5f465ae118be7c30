"""The recurrence as a product and a fused pointwise kernel for each step."""

from gpukit.device.arrays import C_TYPES, View, address, allocate
from gpukit.device.current import current
from gpukit.device.interface import Geometry
from gpukit.device.kernel import Builtin, builtin, ceil_div, geometry_of
from gpukit.device.spans import span
from gpukit.ops.arguments import alignment
from gpukit.ops.lstm.problem import Cell, Problem, Segment, chore
from gpukit.ops.matmul import product
from gpukit.ops.reduction.plan import widest_vector

# The discussion's calls were cuDNN's, which makes the products outside the recurrence for several
# steps at once. Its source is closed. These sizes are what the discussion's counts of calls imply.
STEPS_TO_AN_INPUT_PRODUCT = 2
STEPS_TO_A_GRADIENT_PRODUCT = 4


def _groups(times: range, size: int) -> list[range]:
    return [times[first : first + size] for first in range(0, len(times), size)]


def _kernel(name: str, problem: Problem, *arrays: View | None) -> tuple[Builtin, Geometry]:
    units = problem.batch * problem.hidden
    limits = current().limits
    aligned = alignment(*map(address, arrays))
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


def forward(problem: Problem, segment: Segment, y: View | None, discussed: bool = False) -> None:
    """Run the steps. If ``discussed``, repack the weights and make the input's product on the way.

    Otherwise that product is already in ``segment.gates``, and the steps are replayed from a graph.
    """
    kernel, geometry = _kernel("lstm_step", problem, problem.bias)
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


def backward(
    problem: Problem,
    segment: Segment,
    dy: View,
    dgates: View,
    carried: Cell,
    dx: View | None = None,
) -> None:
    """Fill ``dgates`` and update ``carried``. With ``dx``, that is found on the way."""
    kernel, geometry = _kernel("lstm_step_backward", problem, dy)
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
