"""Running a notebook through papermill, and writing its report."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from pydantic_core import to_jsonable_python

from gpukit import files
from gpukit.errors import GpukitError, UsageError
from gpukit.lab.export import to_measure_again
from gpukit.lab.session import SANITIZER_VARIABLE
from gpukit.lab.settings import NOTEBOOK_VARIABLE
from gpukit.parameters import PATHS
from gpukit.paths import without_passwords, without_paths
from gpukit.report import export
from gpukit.results.summary import Summary
from gpukit.run import sanitizer
from gpukit.run.notebooks import Notebook, parameters_cell

# As it shuts down, ipykernel may log an interrupt, or a write to a socket that it has closed.
_QUIET = "__import__('logging').getLogger('tornado.general').setLevel(50)"
# Importing gpukit starts to follow the cells and the modules that they import, from the first on.
_AT_THE_START = f"--IPKernelApp.code_to_run={_QUIET}; __import__('gpukit') and None"


class RunError(GpukitError):
    """A notebook stopped at an error."""


class _KernelManager(AsyncKernelManager):
    """It adds variables to the kernel's environment. A blocking manager would wait for ever on a
    kernel that has died."""

    variables: dict[str, str]

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        await super().start_kernel(**options | {"env": os.environ | self.variables})


def _interruptibly(execute: Callable[[], Any], manager: AsyncKernelManager) -> Any:
    """In the main thread, nbclient would take Ctrl-C for itself and report a dead kernel."""
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(execute)
        try:
            return running.result()
        finally:
            while not running.done():
                # The kernel may not have started yet, or may have ended already.
                with suppress(AttributeError, TypeError, ProcessLookupError):
                    os.killpg(manager.provisioner.pgid, signal.SIGKILL)  # type: ignore[union-attr]
                wait([running], timeout=0.1)


def run(
    notebook: Notebook, values: dict[str, Any], folder: Path, sanitize: bool | None = None
) -> Summary | None:
    """Execute the notebook, and only then replace its page and executed copy in ``folder``."""
    variables = {
        SANITIZER_VARIABLE: sanitizer.check(notebook, values, sanitize).model_dump_json(),
        NOTEBOOK_VARIABLE: str(notebook.path),
        "GPUKIT_OUT": str(folder),
    }
    executed = _execute(notebook, values, folder, variables)
    parameters_cell(executed).source = notebook.cell  # The values may hold this machine's paths.
    executed.metadata.pop("papermill", None)  # It holds this machine's paths.
    summary = export.summary_of(executed)
    if summary and values.get("record"):  # The record's parameters were the defaults.
        values = {k: v for k, v in summary.parameters.items() if k in notebook.parameters} | values
    command = _command_to_repeat(notebook, values)
    page = export.page(executed, notebook.path, command, files.index_in(folder))
    copy = without_passwords(nbformat.writes(executed))
    files.write_atomically(folder / f"{notebook.name}.ipynb", copy)
    files.write_atomically(folder / f"{notebook.name}.html", page)
    (folder / f"{notebook.name}.failed.ipynb").unlink(missing_ok=True)
    export.write_index(folder)
    return summary


def _command_to_repeat(notebook: Notebook, values: dict[str, Any]) -> str:
    """Return the command for a report's page. It names no folder of this machine."""
    bundled = notebook.path.parent == files.NOTEBOOKS
    changed = {}
    for key, value in values.items():
        parameter = notebook.parameters[key]
        plain = to_jsonable_python(value, fallback=str)
        is_default = parameter.constant and plain == to_jsonable_python(
            parameter.default, fallback=str
        )
        if key not in PATHS and not is_default:
            changed[key] = without_paths(plain)
    return to_measure_again(notebook.name if bundled else notebook.path.name, changed)


def _execute(
    notebook: Notebook, values: dict[str, Any], folder: Path, variables: dict[str, str]
) -> Any:
    with tempfile.TemporaryDirectory(prefix="gpukit") as scratch:
        # With no folders to search, the only kernel is that of the environment that gpukit is in.
        manager = _KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        manager.variables = variables
        manager.transport = "ipc"
        manager.ip = str(Path(scratch) / "kernel")
        draft = Path(scratch) / "executed.ipynb"
        source = notebook.with_values(values)
        source.metadata.setdefault("kernelspec", {"name": "python3", "display_name": "Python 3"})
        logging.getLogger("papermill").setLevel(logging.CRITICAL)

        def execute() -> Any:
            try:
                return papermill.execute_notebook(
                    source,
                    draft,
                    language="python",
                    cwd=notebook.path.parent,
                    progress_bar=False,
                    request_save_on_cell_execute=False,
                    stderr_file=sys.stderr,
                    km=manager,
                    extra_arguments=[_AT_THE_START, "--IPKernelApp.log_level=CRITICAL"],
                )
            finally:
                if manager.has_kernel:
                    run_sync(manager.shutdown_kernel)()

        try:
            return _interruptibly(execute, manager)
        except papermill.PapermillExecutionError as error:
            if error.ename == UsageError.__name__:
                raise RunError(error.evalue) from None
            if len(error.traceback) == 1:
                raise RunError(error.traceback[0]) from None
            failed = folder / f"{notebook.name}.failed.ipynb"
            files.write_atomically(failed, without_passwords(draft.read_text("utf-8")))
            raise RunError(f"{error.ename}: {error.evalue}\nThe traceback is in {failed}") from None
        except RuntimeError as error:
            raise RunError(
                f"{error}. The same command carries on from the finished cases."
            ) from None
