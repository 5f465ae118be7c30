"""A notebook's parameters: finding them, and reading their values as people type them."""

import ast
import difflib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

import yaml
from pydantic import Field, TypeAdapter, ValidationError

from gpukit.errors import UsageError

PATHS = ("record", "out", "corpus")  # parameters that name a place, and are never published
SOURCES = ("auto", "gpu", "recorded")
MOST_BYTES, MOST_DEPTH = 2**20, 16  # of a parameter file or value

# For annotations, beside Python's own types and Literal.
Item = TypeVar("Item")
Size = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0)]
NonEmpty = Annotated[list[Item], Field(min_length=1)]
DType = Literal["float32", "float64", "float16", "bfloat16"]
Direction = Literal["forward", "backward"]

_TYPES: dict[str, Any] = {t.__name__: t for t in (int, float, str, bool, list, dict, tuple)}
_TYPES |= {"Size": Size, "Count": Count, "NonEmpty": NonEmpty, "DType": DType}
_TYPES |= {"Direction": Direction, "List": list, "Tuple": tuple}
_WRITTEN = (int, float, str, list, tuple, dict, type(None))
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")


class Parameter(NamedTuple):
    default: Any
    type: Any
    annotated: bool

    @property
    def constant(self) -> bool:
        return not isinstance(self.default, _Expression)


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
        case ast.Subscript(value=ast.Name(id=name) | ast.Attribute(attr=name), slice=inside):
            items = inside.elts if isinstance(inside, ast.Tuple) else [inside]
            values = tuple(item.value for item in items if isinstance(item, ast.Constant))
            if name == "Literal":
                return Literal[values] if len(values) == len(items) else None
            kinds: Any = tuple(
                ... if ast.unparse(i) == "..." else _annotated_type(i) for i in items
            )
            if name == "Optional":
                return kinds[0] and kinds[0] | None
            if name in ("list", "List", "tuple", "Tuple", "NonEmpty") and all(kinds):
                return _TYPES[name][kinds]
        case (
            ast.BinOp(op=ast.BitOr(), left=one, right=ast.Constant(value=None))
            | ast.BinOp(op=ast.BitOr(), left=ast.Constant(value=None), right=one)
        ):
            return (kind := _annotated_type(one)) and kind | None
    return None


def _type_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        kinds = {_type_of(item) for item in value}
        item: Any = kinds.pop() if len(kinds) == 1 else Any
        return list[item] if isinstance(value, list) else tuple[item, ...]
    return type(value) if isinstance(value, int | float | str) else Any


def convert(name: str, value: Any, kind: Any) -> Any:
    """``value`` as ``kind``. For a list, ``"[1,64]"``, ``"1,64"`` and ``64`` will all do."""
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
    origin, inside = get_origin(kind := _bare(kind)), get_args(kind)
    if origin is Literal:
        return " or ".join(map(repr, inside))
    if origin in (list, tuple):
        return f"{origin.__name__}[{', '.join(map(_spelled, inside))}]"
    if origin:
        return f"{_spelled(inside[0])} or None"
    return "..." if kind is ... else kind.__name__


def _holds_many(kind: Any) -> bool:
    return (get_origin(_bare(kind)) or kind) in (list, tuple)


def _shaped(value: Any, kind: Any) -> Any:
    origin, inside = get_origin(kind := _bare(kind)), get_args(kind)
    if origin in (Union, UnionType):
        return None if value in (None, "None", "null", "~") else _shaped(value, inside[0])
    if origin is Literal:
        return next((each for each in inside if str(each) == str(value).strip()), value)
    if _holds_many(kind):
        items = [each for each in inside if each is not ...] or [Any]
        if isinstance(value, str):
            text = value.strip()
            if items != [str] or origin is tuple:
                text = text.replace("(", "[").replace(")", "]")
            value = _parse(f"[{text}]")
            if len(value) == 1 and isinstance(value[0], list):  # it had brackets of its own
                (value,) = value
        value = list(value) if isinstance(value, list | tuple | range) else [value]
        if _holds_many(items[0]) and value and not isinstance(value[0], list | tuple):
            value = [value]  # one shape, where a list of shapes is wanted
        return [_shaped(each, items[min(n, len(items) - 1)]) for n, each in enumerate(value)]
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


def _parse(text: str | bytes, as_text: bool = True) -> Any:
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


def _injected_at(cells: list[str]) -> int | None:
    return max(
        (n for n, cell in enumerate(cells) if cell.startswith("# Parameters\n")), default=None
    )


def injected(namespace: Mapping[str, Any]) -> set[str]:
    """The parameters that papermill has set in a running notebook."""
    at = _injected_at(cells := namespace.get("In", []))
    return set() if at is None else set(declared(cells[at]))


def settle(namespace: dict[str, Any]) -> dict[str, Any]:
    """Convert, in place, the parameters of a running notebook.

    Plain papermill passes ``-p sizes "[1,64]"`` on as text, so the notebook has to read it.
    A running notebook cannot see its cells' tags. So a parameter is what has an annotation, what
    papermill has set, or one of the five that an experiment reads.
    """
    cells, given = namespace.get("In", []), injected(namespace)
    first: dict[str, Parameter] = {}
    for cell in cells:
        for name, found in declared(cell).items():
            first[name] = found if found.annotated else first.get(name, found)
    values = {}
    for name, found in first.items():
        if name not in namespace:
            continue
        if found.annotated or _is_read_by_experiments(name, found.default, namespace[name]):
            values[name] = convert(name, namespace[name], found.type)
        elif name in given - {"source", *PATHS} and isinstance(namespace[name], _WRITTEN):
            with suppress(UsageError):  # only a guess at the type: it may have changed since
                values[name] = convert(name, namespace[name], found.type)
    namespace.update(values)
    return values


def _is_read_by_experiments(name: str, default: Any, value: Any) -> bool:
    """Without an annotation, ``source`` may hold a kernel, and ``out`` an array."""
    if name in ("seed", "cold"):
        return isinstance(default, int) and isinstance(value, int | float | str)
    if not (isinstance(default, str) and isinstance(value, str)):
        return False
    meant = {"source": default in SOURCES, "out": not default}
    return meant.get(name, name == "record" and (not default or default.endswith(".json")))
