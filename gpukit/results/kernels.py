"""This module describes the kernels that a contender ran, with their hardware counters.

A counter whose name ends in ``_pct`` is a percentage of what the hardware could have done while the
kernel ran. Any other is a count. docs/counters.md says what each one means.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

SECTOR_BYTES = 32
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]

# Each of these ratios is its first counter over its second.
_RATIOS = {
    "sectors_per_load": ("load_sectors", "load_requests"),
    "sectors_per_store": ("store_sectors", "store_requests"),
    "active_threads": ("thread_instructions", "instructions"),
}


class KernelRun(BaseModel):
    """This sums up the launches of one kernel in one shape. Its time and counts cover them all."""

    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    registers: int
    shared_bytes: int
    local_bytes: int  # Each thread has this much local memory.
    # The whole GPU holds this many of its blocks at once, for lack of this.
    resident_blocks: int | None = None
    limited_by: Literal["registers", "shared memory", "threads", "blocks"] | None = None
    room_pct: float | None = None  # Those blocks would fill this share of its room for threads.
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
    """Return the counters, followed by each ratio that can be worked out from them."""
    found = dict(counters)
    for name, (above, below) in _RATIOS.items():
        if above in counters and counters.get(below):
            found[name] = counters[above] / counters[below]
    return found


def combined(kernels: Sequence[KernelRun]) -> dict[str, float]:
    """Combine several kernels' counters: add up the counts, and weight the percentages by time."""
    counted_us = sum(kernel.us for kernel in kernels if kernel.counters) or 1
    terms: dict[str, list[float]] = {}
    for kernel in kernels:
        for name, amount in (kernel.counters or {}).items():
            weight = kernel.us / counted_us if name.endswith("_pct") else 1
            terms.setdefault(name, []).append(amount * weight)
    return with_ratios({name: sum(each) for name, each in terms.items()})
