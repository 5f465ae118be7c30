"""``gpukit.Graph``: many launches for the price of one."""

from collections.abc import Callable
from typing import Any

from gpukit.device.current import current


class Graph:
    """The launches of ``work``, captured once. Each call replays them and returns the same arrays.

    Work done through gpukit, PyTorch and CuPy is captured. It must not copy to or from the host.
    ``warm_up``, by default ``work`` itself, is run once first, so that kernels are compiled.
    The emulator has no graphs: there, each call runs ``work`` again.
    """

    def __init__(self, work: Callable[[], Any], warm_up: Callable[[], Any] | None = None) -> None:
        self._replay = current().capture(work, warm_up or work)

    def __call__(self) -> Any:
        return self._replay()
