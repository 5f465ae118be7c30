"""A staged launch cuts its array into windows. This is the host's side of common/window.cuh."""

from typing import NamedTuple

from gpukit.device.kernel import ceil_div
from gpukit.ops.reduction.plan import Job, blocks_that_fit

MOST_REGISTERS = 255  # No thread can have more.
RESERVED_SHARED_BYTES = 16 * 1024  # These are left for the kernel's reductions.


class Staging(NamedTuple):
    """A staging gives the sizes of one launch of kernels/common/staged.cuh.

    The first four fields mean what they do in a ``Plan``.
    """

    vector: int
    tile_width: int
    threads_per_slice: int
    threads: int
    parts: int = 1  # A slice is cut into this many.
    turns: int = 1  # A block works through a window in at most this many.
    stages: int = 1  # A block has buffers for this many windows. With several, it stays resident.
    which_pass: str = "ONLY"  # Slices that are read twice have passes FIRST, MERGE and SECOND.

    @property
    def cluster(self) -> int:
        return self.parts if self.which_pass == "ONLY" else 1


class Cut(NamedTuple):
    """This mirrors ``Cut`` in window.cuh, which explains the fields."""

    windows: int
    parts: int
    span: int
    longer_parts: int
    extent: int
    windows_across: int
    turns: int
    pitch: int
    buffer_size: int

    @property
    def flat(self) -> bool:
        """Say whether a window is one contiguous run of the array."""
        return not self.pitch


def panel_width(job: Job, vector: int) -> int:
    """Return the vectors that lie side by side in a (length, inner) panel. A row counts as 1."""
    return 1 if job.along_rows else job.slices.inner // vector


def cut_of(job: Job, staging: Staging) -> Cut:
    outer, length, inner = job.slices
    wide = 16 // job.itemsize  # One copy moves this many elements.
    span, longer_parts = divmod(job.steps(staging.vector), staging.parts)
    steps = ceil_div(job.steps(staging.vector), staging.parts)  # The longest part has this many.

    # These three count rows, or vectors of columns.
    per_panel = panel_width(job, staging.vector)
    per_turn = staging.threads // staging.threads_per_slice
    per_window = staging.turns * per_turn

    if per_panel <= per_window:
        # A window is flat: it takes whole panels, or some steps of one.
        extent = min(per_window // per_panel, outer) if staging.parts == 1 else 1
        turns = ceil_div(extent * per_panel, per_turn)
        windows_across = 1
        windows = ceil_div(outer, extent)
        pitch = 0
        step_elements = staging.vector if job.along_rows else inner
        elements = (extent - 1) * length * inner + steps * step_elements
    else:
        # A window takes some columns of one panel, and the windows are about equally wide.
        fewest_across = ceil_div(per_panel, per_window)
        turns = ceil_div(per_panel, fewest_across * per_turn)
        extent = turns * per_turn * staging.vector
        windows_across = ceil_div(inner, extent)
        windows = outer * windows_across
        pitch = _pitch(job, extent)
        elements = steps * pitch

    # A window may start anywhere within its buffer's first 16 bytes.
    buffer_size = ceil_div(elements + wide - 1, wide) * wide
    return Cut(
        windows=windows,
        parts=staging.parts,
        span=span,
        longer_parts=longer_parts,
        extent=extent,
        windows_across=windows_across,
        turns=turns,
        pitch=pitch,
        buffer_size=buffer_size,
    )


def _pitch(job: Job, run_length: int) -> int:
    """Return the elements in shared memory from the start of one run to the start of the next."""
    inner = job.slices.inner
    wide = 16 // job.itemsize
    # Copies write whole vectors, so two runs must not share one, however they are misaligned.
    aligned = job.alignment == 16 and inner % wide == 0 and run_length % wide == 0
    least = run_length if aligned else run_length + wide - 1
    # Each run must be misaligned in shared memory just as it is in the array.
    return least + (inner - least) % wide


def items_of(job: Job, staging: Staging) -> int:
    """Return the most vectors of each input that a thread holds at once."""
    return ceil_div(job.steps(staging.vector), staging.parts * staging.threads_per_slice)


def shared_bytes(job: Job, staging: Staging) -> int:
    """Return the dynamic shared memory that a block needs."""
    if staging.which_pass == "MERGE":
        return 0
    buffer_bytes = cut_of(job, staging).buffer_size * job.itemsize
    input_bytes = staging.stages * job.inputs * buffer_bytes
    if staging.which_pass == "FIRST":
        return input_bytes
    with_output = input_bytes + buffer_bytes
    if not job.running_sums:
        return with_output
    # At the end, the block adds up its threads' running sums in the same memory.
    elements = staging.threads * items_of(job, staging) * staging.vector
    return max(with_output, elements * max(job.itemsize, 4))


def registers_of(job: Job, staging: Staging) -> int:
    """Estimate the registers that a thread needs."""
    per_item = job.inputs * ceil_div(staging.vector * job.itemsize, 4)
    if staging.which_pass != "FIRST":
        per_sum = max(job.itemsize // 4, 1)
        per_item += job.running_sums * staging.vector * per_sum

    slices_per_thread = 1 if job.along_rows else staging.vector
    working = 30 + 2 * slices_per_thread  # These hold addresses, and each slice's statistics.
    if staging.stages > 1:
        working += 12  # These are for the loop over windows.
    if job.itemsize == 8:
        working = working * 3 // 2
    return ceil_div(items_of(job, staging) * per_item + working, 8) * 8


def resident_blocks(job: Job, staging: Staging) -> int:
    """Return the blocks that a multiprocessor has registers for, or 0 if even one is too large."""
    registers = registers_of(job, staging)
    if registers > MOST_REGISTERS:
        return 0
    if shared_bytes(job, staging) > job.limits.shared_bytes - RESERVED_SHARED_BYTES:
        return 0
    return blocks_that_fit(job.limits, staging.threads, registers)
