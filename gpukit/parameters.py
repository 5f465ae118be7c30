"""A notebook's parameters: finding them, and reading their values as people type them."""

import ast
import difflib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

import yaml
from pydantic import TypeAdapter, ValidationError

from gpukit.errors import UsageError

PATHS = ("record", "out", "corpus")  # parameters that name a place, and are never published
MOST_BYTES, MOST_DEPTH = 2**20, 16  # of a parameter file or value
_TYPES: dict[str, Any] = {t.__name__: t for t in (int, float, str, bool, list, dict, tuple)}
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")


class Parameter(NamedTuple):
    default: Any
    type: Any
    annotated: bool


class _Expression:
    """A default, such as ``2**20``, that only running the notebook can give."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def declared(cell: str) -> dict[str, Parameter]:
    """The names that a cell sets. Without an annotation, the value gives the type."""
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


def _annotated_type(note: ast.expr) -> Any:
    """None for a type that a record could not hold, such as an array's."""
    match note:
        case ast.Name(id=name):
            return _TYPES.get(name)
        case ast.Subscript(value=ast.Name(id="list"), slice=item):
            inner = _annotated_type(item)
            return inner and list[inner]  # type: ignore[valid-type]
        case ast.BinOp(op=ast.BitOr(), left=left, right=ast.Constant(value=None)):
            return _annotated_type(left) and Any
    return None


def _type_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        kinds = {_type_of(item) for item in value}
        return list[kinds.pop() if len(kinds) == 1 else Any]  # type: ignore[misc]
    return type(value) if isinstance(value, int | float | str) else Any


def convert(name: str, value: Any, kind: Any) -> Any:
    """``value`` as ``kind``. For a list, ``"[1,64]"``, ``"1,64"`` and ``64`` will all do."""
    try:
        return TypeAdapter(kind).validate_python(_shaped(value, kind))
    except (ValidationError, yaml.YAMLError, TypeError):
        wanted = kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")
        raise UsageError(f"parameter {name} must be {wanted}, not {value!r}") from None


def _shaped(value: Any, kind: Any) -> Any:
    if get_origin(kind) is list or kind is list:
        (item,) = get_args(kind) or (Any,)
        if isinstance(value, str):
            text = value.strip()
            if item is not str:
                text = text.replace("(", "[").replace(")", "]")
            value = _parse(f"[{text}]")
            if len(value) == 1 and isinstance(value[0], list):  # it had brackets of its own
                (value,) = value
        value = list(value) if isinstance(value, list | tuple | range) else [value]
        if get_origin(item) is list and value and not isinstance(value[0], list | tuple):
            value = [value]  # one shape, where a list of shapes is wanted
        return [_shaped(each, item) for each in value]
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


def _parse(text: str, as_text: bool = True) -> Any:
    """YAML, once it is known to be of modest size. Aliases could make a small text huge."""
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
    """A YAML (or JSON) file of names and values."""
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES * 4)
        utf16 = raw[:2] in (b"\xff\xfe", b"\xfe\xff")
        content = _parse(raw.decode("utf-16" if utf16 else "utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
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


def settle(namespace: dict[str, Any]) -> dict[str, Any]:
    """Convert, in place, the parameters that a running notebook has declared with annotations.

    Plain papermill passes ``-p sizes "[1,64]"`` on as text, so the notebook has to read it.
    """
    cells = map(declared, namespace.get("In", []))
    kinds: Mapping[str, Any] = {
        name: found.type for cell in cells for name, found in cell.items() if found.annotated
    }
    values = {
        name: convert(name, namespace[name], kinds[name]) for name in kinds if name in namespace
    }
    namespace.update(values)
    return values
