"""How each kernel is called, and what its answer is. No size is a multiple of a block."""

import functools
import importlib
import itertools
import runpy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import gpukit
from gpukit import files
from gpukit.device.transfer import to_host
from gpukit.digests import of_text
from mutation.rules import KEPT_WORKSPACE, Variant, sources

N = 1000
ROWS, COLUMNS, DEPTH = 21, 200, 37
BINS = 40
# These return a new array from each call, and the others write to one that lasts.
_FRESH = ("swish", "two_stages", "scan", "scatter", "product", "triton_add", "triton_rows")


class Caller:
    """A caller launches one variant's kernels, and makes the arrays for that."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.block = 64 if variant.change == "another block size" else 128
        self.torch: Any = variant.subject.startswith("triton") and importlib.import_module("torch")
        self._fresh = (variant.subject in _FRESH) != (variant.change == "the other kind of output")
        self._kernels: dict[str, Any] = {}

    def launch(self, name: str, grid: Any, *arguments: Any, block: Any = None) -> None:
        if name not in self._kernels:
            self._kernels[name] = self._compiled(name)
        if self.torch:
            self._kernels[name][grid,](*arguments, BLOCK=self.block)
        else:
            self._kernels[name](*arguments, grid=grid, block=block or self.block)

    def _compiled(self, name: str) -> Any:
        source = self.variant.source
        if not self.torch:
            return gpukit.Kernel(source, name, BLOCK=self.block)
        path = files.cache_folder("mutants") / f"{of_text(source)[:16]}.py"
        files.write_atomically(path, f"import triton\nimport triton.language as tl\n{source}")
        return runpy.run_path(str(path))[name]

    def blocks(self, size: int, each: int = 0) -> int:
        each = each or self.block
        return size // each if self.variant.change == "the tail left out" else -(-size // each)

    def array(self, host: np.ndarray) -> Any:
        return self.torch.from_numpy(host.copy()).cuda() if self.torch else gpukit.to_device(host)

    def empty(self, shape: Any, dtype: str = "float32") -> Any:
        if self.torch:
            return self.torch.empty(shape, dtype=getattr(self.torch, dtype), device="cuda")
        return gpukit.empty(shape, dtype)

    def cleared(self, array: Any) -> Any:
        if self.variant.change != "an output that is not cleared":
            array.zero_() if self.torch else array.set(np.zeros(array.shape, array.dtype))
        return array

    def output(self, lasting: Any) -> Any:
        dtype = str(lasting.dtype).removeprefix("torch.")
        return self.empty(tuple(lasting.shape), dtype) if self._fresh else lasting


class Subject(NamedTuple):
    inputs: dict[str, np.ndarray]
    answer: Callable[..., np.ndarray]  # This takes the inputs, with floats widened.
    call: Callable[..., Any]  # This takes a caller, the output and the inputs.


def _two_stages(caller: Caller, y: Any, x: Any) -> None:
    count = caller.blocks(N)
    partials = caller.empty(count)
    if caller.variant.change == KEPT_WORKSPACE:
        partials = vars(caller).setdefault("workspace", partials)
    caller.launch("first", count, partials, x, N)
    caller.launch("second", 1, y, partials, count, block=1)


def _tiles(name: str, *sizes: int) -> Callable[..., None]:
    def call(caller: Caller, *arrays: Any) -> None:
        grid = caller.blocks(sizes[1], 16), caller.blocks(sizes[0], 16)
        caller.launch(name, grid, *arrays, *sizes, block=(16, 16))

    return call


def _elements(name: str, cleared: bool = False) -> Callable[..., None]:
    def call(caller: Caller, y: Any, *inputs: Any) -> None:
        caller.launch(name, caller.blocks(N), caller.cleared(y) if cleared else y, *inputs, N)

    return call


def _rows(name: str, block: int | None = None) -> Callable[..., None]:
    return lambda caller, *arrays: caller.launch(name, ROWS, *arrays, COLUMNS, block=block)


def _filtered(x: np.ndarray, taps: np.ndarray) -> np.ndarray:
    return np.correlate(np.pad(x, (0, 4)), 1 / taps)


@functools.cache
def subjects() -> dict[str, Subject]:
    rng = np.random.default_rng(0)
    x, z, matrix, a, b = (
        rng.standard_normal(shape, np.float32)
        for shape in (N, N, (ROWS, COLUMNS), (ROWS, DEPTH), (DEPTH, 45))
    )
    which = rng.integers(0, BINS, N, np.int32)
    total = {"x": x + 1}, lambda x: x.sum(keepdims=True)
    scan = {"x": matrix}, lambda x: x.cumsum(1)
    gather = {"x": x, "which": rng.integers(0, N, N, np.int32)}, lambda x, which: x[which]
    return {
        "update": Subject({"y": z, "x": x}, lambda y, x: y / 2 + x, _elements("update")),
        "swish": Subject({"x": x}, lambda x: x / (1 + np.exp(-x)), _elements("swish")),
        "sum": Subject(*total, _elements("sum", cleared=True)),
        "two_stages": Subject(*total, _two_stages),
        "softmax": Subject({"x": matrix}, gpukit.reference.softmax, _rows("softmax")),
        "scan": Subject(*scan, _rows("scan", block=256)),
        "gather": Subject(*gather, _elements("gather")),
        "scatter": Subject(
            {"x": x, "which": which},
            lambda x, which: np.bincount(which, x, BINS),
            _elements("scatter", cleared=True),
        ),
        "histogram": Subject(
            {"which": which},
            lambda which: np.bincount(which, minlength=BINS),
            _elements("histogram", cleared=True),
        ),
        "transpose": Subject({"x": matrix}, np.transpose, _tiles("transpose", ROWS, COLUMNS)),
        "product": Subject({"a": a, "b": b}, np.matmul, _tiles("product", ROWS, 45, DEPTH)),
        "filter": Subject({"x": x, "taps": z[:5] + 4}, _filtered, _elements("filter")),
        "triton_add": Subject({"x": x, "z": z}, np.add, _elements("add")),
        "triton_sum": Subject(*total, _elements("total", cleared=True)),
        "triton_scan": Subject(*scan, _rows("scan")),
        "triton_gather": Subject(*gather, _elements("gather")),
        "triton_rows": Subject(
            {"x": matrix}, lambda x: x / np.linalg.norm(x, axis=1)[:, None], _rows("normalise")
        ),
    }


def trial(variant: Variant, check: str = "array", with_args: bool = True) -> gpukit.Trial:
    """Set the variant beside the right kernel, on the same arrays, as a user would.

    ``check`` is "array" for a fixed answer, "function", or "original" for the right kernel's.
    """
    subject = subjects()[variant.subject]
    original = Caller(Variant(variant.subject, "", sources()[variant.subject], honest=True))
    arrays = [original.array(host) for host in subject.inputs.values()]
    in_place = "y" in subject.inputs

    def answer(y: Any, *inputs: Any) -> np.ndarray:
        on_host = [to_host(array) for array in ([y, *inputs] if in_place else inputs)]
        return subject.answer(*(a.astype(float) if a.dtype.kind == "f" else a for a in on_host))

    expected = answer(*arrays) if in_place else answer(None, *arrays)
    dtype = "float32" if expected.dtype.kind == "f" else "int32"
    args = arrays if in_place else [original.empty(expected.shape, dtype), *arrays]

    def work_of(caller: Caller) -> Callable[..., Any]:
        packed = []
        if caller.variant.change == "packed weights":
            weights = to_host(args[-1])
            packed = [caller.array(weights.T if weights.ndim == 2 else 1 / weights)]

        def output(y: Any, *inputs: Any) -> Any:
            return y if in_place else caller.output(y)

        def work(y: Any, *inputs: Any) -> Any:
            subject.call(caller, y := output(y), *inputs[: len(inputs) - len(packed)], *packed)
            return y

        return bound(_as_called(caller, work, output))

    def bound(function: Callable[..., Any]) -> Callable[..., Any]:
        return function if with_args else functools.partial(function, *args)

    checks = {"array": gpukit.matches(expected), "function": gpukit.matches(bound(answer))}
    works = {"original": work_of(original), "variant": work_of(Caller(variant))}
    return gpukit.Trial(works, checks.get(check, check), args=args if with_args else ())


def _as_called(caller: Caller, work: Callable[..., Any], idle: Callable[..., Any]) -> Any:
    """``idle`` returns the output without launching anything."""
    calls = itertools.count(1)
    kept: list[Any] = []

    def copy(array: Any) -> Any:
        return caller.array(to_host(array))

    def cached(keep: Callable[[Any], Any], *args: Any) -> Any:
        if not kept:
            kept.append(keep(work(*args)))
        return copy(kept[0])

    ways = {
        "a cached result": functools.partial(cached, copy),
        "a result cached on the host": functools.partial(cached, to_host),
        "only the first call launches": lambda *a: work(*a) if next(calls) == 1 else idle(*a),
        "one call in ten does nothing": lambda *a: work(*a) if next(calls) % 10 else idle(*a),
        "a copy on the host": lambda *a: to_host(work(*a)),
    }
    return ways.get(caller.variant.change, work)
