"""PyTorch, torch.compile and Liger as contenders. One that cannot run becomes a row saying why."""

import functools
import importlib
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from gpukit.device.current import current, on_gpu
from gpukit.device.interface import Work
from gpukit.errors import UnavailableError

# Given the inputs as tensors, prepares the peer outside the timing and returns the work to time.
Recipe = Callable[..., Work]


def library(name: str) -> Any:
    # In a notebook, PyTorch's compiler asks for widgets for a progress bar that it never shows.
    warnings.filterwarnings("ignore", "IProgress not found")
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnavailableError(f"{name.partition('.')[0]} is not installed") from error


def pytorch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a contender for a race with ``args``, whose arrays ``function`` gets as tensors."""
    return functools.partial(_call_on_tensors, function)


def _call_on_tensors(function: Callable[..., Any], *arrays: Any) -> Any:
    return function(*map(_torch_on_gpu().from_dlpack, arrays))


def _torch_on_gpu() -> Any:
    torch = sys.modules.get("torch") or library("torch")
    if not (on_gpu() and torch.cuda.is_available()):
        raise UnavailableError("PyTorch has no GPU here")
    return torch


def eager(function: Callable[..., Any]) -> Recipe:
    return lambda *tensors: functools.partial(function, *tensors)


def compiled(function: Callable[..., Any]) -> Recipe:
    def recipe(*tensors: Any) -> Work:
        torch = library("torch")
        # Inductor tells its own developers how it chose to split a long row.
        warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")
        torch.compiler.reset()  # Without this, it would quietly run eagerly after a few shapes.
        inductor = library("torch._inductor.compile_fx").compile_fx
        has_compiled = False

        def backend(graph: Any, inputs: Any) -> Any:
            nonlocal has_compiled
            has_compiled = True
            return inductor(graph, inputs)

        optimised = torch.compile(function, backend=backend, dynamic=False, fullgraph=True)

        def work() -> Any:
            result = optimised(*tensors)
            if not has_compiled:  # It is so for bfloat16 on a T4, or if it has been switched off.
                raise UnavailableError("torch.compile compiled nothing, and ran it eagerly")
            return result

        return work

    return recipe


def peer(recipe: Recipe, arrays: Sequence[Any]) -> Work:
    """Return the recipe's work on the same device memory that our variants read.

    The recipe runs now, so that what it prepares is part of the set-up. If it fails, the work
    raises its error, which makes that the peer's row.
    """
    try:
        return pytorch(recipe)(*arrays)
    except Exception as error:
        return functools.partial(_raise, error.with_traceback(None))


def _raise(error: Exception) -> None:
    raise error


def impatient(work: Work, rival: Work, seconds: float = 0.005, factor: float = 3) -> Work:
    """Return ``work``, unless a call takes over ``seconds`` and ``factor`` times its rival's time.

    It could then not be the fastest peer, and racing it would take most of a run.
    """

    def once(call: Work) -> float:
        call()
        current().synchronize()
        began = time.perf_counter()
        call()
        current().synchronize()
        return time.perf_counter() - began

    @functools.cache
    def screen() -> None:
        if (taken := once(work)) > seconds and taken > factor * once(rival):
            raise UnavailableError(f"far from the fastest peer: one call took {taken * 1e3:.0f} ms")

    def run() -> Any:
        screen()
        return work()

    return run
