"""Finding the arrays, modules and optimizers that a function can reach.

A closure such as ``lambda: op(x, y)`` names none of them. So ``search`` goes breadth first through
closures, the globals that a user's function loads, containers, attributes and the user's classes.
``walk`` is narrower: it stays within one piece of data, and enters no function.
"""

import dataclasses
import dis
import functools
import gc
import io
import itertools
import logging
import queue
import random
import sys
import sysconfig
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gpukit.device.arrays import is_array, is_tensor
from gpukit.device.kernel import Kernel
from gpukit.device.module import Module

MAX_VISITED = 200_000  # A search stops after this many objects, of which the nearest come first.

# These hold no array that is the user's, or lead to the whole process or to another thread's data.
_NOT_SEARCHED = (
    *(types.ModuleType, types.FrameType, logging.Logger, io.IOBase),
    *(threading.Thread, queue.Queue, Kernel, Module),
)
_NOT_SEARCHED_PACKAGES = (
    *(
        "gpukit.lab.",
        "gpukit.review.",
        "gpukit.check.harness.",
        "IPython.",
        "ipykernel.",
        "_pytest.",
    ),
    *("triton.", "torch._dynamo.", "torch._inductor."),
)
_PLAIN = {str, bytes, int, float, bool, type(None)}
_OURS = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}/", "<frozen")

Named = Iterator[tuple[str, Any]]


@dataclasses.dataclass(eq=False)
class Global:
    """A global variable, which is read and set as a closure's cell is."""

    namespace: dict[str, Any]
    name: str

    @property
    def cell_contents(self) -> Any:
        return self.namespace.get(self.name)

    @cell_contents.setter
    def cell_contents(self, value: Any) -> None:
        self.namespace[self.name] = value


VARIABLES = (Global, types.CellType)


@dataclasses.dataclass
class Found:
    """What a search found. Arrays and stateful objects come with their variables' names."""

    arrays: list[tuple[str, Any]] = dataclasses.field(default_factory=list)
    stateful: list[tuple[str, Any]] = dataclasses.field(default_factory=list)
    generators: list[Any] = dataclasses.field(default_factory=list)
    variables: list[Any] = dataclasses.field(default_factory=list)  # The user's code holds these.
    cut_short: bool = False


def is_stateful(thing: Any) -> bool:
    return hasattr(type(thing), "state_dict") and hasattr(type(thing), "load_state_dict")


def is_generator(thing: Any) -> bool:
    if type(thing) in (random.Random, np.random.Generator, np.random.RandomState):
        return True
    return type(thing) is getattr(sys.modules.get("torch"), "Generator", None)


def search(root: Any) -> Found:
    found = Found()
    pending = deque([("", root)])
    seen = {id(root): root}  # Holding each object keeps its id from being given to another.
    while pending:
        name, thing = pending.popleft()
        if is_array(thing):
            found.arrays.append((name, thing))
        elif is_stateful(thing):
            found.stateful.append((name, thing))
        elif is_generator(thing):
            found.generators.append(thing)
        for inner_name, inner in () if found.cut_short else _held_by(thing, name):
            if type(inner) in _PLAIN or id(inner) in seen:
                continue
            if len(seen) >= MAX_VISITED:
                found.cut_short = True
                break
            seen[id(inner)] = inner
            pending.append((inner_name, inner))
            if _is_users_code(thing):
                found.variables.append(inner)
    return found


def walk(root: Any, name: str = "", until: Callable[[Any], bool] = lambda _: False) -> Named:
    """Yield ``root`` and everything in it once, with paths such as ``model.weight.grad``.

    A thing of which ``until`` is true is yielded, and not entered.
    """
    pending = [(name, root)]
    seen: dict[int, Any] = {}
    while pending and len(seen) < MAX_VISITED:
        name, thing = pending.pop()
        if type(thing) not in _PLAIN and id(thing) not in seen:
            seen[id(thing)] = thing
            yield name, thing
            pending += [] if until(thing) else reversed(list(_members(thing, name)))


def is_data(thing: Any) -> bool:
    """Say whether ``walk`` enters it. It enters no code, and nothing that owns a resource."""
    if isinstance(thing, (dict, list, tuple, set, deque, *VARIABLES)) or is_stateful(thing):
        return True
    kind = type(thing)
    has_members = kind.__dictoffset__ != 0 or bool(slots_of(thing))
    owns_a_resource = hasattr(kind, "__del__") or _is_closed(kind) or is_used_up_by_reading(thing)
    return has_members and not (callable(thing) or owns_a_resource)


def slots_of(thing: Any) -> list[Any]:
    """Return the descriptors of its ``__slots__``. A library may keep a resource in its own."""
    kind: Any = type(thing)
    return _slots_of_class(kind)


@functools.lru_cache(maxsize=1024)
def _slots_of_class(kind: Any) -> list[Any]:
    classes = [each for each in kind.__mro__ if "__slots__" in vars(each)]
    classes = [each for each in classes if dataclasses.is_dataclass(each) or _is_users_class(each)]
    members = (member for each in classes for member in vars(each).values())
    return [each for each in members if type(each) is types.MemberDescriptorType]


def is_used_up_by_reading(thing: Any) -> bool:
    """Say whether it is an iterator over data, whose position we can neither copy nor put back."""
    is_iterator = hasattr(type(thing), "__next__") and not is_stateful(thing)
    is_harmless = issubclass(type(thing), io.IOBase | itertools.count)
    return is_iterator and not (is_harmless or _is_users_class(type(thing)))


def _members(thing: Any, name: str) -> Named:
    if is_array(thing):
        if is_tensor(thing) and (thing.is_leaf or thing.retains_grad):
            yield f"{name}.grad", thing.grad
            yield f"a hook of {name}", thing._backward_hooks
            yield f"a hook of {name}", thing._post_accumulate_grad_hooks
    elif isinstance(thing, VARIABLES):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, thing.cell_contents
    elif isinstance(thing, dict):
        # A module's globals would lead everywhere.
        if "__builtins__" not in thing and not _all_plain(dict.values(thing)):
            for key, value in list(dict.items(thing)):
                yield _name_of_item(name, key), value
    elif isinstance(thing, list | tuple | set | deque):
        if not _all_plain(thing):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(list(thing)))
    elif is_data(thing):
        if hasattr(thing, "__dict__"):
            yield name, vars(thing)
        for slot in slots_of(thing):
            with suppress(AttributeError):  # It has no value yet.
                yield _name_of_item(name, slot.__name__), slot.__get__(thing)
        if is_script(thing):  # Its tensors are kept in C++.
            yield name, dict(thing.state_dict(keep_vars=True))


def is_script(thing: Any) -> bool:
    return isinstance(thing, getattr(sys.modules.get("torch.jit"), "ScriptModule", ()))


def _name_of_item(name: str, key: Any) -> str:
    if not isinstance(key, str):
        return f"{name}[...]"
    is_unspoken = key in ("_parameters", "_buffers", "_modules")  # One says `model.weight`.
    return name if is_unspoken else f"{name}.{key}".removeprefix(".")


def _held_by(thing: Any, name: str) -> Named:
    """Yield the objects that ``thing`` refers to directly, each with a name."""
    kind = type(thing)
    if is_array(thing):
        yield from _members(thing, name)
        yield from ((f"a leaf of {name}", leaf) for leaf in leaves_behind(thing))
    elif kind is types.FunctionType:
        yield from _held_by_function(thing)
    elif issubclass(kind, functools.partial):
        parameters = getattr(getattr(thing.func, "__code__", None), "co_varnames", ())
        for index, argument in enumerate(thing.args):
            yield parameters[index] if index < len(parameters) else f"args[{index}]", argument
        yield from thing.keywords.items()
        yield name, thing.func
    elif issubclass(kind, type):
        for each in filter(_is_users_class, thing.__mro__):
            yield from list(vars(each).items())
    elif issubclass(kind, (dict, list, tuple, *VARIABLES)):
        yield from _members(thing, name)
    elif is_stateful(thing) or not _is_closed(kind):
        with suppress(AttributeError, TypeError):
            yield name, object.__getattribute__(thing, "__dict__")
        yield from _members(thing, name)
        # These include slots, and a method's self.
        yield from ((name, referent) for referent in gc.get_referents(thing))
        yield name, kind


def leaves_behind(array: Any) -> Iterator[Any]:
    """Yield the tensors whose gradients a backward pass from this one would fill."""
    pending = [array.grad_fn] if is_tensor(array) else []
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if is_tensor(leaf := getattr(node, "variable", None)):
                yield leaf


def _held_by_function(function: types.FunctionType) -> Named:
    code = function.__code__
    yield from zip(code.co_freevars, function.__closure__ or (), strict=True)
    defaults = function.__defaults__ or ()
    yield from zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    yield from list(vars(function).items())
    for path in () if _is_library(code.co_filename) else _globals_in(code):
        variable = Global(function.__globals__, path[0])
        for attribute in path[1:]:  # This follows a module's variable, as in ``data.x``.
            if isinstance(variable.cell_contents, types.ModuleType):
                variable = Global(vars(variable.cell_contents), attribute)
        yield variable.name, variable


@functools.lru_cache(maxsize=4096)
def _globals_in(code: types.CodeType) -> set[tuple[str, ...]]:
    """Return each global that the code loads, with the attributes that it then reads."""
    paths: list[list[str]] = []
    follows_a_global = False
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
            paths.append([step.argval])
            follows_a_global = True
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and follows_a_global:
            paths[-1].append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            follows_a_global = False
    inner = (_globals_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(map(tuple, paths)).union(*inner)


def _all_plain(items: Iterable[Any]) -> bool:
    return set(map(type, items)) <= _PLAIN


def _is_closed(kind: type) -> bool:
    package = str(getattr(kind, "__module__", ""))
    return issubclass(kind, _NOT_SEARCHED) or package.startswith(_NOT_SEARCHED_PACKAGES)


def _is_users_code(thing: Any) -> bool:
    kind = type(thing)
    if kind is types.FunctionType:
        return not _is_library(thing.__code__.co_filename)
    is_bound = issubclass(kind, functools.partial | types.MethodType)
    return is_bound or (callable(thing) and not is_stateful(thing) and _is_users_class(kind))


def _is_users_class(kind: type) -> bool:
    package = str(getattr(kind, "__module__", ""))
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not (package in sys.stdlib_module_names or _is_library(file))


@functools.cache
def _is_library(file: str) -> bool:
    """Say whether it is Python's, gpukit's or in a package that pip installed, wherever that is.

    Unlike ``digests.is_library``, it errs towards the user, whose data would not be put back.
    """
    return file.startswith(_OURS) or any(map(_holds_packages, Path(file).parents[1:]))


@functools.cache
def _holds_packages(folder: Path) -> bool:
    return str(folder) in sys.path and any(folder.glob("*.dist-info"))
