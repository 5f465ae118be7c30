"""The kernels that a contender ran, whoever launched them, with their hardware counters.

A counter whose name ends in ``_pct`` is a percentage of what the hardware could have done while the
kernel ran. Any other is a count. docs/counters.md says what each one means.
"""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field

SECTOR_BYTES = 32
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class KernelRun(BaseModel):
    """Launches of one kernel in one shape. Its time and its counts are for all of them together."""

    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    registers: int
    shared_bytes: int
    local_bytes: int  # of each thread
    calls: int
    us: Amount
    counters: dict[str, Amount] | None = None

    @property
    def key(self) -> tuple[Any, ...]:
        """Builds of one kernel with different defines share its name, but seldom its resources."""
        resources = self.registers, self.shared_bytes, self.local_bytes
        return self.name, self.grid, self.block, *resources

    def row(self) -> dict[str, Any]:
        own = self.model_dump(exclude={"name", "counters"})
        return {"kernel": self.name, **own, **with_ratios(self.counters or {})}


def with_ratios(counters: dict[str, float]) -> dict[str, float]:
    ratios = {
        "sectors_per_load": ("load_sectors", "load_requests"),
        "sectors_per_store": ("store_sectors", "store_requests"),
        "active_threads": ("thread_instructions", "instructions"),
    }
    return counters | {
        name: counters[above] / counters[below]
        for name, (above, below) in ratios.items()
        if above in counters and counters.get(below)
    }


def combined(kernels: Sequence[KernelRun]) -> dict[str, float]:
    """Counts are added up, and percentages are weighted by time."""
    counted = [(each.us, each.counters) for each in kernels if each.counters]
    whole = sum(us for us, _ in counted) or 1
    return with_ratios(
        {
            name: sum(
                c.get(name, 0) * (us / whole if name.endswith("_pct") else 1) for us, c in counted
            )
            for name in dict.fromkeys(name for _, each in counted for name in each)
        }
    )
