"""Finding a notebook, checking its parameters, and giving it their values."""

import ast
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpukit import files
from gpukit.errors import UsageError
from gpukit.lab.settings import as_python, is_setting, record_to_replay, without_gpu
from gpukit.parameters import INJECTED, PATHS, Parameter, assignments, convert, declared, unknown
from gpukit.results.record import load


@dataclass(frozen=True)
class Notebook:
    path: Path
    title: str
    parameters: dict[str, Parameter]
    overwritten: frozenset[str]  # A later cell sets these to a constant.
    cell: str  # This is the text of the parameters cell.

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def experiment(self) -> str:
        """Records go by this name, which a copy of the notebook keeps."""
        code = (cell.source for cell in _read(self.path).cells if cell.cell_type == "code")
        found = re.search(r"""Experiment\(\s*["'](.+?)["']""", "\n".join(code))
        return found[1] if found else self.name

    def values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of the parameters that this notebook has, in the types that it declares."""
        known = {key: value for key, value in given.items() if key in self.parameters}
        if lost := sorted(known.keys() & self.overwritten):
            raise UsageError(
                f"{self.path.name} sets {lost[0]} again after its first parameters cell."
            )
        return {key: convert(key, value, self.parameters[key].type) for key, value in known.items()}

    def with_values(self, values: Mapping[str, Any]) -> Any:
        """Return the notebook with these values in its parameters cell.

        They also follow it in a cell of their own, as papermill gives them.
        """
        from nbformat import v4

        node = v4.upgrade(_read(self.path))
        if values:
            node.cells = [each for each in node.cells if not _has_tag(each, "injected-parameters")]
            cell = parameters_cell(node)
            cell.source = _with_defaults(as_python(cell.source), values)
            code = INJECTED + "".join(f"{key} = {_as_code(each)}\n" for key, each in values.items())
            injected = v4.new_code_cell(code, metadata={"tags": ["injected-parameters"]})
            node.cells.insert(node.cells.index(cell) + 1, injected)
        return node


def _read(path: Path) -> Any:
    import nbformat  # It takes seconds, which a process under compute-sanitizer need not spend.

    try:
        return nbformat.reads(path.read_text("utf-8-sig"), as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError):
        raise UsageError(f"{path} is not a readable Jupyter notebook.") from None


def _with_defaults(code: str, values: Mapping[str, Any]) -> str:
    """Return a cell with these values in place of its own, so that all that uses them follows."""
    lines = code.encode().splitlines(keepends=True)  # The parser counts columns in bytes.
    for name, _, old in reversed(assignments(code)):
        if name in values and old.end_lineno:
            before = lines[old.lineno - 1][: old.col_offset]
            after = lines[old.end_lineno - 1][old.end_col_offset :]
            lines[old.lineno - 1 : old.end_lineno] = [
                before + _as_code(values[name]).encode() + after
            ]
    return b"".join(lines).decode()


def _as_code(value: Any) -> str:
    match value:
        case list():
            return f"[{', '.join(map(_as_code, value))}]"
        case tuple():
            return f"({''.join(f'{_as_code(each)}, ' for each in value)})"
        case dict():
            return f"{{{', '.join(f'{key!r}: {_as_code(each)}' for key, each in value.items())}}}"
        case Path():
            return f"__import__('pathlib').Path({str(value)!r})"
    return ast.unparse(ast.Constant(value))


def parameters_cell(node: Any) -> Any:
    return next((cell for cell in node.cells if _has_tag(cell, "parameters")), None)


def _has_tag(cell: Any, tag: str) -> bool:
    return tag in cell.metadata.get("tags", [])


def discussions() -> list[str]:
    """Return the notebooks that `gpukit run` runs when none is named."""
    return [name for name in bundled() if name != "shape_atlas"]


def bundled() -> list[str]:
    return sorted(path.stem for path in files.NOTEBOOKS.glob("*.ipynb"))


def find(name: str) -> Notebook:
    """Find one of gpukit's notebooks by its name, or any notebook by its path."""
    path = files.NOTEBOOKS / f"{name}.ipynb" if name in bundled() else Path(name)
    if not path.is_file():
        raise unknown("notebook", name, [*bundled(), *map(str, Path().glob("*.ipynb"))])
    node = _read(path)
    if (tagged := parameters_cell(node)) is None:
        raise UsageError(f"{name} has no cell tagged `parameters`: add one, even if it is empty.")
    if path.stem == "index":
        raise UsageError("A notebook cannot be called index: that is the list of reports.")
    first = node.cells[0]
    title = first.source.partition("\n")[0].lstrip("# ") if first.cell_type == "markdown" else ""
    constants = frozenset(
        key
        for cell in node.cells[node.cells.index(tagged) + 1 :]
        if cell.cell_type == "code" and not _has_tag(cell, "injected-parameters")
        for key, found in declared(as_python(cell.source)).items()
        if found.constant
    )
    return Notebook(
        path.resolve(), title, declared(as_python(tagged.source)), constants, tagged.source
    )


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


def _own_out(notebook: Notebook) -> Path | None:
    """Return the folder for results that the notebook's parameters cell names, if it names one."""
    out = notebook.parameters.get("out")
    if out and out.constant and out.default and is_setting("out", out.default):
        return notebook.path.parent / out.default
    return None


def prepare(
    names: Sequence[str], given: dict[str, Any], out: Path | None
) -> tuple[list[tuple[Notebook, dict[str, Any]]], Path]:
    """Return each notebook with its values, and the folder for results.

    Whatever can be refused is refused here, before the first notebook runs.
    """
    chosen = [find(name) for name in dict.fromkeys(names or discussions())]
    source = given.pop("source", None)
    require_known(given, chosen)
    for key in filter(given.get, PATHS):  # A notebook runs in its own folder, and not in ours.
        given[key] = str(Path(str(given[key])).resolve())
    named_out = given.pop("out", None)
    own_out = _own_out(chosen[0]) if len(chosen) == 1 else None
    folder = Path(out or named_out or own_out or files.runs_folder()).resolve()
    plans = []
    replaying = source == "recorded" or (source in (None, "auto") and without_gpu())
    for notebook in chosen:
        unpublished = not (files.PUBLISHED / f"{notebook.experiment}.json").exists()
        if replaying and unpublished and not names and not given.get("record"):
            print(f"Leaving out {notebook.name}: no record of it is published, so it needs a GPU.")
            continue
        values = notebook.values(given | ({"source": source} if source else {}))
        if _own_out(notebook):  # The record must lie beside the report.
            values |= notebook.values({"out": str(folder)})
        if notebook.path.parent == folder:
            raise UsageError(f"The executed copy would overwrite {notebook.path}: change --out.")
        if "source" in notebook.parameters:
            wanted = values.get("source", notebook.parameters["source"].default)
            if replayed := record_to_replay(notebook.experiment, wanted, values.get("record", "")):
                load(replayed)  # This refuses a damaged record.
        elif source not in (None, "auto"):
            raise UsageError(f"{notebook.path.name} has no parameter `source` to set.")
        files.require_free(folder, notebook.name, ".html", ".ipynb", ".md", ".csv")
        plans.append((notebook, values))
    files.require_writable(folder)
    return plans, folder
