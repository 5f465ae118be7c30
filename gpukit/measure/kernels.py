"""Finding out which kernels a function launches, and reading their hardware counters.

Both happen apart from the timed samples, and start from the same state as those do.
"""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpukit.device.current import current
from gpukit.device.interface import Raw, Work
from gpukit.device.kernel import builtin, geometry_of
from gpukit.device.tracing import counting
from gpukit.errors import UnavailableError
from gpukit.measure import timer as timing
from gpukit.results.kernels import KernelRun

MOST_COUNTED = 256  # launches; later ones are taken to be like those of their kernel before them
_MARK, _LONGEST_NAME = "gpukit_mark", 140
_RESOURCES = ("registers", "shared_bytes", "local_bytes")
_QUICK_US = 2000  # work under this is traced three times


class Subject:
    """A function, and what brings the GPU to the state that each call starts from."""

    def __init__(self, work: Work, restore: Callable[[], Any], cold: bool, us: float = 0) -> None:
        self._work, self._restore, self._cold = work, restore, cold
        self.repeats = 3 if us < _QUICK_US else 1
        self.order: list[Any] = []  # the key of each launch

    def prepare(self) -> None:
        if not self._cold:
            self._restore()
            self.run()
        self._restore()
        if self._cold:
            timing.timer().flush()
        current().synchronize()

    def run(self) -> None:
        counting.set()
        try:
            self._work()
        finally:
            counting.clear()
        current().synchronize()


def _mark() -> None:
    builtin("measure/empty.cu", _MARK).launch(geometry_of(1, 1))
    current().synchronize()


def trace(subjects: Sequence[Subject]) -> list[list[KernelRun]]:
    """The kernels of each. Launches of a mark set a call's own apart."""
    with current().tracing(calls=False) as seen:
        for subject in subjects:
            for _ in range(subject.repeats):
                subject.prepare()
                _mark()
                subject.run()
                _mark()
    stretches: list[list[Raw]] = [[]]
    for raw in sorted(seen.activities, key=lambda raw: (raw.call, raw.start)):
        if raw.name == _MARK:
            stretches.append([])
        elif raw.kind == "kernel":
            stretches[-1].append(raw)
    if len(stretches) != 1 + 2 * sum(subject.repeats for subject in subjects):
        raise UnavailableError(
            "CUPTI missed some launches: another profiler may have taken it over"
        )
    calls, found = iter(stretches[1::2]), []
    for subject in subjects:
        repeated = [next(calls) for _ in range(subject.repeats)]
        repeated.sort(key=lambda call: sum(raw.end - raw.start for raw in call))
        found.append(_distinct(subject, repeated[len(repeated) // 2]))
    return found


def _distinct(subject: Subject, call: list[Raw]) -> list[KernelRun]:
    kernels: dict[Any, KernelRun] = {}
    subject.order = [(raw.name, raw.launch) for raw in call]
    for key, raw in zip(subject.order, call, strict=True):
        if key not in kernels:
            sizes: Any = dict(zip(_RESOURCES, raw.launch[6:], strict=True))
            sizes |= {"grid": raw.launch[:3], "block": raw.launch[3:6]}
            name = raw.name.removeprefix("void ")[:_LONGEST_NAME]
            kernels[key] = KernelRun(name=name, calls=0, us=0, **sizes)
        kernels[key].calls += 1
        kernels[key].us = round(kernels[key].us + (raw.end - raw.start) / 1000, 3)
    return list(kernels.values())


def count(subject: Subject, kernels: list[KernelRun]) -> None:
    """Gives counters to the kernels that ``trace`` found."""
    if not (order := subject.order[:MOST_COUNTED]):
        raise UnavailableError("it launches no kernel")
    read = current().count(subject.prepare, subject.run, len(order) + 1)
    if len(read) != len(order) + (len(subject.order) > len(order)):
        raise UnavailableError("its launches are inside a graph, or change from call to call")
    alike = defaultdict(list)
    for key, values in zip(order, read, strict=False):
        alike[key].append(values)
    for kernel, key in zip(kernels, dict.fromkeys(subject.order), strict=True):
        means = {
            name: np.mean([each[name] for each in alike[key]]) for name in read[0] if alike[key]
        }
        kernel.counters = {
            name: round(float(mean), 2) if name.endswith("_pct") else round(mean * kernel.calls)
            for name, mean in means.items()
            if 0 <= mean < math.inf
        } or None


@functools.cache
def say_once(missing: str, reason: str) -> None:
    warnings.warn(f"gpukit goes on without {missing}: {reason}", RuntimeWarning, stacklevel=2)
