"""Taking the digest of a Python function, with all the code and values that it can reach.

The walk follows closures, defaults and the globals that a function names. In the user's own modules
and objects it follows the attributes that some of that code reads. A library's function stands for
itself, and an array for its layout. An object says what it is made of by a method ``_made_of``.
"""

import dataclasses
import dis
import functools
import os
import sys
import types
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpukit.identity import contents, source_code

MOST_OBJECTS = 100_000
_ARRAY_MARKS = ("__cuda_array_interface__", "__dlpack__", "gpudata")
_CONTAINERS = (list, tuple, dict, set, frozenset)


class Reached(NamedTuple):
    digest: str
    files: set[Path]  # These hold the user's code that was reached.
    doubt: str  # This says why the digest may miss a change, if it may.
    all_in_files: bool  # It is false if some of the code is in a notebook's cells.


def of(root: Any) -> Reached:
    """Take a digest for use on this machine, in which every value counts."""
    return _Walk().result(root)


class Portable:
    """This takes digests for a record, which another machine and Python must be able to repeat.

    Only source code and plain values count. A list or a dict counts as it was when first seen,
    because the work may change it, and re-analysis does not run the work.
    """

    def __init__(self, left_out: Collection[str], cleaned: Callable[[str], str]) -> None:
        self.left_out = left_out
        self.cleaned = cleaned
        self.first_seen: dict[int, tuple[Any, Any]] = {}

    def of(self, root: Any) -> str:
        """Return the digest, or nothing if some of the source cannot be found."""
        found = _PortableWalk(self).result(root)
        return "" if found.doubt else found.digest[:16]


class _Walk:
    def __init__(self) -> None:
        self.attributes: set[str] = set()  # The code that was found so far reads these.
        self.files: set[Path] = set()
        self.seen: dict[int, tuple[int, Any]] = {}
        self.doubt = ""
        self.all_in_files = True

    def result(self, root: Any) -> Reached:
        """Code that is found late may read attributes of an object that was found early."""
        try:
            while True:
                known = len(self.attributes)
                self.seen = {}
                description = self.describe(root)
                if len(self.attributes) == known:
                    digest = contents.of_text(description)
                    return Reached(digest, self.files, self.doubt, self.all_in_files)
        except Exception as error:  # There are too many objects, or one that will not be asked.
            return Reached("", self.files, f"following it raised {type(error).__name__}", False)

    def describe(self, thing: Any) -> Any:
        if isinstance(thing, str):
            return self.text(thing)
        if thing is None or isinstance(thing, int | float | complex | bytes | np.generic):
            return repr(thing)
        if id(thing) in self.seen:
            return self.seen[id(thing)][0]
        if len(self.seen) > MOST_OBJECTS:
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
            return self.container(thing)
        if isinstance(thing, functools.partial):
            return self.describe((thing.func, thing.args, tuple(sorted(thing.keywords.items()))))
        if isinstance(thing, types.MethodType):
            return self.describe((thing.__func__, thing.__self__))
        if isinstance(thing, property):
            return self.describe(thing.fget)
        if isinstance(thing, types.ModuleType):
            return self.module(thing)
        if isinstance(thing, type) and _is_users(thing):
            return self.users_class(thing)
        if isinstance(thing, types.FunctionType) and _is_users(thing):
            return self.users_function(thing)
        if _is_users(kind):
            return self.users_object(thing)
        if callable(thing) and (inner := _wrapped_by(thing)):
            return self.describe(inner)
        return self.library_object(thing)

    def text(self, text: str) -> Any:
        """Text that names an environment variable is probably there to read it."""
        return text, os.environ.get(text) if text.isidentifier() else None

    def array(self, array: Any) -> Any:
        strides = array.stride() if hasattr(array, "stride") else getattr(array, "strides", None)
        return str(array.dtype), tuple(array.shape), strides and tuple(strides)

    def container(self, container: Any) -> Any:
        if isinstance(container, set | frozenset):
            return [self.describe(each) for each in sorted(container, key=repr)]
        items = container.items() if isinstance(container, dict) else container
        return [self.describe(each) for each in list(items)]

    def code(self, code: types.CodeType) -> Any:
        inner = [
            self.code(each) if isinstance(each, types.CodeType) else self.describe(each)
            for each in code.co_consts
        ]
        return code.co_code, code.co_names, code.co_varnames, code.co_exceptiontable, inner

    def users_function(self, function: types.FunctionType) -> Any:
        self.note_file(function.__code__.co_filename)
        names = _names_in(function.__code__)
        self.attributes |= names.attributes
        named = {n: function.__globals__[n] for n in names.globals if n in function.__globals__}
        imported = {n: sys.modules[n] for n in names.imports if _is_users(sys.modules.get(n))}
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        values = self.variables(named | _closure_of(function), imported)
        return self.code(function.__code__), self.describe(defaults), values

    def variables(self, named: dict[str, Any], imported: dict[str, Any]) -> Any:
        return self.describe((tuple(sorted(named.items())), tuple(sorted(imported.items()))))

    def note_file(self, name: str) -> None:
        if Path(name).is_file():
            self.files.add(Path(name).resolve())
        else:
            self.all_in_files = False

    def members(self, members: Any, every: bool = False) -> Any:
        chosen = [name for name in sorted(members) if every or name in self.attributes]
        return [(name, self.describe(members[name])) for name in chosen]

    def module(self, module: types.ModuleType) -> Any:
        if not _is_users(module):
            return module.__name__
        self.note_file(vars(module).get("__file__") or "")
        return self.members(vars(module))

    def users_class(self, kind: type) -> Any:
        """Python and a library's base class call methods that the user's code never names."""
        own = [vars(each) for each in kind.__mro__ if _is_users(each)]
        methods = [
            {n: v for n, v in members.items() if isinstance(v, types.FunctionType)}
            for members in own
        ]
        unnamed = [
            {n: v for n, v in members.items() if n.startswith("__") or _extends_a_library(kind)}
            for members in methods
        ]
        for members in unnamed:
            members.pop("__init__", None)  # What it did is in the object's attributes.
        return [self.members(each) for each in own], [self.members(m, True) for m in unnamed]

    def users_object(self, thing: Any) -> Any:
        kind = type(thing)
        slots = [name for each in kind.__mro__ for name in vars(each).get("__slots__", ())]
        members = {name: getattr(thing, name, None) for name in slots if name[:2] != "__"}
        members |= getattr(thing, "__dict__", {})
        every = dataclasses.is_dataclass(kind) or _extends_a_library(kind)
        return self.describe(kind), self.members(members, every)

    def library_object(self, thing: Any) -> Any:
        """A library's object is what it would be pickled as. One that cannot be is in doubt."""
        if isinstance(thing, type) or _is_known_by_name(thing):
            return thing.__module__, thing.__qualname__
        if isinstance(thing, types.FunctionType):
            return thing.__module__, thing.__qualname__, self.variables(_closure_of(thing), {})
        try:
            reduced = thing.__reduce_ex__(4)
        except Exception:
            self.doubt = f"it reaches a {type(thing).__name__}, which gpukit cannot look into"
            return type(thing).__name__
        if isinstance(reduced, str):
            return reduced
        items = [tuple(each or ()) for each in reduced[3:5]]
        return self.describe((*reduced[:3], *items))


class _PortableWalk(_Walk):
    def __init__(self, owner: Portable) -> None:
        super().__init__()
        self.owner = owner

    def as_first_seen(self, thing: Any, now: Any) -> Any:
        return self.owner.first_seen.setdefault(id(thing), (thing, now))[1]

    def text(self, text: str) -> Any:
        return self.owner.cleaned(text)

    def array(self, array: Any) -> Any:
        return str(array.dtype), tuple(array.shape)

    def container(self, container: Any) -> Any:
        now = dict(container) if isinstance(container, dict) else list(container)
        if isinstance(container, set | frozenset):
            now = sorted(container, key=repr)
        return super().container(self.as_first_seen(container, now))

    def code(self, code: types.CodeType) -> Any:
        if not (digest := source_code.of_function(code)):
            self.doubt = f"the source of {code.co_name} is not to be had"
        return digest

    def variables(self, named: dict[str, Any], imported: dict[str, Any]) -> Any:
        """A module that is imported inside a function need not be there for re-analysis."""
        kept = {name: value for name, value in named.items() if name not in self.owner.left_out}
        return super().variables(kept, {})

    def users_object(self, thing: Any) -> Any:
        members = self.as_first_seen(thing, dict(getattr(thing, "__dict__", {})))
        return type(thing).__name__, self.members(members)

    def library_object(self, thing: Any) -> Any:
        if isinstance(thing, np.dtype | range | slice):
            return str(thing)
        return getattr(thing, "__name__", None) if callable(thing) else None


class _Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> _Names:
    """Return the names that the code reads, with those of the functions inside it."""
    steps = list(dis.get_instructions(code))

    def read_by(*operations: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname in operations)

    # Text may be a name for getattr.
    texts = frozenset(each for each in code.co_consts if isinstance(each, str))
    attributes = read_by("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM") | texts
    found = [_Names(read_by("LOAD_GLOBAL", "LOAD_NAME"), attributes, read_by("IMPORT_NAME"))]
    found += [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return _Names(*(frozenset().union(*kind) for kind in zip(*found, strict=True)))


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
        return not generated and not contents.is_library(thing.__code__.co_filename)
    if isinstance(thing, type):
        methods = [each for each in vars(thing).values() if isinstance(each, types.FunctionType)]
        return any(map(_is_users, methods)) or _is_users(sys.modules.get(thing.__module__))
    if not isinstance(thing, types.ModuleType):
        return False
    file = vars(thing).get("__file__")
    places = [file] if file else list(vars(thing).get("__path__", ()))
    return thing.__name__ == "__main__" or not all(map(contents.is_library, places))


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
