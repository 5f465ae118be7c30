"""Finding the arrays that a function can reach.

A contender or a graph's work takes no arguments: it is usually ``lambda: op(x, y)``. So its arrays
are found by a breadth-first search through closures, the globals that a user's function names,
containers, attributes and the user's classes.
"""

import functools
import gc
import io
import logging
import site
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpukit.device.arrays import is_array
from gpukit.device.kernel import Kernel
from gpukit.device.module import Module

MOST_VISITED = 50_000  # The search stops after this many objects, of which the nearest come first.

# The globals of functions in these folders are not searched. The last folder is gpukit's own.
_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    f"{Path(__file__).parents[1]}/",
)
# These hold no array that is the user's, and some of them lead to the whole process.
_NOT_SEARCHED = (types.ModuleType, types.FrameType, logging.Logger, io.IOBase, Kernel, Module)
_NOT_SEARCHED_PACKAGES = (
    "gpukit.lab.",
    "gpukit.measure.isolation.",
    "IPython.",
    "ipykernel.",
    "_pytest.",
    "triton.compiler.",
)
_PLAIN = {str, bytes, int, float, bool, type(None)}

Named = Iterator[tuple[str, Any]]


def arrays_near(root: Any) -> tuple[list[tuple[str, Any]], bool]:
    """List each array that ``root`` leads to with its variable's name, and say if that was cut."""
    queue = deque([("an array", root)])
    seen = {id(root): root}  # Holding each object keeps its id from being given to another.
    arrays = []
    cut_short = False
    while queue:
        name, thing = queue.popleft()
        if is_array(thing):
            arrays.append((name, thing))
            continue
        for inner_name, inner in () if cut_short else _held_by(thing, name):
            if type(inner) in _PLAIN or id(inner) in seen:
                continue
            cut_short = len(seen) >= MOST_VISITED
            if cut_short:
                break
            seen[id(inner)] = inner
            queue.append((inner_name, inner))
    return arrays, cut_short


def _held_by(thing: Any, name: str) -> Named:
    """Yield the objects that ``thing`` refers to directly, each with a name."""
    kind = type(thing)
    if kind is types.FunctionType:
        yield from _held_by_function(thing)
    elif issubclass(kind, functools.partial):
        yield from _held_by_partial(thing, name)
    elif issubclass(kind, dict):
        # A module's globals would lead everywhere.
        if "__builtins__" not in thing and not _all_plain(dict.values(thing)):
            for key, value in list(dict.items(thing)):
                yield key if isinstance(key, str) and len(key) < 40 else f"{name}[...]", value
    elif issubclass(kind, list | tuple):
        if not _all_plain(thing):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(thing))
    elif issubclass(kind, type):
        yield from _held_by_class(thing)
    elif not (
        issubclass(kind, _NOT_SEARCHED) or _module_of(kind).startswith(_NOT_SEARCHED_PACKAGES)
    ):
        yield from _held_by_object(thing, name)


def _all_plain(items: Iterable[Any]) -> bool:
    return set(map(type, items)) <= _PLAIN


def _module_of(kind: type) -> str:
    return str(getattr(kind, "__module__", ""))


def _held_by_class(kind: type) -> Named:
    """Yield the attributes and methods of a user's class, and of those that it inherits from."""
    for each in kind.__mro__:
        module = sys.modules.get(_module_of(each))
        file = getattr(module, "__file__", None) or ""
        is_library = (
            file.startswith(_LIBRARY_FOLDERS) or _module_of(each) in sys.stdlib_module_names
        )
        if not is_library:
            yield from list(vars(each).items())


def _held_by_function(function: types.FunctionType) -> Named:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents

    defaults = function.__defaults__ or ()
    first_with_default = code.co_argcount - len(defaults)
    yield from zip(code.co_varnames[first_with_default:], defaults, strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    yield from list(vars(function).items())

    if not code.co_filename.startswith(_LIBRARY_FOLDERS):
        yield from _globals_named_by(function)


def _globals_named_by(function: types.FunctionType) -> Named:
    """Yield the globals that the function names, and what it names in modules, as in ``data.x``."""
    names = _names_in(function.__code__)
    values = [function.__globals__.get(name) for name in names]
    modules = [value for value in values if isinstance(value, types.ModuleType)]
    for scope in (function.__globals__, *map(vars, modules)):
        for name in names:
            if name in scope:
                yield name, scope[name]


def _names_in(code: types.CodeType) -> list[str]:
    """Return the names of globals and attributes in the code, and in functions nested in it."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _names_in(constant)
    return names


def _held_by_partial(partial: functools.partial[Any], name: str) -> Named:
    code = getattr(partial.func, "__code__", None)
    parameters = getattr(code, "co_varnames", ())
    for index, argument in enumerate(partial.args):
        parameter = parameters[index] if index < len(parameters) else f"argument {index + 1}"
        yield parameter, argument
    yield from partial.keywords.items()
    yield name, partial.func


def _held_by_object(thing: Any, name: str) -> Named:
    with suppress(AttributeError, TypeError):
        yield from list(object.__getattribute__(thing, "__dict__").items())
    for referent in gc.get_referents(thing):  # These include slots, and a method's self.
        yield name, referent
    yield name, type(thing)
    call = vars(type(thing)).get("__call__")
    if isinstance(call, types.FunctionType):
        yield name, call
