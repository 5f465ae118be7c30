"""Where layernorm departs from the rules of reduction/plan.py."""

from gpukit.device.kernel import power_of_two
from gpukit.ops.reduction.plan import TINY, Choice, Job


class Weighted(Job):
    """Forward with a weight or a bias, which each thread loads once its row is reduced."""

    @property
    def vector(self) -> int:
        """In a tiny job, the code that lines up ragged weights takes longer to fetch than a row."""
        return self.even_vector if self.share < TINY else super().vector

    @property
    def _packed(self) -> bool:
        """Halves in whole vectors, whose weights take twice their registers once widened."""
        return self.vector == 8 and self.slices.length % 8 == 0

    def scattered(self) -> bool:
        """Rows that tile a cache line exactly share their weights best when loaded directly."""
        length = self.slices.length
        return super().scattered() and not (self.width == 16 and length == power_of_two(length))

    def items(self) -> tuple[int, int]:
        return (6, 20) if self._packed else super().items()

    def fewest_items(self) -> int:
        """The weights are further loads in flight."""
        return 1 if self.width == 16 else 2

    def registers(self, items: int, blocks: int, cluster: int) -> int:
        """Room for four items' weights at once, or for all if a block has a multiprocessor."""
        if cluster == 1 and blocks <= self.limits.multiprocessors:
            return self.limits.registers
        return max(super().registers(items, blocks, cluster), 8 * min(items, 4) * self._packed)

    def choices(self) -> list[Choice]:
        """Blocks all over the chip wait for their weights as well, so any cluster comes first."""
        return sorted(super().choices(), key=lambda choice: choice.spread)

    def window(self, step: str) -> tuple[int, int, int] | None:
        """Weights are as many bytes again to wait for, so for halves blocks fetch ahead."""
        if step == "SECOND" and self.itemsize == 2:
            return self.blocks[1], 8 if self.even_vector > 1 else 16, 2
        return (self.blocks[1], 16, 1) if step != "ONLY" and self.itemsize > 2 else None


class Summing(Job):
    """Backward. Blocks stay and take rows in turn, adding up dweight and dbias as they go."""

    sums = 2

    @property
    def vector(self) -> int:
        """A thread's sums must meet the same columns in every row, so none is ragged."""
        return self.even_vector

    def scattered(self) -> bool:
        """The next row is already on its way, which hides all but the narrowest loads."""
        return self.slices.length <= (1024 if self.width == 2 else 12)

    def items(self) -> tuple[int, int]:
        """Each element takes six registers, or twelve in float64."""
        usual = (8 if self.itemsize == 8 else 16) // self.vector
        return usual, 2 * usual

    def registers(self, items: int, blocks: int, cluster: int) -> int:
        """This row, the next, and the sums."""
        sums = self.sums * items * self.vector * max(self.itemsize // 4, 1)
        return 2 * super().registers(items, blocks, cluster) + sums

    def choices(self) -> list[Choice]:
        (_, usual, large), (items, most) = self.blocks, self.items()
        return [
            Choice("usual block", usual, items, 1),
            Choice("large block", large, items, 1, self.itemsize < 8),
            Choice("roomy cluster", usual, most, 16),
        ]

    def window(self, step: str) -> tuple[int, int, int] | None:
        """The launch that keeps sums stays resident, so it needs a second stage to fetch ahead."""
        return self.blocks[0 if step == "SECOND" else 1], 32, 1 if step == "FIRST" else 2
