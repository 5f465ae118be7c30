"""The kernels that a contender ran, their hardware counters, and their counterparts in a rival.

A counter whose name ends in ``_pct`` is a percentage of what the hardware could have done while the
kernel ran. Any other is a count. docs/counters.md says what each one means. A sector is the least
that memory moves, and a request is one load or store of a warp. ``atomics_pct`` is for the busiest
slice of L2, and ``dram_write_bytes`` includes a little that the profiler writes itself.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field

SECTOR_BYTES = 32
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]

# Each of these ratios is its first counter over its second.
_RATIOS = {
    "sectors_per_load": ("load_sectors", "load_requests"),
    "sectors_per_store": ("store_sectors", "store_requests"),
    "active_threads": ("thread_instructions", "instructions"),
}
_LAUNCH = ("grid", "block", "registers", "shared_bytes", "local_bytes")

# These are a template's return type, and a namespace without a name.
_NOT_ITS_NAME = re.compile(r"^std::enable_if<.*?>::type |\(anonymous namespace\)::")
# PyTorch and CUTLASS have a few templates for many operations, which one of the arguments names.
_OPERATION = re.compile(
    r"\b(?!gpu_kernel|[AB]?(?:Un|Bin)aryFunctor|ReduceOp|TensorList)"
    r"\w*(?:Functor|_functor|_kernel|Kernel|Ops\b|_impl|cutlass_)\w*"
)
_PRODUCT = re.compile(r"(?i)gemm|gemv|nvjet|xmma|cutlass_")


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
    is_users: bool | None = None  # Its source is known to be the user's. Counting finds that out.

    @property
    def function(self) -> str:
        return function_of(self.name)

    @property
    def short_name(self) -> str:
        arguments = self.name.partition(f"{self.function}<")[2]
        operation = _OPERATION.search(arguments)
        return f"{self.function}<{operation[0]}>" if operation else self.function

    @property
    def is_copy(self) -> bool:
        """A copy or a memset is listed like a kernel, but has no threads and no counters."""
        return not any(self.block)

    @property
    def key(self) -> tuple[Any, ...]:
        """Builds of one kernel with different defines share its name, but seldom its resources."""
        return self.name, *(getattr(self, field) for field in _LAUNCH)

    def row(self) -> dict[str, Any]:
        own = self.model_dump(exclude={"name", "counters", "is_users"})
        return {"kernel": self.name, **own, **with_ratios(self.counters or {})}

    def short_row(self) -> dict[str, Any]:
        launch = {} if self.is_copy else self.model_dump(include={*_LAUNCH})
        return {"kernel": self.short_name, "calls": self.calls, "us": self.us, **launch}


def function_of(name: str) -> str:
    """Return a kernel's name without its namespaces, template arguments and parameters."""
    return re.split(r"[<(]", _NOT_ITS_NAME.sub("", name))[0].rpartition("::")[2] or name


class Match(NamedTuple):
    """A kernel of one contender beside its counterpart in another. Either may be missing."""

    one: KernelRun | None
    other: KernelRun | None

    @property
    def names(self) -> list[str]:
        """There are two only if the kernels are called differently."""
        return list(dict.fromkeys(_shortened(each.short_name) for each in self if each))

    @property
    def name(self) -> str:
        return " / ".join(self.names)

    @property
    def extra_us(self) -> float:
        return (self.one.us if self.one else 0) - (self.other.us if self.other else 0)

    @property
    def is_same_launch(self) -> bool:
        return bool(self.one and self.other and self.one.key == self.other.key)

    def differences(self, names: Sequence[str]) -> str:
        """Say how the two launches differ, or which of the two ``names`` has the only one."""
        if not (self.one and self.other):
            return f"only in {names[self.one is None]}"
        values = {field: [getattr(each, field) for each in self] for field in _LAUNCH}
        return ", ".join(
            f"{field.replace('_', ' ')} {_size(one)} / {_size(other)}"
            for field, (one, other) in values.items()
            if one != other
        )


def _shortened(name: str) -> str:
    """A library's kernels often differ only at the ends of their names."""
    return name if len(name) <= 60 else f"{name[:40]}…{name[-19:]}"


def _size(size: int | tuple[int, ...]) -> str:
    if isinstance(size, int):
        return f"{size:,}"
    return "×".join(map(str, size)).removesuffix("×1").removesuffix("×1")


def matched(one: Sequence[KernelRun], other: Sequence[KernelRun]) -> list[Match]:
    """Pair two contenders' kernels. Those that take longer in the first by most come first."""
    ours, theirs = (sorted(each, key=lambda kernel: -kernel.us) for each in (one, other))
    likenesses: list[Callable[[KernelRun], Any]] = [
        lambda kernel: kernel.key,
        lambda kernel: kernel.name,
        lambda kernel: kernel.short_name,
        lambda kernel: bool(_PRODUCT.search(kernel.short_name)),  # Each shape has its own name.
        lambda kernel: len(ours) == len(theirs) == 1 and not kernel.is_copy,  # It was replaced.
    ]
    matches = []
    for likeness in likenesses:
        for kernel in list(ours):
            like = likeness(kernel)
            if twin := like and next((each for each in theirs if likeness(each) == like), None):
                matches.append(Match(kernel, twin))
                ours.remove(kernel)
                theirs.remove(twin)
    matches += [Match(each, None) for each in _by_name(ours)]
    matches += [Match(None, each) for each in _by_name(theirs)]
    return sorted(matches, key=lambda match: -match.extra_us)


def _by_name(kernels: Sequence[KernelRun]) -> Iterator[KernelRun]:
    """Add up the launches of each kernel, whatever their shapes."""
    for name in dict.fromkeys(each.short_name for each in kernels):
        alike = [each for each in kernels if each.short_name == name]
        totals: dict[str, Any] = {
            "calls": sum(each.calls for each in alike),
            "us": sum(each.us for each in alike),
            "counters": combined(alike) if all(each.counters for each in alike) else None,
        }
        yield alike[0].model_copy(update=totals)


def without_shared_units(counters: dict[str, float]) -> dict[str, float]:
    """Leave out the counters of L2 and DRAM, which another process can change."""
    shared = ("dram_", "l2_", "atomics_pct")
    return {name: value for name, value in counters.items() if not name.startswith(shared)}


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


def threads_pct(counts: dict[str, float]) -> float:
    """Return how much of the whole GPU's room for threads was filled, on average."""
    return counts.get("occupancy_pct", 0) * counts.get("multiprocessors_pct", 0) / 100
