"""Finding a notebook, checking its parameters, and running it through papermill."""

import json
import logging
import shlex
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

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

    @property
    def name(self) -> str:
        return self.path.stem

    def values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the given parameters that this notebook has, in the types that it declares."""
        known = {key: value for key, value in given.items() if key in self.parameters}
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
    tagged = [cell.source for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    if not tagged:
        raise UsageError(f"{name} has no cell tagged `parameters`: add one, even if it is empty.")
    if path.stem == "index":
        raise UsageError("A notebook cannot be called index: that is the list of reports.")
    title = (
        cells[0].source.partition("\n")[0].lstrip("# ") if cells[0].cell_type == "markdown" else ""
    )
    return Notebook(path.resolve(), title, declared(tagged[0]))


def require_known(keys: Iterable[str], chosen: Sequence[Notebook]) -> None:
    """Each key must be a parameter of at least one of the notebooks."""
    known = dict.fromkeys(key for notebook in chosen for key in notebook.parameters)
    if stranger := next((key for key in keys if key not in known), None):
        raise unknown("parameter", stranger, known)
    if len({notebook.name for notebook in chosen}) < len(chosen):
        raise UsageError("Two of these notebooks have one name, so their reports would collide.")


def command_for(notebook: Notebook, values: Mapping[str, Any]) -> str:
    ours = notebook.path.parent == files.NOTEBOOKS
    words = ["gpukit", "run", notebook.name if ours else notebook.path.name]
    for key, value in values.items():
        if key not in PATHS and value != notebook.parameters[key].default:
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


def run(notebook: Notebook, values: Mapping[str, Any], folder: Path) -> Summary | None:
    """Execute it, and only then replace its page and executed copy in ``folder``."""
    with tempfile.TemporaryDirectory(prefix="gpukit") as scratch:
        # A blocking manager would wait for ever on a kernel that has died.
        manager = AsyncKernelManager(kernel_spec_manager=_ThisPython(folder))
        if sys.platform != "win32":
            manager.transport, manager.ip = "ipc", str(Path(scratch) / "kernel")
        draft = Path(scratch) / "executed.ipynb"
        source = nbformat.reads(notebook.path.read_text("utf-8-sig"), as_version=4)
        source.metadata.setdefault("kernelspec", {"name": "python3", "display_name": "Python 3"})
        logging.getLogger("papermill").setLevel(logging.CRITICAL)
        try:
            executed = papermill.execute_notebook(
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
        except papermill.PapermillExecutionError as error:
            failed = folder / f"{notebook.name}.failed.ipynb"
            files.write_atomically(failed, draft.read_bytes())
            raise RunError(f"{error.ename}: {error.evalue}\nThe traceback is in {failed}") from None
        except RuntimeError as error:
            raise RunError(
                f"{error}. The same command carries on from the finished cases."
            ) from None
        finally:
            if manager.has_kernel:
                run_sync(manager.shutdown_kernel)()

    executed.metadata.pop("papermill", None)  # it holds this machine's paths
    page = export.page(executed, notebook.path, command_for(notebook, values))
    files.write_atomically(folder / f"{notebook.name}.ipynb", nbformat.writes(executed))
    files.write_atomically(folder / f"{notebook.name}.html", page)
    (folder / f"{notebook.name}.failed.ipynb").unlink(missing_ok=True)
    export.write_index(folder)
    return export.summary_of(executed)
