"""Taking the digest of a set-up: its source, and the functions and values that it names.

In the user's own modules and objects, only the attributes that this code reads count. A library's
function stands for itself, and an array for its layout. An object can say what it is made of by a
method ``_made_of``. Records hold these digests, so a change here is a change of their format.
"""

import ast
import dis
import functools
import linecache
import sys
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from gpukit import digests

MAX_OBJECTS = 100_000
_ARRAY_MARKS = ("__cuda_array_interface__", "__dlpack__", "gpudata")
_CONTAINERS = (list, dict, set, frozenset)


class Reached(NamedTuple):
    digest: str
    files: set[Path]  # These hold the user's code that was reached.
    names: set[str]  # That code reads these globals.
    is_complete: bool  # Otherwise the digest may miss a change.


def of(root: Any) -> Reached:
    """Take a digest for this machine, in which strides and a library's objects count too."""
    return _Walk(None).result(root)


class Portable:
    """This takes digests for a record, which another machine and Python must be able to repeat."""

    def __init__(self, left_out: Collection[str], cleaned: Callable[[str], str]) -> None:
        self.left_out = left_out
        self.cleaned = cleaned
        # Each object that measuring changed is here by its id, with its items before and after.
        self.changed: dict[int, tuple[Any, Any, Any]] = {}

    def of(self, root: Any) -> str:
        """Return the digest, or nothing if some of the source cannot be found."""
        found = _Walk(self).result(root)
        return found.digest[:16] if found.is_complete else ""

    @contextmanager
    def measuring(self, root: Any) -> Iterator[None]:
        """What a set-up adds to a list or a dict is no edit: re-analysis does not run it."""
        walk = _Walk(self)
        walk.result(root)
        try:
            yield
        finally:
            for thing, before in walk.items_seen:
                self.changed[id(thing)] = thing, before, _items_of(thing)

    def items_of(self, thing: Any) -> Any:
        now = _items_of(thing)
        _, before, after = self.changed.get(id(thing), (thing, now, now))
        return before if _identities(now) == _identities(after) else now


def _items_of(thing: Any) -> Any:
    if isinstance(thing, set | frozenset):
        return sorted(thing, key=repr)
    if isinstance(thing, list):
        return list(thing)
    return dict(thing if isinstance(thing, dict) else getattr(thing, "__dict__", {}))


def _identities(items: Any) -> list[int]:
    return [id(each) for each in ([*items, *items.values()] if isinstance(items, dict) else items)]


class _Walk:
    def __init__(self, portable: Portable | None) -> None:
        self.portable = portable
        self.attributes: set[str] = set()  # The code that was found so far reads these.
        self.files: set[Path] = set()
        self.names: set[str] = set()
        self.seen: dict[int, tuple[int, Any]] = {}
        self.items_seen: list[tuple[Any, Any]] = []
        self.is_complete = True

    def result(self, root: Any) -> Reached:
        """Code that is found late may read attributes of an object that was found early."""
        try:
            while True:
                known = len(self.attributes)
                self.seen, self.items_seen = {}, []
                description = self.describe(root)
                if len(self.attributes) == known:
                    digest = digests.of_text(description)
                    return Reached(digest, self.files, self.names, self.is_complete)
        except Exception:  # There are too many objects, or one that will not be asked.
            return Reached("", self.files, self.names, False)

    def describe(self, thing: Any) -> Any:
        if isinstance(thing, str):
            return self.portable.cleaned(thing) if self.portable else thing
        if thing is None or isinstance(thing, int | float | complex | bytes | np.generic):
            return repr(thing)
        if id(thing) in self.seen:
            return self.seen[id(thing)][0]
        if len(self.seen) > MAX_OBJECTS:
            raise RecursionError
        if isinstance(thing, tuple):  # Whether equal tuples are one object is up to the compiler.
            return [self.describe(each) for each in thing]
        self.seen[id(thing)] = len(self.seen), thing
        return self.compound(thing)

    def compound(self, thing: Any) -> Any:
        kind = type(thing)
        if hasattr(kind, "_made_of"):
            return self.describe(thing._made_of())
        if any(hasattr(kind, mark) for mark in _ARRAY_MARKS):
            return self.array(thing)
        if isinstance(thing, _CONTAINERS):
            items = self.items_of(thing)
            return self.describe(tuple(items.items() if isinstance(items, dict) else items))
        if isinstance(thing, functools.partial):
            return self.describe((thing.func, thing.args, tuple(sorted(thing.keywords.items()))))
        if isinstance(thing, types.MethodType):
            return self.describe((thing.__func__, thing.__self__))
        if isinstance(thing, property):
            return self.describe(thing.fget)
        if isinstance(thing, types.ModuleType):
            return self.members(vars(thing)) if _is_users(thing) else thing.__name__
        if isinstance(thing, type) and _is_users(thing):
            return self.users_class(thing)
        if isinstance(thing, types.FunctionType) and _is_users(thing):
            return self.users_function(thing)
        if _is_users(kind):
            if self.portable:
                return kind.__name__, self.members(self.items_of(thing))
            self.is_complete &= hasattr(thing, "__dict__")
            return self.describe(kind), self.members(_items_of(thing), _extends_a_library(kind))
        if callable(thing) and (inner := _wrapped_by(thing)):
            return self.describe(inner)
        return self.library_object(thing)

    def items_of(self, thing: Any) -> Any:
        items = self.portable.items_of(thing) if self.portable else _items_of(thing)
        self.items_seen.append((thing, items))
        return items

    def array(self, array: Any) -> Any:
        layout = str(array.dtype), tuple(array.shape)
        if self.portable:
            return layout
        return layout, array.stride() if hasattr(array, "stride") else getattr(array, "strides", 0)

    def users_function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        if Path(code.co_filename).is_file():
            self.files.add(Path(code.co_filename).resolve())
        source = of_function(code) if self.portable else _bytecode(code)
        self.is_complete &= bool(source)
        self.attributes |= _names_in(code).attributes
        scope = function.__globals__
        named = {name: scope[name] for name in _names_in(code).globals if name in scope}
        self.names |= named.keys()
        values = self.variables(named | _closure_of(function))
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        return source, self.describe(defaults), values

    def variables(self, named: dict[str, Any]) -> Any:
        left_out = self.portable.left_out if self.portable else ()
        kept = [(name, named[name]) for name in sorted(named) if name not in left_out]
        return self.describe((tuple(kept), ()))

    def members(self, members: Any, every: bool = False) -> Any:
        chosen = [name for name in sorted(members) if every or name in self.attributes]
        return [(name, self.describe(members[name])) for name in chosen]

    def users_class(self, kind: type) -> Any:
        """Python and a library's base class call methods that the user's code never names."""
        own = [vars(each) for each in kind.__mro__ if _is_users(each)]
        unnamed = [
            {
                name: member
                for name, member in members.items()
                if isinstance(member, types.FunctionType) and name != "__init__"
                if name.startswith("__") or _extends_a_library(kind)
            }
            for members in own
        ]
        return [self.members(each) for each in own], [self.members(m, True) for m in unnamed]

    def library_object(self, thing: Any) -> Any:
        if isinstance(thing, np.dtype | range | slice):
            return str(thing)
        if self.portable:
            return getattr(thing, "__name__", None) if callable(thing) else None
        if isinstance(thing, types.FunctionType):
            closure = {} if _is_known_by_name(thing) else _closure_of(thing)
            return thing.__module__, thing.__qualname__, self.variables(closure)
        try:  # An object is what it would be pickled as.
            reduced = repr(thing) if isinstance(thing, type) else thing.__reduce_ex__(4)
        except Exception:
            self.is_complete = False
            return type(thing).__name__
        if isinstance(reduced, str):
            return reduced
        return self.describe((*reduced[:3], *(tuple(each or ()) for each in reduced[3:5])))


class _Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> _Names:
    """Return the names that the code reads, with those of the functions inside it."""
    steps = list(dis.get_instructions(code))

    def read_by(*operations: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname in operations)

    # Text may be a name for getattr.
    texts = frozenset(each for each in code.co_consts if isinstance(each, str))
    attributes = read_by("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM") | texts
    found = [_Names(read_by("LOAD_GLOBAL", "LOAD_NAME"), attributes)]
    found += [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return _Names(*(frozenset().union(*kind) for kind in zip(*found, strict=True)))


def _bytecode(code: Any) -> Any:
    if not isinstance(code, types.CodeType):
        return repr(code)
    return code.co_code, code.co_names, [_bytecode(each) for each in code.co_consts]


def _closure_of(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    return values


def _is_users(thing: Any) -> bool:
    """Say whether a function, a class or a module is from a file or a cell of the user's."""
    if isinstance(thing, types.FunctionType):
        # Code that a library generates, as for a dataclass, has the file name "<string>".
        special = thing.__name__.startswith("__") and thing.__name__ != "__call__"
        generated = thing.__code__.co_filename == "<string>" and special
        return not generated and not digests.is_library(thing.__code__.co_filename)
    if isinstance(thing, type):
        methods = [each for each in vars(thing).values() if isinstance(each, types.FunctionType)]
        return any(map(_is_users, methods)) or _is_users(sys.modules.get(thing.__module__))
    if not isinstance(thing, types.ModuleType):
        return False
    file = vars(thing).get("__file__")
    places = [file] if file else list(vars(thing).get("__path__", ()))
    return thing.__name__ == "__main__" or not all(map(digests.is_library, places))


def _is_known_by_name(thing: Any) -> bool:
    """A decorator's wrapper takes the name of the user's function, and does not count."""
    if not isinstance(thing, types.FunctionType):
        return False
    found = home = sys.modules.get(thing.__module__)
    for name in thing.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is thing and not _is_users(home)


def _extends_a_library(kind: type) -> bool:
    return not all(map(_is_users, kind.__mro__[:-1]))


def _wrapped_by(wrapper: Any) -> tuple[Any, ...] | None:
    """Triton's kernels and ``functools.cache`` keep caches, which are no part of what they do."""
    if isinstance(wrapper, types.FunctionType | type):
        return None
    members = getattr(wrapper, "__dict__", {})
    inner = getattr(wrapper, "__func__", None) or members.get("fn") or members.get("__wrapped__")
    return (inner, members.get("configs"), members.get("values")) if callable(inner) else None


def of_module(text: str | bytes) -> str:
    """Take a digest of source that comments, layout and Python's version do not change."""
    return digests.of_text(_plain(ast.parse(text)))


def of_function(code: CodeType) -> str:
    """The digest is empty if the source cannot be found. Lambdas that share a line share one."""
    functions = _functions_in("".join(linecache.getlines(code.co_filename)))
    found = functions.get((code.co_name, code.co_firstlineno))
    return digests.of_text([_plain(node) for node in found]) if found else ""


@functools.lru_cache(maxsize=64)
def _functions_in(text: str) -> dict[tuple[str, int], list[ast.AST]]:
    found: dict[tuple[str, int], list[ast.AST]] = {}
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min(each.lineno for each in (node, *node.decorator_list))
            found.setdefault((node.name, first_line), []).append(node)
    return found


def _plain(node: Any) -> Any:
    """``ast.dump`` will not do: each Python adds fields of its own, which are empty here."""
    if isinstance(node, list):
        return [_plain(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.JoinedStr):  # Some Pythons put empty text between its parts.
        return [part for part in _plain(node.values) if part != "''"]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = [(name, _plain(value)) for name, value in ast.iter_fields(node)]
        return [type(node).__name__, *(each for each in fields if each[1] not in (None, []))]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
