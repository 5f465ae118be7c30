"""Finding a notebook, and checking its parameters."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpukit import files
from gpukit.errors import UsageError
from gpukit.lab.record_source import record_to_replay, without_gpu
from gpukit.parameters import PATHS, Parameter, convert, declared, unknown
from gpukit.results.record import load


@dataclass(frozen=True)
class Notebook:
    path: Path
    title: str
    parameters: dict[str, Parameter]
    overwritten: frozenset[str] = frozenset()  # A later cell sets these to a constant.

    @property
    def name(self) -> str:
        return self.path.stem

    def values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of the parameters that this notebook has, in the types that it declares."""
        known = {key: value for key, value in given.items() if key in self.parameters}
        if lost := sorted(known.keys() & self.overwritten):
            raise UsageError(
                f"{self.path.name} sets {lost[0]} again after its first parameters cell."
            )
        return {key: convert(key, value, self.parameters[key].type) for key, value in known.items()}

    def with_values(self, values: Mapping[str, Any]) -> Any:
        """Return the notebook with a cell that sets these values."""
        from papermill.parameterize import parameterize_notebook

        node = _read(self.path)
        node.metadata.papermill = {}
        for cell in node.cells:
            cell.metadata.setdefault("tags", [])
        return parameterize_notebook(node, values, kernel_name="python3", language="python")


def _read(path: Path) -> Any:
    import nbformat  # It takes seconds, which a process under compute-sanitizer need not spend.

    try:
        return nbformat.reads(path.read_text("utf-8-sig"), as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError):
        raise UsageError(f"{path} is not a readable Jupyter notebook.") from None


def bundled() -> list[str]:
    return sorted(path.stem for path in files.NOTEBOOKS.glob("*.ipynb"))


def find(name: str) -> Notebook:
    """Find one of gpukit's notebooks by its name, or any notebook by its path."""
    path = files.NOTEBOOKS / f"{name}.ipynb" if name in bundled() else Path(name)
    if not path.is_file():
        raise unknown("notebook", name, [*bundled(), *map(str, Path().glob("*.ipynb"))])
    cells = _read(path).cells
    code = [c for c in cells if "injected-parameters" not in c.metadata.get("tags", [])]
    tagged = [n for n, cell in enumerate(code) if "parameters" in cell.metadata.get("tags", [])]
    if not tagged:
        raise UsageError(f"{name} has no cell tagged `parameters`: add one, even if it is empty.")
    if path.stem == "index":
        raise UsageError("A notebook cannot be called index: that is the list of reports.")
    title = ""
    if cells[0].cell_type == "markdown":
        title = cells[0].source.partition("\n")[0].lstrip("# ")
    later = (declared(cell.source) for cell in code[tagged[0] + 1 :] if cell.cell_type == "code")
    constants = frozenset(name for cell in later for name, found in cell.items() if found.constant)
    return Notebook(path.resolve(), title, declared(code[tagged[0]].source), constants)


def require_known(keys: Iterable[str], chosen: Sequence[Notebook]) -> None:
    """Each key must be a parameter of at least one of the notebooks."""
    known = dict.fromkeys(key for notebook in chosen for key in notebook.parameters)
    for key in keys:
        if key in known:
            continue
        for notebook in chosen:
            if key in notebook.overwritten:
                name = notebook.path.name
                raise UsageError(f"{name} sets {key} outside its first parameters cell.")
        raise unknown("parameter", key, known)
    if len({notebook.name for notebook in chosen}) < len(chosen):
        raise UsageError("Two of these notebooks have one name, so their reports would collide.")


def prepare(
    names: Sequence[str], given: dict[str, Any], out: Path | None
) -> tuple[list[tuple[Notebook, dict[str, Any]]], Path]:
    """Return each notebook with its values, and the folder for results.

    Whatever can be refused is refused here, before the first notebook runs.
    """
    chosen = [find(name) for name in dict.fromkeys(names or bundled())]
    source = given.pop("source", None)
    require_known(given, chosen)
    for key in filter(given.get, PATHS):  # A notebook runs in its own folder, and not in ours.
        given[key] = str(Path(str(given[key])).resolve())
    named_out = given.pop("out", None)
    folder = Path(out or named_out or files.runs_folder()).resolve()
    plans = []
    replaying = source == "recorded" or (source in (None, "auto") and without_gpu())
    for notebook in chosen:
        unpublished = not (files.PUBLISHED / f"{notebook.name}.json").exists()
        if replaying and unpublished and not names and not given.get("record"):
            print(f"Leaving out {notebook.name}: no record of it is published, so it needs a GPU.")
            continue
        values = notebook.values(given | ({"source": source} if source else {}))
        if notebook.path.parent == folder:
            raise UsageError(f"The executed copy would overwrite {notebook.path}: change --out.")
        if "source" in notebook.parameters:
            wanted = values.get("source", notebook.parameters["source"].default)
            if replayed := record_to_replay(notebook.name, wanted, values.get("record", "")):
                load(replayed)  # This refuses a damaged record.
        elif source not in (None, "auto"):
            raise UsageError(f"{notebook.path.name} has no parameter `source` to set.")
        files.require_free(folder, notebook.name, ".html", ".ipynb", ".md", ".csv")
        plans.append((notebook, values))
    files.require_writable(folder)
    return plans, folder
