"""Finding a notebook, checking its parameters, and running it through papermill."""

import json
import logging
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from papermill.translators import PythonTranslator, papermill_translators

from gpukit import files
from gpukit.errors import GpukitError, UsageError
from gpukit.parameters import PATHS, Parameter, convert, declared, unknown
from gpukit.report import export
from gpukit.results.summary import Summary


class RunError(GpukitError):
    """A notebook stopped at an error."""


@dataclass(frozen=True)
class Notebook:
    path: Path
    title: str
    parameters: dict[str, Parameter]
    overwritten: frozenset[str] = frozenset()  # parameters that a later cell sets to a constant

    @property
    def name(self) -> str:
        return self.path.stem

    def values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the given parameters that this notebook has, in the types that it declares."""
        known = {key: value for key, value in given.items() if key in self.parameters}
        if lost := sorted(known.keys() & self.overwritten):
            raise UsageError(
                f"{self.path.name} sets {lost[0]} again after its first parameters cell."
            )
        return {key: convert(key, value, self.parameters[key].type) for key, value in known.items()}


def bundled() -> list[str]:
    return sorted(path.stem for path in files.NOTEBOOKS.glob("*.ipynb"))


def find(name: str) -> Notebook:
    """One of gpukit's notebooks by its name, or any notebook by its path."""
    path = files.NOTEBOOKS / f"{name}.ipynb" if name in bundled() else Path(name)
    if not path.is_file():
        raise unknown("notebook", name, [*bundled(), *map(str, Path().glob("*.ipynb"))])
    try:
        cells = nbformat.reads(path.read_text("utf-8-sig"), as_version=4).cells
    except (OSError, ValueError, AttributeError, nbformat.ValidationError):
        raise UsageError(f"{name} is not a readable Jupyter notebook.") from None
    code = [c for c in cells if "injected-parameters" not in c.metadata.get("tags", [])]
    tagged = [n for n, cell in enumerate(code) if "parameters" in cell.metadata.get("tags", [])]
    if not tagged:
        raise UsageError(f"{name} has no cell tagged `parameters`: add one, even if it is empty.")
    if path.stem == "index":
        raise UsageError("A notebook cannot be called index: that is the list of reports.")
    title = (
        cells[0].source.partition("\n")[0].lstrip("# ") if cells[0].cell_type == "markdown" else ""
    )
    later = (declared(cell.source) for cell in code[tagged[0] + 1 :] if cell.cell_type == "code")
    constants = frozenset(name for cell in later for name, found in cell.items() if found.constant)
    return Notebook(path.resolve(), title, declared(code[tagged[0]].source), constants)


def require_known(keys: Iterable[str], chosen: Sequence[Notebook]) -> None:
    """Each key must be a parameter of at least one of the notebooks."""
    known = dict.fromkeys(key for notebook in chosen for key in notebook.parameters)
    if stranger := next((key for key in keys if key not in known), None):
        if late := next((each for each in chosen if stranger in each.overwritten), None):
            raise UsageError(f"{late.path.name} sets {stranger} outside its first parameters cell.")
        raise unknown("parameter", stranger, known)
    if len({notebook.name for notebook in chosen}) < len(chosen):
        raise UsageError("Two of these notebooks have one name, so their reports would collide.")


def command_for(notebook: Notebook, values: Mapping[str, Any]) -> str:
    ours = notebook.path.parent == files.NOTEBOOKS
    words = ["gpukit", "run", notebook.name if ours else notebook.path.name]
    defaults = {key: parameter.default for key, parameter in notebook.parameters.items()}
    for key, value in values.items():
        if key not in PATHS and json.dumps(value) != json.dumps(defaults[key], default=repr):
            words += ["-p", key, value if isinstance(value, str) else json.dumps(value)]
    return shlex.join(words)


class _ThisPython(KernelSpecManager):
    """Whatever kernel a notebook names, it runs in the environment that gpukit is in."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        # Jupyter expands $NAME in these values.
        env = {"GPUKIT_OUT": str(self._folder).replace("$", "$$")}
        return KernelSpec(argv=argv, language="python", display_name="gpukit", env=env)


class _WithTuples(PythonTranslator):  # type: ignore[misc]
    """papermill would pass a tuple on as text."""

    @classmethod
    def translate(cls, value: Any) -> str:
        if isinstance(value, tuple):
            return f"tuple({cls.translate_list(value)})"
        return str(super().translate(value))


papermill_translators.register("python", _WithTuples)


def _interruptibly(execute: Callable[[], Any], manager: AsyncKernelManager) -> Any:
    """In the main thread, nbclient would take Ctrl-C for itself and report a dead kernel."""
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(execute)
        try:
            return running.result()
        finally:
            while not running.done():
                with suppress(AttributeError, TypeError, ProcessLookupError):  # not started yet
                    os.killpg(manager.provisioner.pgid, signal.SIGKILL)  # type: ignore[union-attr]
                wait([running], timeout=0.1)


def run(notebook: Notebook, values: Mapping[str, Any], folder: Path) -> Summary | None:
    """Execute it, and only then replace its page and executed copy in ``folder``."""
    with tempfile.TemporaryDirectory(prefix="gpukit") as scratch:
        # A blocking manager would wait for ever on a kernel that has died.
        manager = AsyncKernelManager(kernel_spec_manager=_ThisPython(folder))
        manager.transport, manager.ip = "ipc", str(Path(scratch) / "kernel")
        draft = Path(scratch) / "executed.ipynb"
        source = nbformat.reads(notebook.path.read_text("utf-8-sig"), as_version=4)
        source.metadata.setdefault("kernelspec", {"name": "python3", "display_name": "Python 3"})
        logging.getLogger("papermill").setLevel(logging.CRITICAL)

        def execute() -> Any:
            try:
                return papermill.execute_notebook(
                    source,
                    draft,
                    parameters=dict(values),
                    language="python",
                    cwd=notebook.path.parent,
                    progress_bar=False,
                    request_save_on_cell_execute=False,
                    stderr_file=sys.stderr,
                    km=manager,
                )
            finally:
                if manager.has_kernel:
                    run_sync(manager.shutdown_kernel)()

        try:
            executed = _interruptibly(execute, manager)
        except papermill.PapermillExecutionError as error:
            if error.ename == UsageError.__name__:
                raise RunError(error.evalue) from None
            failed = folder / f"{notebook.name}.failed.ipynb"
            files.write_atomically(failed, draft.read_bytes())
            raise RunError(f"{error.ename}: {error.evalue}\nThe traceback is in {failed}") from None
        except RuntimeError as error:
            raise RunError(
                f"{error}. The same command carries on from the finished cases."
            ) from None

    executed.metadata.pop("papermill", None)  # it holds this machine's paths
    summary = export.summary_of(executed)
    if summary and values.get("record"):  # whose parameters were the defaults
        values = {k: v for k, v in summary.parameters.items() if k in notebook.parameters} | {
            **values
        }
    command, index = command_for(notebook, values), files.index_in(folder).name
    page = export.page(executed, notebook.path, command, index)
    files.write_atomically(folder / f"{notebook.name}.ipynb", nbformat.writes(executed))
    files.write_atomically(folder / f"{notebook.name}.html", page)
    (folder / f"{notebook.name}.failed.ipynb").unlink(missing_ok=True)
    export.write_index(folder)
    return summary
