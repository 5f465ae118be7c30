"""Running a contender once, on poisoned memory, and holding its result against a reference."""

import gc
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from gpukit.device import layout
from gpukit.device.arrays import POISON, View, view_of
from gpukit.device.choice import current
from gpukit.device.seam import Watch, watching
from gpukit.errors import OutOfMemoryError, UnavailableError
from gpukit.measure.timer import Work
from gpukit.results.timing import Launch, Timing

# Takes a contender's result. It fails by raising AssertionError or by returning False,
# and may return the error that it measured.
Check = Callable[[Any], Any]

# Of the largest expected magnitude: room for a few roundings, and for the order of a long sum.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def matches(expected: Any, tolerance: float | None = None) -> Check:
    """A check that a result equals ``expected``: an array, or a tuple of arrays.

    No element may be off by more than ``tolerance`` times the largest expected magnitude.
    The default depends on the result's dtype, and is zero for integers.
    """
    wanted = [layout.to_host(part) for part in _parts(expected)]

    def check(result: Any) -> float:
        if result is None:
            raise AssertionError("it returned None: a contender must return its output")
        found = _parts(result)
        if len(found) != len(wanted):
            raise AssertionError(f"it returned {len(found)} arrays, not {len(wanted)}")
        pairs = zip(found, wanted, strict=True)
        return max(_error(layout.to_host(got), want, tolerance) for got, want in pairs)

    return check


def _parts(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple) else [result]


def _error(found: np.ndarray, wanted: np.ndarray, tolerance: float | None) -> float:
    if found.shape != wanted.shape:
        raise AssertionError(f"its result has shape {found.shape}, not {wanted.shape}")
    floating = found.dtype.name in TOLERANCES
    grain = float(ml_dtypes.finfo(found.dtype).smallest_subnormal) if floating else 0.0
    allowed = TOLERANCES.get(found.dtype.name, 0.0) if tolerance is None else tolerance
    with np.errstate(invalid="ignore"):
        got, want = found.astype(np.float64), wanted.astype(np.float64, copy=False)
        gap = np.abs(got - want).max(initial=0)
    if not np.isfinite(gap):
        finite = np.isfinite(want)
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        if wrong := np.count_nonzero(~np.where(finite, np.isfinite(got), same)):
            count = f"{wrong:,} of {want.size:,} elements"
            raise AssertionError(f"{count} are unwritten, or wrongly NaN or infinite")
        gap, want = np.abs(got[finite] - want[finite]).max(initial=0), want[finite]
    scale = max(want.max(initial=0), -want.min(initial=0)) or 1.0
    error = float(gap / scale)
    if error > allowed + grain / scale:
        raise AssertionError(f"relative error {error:.2g}, where {allowed:.2g} is allowed")
    return error


def examine(work: Work, check: Check | None) -> tuple[Timing, Watch]:
    """Whether ``work`` runs here and is right, and what it launches. This also warms it up."""
    watch = Watch()
    try:
        first = work()
        if check:
            # The next result may reuse this memory, which must not hold the right answer.
            _poison(first)
        del first
        with watching() as watch:
            result = work()
        current().synchronize()
    except UnavailableError as error:
        return Timing(status="unavailable", note=str(error)), watch
    except OutOfMemoryError as error:
        note = str(error)
    else:
        return _judge(result, check, watch), watch
    gc.collect()
    return Timing(status="skipped", note=note), watch


def _judge(result: Any, check: Check | None, watch: Watch) -> Timing:
    timing = Timing(status="checked", launches=_launches(watch))
    if watch.launches:
        timing.extra_bytes = max(watch.peak - sum(v.nbytes for v in _on_device(result)), 0)
    if check is None:
        return timing
    try:
        verdict = check(result)
        if isinstance(verdict, bool | np.bool_):
            if not verdict:
                raise AssertionError("the check returned False")
        elif verdict is not None:
            timing.error = float(verdict)
            if not math.isfinite(timing.error):
                raise AssertionError(f"the check measured an error of {verdict}")
    except AssertionError as error:
        note = " ".join(str(error).split())[:200] or "the check failed"
        timing.status, timing.note, timing.error = "wrong", note, None
    return timing


def _on_device(result: Any) -> list[View]:
    arrays = [part for part in _parts(result) if hasattr(part, "shape")]
    return [view for part in arrays if not (view := view_of(part, "result")).on_host]


def _poison(result: Any) -> None:
    current().synchronize()
    for view in _on_device(result):
        if view.strides is None:
            current().fill(view.ptr, POISON, view.nbytes)
        else:
            poison = np.full(view.dtype.itemsize, POISON, np.uint8).view(view.dtype)
            one = layout.dense(view_of(poison, "poison"))
            layout.copy(one._replace(shape=view.shape, strides=(0,) * len(view.shape)), view)


def _launches(watch: Watch) -> list[Launch]:
    distinct = {(id(function), geometry): (source, function, geometry)
                for source, function, geometry in watch.launches}  # fmt: skip
    return [
        Launch(
            kernel=source.name,
            file=source.label,
            blocks=math.prod(geometry.grid),
            threads=math.prod(geometry.block),
            cluster=geometry.cluster,
            **function.resources(geometry),
        )
        for source, function, geometry in distinct.values()
    ]
