"""The tuner's winners on disk: a small file for each, replaced in one step.

Writers therefore need no lock, and a file that cannot be read only costs tuning again.
"""

import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from gpukit import files
from gpukit.device.current import current
from gpukit.device.tracing import Watch
from gpukit.results.record import hash_file
from gpukit.results.sweep import plain

VERSION = 1
Model = TypeVar("Model", bound=BaseModel)


class _Stored(BaseModel):
    version: int
    result: dict[str, Any]
    winner: list[str]  # digests of the kernels that it launched
    files: dict[str, str]  # that any candidate was compiled from, with their hashes


class Entry:
    def __init__(
        self,
        run: Callable[..., Any],
        args: Sequence[Any],
        configs: list[dict[str, Any]],
        cold: bool,
    ) -> None:
        device = current()
        given = [_identity(run), _identity(args), plain(configs), cold]
        key = [VERSION, device.name, device.limits, *given]
        digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
        self._path = files.cache_folder("tuning") / f"{digest}.json"
        self._winner: list[str] = []

    def read(self, model: type[Model]) -> Model | None:
        try:
            stored = _Stored.model_validate_json(self._path.read_bytes())
            if stored.version != VERSION:
                return None
            if any(hash_file(Path(path)) != digest for path, digest in stored.files.items()):
                return None
            self._winner = stored.winner
            return model.model_validate(stored.result)
        except (OSError, ValueError):
            return None

    def still_holds(self, winner: Watch) -> bool:
        """Whether the stored winner launches the same source now, be it from a file or a string."""
        return _digests(winner) == self._winner

    def write(self, result: BaseModel, winner: Watch, everyone: list[Watch]) -> None:
        paths = {
            path for watch in everyone for source, *_ in watch.launches for path in source.read
        }
        stored = _Stored(
            version=VERSION,
            result=result.model_dump(mode="json"),
            winner=_digests(winner),
            files={str(path): hash_file(path) for path in paths},
        )
        files.write_to_cache(self._path, stored.model_dump_json())


def _digests(watch: Watch) -> list[str]:
    """With the launches' sizes, which betray a change of shape that ``args`` did not show."""
    kernels = {f"{source.digest} {geometry}" for source, _, geometry in watch.launches}
    return sorted(kernels | watch.modules)


def _identity(thing: Any) -> Any:
    """What of an argument or function can change the winner: for an array, not its values."""
    if hasattr(thing, "dtype") and getattr(thing, "shape", None):
        return [str(thing.dtype), list(thing.shape)]
    if isinstance(thing, list | tuple):
        return [_identity(each) for each in thing]
    if isinstance(thing, functools.partial):
        return _identity([thing.func, thing.args, sorted(thing.keywords.items())])
    if inspect.iscode(thing):
        return [thing.co_name, thing.co_code.hex(), thing.co_names, _identity(thing.co_consts)]
    if inspect.isfunction(thing):
        captured = inspect.getclosurevars(thing)
        data = [v for v in {**captured.nonlocals, **captured.globals}.values() if not callable(v)]
        return _identity([thing.__code__, data])
    if isinstance(thing, str | int | float | None) or hasattr(thing, "dtype"):
        return repr(thing)
    return type(thing).__name__
