"""Layernorm departs from the rules of reduction/plan.py in these ways."""

from gpukit.device.kernel import WARP, ceil_div, power_of_two
from gpukit.ops.reduction.plan import (
    LATENCY_BOUND_BYTES,
    TWO_WAVES_BYTES,
    Choice,
    Job,
    WindowSize,
)


class WeightedJob(Job):
    """This is forward with a weight or a bias, which each thread loads once its row is reduced."""

    @property
    def vector(self) -> int:
        """In a tiny job, the code that lines up ragged weights takes longer to fetch than a row."""
        if self.bytes_per_multiprocessor < LATENCY_BOUND_BYTES:
            return self.even_vector
        return super().vector

    @property
    def _packed_halves(self) -> bool:
        """Say whether rows are whole vectors of halves. Widened, their weights double in size."""
        return self.vector == 8 and self.slices.length % 8 == 0

    def scattered(self) -> bool:
        """Rows that tile a cache line exactly share their weights best when loaded directly."""
        length = self.slices.length
        if self.vector_bytes == 16 and length == power_of_two(length):
            return False
        return super().scattered()

    def item_counts(self) -> tuple[int, int]:
        return (6, 20) if self._packed_halves else super().item_counts()

    def fewest_items(self) -> int:
        """One wide item is enough, since the weights are further loads in flight."""
        return 1 if self.vector_bytes == 16 else 2

    def data_registers(self, items: int, blocks: int, cluster: int) -> int:
        """Leave room for four items' weights at once, or for all if a block is alone."""
        if cluster == 1 and blocks <= self.limits.multiprocessors:
            return self.limits.registers
        registers = super().data_registers(items, blocks, cluster)
        if self._packed_halves:
            return max(registers, 8 * min(items, 4))
        return registers

    def choices(self) -> list[Choice]:
        """Blocks all over the chip wait for their weights as well, so any cluster comes first."""
        return sorted(super().choices(), key=lambda choice: choice.spread)

    def window_size(self, which_pass: str) -> WindowSize | None:
        """Weights are as many bytes again to wait for, so blocks of halves fetch ahead."""
        _, usual, _ = self.block_sizes
        if self.itemsize == 2 and which_pass == "SECOND":
            elements = 8 if self.even_vector > 1 else 16
            return WindowSize(usual, elements, stages=2)
        if self.itemsize > 2 and which_pass != "ONLY":
            return WindowSize(usual, elements=16)
        return None


class BackwardJob(Job):
    """Backward's blocks stay and take rows in turn, adding up dweight and dbias as they go."""

    running_sums = 2

    @property
    def vector(self) -> int:
        """A thread's sums must meet the same columns in every row, so no row is ragged."""
        return self.even_vector

    def scattered(self) -> bool:
        """The next row is already on its way, which hides all but the narrowest loads."""
        longest = 1024 if self.vector_bytes == 2 else 12
        return self.slices.length <= longest

    def item_counts(self) -> tuple[int, int]:
        """Each element takes six registers, or twelve in float64.

        A thread takes half as many again if a small block's threads then hold a row. Fewer blocks
        are then resident, and so fewer write sums. Narrow loads gain only with a warp to a row.
        """
        elements = 8 if self.itemsize == 8 else 16
        usual = elements // self.vector
        more = 3 * usual // 2
        threads = power_of_two(ceil_div(self.steps(self.vector), more))
        long_runs = self.vector_bytes == 16 or threads >= WARP
        tiny = self.bytes_per_multiprocessor < LATENCY_BOUND_BYTES
        takes_more = threads <= self.block_sizes[0] and long_runs and not tiny
        return (more if takes_more else usual), 2 * usual

    def data_registers(self, items: int, blocks: int, cluster: int) -> int:
        """A thread holds its share of this row and of the next, and its sums."""
        one_row = super().data_registers(items, blocks, cluster)
        sums = self.running_sums * items * self.vector * max(self.itemsize // 4, 1)
        return 2 * one_row + sums

    def choices(self) -> list[Choice]:
        _, usual, large = self.block_sizes
        items, most = self.item_counts()
        return [
            Choice("usual block", usual, items, 1),
            # With only two items to a thread, a row seldom fills a large block.
            Choice("large block", large, items, 1, self.itemsize < 8 and items > 2),
            Choice("cluster, most items", usual, most, 16),
        ]

    def prefetches(self, threads_per_slice: int, cluster: int) -> bool:
        """The next row is enough in flight, except for halves in long rows or in few blocks."""
        if self.inputs * self.bytes_per_multiprocessor < TWO_WAVES_BYTES:
            return False
        length = self.slices.length
        few_blocks = length > 16 * threads_per_slice * cluster  # Only one then has the registers.
        return self.itemsize == 2 and self.vector > 1 and (few_blocks or length > 2048)

    def window_size(self, which_pass: str) -> WindowSize | None:
        """The pass that keeps sums stays resident, so it needs a second stage to fetch ahead."""
        small, usual, _ = self.block_sizes
        if which_pass == "FIRST":
            return WindowSize(usual, elements=32)
        threads = small if which_pass == "SECOND" else usual
        return WindowSize(threads, elements=32, stages=2)
