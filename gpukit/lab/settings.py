"""What a running notebook asks of its experiment: the parameters, and the GPU or a record.

The parameters are those of the parameters cell. A kernel sees no tags, so that cell is known by the
saved notebook, and its values are read from its latest run in IPython's history.
"""

import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import psutil
from IPython.core.inputtransformer2 import TransformerManager
from pydantic_core import to_jsonable_python

from gpukit import files
from gpukit.device import doctor
from gpukit.device.current import emulator_requested
from gpukit.errors import UsageError
from gpukit.lab.cells import running
from gpukit.parameters import INJECTED, SOURCES, Parameter, assignments, convert, declared, unknown
from gpukit.results.record import load

NOTEBOOK_VARIABLE = "JPY_SESSION_NAME"  # Jupyter puts the notebook's path here, as gpukit run does.
_SETTINGS = ("source", "record", "out", "seed", "cold")  # Every experiment reads these.


class Settings(NamedTuple):
    namespace: dict[str, Any]
    values: dict[str, Any]
    declared: list[str]  # These are in the parameters cell, so a command can set them.
    injected: list[str]  # These were set by the command that runs the notebook.
    record: Path | None  # This is re-analysed, in place of measuring.


def read_settings(name: str, namespace: dict[str, Any] | None, shell: Any) -> Settings:
    """Read an experiment's settings from a notebook's globals, or from a plain dict.

    A record that the command has named gives the parameters their defaults.
    """
    if namespace is None:  # What a command has set must still count.
        was_given = shell and any(cell.startswith(INJECTED) for cell in shell.user_ns["In"])
        namespace = shell.user_ns if was_given else {}
    cell: dict[str, Parameter] = {}
    given: dict[str, Any] = {}
    values = namespace
    if "In" in namespace:
        codes = _latest_run(namespace["In"], _tagged_cell(name), running(shell).in_order)
        cell, injected = map(declared, codes)
        cell |= {key: each for key, each in injected.items() if key not in cell}
        given = {key: _value_of(key, each, namespace) for key, each in injected.items()}
        changed = {key for key in injected if injected[key].code != cell[key].code}
        values = _apply(cell, given, changed, namespace)
    record = record_to_replay(name, values.get("source", "auto"), values.get("record", ""))
    if record:
        stored = load(record).parameters
        if "record" in given:
            kept = (key for key in stored if key in cell and cell[key].reads.isdisjoint(given))
            defaults = {key: stored[key] for key in kept if key not in given}
            namespace |= defaults
            changed = {key for key in defaults if defaults[key] != values.get(key)}
            values = _apply(cell, defaults | given, changed, namespace)
        for key, default in (("seed", 0), ("cold", True)):
            if (value := values.get(key, default)) != stored.get(key, value):
                raise UsageError(
                    f"The record has {key} {stored[key]}. Only a GPU can measure {value}."
                )
    return Settings(namespace, values, [key for key in values if key in cell], list(given), record)


def without_gpu() -> bool:
    return emulator_requested() or not doctor.gpu_present()


def record_to_replay(name: str, source: str, record: str) -> Path | None:
    """Return the record to re-analyse, or None to measure.

    A GPU whose software is broken is an error, so that nobody takes a record for their own times.
    """
    if source not in SOURCES:
        raise unknown("source", source, SOURCES)
    if record and source == "gpu":
        raise UsageError("a record is for re-analysis: it cannot go with source 'gpu'")
    if record:
        return Path(record) / f"{name}.json" if Path(record).is_dir() else Path(record)
    published = files.PUBLISHED / f"{name}.json"
    if source == "recorded" and not published.exists():
        raise UsageError(f"No record of {name} is published: name one with `-p record FILE`.")
    if source == "recorded" or (source == "auto" and without_gpu() and published.exists()):
        return published
    if not emulator_requested():
        doctor.require_gpu()
    return None


def _apply(
    cell: dict[str, Parameter], given: dict[str, Any], changed: set[str], namespace: dict[str, Any]
) -> dict[str, Any]:
    """Return the parameters' values, and give the notebook's variables their declared types.

    Plain papermill passes ``-p sizes "[1,64]"`` on as text. It also sets a value only after the
    cell has run, so the defaults that depend on a ``changed`` one are worked out again here.
    """
    values = {}
    for name, parameter in sorted(cell.items(), key=lambda item: item[0] not in given):
        if name not in namespace:
            continue
        if name not in given and parameter.reads & changed and name not in parameter.reads:
            namespace[name] = eval(parameter.code, namespace)
            changed.add(name)
        value = typed = given[name] if name in given else _value_of(name, parameter, namespace)
        if name in given or parameter.annotation:
            value = convert(name, typed, parameter.type)
            # A later cell may have put something else under the name, and that must stay.
            if namespace[name] is typed or repr(namespace[name]) == repr(typed):
                namespace[name] = value
        elif not (is_setting(name, value) if name in _SETTINGS else _is_numeric(parameter)):
            continue
        values[name] = to_jsonable_python(value, fallback=str)
    return {name: values[name] for name in cell if name in values}


def _value_of(name: str, parameter: Parameter, namespace: dict[str, Any]) -> Any:
    return parameter.default if parameter.constant else namespace.get(name)


def _is_numeric(parameter: Parameter) -> bool:
    """Text that nobody annotated or gave stays out of the record, since it may be a token."""
    return parameter.constant and not re.search("['\"]", parameter.code)


def is_setting(name: str, value: Any) -> bool:
    """The names are common: ``source`` may hold a kernel's text, and ``out`` a plot's file name."""
    if name in ("seed", "cold"):
        return isinstance(value, int)
    if name == "source":
        return isinstance(value, str) and value in SOURCES
    return isinstance(value, str | PurePath) and Path(value).suffix in ("", ".json")


def _latest_run(history: Sequence[str], tagged: str | None, in_order: bool) -> tuple[str, str]:
    """Return the parameters cell as it last ran, and the cell of given values that followed it.

    The cell may have been edited since it was saved. It is taken to be the same one as long as it
    makes most of the same declarations. Cells that run ``in_order`` run only once.
    """
    known = _declarations(_likeliest_cell(history) if tagged is None else tagged)
    found = injected = previous = ""
    for code in history:
        made = _declarations(code)
        if previous is found and code.startswith(INJECTED) and not any(note for _, note in made):
            injected = code
        elif 2 * len(made & known) > len(known) and not (in_order and found):
            found, injected, known = code, "", made
        previous = code
    return found, injected


def _declarations(code: str) -> set[tuple[str, str]]:
    return {(each.name, each.annotation) for each in assignments(code)}


def _names(code: str) -> set[str]:
    return {each.name for each in assignments(code)}


def _likeliest_cell(history: Sequence[str]) -> str:
    """Find the parameters cell where no tag is to be had, as on Colab.

    It is the one before papermill's. Otherwise it is the one with the most settings and
    annotations, among those that ran before the first experiment began.
    """

    def weight(code: str) -> int:
        return sum(bool(note) + (name in _SETTINGS) for name, note in _declarations(code))

    for before, code in itertools.pairwise(history):
        if code.startswith(INJECTED) and _names(code) <= _names(before):
            return before
    began = next((n for n, code in enumerate(history) if "Experiment(" in code), len(history))
    return max(["", *history[: began + 1]], key=weight)


def _tagged_cell(name: str) -> str | None:
    path = notebook_file(name)
    for cell in _saved(path).get("cells", []) if path else []:
        if "parameters" in cell["metadata"].get("tags", []):
            return as_python("".join(cell["source"]))
    return None


def as_python(cell: str) -> str:
    """Turn a cell's magics and shell commands into Python, as IPython does before it runs it."""
    return str(TransformerManager().transform_cell(cell))


def notebook_file(name: str) -> Path | None:
    """Find the saved notebook that begins the experiment of this name.

    Jupyter does not tell a kernel that its notebook was renamed, and papermill tells it nothing.
    """
    session = Path(os.environ.get(NOTEBOOK_VARIABLE, ""))
    begins_it = re.compile(rf"Experiment\(\s*[\"']{re.escape(name)}[\"']")
    for path in (session, *_other_notebooks()):
        saved = _saved(path)
        is_output = path != session and "papermill" in saved.get("metadata", {})
        cells = ("".join(cell["source"]) for cell in saved.get("cells", []))
        if not is_output and any(map(begins_it.search, cells)):
            return path.resolve()
    return session.resolve() if _saved(session) else None


def _other_notebooks() -> Iterator[Path]:
    with suppress(psutil.Error):
        yield from map(Path, psutil.Process(os.getppid()).cmdline())
    yield from sorted(filter(Path.is_file, Path().glob("*.ipynb")), key=os.path.getmtime)[::-1]


def _saved(path: Path) -> dict[str, Any]:
    """Read a notebook as plain JSON, since importing nbformat would delay its first cell."""
    with suppress(OSError, ValueError):
        if path.suffix == ".ipynb":
            return dict(json.loads(path.read_bytes()))
    return {}
