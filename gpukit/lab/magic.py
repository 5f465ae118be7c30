"""In IPython, ``import gpukit`` registers the ``%%kernel`` cell magic."""

import shlex
from typing import Any

from gpukit.device.kernel import Kernel
from gpukit.digests import track_reads
from gpukit.errors import NoGPUError, UsageError
from gpukit.lab import cells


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
        try:  # It is compiled now, so that an error belongs to this cell.
            new = _compiled(made)
        except NoGPUError:
            from gpukit.lab.emulation import emulated

            new = emulated(lambda: _compiled(made))
        if name in machine_code and not cells.running(shell).in_order:
            for listener in list(cells.listeners):
                listener.kernel_defined(name, machine_code[name], new)
        machine_code[name] = new
        return made

    cells.follow(shell)
    shell.register_magic_function(kernel, "cell")
