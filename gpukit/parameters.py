"""A notebook's parameters: those that a cell declares, and their values as people type them."""

import ast
import difflib
import json
import pathlib
import re
import reprlib
import typing
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

import yaml
from pydantic import Field, TypeAdapter, ValidationError

from gpukit.errors import UsageError

PATHS = ("record", "out", "corpus")  # These parameters name a place, and are never published.
SOURCES = ("auto", "gpu", "recorded")
INJECTED = "# Parameters\n"  # papermill starts the cell of given values so, and so does gpukit.
MAX_BYTES = 2**20  # This limits a parameter file.

# A parameter's annotation may use these types, as well as Python's own, Literal and Path.
Item = TypeVar("Item")
Size = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0)]
NonEmpty = Annotated[list[Item], Field(min_length=1)]
DType = Literal["float32", "float64", "float16", "bfloat16"]
Direction = Literal["forward", "backward"]

# An annotation is evaluated with these names alone. They are the types that a record can hold.
_TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (int, float, str, bool, list, dict, tuple, Path)},
    **{name: getattr(typing, name) for name in ("Literal", "Optional", "Union", "List", "Tuple")},
    **{"Size": Size, "Count": Count, "NonEmpty": NonEmpty, "DType": DType, "Direction": Direction},
    "typing": typing,
    "pathlib": pathlib,
}
# A default is evaluated with these. A PurePath cannot touch a file.
_PURE = {"Path": PurePath, "pathlib": SimpleNamespace(Path=PurePath)}
_UNKNOWN = object()
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d\d?")
_WORDS = {"None": None, "null": None, "~": None, "True": True, "False": False}


class Assignment(NamedTuple):
    name: str
    annotation: str
    value: ast.expr


class Parameter(NamedTuple):
    type: Any
    annotation: str  # It is empty if the cell gives none that gpukit can read.
    code: str  # This is the default as it is written.
    reads: frozenset[str]  # The default is worked out from these names.
    constant: bool  # The default is known without running the notebook.
    default: Any


def assignments(code: str) -> list[Assignment]:
    """Return a cell's plain assignments. IPython must have turned its magics into Python."""
    found = []
    with suppress(SyntaxError):
        for statement in ast.parse(code).body:
            match statement:
                case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value):
                    found.append(Assignment(name, ast.unparse(annotation), value))
                case ast.Assign([ast.Name(name)], value):
                    found.append(Assignment(name, "", value))
    return found


def declared(code: str) -> dict[str, Parameter]:
    """Return the parameters that a cell sets. Without an annotation, the default gives the type."""
    found: dict[str, Parameter] = {}
    values: dict[str, Any] = dict(_PURE)
    for name, annotation, node in assignments(code):
        annotation = annotation or (found[name].annotation if name in found else "")
        text = ast.unparse(node)
        values[name] = value = _evaluate(text, values)
        kind = _evaluate(annotation, _TYPES)
        if kind is _UNKNOWN or isinstance(kind, str):
            annotation, kind = "", _type_of(value)
        reads = frozenset(n.id for n in ast.walk(node) if isinstance(n, ast.Name)) - set(_PURE)
        constant = not reads and (value is None or _type_of(value) is not Any)
        found[name] = Parameter(kind, annotation, text, reads, constant, value)
    return found


def _evaluate(code: str, names: dict[str, Any]) -> Any:
    try:
        return eval(code, {"__builtins__": {}, **names})
    except Exception:  # It needs a name that only the running notebook has.
        return _UNKNOWN


def _type_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        kinds = {_type_of(item) for item in value}
        item: Any = kinds.pop() if len(kinds) == 1 else Any
        return list[item] if isinstance(value, list) else tuple[item, ...]
    if isinstance(value, PurePath):
        return Path
    return type(value) if isinstance(value, int | float | str | dict) else Any


def convert(name: str, value: Any, kind: Any) -> Any:
    """Return ``value`` as ``kind``. For a list, ``"[1,64]"``, ``"1,64"`` and ``64`` all do."""
    try:
        return TypeAdapter(kind).validate_python(_read_as(kind, value))
    except ValidationError as error:
        first = error.errors()[0]
        why = first["msg"]
        if first["type"] in ("string_type", "path_type") and isinstance(value, int | float):
            why += ". papermill keeps text as it is with -r, and not with -p"
    except (yaml.YAMLError, ValueError) as error:
        why = getattr(error, "problem", None) or str(error)
    raise UsageError(f"parameter {name} cannot be {reprlib.repr(value)}: {why}.")


def _bare(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def _is_sequence(kind: Any) -> bool:
    return (get_origin(_bare(kind)) or kind) in (list, tuple)


def _read_as(kind: Any, value: Any) -> Any:
    """Undo the ways in which people type a value, so that pydantic can check what is left."""
    kind = _bare(kind)
    if get_origin(kind) in (Union, UnionType):
        if value in (None, "None", "null", "~"):
            return None
        others = [each for each in get_args(kind) if each is not NoneType]
        return _read_as(others[0] if len(others) == 1 else Any, value)
    if get_origin(kind) is Literal:
        return next((each for each in get_args(kind) if str(each) == str(value).strip()), value)
    if _is_sequence(kind):
        return _read_items(kind, value)
    if kind in (int, float) and isinstance(value, bool):
        raise ValueError("Input should be a number")
    if kind in (str, Path):
        return str(value) if isinstance(value, PurePath) else value
    if isinstance(value, list):
        return [_read_as(Any, each) for each in value]
    if isinstance(value, dict):
        return {key: _read_as(Any, each) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    if _EXPONENT.fullmatch(value.strip()):
        return int(float(value)) if float(value).is_integer() else float(value)
    return value.strip() if kind in (int, float, bool) else _read_untyped(value)


def _read_untyped(text: str) -> Any:
    """Text becomes a number only if nothing is lost: ``1.10`` and ``007`` stay as they are."""
    if text.startswith(("[", "{")):
        return _read_as(Any, _parse(text))
    with suppress(ValueError):
        if json.dumps(value := json.loads(text)) == text and not isinstance(value, str):
            return value
    return _WORDS.get(text, text)


def _read_items(kind: Any, value: Any) -> list[Any]:
    item_types = [each for each in get_args(kind) if each is not ...] or [Any]
    if isinstance(value, str):
        if item_types not in ([str], [Path]) or get_origin(kind) is tuple:
            if re.search(r"\d,0\d\d\b", value):
                raise ValueError("A comma separates items, and not thousands")
            value = value.replace("(", "[").replace(")", "]")
        value = _parse(f"[{value}]")
        if len(value) == 1 and isinstance(value[0], list):
            (value,) = value  # The text had brackets of its own.
    items = list(value) if isinstance(value, list | tuple | range) else [value]
    if _is_sequence(item_types[0]) and items and not isinstance(items[0], list | tuple):
        items = [items]  # One shape was given, where a list of shapes is wanted.
    last = len(item_types) - 1
    return [_read_as(item_types[min(n, last)], item) for n, item in enumerate(items)]


def _parse(text: str | bytes) -> Any:
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is longer than {MAX_BYTES >> 20} MB")
    try:
        return yaml.load(text, _TextLoader)
    except RecursionError:
        raise ValueError("it is nested too deep") from None


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar but null as text for its parameter's type to read: YAML itself would
    take ``010`` for 8, ``1:30`` for 90 and ``no`` for False."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # Aliases could make a small text huge.
            raise ValueError("it uses an alias: write the value out")
        return super().compose_node(parent, index)

    def construct_scalar(self, node: Any) -> Any:
        if node.value in ("null", "~") and not node.style:
            return None
        # JSON escapes a character outside the basic plane as two halves.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16")

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise ValueError("it gives a name twice")
        return mapping


def read_file(path: Path) -> dict[str, Any]:
    """Read a YAML or JSON file of names and values."""
    try:
        with path.open("rb") as file:
            content = _parse(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except yaml.reader.ReaderError:
        raise UsageError(f"{path}: not UTF-8 text") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path}: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict | None):
        raise UsageError(f"{path}: expected lines of `name: value`")
    return {str(key): value for key, value in (content or {}).items()}


def unknown(what: str, name: str, known: Iterable[str]) -> UsageError:
    names = list(known)
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)
    hint = f" Did you mean {nearest[0]}? There are: {', '.join(names)}." if nearest else ""
    return UsageError(f"There is no {what} called {name!r}.{hint}")
