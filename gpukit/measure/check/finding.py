"""Finding the arrays that a function can reach.

A contender takes no arguments: it is usually ``lambda: op(x, y)``. So its arrays are found by a
breadth-first search through closures, the globals that a user's function names, containers and
attributes.
"""

import functools
import gc
import site
import sysconfig
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpukit.device.kernel import Kernel
from gpukit.device.module import Module
from gpukit.measure.check.buffers import Buffer, buffers_of, is_array, is_jax

MOST_VISITED = 5000  # The search stops after this many objects, of which the nearest come first.
MOST_HOST_BYTES = 2**28  # A larger host array is taken for a data set, not a kernel's argument.

# The globals of functions in these folders are not searched. The last folder is gpukit's own.
_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    f"{Path(__file__).parents[2]}/",
)
_NOT_SEARCHED = (type, types.ModuleType, types.FrameType, Kernel, Module)

Named = Iterator[tuple[str, Any]]


def within_reach(root: Any) -> list[Buffer]:
    """Return the arrays that a contender or a check could write. JAX's cannot be written."""
    found = buffers_of((name, array) for name, array in arrays_near(root) if not is_jax(array))
    return [each for each in found if not each.view.on_host or each.view.nbytes <= MOST_HOST_BYTES]


def arrays_near(root: Any) -> Named:
    """Yield each array that ``root`` leads to, with the name of the variable that holds it."""
    queue = deque([("an array", root)])
    seen = {id(root)}
    while queue:
        name, thing = queue.popleft()
        if is_array(thing):
            yield name, thing
            continue
        for inner_name, inner in _held_by(thing, name):
            if len(seen) >= MOST_VISITED:
                break
            if id(inner) not in seen and not isinstance(inner, str | int | float | None):
                seen.add(id(inner))
                queue.append((inner_name, inner))


def _held_by(thing: Any, name: str) -> Named:
    """Yield the objects that ``thing`` refers to directly, each with a name."""
    kind = type(thing)
    if kind is types.FunctionType:
        yield from _held_by_function(thing)
    elif issubclass(kind, functools.partial):
        yield from _held_by_partial(thing, name)
    elif issubclass(kind, dict):
        if "__builtins__" not in thing:  # A module's globals would lead everywhere.
            for key, value in list(thing.items())[:MOST_VISITED]:
                yield str(key), value
    elif issubclass(kind, list | tuple):
        for index, item in enumerate(thing[:MOST_VISITED]):
            yield f"{name}[{index}]", item
    elif not issubclass(kind, _NOT_SEARCHED):
        yield from _held_by_object(thing, name)


def _held_by_function(function: types.FunctionType) -> Named:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents

    defaults = function.__defaults__ or ()
    first_with_default = code.co_argcount - len(defaults)
    yield from zip(code.co_varnames[first_with_default:], defaults, strict=False)
    yield from (function.__kwdefaults__ or {}).items()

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
    call = vars(type(thing)).get("__call__")
    if isinstance(call, types.FunctionType):
        yield name, call
