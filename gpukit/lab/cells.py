"""A notebook's cells: which one is running, whether it has run before, and ``%%kernel``.

JupyterLab and Colab send the id of each cell that they run, and JupyterLab those that were deleted.
papermill sends none, but runs each cell once and in order. A terminal sends none either, and there
any line may repeat an earlier one.
"""

import difflib
import shlex
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from gpukit import digests
from gpukit.device.kernel import Kernel
from gpukit.digests import track_reads
from gpukit.errors import NoGPUError, UsageError


class Cell(NamedTuple):
    id: str = ""  # It is empty if the front end gives none.
    run: int = 0  # This counts the cells that have been run so far.
    in_order: bool = True  # Cells run once each, as in a script or under papermill.
    first_run: int = 0  # When the cell first ran stands for its place in the notebook.
    last_run: int | None = None  # The cell ran, or may have run, at this count before.

    def leads_to(self, other: "Cell", since: int) -> bool:
        """Say whether this is a cell above ``other`` that is being run again.

        ``since`` is the count at which the experiment began.
        """
        if self.last_run is None:
            return False
        if not self.id:
            return True
        return self.first_run < other.first_run or since < self.last_run < other.run


class Listener(Protocol):
    def cell_begins(self, cell: Cell, deleted: Collection[str]) -> None: ...

    def cell_ends(self, succeeded: bool) -> None: ...

    def kernel_defined(self, name: str, old: str, new: str) -> None: ...


listeners = weakref.WeakSet[Listener]()
_trackers = weakref.WeakKeyDictionary[Any, "_Tracker"]()


def running(shell: Any) -> Cell:
    return follow(shell).cell if shell else Cell()


def follow(shell: Any) -> "_Tracker":
    """Start to follow the shell's cells, from the one that is running now."""
    if shell not in _trackers:
        _trackers[shell] = _Tracker(shell)
    return _trackers[shell]


class _Tracker:
    def __init__(self, shell: Any) -> None:
        self._kernel = getattr(shell, "kernel", None)
        self._magics = shell.magics_manager.registry
        # These are the cells that ran with no id, or before we listened.
        self._nameless: list[str] = shell.user_ns.get("In", [])[1:-1]
        self._named: dict[str, Cell] = {}
        self._namespace = shell.user_ns
        self._bound = {name: (id(value), "") for name, value in self._namespace.items()}
        self.cell = Cell()
        self._move_to(None, "")
        shell.events.register("pre_run_cell", self._begins)
        shell.events.register("post_run_cell", self._ends)

    def definers(self) -> dict[str, str]:
        for name, value in self._namespace.copy().items():
            if self._bound.get(name, (None,))[0] != id(value):
                self._bound[name] = id(value), self.cell.id
        return {name: cell for name, (_, cell) in self._bound.items() if cell}

    def _request(self) -> dict[str, Any]:
        return dict(self._kernel.get_parent()) if self._kernel else {}

    def _move_to(self, name: str | None, text: str) -> None:
        metadata = self._request().get("metadata", {})
        name = name or metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
        unattended = self._request().get("content", {}).get("allow_stdin") is False
        run = self.cell.run + 1
        self.cell = Cell(name or "", run, in_order=unattended and not name, first_run=run)
        if earlier := self._named.get(self.cell.id):
            self.cell = self.cell._replace(first_run=earlier.first_run, last_run=earlier.run)
        elif not self.cell.in_order and difflib.get_close_matches(text, self._nameless, 1):
            self.cell = self.cell._replace(first_run=0, last_run=0)
        if name:
            self._named[name] = self.cell
        else:
            self._nameless.append(text)

    def _begins(self, info: Any) -> None:
        self._move_to(info.cell_id, info.raw_cell)
        autoreload = getattr(self._magics.get("AutoreloadMagics"), "_reloader", None)
        if autoreload and autoreload.enabled:  # It may patch a module in place, with no new import.
            for name in list(digests.imported) if autoreload.check_all else autoreload.modules:
                digests.imported.pop(name, None)
        deleted = self._request().get("metadata", {}).get("deletedCells", [])
        for listener in list(listeners):
            listener.cell_begins(self.cell, deleted)

    def _ends(self, result: Any) -> None:
        self.definers()
        digests.users_modules()  # This takes the digests of those that the cell imported.
        for listener in list(listeners):
            listener.cell_ends(result is None or result.success)


def _compiled(kernel: Kernel) -> str:
    """Compile the kernel, and return a digest of its machine code."""
    with track_reads() as compiled:
        kernel.resources()
    ((_, digest),) = compiled.machine_code
    return digest


def load_ipython_extension(shell: Any) -> None:
    machine_code: dict[str, str] = {}

    def kernel(line: str, cell: str) -> Kernel:
        """``%%kernel NAME [DEFINE=VALUE ...]``: compile this cell's CUDA, and call it NAME."""
        name, *settings = shlex.split(line) or [""]
        shell.user_ns.pop(name, None)  # If this cell fails, the name must not run the old kernel.
        if not name.isidentifier() or not all("=" in each for each in settings):
            raise UsageError("write `%%kernel NAME`, and then any defines as KEY=VALUE")
        # The blank line stands for the magic's own, so that errors count lines as the cell does.
        made = Kernel(f"\n{cell}", name, **dict(each.split("=", 1) for each in settings))
        shell.user_ns[name] = made
        new = ""  # If it does not compile, what was swept under its name is out of date too.
        try:  # It is compiled now, so that an error belongs to this cell.
            new = _compiled(made)
        except NoGPUError:
            from gpukit.lab.replay import emulated

            new = emulated(lambda: _compiled(made))
        finally:
            if name in machine_code and not running(shell).in_order:
                for listener in list(listeners):
                    listener.kernel_defined(name, machine_code[name], new)
            machine_code[name] = new
        return made

    follow(shell)
    shell.register_magic_function(kernel, "cell")
