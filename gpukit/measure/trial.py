"""Everything that one race needs, as an experiment's set-up function hands it over."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gpukit.measure.check import Check
from gpukit.measure.timer import Work


@dataclass(frozen=True)
class Trial:
    """The arguments of ``gpukit.race``, kept for later."""

    contenders: Mapping[str, Work]
    check: Check | None = None
    nbytes: int | None = None
    graph: bool | Collection[str] = False
    wall: bool | Collection[str] = False

    def named(self, option: str) -> set[str]:
        """The contenders that ``graph`` or ``wall`` applies to."""
        chosen = getattr(self, option)
        names = set(self.contenders if chosen is True else chosen or ())
        if unknown := names - set(self.contenders):
            raise ValueError(f"{option} names no contender: {sorted(unknown)}")
        return names
