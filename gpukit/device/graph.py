"""``gpukit.Graph``: many launches for the price of one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gpukit import digests
from gpukit.device import ownership
from gpukit.device.current import current
from gpukit.device.find_arrays import search
from gpukit.device.ownership import Capture, Usage, this_thread
from gpukit.device.watch import watcher
from gpukit.errors import UsageError


class Graph:
    """The launches of ``work``, captured once. Each call replays them and returns the same arrays.

    Work done through gpukit, PyTorch and CuPy is captured, and the graph keeps its arrays alive.
    It must not copy to or from the host, or use the default stream, as GPUArray arithmetic does.
    ``warm_up``, by default ``work`` itself, is run once first, so that kernels are compiled.
    """

    def __init__(self, work: Callable[[], Any], warm_up: Callable[[], Any] | None = None) -> None:
        self._work = work  # Its closure may hold the only references to the inputs.
        self._owned = Capture(Usage())
        with digests.track_reads() as self._made:
            self._launch, self._result = current().capture(work, warm_up or work, self._owning)
        self._owned.uses[self._owned.usage] = True
        # Another library's work reads arrays that we never see, and their names may be rebound.
        self._owned.arrays += [array for _, array in search(work).arrays]

    @contextmanager
    def _owning(self) -> Iterator[None]:
        this_thread.capture = self._owned
        try:
            yield
        finally:
            this_thread.capture = None

    def __call__(self) -> Any:
        digests.note_built(self._made.built)
        # A race would give the time of the old kernel under the name of the edited file.
        if watcher.watch is not None and (edited := digests.changed(self._made.built)):
            raise UsageError(
                f"The graph was captured before {edited[0].name} was edited: capture it again."
            )
        with ownership.borrowing():
            for scope in [] if current().emulated else ownership.library_scopes():
                ownership.borrow(scope)
            for usage, writes in self._owned.uses.items():
                ownership.use(self, usage, writes)
            self._launch()
        return self._result
