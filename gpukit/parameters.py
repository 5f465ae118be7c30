"""A notebook's parameters: finding them, and reading their values as people type them."""

import ast
import difflib
import re
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

import yaml
from pydantic import Field, TypeAdapter, ValidationError

from gpukit.errors import UsageError

PATHS = ("record", "out", "corpus")  # These parameters name a place, and are never published.
SOURCES = ("auto", "gpu", "recorded")
MOST_BYTES = 2**20  # This and the depth limit a parameter file, or a single value.
MOST_DEPTH = 16

# A parameter's annotation may use these types, as well as Python's own and Literal.
Item = TypeVar("Item")
Size = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0)]
NonEmpty = Annotated[list[Item], Field(min_length=1)]
DType = Literal["float32", "float64", "float16", "bfloat16"]
Direction = Literal["forward", "backward"]

# An annotation is evaluated with these names alone. They are the types that a record can hold.
_TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (int, float, str, bool, list, dict, tuple)},
    **{name: getattr(typing, name) for name in ("Literal", "Optional", "List", "Tuple")},
    "typing": typing,
    "Size": Size,
    "Count": Count,
    "NonEmpty": NonEmpty,
    "DType": DType,
    "Direction": Direction,
}
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")


class Parameter(NamedTuple):
    default: Any
    type: Any
    annotated: bool

    @property
    def constant(self) -> bool:
        return not isinstance(self.default, _Expression)


class _Expression:
    """Stands for a default, such as ``2**20``, whose value only running the notebook can give."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def declared(cell: str) -> dict[str, Parameter]:
    """Return the names that a cell sets. Without an annotation, the value gives the type."""
    try:
        statements = ast.parse(re.sub(r"(?m)^[%!].*$", "", cell)).body
    except SyntaxError:
        return {}
    found: dict[str, Parameter] = {}
    for statement in statements:
        match statement:
            case ast.AnnAssign(
                target=ast.Name(id=name), annotation=note, value=ast.expr() as value
            ):
                kind = _annotated_type(note)
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                kind = None
            case _:
                continue
        try:
            default = ast.literal_eval(value)
        except (ValueError, TypeError):
            default = _Expression(ast.unparse(value))
        if kind is None and name in found and found[name].annotated:
            kind = found[name].type
        found[name] = Parameter(default, kind or _type_of(default), kind is not None)
    return found


def _annotated_type(annotation: ast.expr) -> Any:
    """Evaluate an annotation. Return None for a type that no record holds, such as an array's."""
    try:
        kind = eval(ast.unparse(annotation), {"__builtins__": {}, **_TYPES})
    except (NameError, AttributeError, TypeError):
        return None
    return kind if _can_convert(kind) else None


def _can_convert(kind: Any) -> bool:
    """Say whether text has one reading as this type. For ``int | str`` it has two."""
    kind = _bare(kind)
    origin = get_origin(kind)
    inside = [each for each in get_args(kind) if each not in (..., type(None))]
    if origin in (Union, UnionType):
        return len(inside) == 1 and _can_convert(inside[0])
    if origin in (list, tuple):
        return all(_can_convert(each) for each in inside)
    return origin is Literal or kind in (int, float, str, bool, list, dict, tuple)


def _type_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        kinds = {_type_of(item) for item in value}
        item: Any = kinds.pop() if len(kinds) == 1 else Any
        return list[item] if isinstance(value, list) else tuple[item, ...]
    return type(value) if isinstance(value, int | float | str) else Any


def convert(name: str, value: Any, kind: Any) -> Any:
    """Return ``value`` as ``kind``. For a list, ``"[1,64]"``, ``"1,64"`` and ``64`` all do."""
    try:
        return TypeAdapter(kind).validate_python(_shaped(value, kind))
    except (ValidationError, yaml.YAMLError, TypeError) as error:
        text = f"parameter {name} must be {_spelled(kind)}, not {value!r}"
        first: Any = error.errors()[0] if isinstance(error, ValidationError) else {"type": ""}
        if first["type"] in ("greater_than_equal", "too_short"):
            text += f": {first['msg'].lower().replace('input', 'a value').partition(' after')[0]}"
        raise UsageError(text) from None


def _bare(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def _spelled(kind: Any) -> str:
    """Write a type as an error message shows it."""
    kind = _bare(kind)
    origin = get_origin(kind)
    inside = get_args(kind)
    if origin is Literal:
        return " or ".join(map(repr, inside))
    if origin in (list, tuple):
        return f"{origin.__name__}[{', '.join(map(_spelled, inside))}]"
    if origin:
        return f"{_spelled(_beside_none(kind))} or None"
    return "..." if kind is ... else kind.__name__


def _beside_none(kind: Any) -> Any:
    """Return the ``X`` of ``X | None``."""
    return next(each for each in get_args(kind) if each is not type(None))


def _holds_many(kind: Any) -> bool:
    return (get_origin(_bare(kind)) or kind) in (list, tuple)


def _shaped(value: Any, kind: Any) -> Any:
    """Undo the ways in which people type a value, so that pydantic can check what is left."""
    kind = _bare(kind)
    if get_origin(kind) in (Union, UnionType):
        if value in (None, "None", "null", "~"):
            return None
        return _shaped(value, _beside_none(kind))
    if get_origin(kind) is Literal:
        return next((each for each in get_args(kind) if str(each) == str(value).strip()), value)
    if _holds_many(kind):
        return _shaped_items(value, kind)
    if kind is str:
        return str(value) if isinstance(value, int | float) else value
    if kind in (int, float) and isinstance(value, bool):
        raise TypeError
    if kind is Any and isinstance(value, list):
        return [_shaped(each, Any) for each in value]
    if kind in (Any, dict) and isinstance(value, dict):
        return {key: _shaped(each, Any) for key, each in value.items()}
    if isinstance(value, str) and _EXPONENT.fullmatch(value.strip()):
        number = float(value)
        return int(number) if number.is_integer() and kind is not float else number
    if isinstance(value, str) and value and kind in (Any, dict):
        return _parse(value, as_text=False)
    return value.strip() if isinstance(value, str) else value


def _shaped_items(value: Any, kind: Any) -> list[Any]:
    item_types = [each for each in get_args(kind) if each is not ...] or [Any]
    if isinstance(value, str):
        text = value.strip()
        if item_types != [str] or get_origin(kind) is tuple:
            text = text.replace("(", "[").replace(")", "]")
        value = _parse(f"[{text}]")
        if len(value) == 1 and isinstance(value[0], list):
            (value,) = value  # The text had brackets of its own.
    items = list(value) if isinstance(value, list | tuple | range) else [value]
    if _holds_many(item_types[0]) and items and not isinstance(items[0], list | tuple):
        items = [items]  # One shape was given, where a list of shapes is wanted.
    last = len(item_types) - 1
    return [_shaped(item, item_types[min(n, last)]) for n, item in enumerate(items)]


def _parse(text: str | bytes, as_text: bool = True) -> Any:
    """Read YAML, once it is known to be of modest size. Aliases could make a small text huge."""
    if len(text) > MOST_BYTES:
        raise yaml.YAMLError(f"it is longer than {MOST_BYTES >> 20} MB")
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MOST_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MOST_DEPTH} deep")
        if isinstance(event, yaml.AliasEvent):
            raise yaml.YAMLError(f"it uses the alias *{event.anchor}: write the value out")
    return yaml.load(text, _AsText if as_text else yaml.SafeLoader)


class _AsText(yaml.BaseLoader):
    """Leaves every scalar as text for its parameter's type to read: YAML itself would take
    ``010`` for 8, ``1:30`` for 90 and ``no`` for False."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.YAMLError("it gives a name twice")
        return mapping


def read_file(path: Path) -> dict[str, Any]:
    """Read a YAML or JSON file of names and values."""
    try:
        with path.open("rb") as file:
            content = _parse(file.read(MOST_BYTES + 1))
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


def injected(namespace: Mapping[str, Any]) -> dict[str, Parameter]:
    """Return the parameters that papermill has set in a running notebook."""
    cells = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters\n")]
    return declared(cells[-1]) if cells else {}


def settle(namespace: dict[str, Any]) -> dict[str, Any]:
    """Convert the parameters of a running notebook in place, and return them.

    Plain papermill passes ``-p sizes "[1,64]"`` on as text, so the notebook has to read it.
    A running notebook cannot see its cells' tags. So a parameter is a name that has an annotation,
    one that papermill has set, or one of the five settings that every experiment reads.
    """
    known: dict[str, Parameter] = {}
    for cell in namespace.get("In", []):
        for name, found in declared(cell).items():
            if found.annotated or name not in known:
                known[name] = found
    given = injected(namespace)
    values = {}
    for name, found in known.items():
        if name not in namespace:
            continue
        if found.annotated or _is_setting(name, found.default, namespace[name]):
            values[name] = namespace[name] = convert(name, namespace[name], found.type)
        elif name in given and given[name].constant and name not in ("source", *PATHS):
            values[name] = convert(name, given[name].default, found.type)
            # A later cell may have put something else under the name, and that must stay.
            if repr(namespace[name]) == repr(given[name].default):
                namespace[name] = values[name]
    return values


def _is_setting(name: str, default: Any, value: Any) -> bool:
    """Say whether a name without an annotation is one of the settings that an experiment reads.

    The names are common ones: in somebody's notebook ``source`` may hold a kernel's text, and
    ``out`` an array or the name of a plot.
    """
    if name in ("seed", "cold"):
        return isinstance(default, int) and isinstance(value, int | float | str)
    if not (isinstance(default, str) and isinstance(value, str)):
        return False
    if name == "source":
        return default in SOURCES
    if name == "record":
        return default == "" or default.endswith(".json")
    return name == "out" and default == ""
