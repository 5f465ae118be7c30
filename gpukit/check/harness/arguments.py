"""gpukit's own copy of a race's ``args``, which it may alter as it likes."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gpukit.check.harness.parts import Parts, parts_of
from gpukit.device import transfer
from gpukit.device.arrays import C_TYPES, is_array, is_tensor
from gpukit.device.buffers import Buffer, buffers_of, is_integer
from gpukit.device.copies import private_copy
from gpukit.device.current import current
from gpukit.device.find_arrays import is_stateful, leaves_behind, walk
from gpukit.device.kernel import builtin, ceil_div, geometry_of
from gpukit.errors import UsageError

# The gentlest comes first. The others are for a result that it leaves alone, as it does an argmax.
ALTERATIONS = ("scaled", "reversed", "reweighted", "divided", "repeated")
# Each argument has its own factor, so an output that held the answer holds it no longer.
_FACTORS = (0.5, 0.7, 0.6, 0.8, 0.55, 0.75, 0.65)
_SMALLEST_ADDRESS = 2**32  # A larger integer may be a pointer, and is left alone.
_GLANCE = 2**16


class Variation(NamedTuple):
    """This says how one call differs from the user's own."""

    alteration: str = ""
    only: str = ""  # If this names an argument, the others are not altered.
    nudge: int = 0  # This seeds one more rounding of the floats.
    in_float64: bool = False
    other_draws: bool = False  # The random generators give other numbers.


AS_GIVEN = Variation()


class Arguments:
    def __init__(self, args: Sequence[Any], names: Sequence[str], widen: bool = False) -> None:
        self.names = names
        self.values, self.allocations, self._twins = private_copy(tuple(args), widen)
        self.stateful: dict[str, Any] = {}  # These modules and optimizers are in no other.
        self.arrays: dict[str, Any] = {}  # These are in none of those.
        self.buffers: list[Buffer] = []  # These are all the arrays that they lead to.
        self._plain: dict[str, list[Buffer]] = {}
        self._weights: dict[str, list[Buffer]] = {}
        for name, value in zip(names, self.values, strict=True):
            found = list(walk(value, name, until=_is_array_or_stateful))
            stateful = {path: each for path, each in found if is_stateful(each)}
            self.stateful |= stateful
            self.arrays |= {path: each for path, each in found if is_array(each)}
            self._plain[name] = buffers_of(found)
            weights = (each.parameters() for each in stateful.values() if _is_module(each))
            self._weights[name] = buffers_of((name, p) for each in weights for p in each)

    def names_over(self, written: Sequence[Buffer]) -> list[str]:
        """Return the names of the plain arrays that overlap these."""
        return [each.name for each in buffers_of(self.arrays.items()) if each.overlaps(written)]

    def copy_of(self, array: Any) -> Any:
        """Return our copy of one of the user's arrays, or else that array."""
        return self._twins.get(id(array), array)

    @functools.cached_property
    def alterable(self) -> dict[str, dict[str, list[Buffer]]]:
        """For each alteration that suits any array, list those arrays by their argument."""
        tests: dict[str, Callable[[Buffer], bool]] = {
            "scaled": lambda each: each.holds_floats and not _is_a_mask(each),
            "reversed": lambda each: each.holds_floats and each.view.size > 1,
            "reweighted": lambda each: each.holds_floats,
        }
        found: dict[str, dict[str, list[Buffer]]] = {}
        for alteration in ALTERATIONS:
            suits = tests.get(alteration, lambda each: is_integer(each.view.dtype))
            for name, buffers in (
                self._weights if alteration == "reweighted" else self._plain
            ).items():
                if chosen := list(filter(suits, buffers)):
                    found.setdefault(alteration, {})[name] = chosen
        return found

    def alter(self, variation: Variation) -> dict[Buffer, str]:
        """Give the arrays other values, each element once. Return each with its argument."""
        done: dict[Buffer, str] = {}
        for name, buffers in self.alterable.get(variation.alteration, {}).items():
            for buffer in sorted(buffers, key=lambda each: -each.view.nbytes):
                whole = [each for each in done if each.view.nbytes == each.high - each.low]
                if variation.only in ("", name) and not buffer.lies_within(whole):
                    factor = _FACTORS[self.names.index(name) % len(_FACTORS)]
                    _alter(buffer, variation.alteration, factor)
                    done[buffer] = name
        for alteration in ("scaled", "reweighted") if variation.nudge else ():
            for name, buffers in self.alterable.get(alteration, {}).items():
                done |= {_nudged(buffer, variation.nudge): name for buffer in buffers}
        current().synchronize()
        return done

    def floats(self) -> dict[str, Buffer]:
        """Return the arrays of floats that they now hold outside modules and optimizers."""
        named = dict(zip(self.names, self.values, strict=True))
        found = buffers_of(walk(named, until=_is_array_or_stateful))
        return {each.name: each for each in found if each.holds_floats}

    def state(self) -> dict[str, Parts]:
        """Return what is now in each module and optimizer, and the gradients of tensors."""
        found = {name: _state_of(each, name) for name, each in self.stateful.items()}
        return found | {"": _gradients(self.arrays)}


def names_for(args: Sequence[Any], function: Callable[..., Any]) -> list[str]:
    """Name the arguments as the function does, and refuse what a copy would change."""
    names: list[str] = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
    names = [names[n] if n < len(names) else f"args[{n}]" for n in range(len(args))]
    everything = {id(each): path for path, each in walk(dict(zip(names, args, strict=True)))}
    for path, each in walk(dict(zip(names, args, strict=True)), until=is_stateful):
        for leaf in leaves_behind(each) if is_array(each) else ():
            if id(leaf) in everything:
                raise UsageError(
                    f"`{path}` was computed from `{everything[id(leaf)]}`, and their copies would "
                    "have no graph between them. Detach it, or leave both out of args."
                )
    return names


def _is_array_or_stateful(thing: Any) -> bool:
    return is_array(thing) or is_stateful(thing)


def _is_module(thing: Any) -> bool:
    return isinstance(thing, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _state_of(thing: Any, name: str) -> Parts:
    """An optimizer's switches, such as ``fused``, say how it works and are no part of its state."""
    state = dict(thing.state_dict(keep_vars=True) if _is_module(thing) else thing.state_dict())
    groups = state.pop("param_groups", None) or ()
    arrays = {key: each for key, each in state.items() if not _is_lazy(each)}
    found = parts_of(arrays, name) | parts_of([group.get("lr") for group in groups], f"{name}.lr")
    return found | _gradients(found)


def _is_lazy(thing: Any) -> bool:
    return is_tensor(thing) and sys.modules["torch"].nn.parameter.is_lazy(thing)


def _gradients(arrays: Parts) -> Parts:
    leaves = {name: each for name, each in arrays.items() if is_tensor(each) and each.is_leaf}
    return parts_of({f"{name}.grad": each.grad for name, each in leaves.items()})


@np.errstate(all="ignore")
def _is_a_mask(buffer: Buffer) -> bool:
    """Floats that hold several whole numbers are a mask, labels or counts, and have no scale."""
    view = buffer.view if buffer.view.on_host else transfer.dense(buffer.view)
    if not view.on_host:
        view = view._replace(shape=(min(view.size, _GLANCE),))
    first = transfer.to_host(view).flat[:_GLANCE].astype(complex).real
    return bool((first == np.round(first)).all() and (first != first[0]).any())


@np.errstate(all="ignore")
def _alter(buffer: Buffer, alteration: str, factor: float) -> None:
    """Each way keeps indices in range, and leaves zeros, infinities and NaN what they are."""
    view = buffer.view
    if alteration in ("scaled", "reweighted") and view.dtype in C_TYPES and not view.on_host:
        dense = transfer.dense(view)
        kernel = builtin("measure/scale.cu", "scale", T=C_TYPES[view.dtype])
        kernel.launch(geometry_of(ceil_div(view.size, 256), 256), dense.ptr, view.size, factor)
        return None if dense is view else transfer.copy(dense, view)
    values = buffer.read()
    if alteration == "reversed":
        values = np.flip(values)
    elif alteration == "divided":  # Ones are spared, so that a divisor does not become zero.
        chosen = (values > 1) & (values.astype(float) < _SMALLEST_ADDRESS)
        values = np.where(chosen, values // 2, values)
    elif alteration == "repeated":
        values = np.repeat(values.reshape(-1)[::2], 2)[: values.size].reshape(values.shape)
    elif values.itemsize == 1:  # Arithmetic on fp8 is slow, and there are only 256 values.
        table = np.arange(256, dtype="uint8").view(values.dtype) * factor
        values = table.astype(values.dtype)[values.view("uint8")]
    else:
        values = values * factor
    buffer.write(np.asarray(values, view.dtype, order="C"))


def _nudged(buffer: Buffer, seed: int) -> Buffer:
    """Flip the last bit of one element in twelve, which is as much noise as one rounding adds."""
    if buffer.view.dtype in C_TYPES:
        values = np.array(buffer.read(), order="C")
        bits = values.reshape(-1).view(f"u{values.itemsize}")
        chosen = np.flatnonzero(
            np.resize(np.random.default_rng(seed).random(4099) < 1 / 12, bits.size)
        )
        picked = values.reshape(-1)[chosen]
        bits[chosen[np.isfinite(picked) & (picked != np.round(picked))]] ^= 1
        buffer.write(values)
    return buffer
