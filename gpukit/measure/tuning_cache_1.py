"""This reads a winner that was stored in version 1 of the tuner's cache.

That version did not note the Python that ``run`` calls. So its winner is taken over only if gpukit
launched it, and every file of that Python is older than the entry.
"""

import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Sequence, Sized
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gpukit import files
from gpukit.device.current import current
from gpukit.identity import contents
from gpukit.identity.reach import Reached
from gpukit.results.sweep import plain


class Stored(BaseModel):
    version: int
    result: dict[str, Any]
    winner: list[str]  # These are digests of the kernels that the winner launched.
    files: dict[Path, str]  # The candidates were compiled from these files, with these digests.


def read(
    run: Callable[..., Any],
    args: Sequence[Any],
    configs: list[dict[str, Any]],
    cold: bool,
    reached: Reached,
) -> Stored | None:
    device = current()
    key = [1, device.name, device.limits, _identity(run), _identity(args), plain(configs), cold]
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    path = files.cache_folder("tuning") / f"{digest}.json"
    stored = Stored.model_validate_json(path.read_bytes())
    written = path.stat().st_mtime_ns
    untouched = all(each.stat().st_ctime_ns < written for each in reached.files)
    if stored.winner and untouched and reached.all_in_files and not contents.changed(stored.files):
        return stored
    return None


def _identity(thing: Any) -> Any:
    """Return what version 1 put in its key for an argument or a function."""
    if hasattr(thing, "dtype") and isinstance(getattr(thing, "shape", 0), Sized) and thing.shape:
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
