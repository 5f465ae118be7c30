"""A trial holds everything that one race needs. An experiment's setup function returns one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from gpukit.device.arrays import is_array
from gpukit.device.find_arrays import is_data
from gpukit.results.timing import ARITHMETIC, COPIES, EMPTY, LIMIT, WHOLE_CASE


class RemoteWork(ABC):
    """Work that runs in another process, as ``gpukit.isolated`` gives it."""

    @abstractmethod
    def start_all(self, trial: "Trial") -> AbstractContextManager[list[Any]]:
        """Start all such work of the trial, side by side. Give a ``referee.Remote`` for each."""


@dataclass(frozen=True)
class Trial:
    """A trial keeps the arguments of ``gpukit.race`` for later."""

    contenders: Mapping[str, Callable[..., Any]]
    check: Callable[[Any], Any] | str | None = None
    nbytes: int | None = None
    graph: bool | Collection[str] = False
    wall: bool | Collection[str] = False
    inputs: Sequence[Any] = ()
    reset: Callable[[], Any] | None = None
    flops: float | None = None
    outputs: Sequence[Any] | None = None
    args: Sequence[Any] = ()

    @property
    def remote(self) -> dict[str, Any]:
        return {name: w for name, w in self.contenders.items() if isinstance(w, RemoteWork)}

    def start_remote(self) -> AbstractContextManager[list[Any]]:
        """Give the contenders that run in other processes, of which there may be none."""
        first = next(iter(self.remote.values()), None)
        return first.start_all(self) if first else nullcontext([])

    @property
    def reference(self) -> str | None:
        """The check holds the others to this contender, if it names one."""
        return self.check if isinstance(self.check, str) else getattr(self.check, "contender", None)

    def named(self, option: str) -> set[str]:
        """Return the contenders that the option ``graph`` or ``wall`` applies to."""
        chosen = getattr(self, option)
        chosen = [chosen] if isinstance(chosen, str) else chosen
        names = set(self.contenders if chosen is True else chosen or ())
        if unknown := names - set(self.contenders):
            raise ValueError(f"{option} names no contender: {sorted(unknown)}")
        return names

    def validate(self) -> None:
        """Raise an error that names the first argument that makes no sense."""
        reserved = {*COPIES, LIMIT, EMPTY, WHOLE_CASE}
        if self.flops:
            reserved.add(ARITHMETIC)
        if not isinstance(self.contenders, Mapping) or not self.contenders:
            raise TypeError("contenders must be a dict of at least one name and function")
        for name, work in self.contenders.items():
            if not isinstance(name, str) or not callable(work):
                raise TypeError(f"contender {name!r} must be a name with a function")
            if name in reserved:
                raise ValueError(
                    f"the name {name!r} is kept for a row of gpukit's own: choose another"
                )
        for option in ("graph", "wall"):
            self.named(option)
        if self.nbytes is not None and self.nbytes <= 0:
            raise ValueError(f"nbytes must be positive, got {self.nbytes}")
        if self.flops is not None and not 0 < self.flops < float("inf"):
            raise ValueError(f"flops must be positive, got {self.flops}")
        if self.reference is not None and self.reference not in self.contenders:
            raise ValueError(f"check names no contender: {self.reference!r}")
        if not (self.check is None or isinstance(self.check, str) or callable(self.check)):
            raise TypeError("check must be a function, such as gpukit.matches(expected), or a name")
        if not isinstance(self.args, tuple | list):
            raise TypeError("args must be a tuple, as in args=(x,)")
        if not _is_list_of(self.inputs, lambda each: is_array(each) or is_data(each)):
            raise TypeError("inputs must be a list of arrays or objects, as in inputs=[x, model]")
        if not (self.outputs is None or _is_list_of(self.outputs, is_array)):
            raise TypeError("outputs must be a list of arrays, as in outputs=[y]")
        if any(given is each for given in self.inputs for each in self.outputs or ()):
            raise ValueError("an array cannot be in both inputs and outputs: outputs are spoilt")
        if not (self.reset is None or callable(self.reset)):
            raise TypeError("reset must be a function of no arguments")


def _is_list_of(things: Any, is_right: Callable[[Any], bool]) -> bool:
    return isinstance(things, Sequence) and all(map(is_right, things))
