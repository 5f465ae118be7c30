"""The atlas's cases, and for each operation the trial that sets it beside the peers.

Each trial chooses its contenders by name, with the functions here.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gpukit.device.interface import Work
from gpukit.errors import UnavailableError
from gpukit.parameters import Direction, convert
from gpukit.peers import Recipe, library, peer


def liger(module: str, length: int) -> Any:
    if length > 65536:
        raise UnavailableError("Liger takes rows of up to 65,536")
    return library(f"liger_kernel.ops.{module}")


def is_forward(direction: str) -> bool:
    return convert("direction", direction, Direction) == "forward"


def named_contenders(
    names: Iterable[str],
    variants: Iterable[str],
    ours: Callable[..., Any],
    recipes: Mapping[str, Recipe],
    arrays: Sequence[Any],
) -> dict[str, Work]:
    """Return each named contender's work: ``ours(variant=name)``, or a peer's on ``arrays``."""
    known: dict[str, Work] = {name: functools.partial(ours, variant=name) for name in variants}
    for name in names:
        if name not in known and name not in recipes:
            choices = ", ".join([*known, *recipes])
            raise ValueError(f"no contender is called {name!r}: choose from {choices}")
    return {name: known.get(name) or peer(recipes[name], arrays) for name in names}
