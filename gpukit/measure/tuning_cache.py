"""The tuner keeps its winners on disk, in a small file for each that is replaced in one step.

Writers therefore need no lock, and a file that cannot be read only costs tuning again.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from gpukit import code_digest, digests, files, fingerprint
from gpukit.device.current import current
from gpukit.device.watch import Watch
from gpukit.fingerprint import Fingerprint
from gpukit.results.sweep import plain

Model = TypeVar("Model", bound=BaseModel)


class _Stored(BaseModel):
    result: dict[str, Any]
    winner: list[str]  # These are digests of the kernels that the winner launched.
    fingerprint: Fingerprint


class Slot:
    """A slot is the place in the cache for one tuning problem. It may be empty."""

    def __init__(
        self,
        run: Callable[..., Any],
        args: Sequence[Any],
        configs: list[dict[str, Any]],
        cold: bool,
    ) -> None:
        device = current()
        self._reached = code_digest.of((run, tuple(args)))
        key = digests.of_text(
            device.name, device.limits, self._reached.digest, plain(configs), cold
        )
        self._path = files.cache_folder("tuning") / f"{key[:32]}.json"
        self._start = fingerprint.of_software() + fingerprint.of_project([Path.cwd().resolve()])
        self._winner: list[str] = []

    def read(self, model: type[Model]) -> Model | None:
        with suppress(OSError, ValueError):
            stored = _Stored.model_validate_json(self._path.read_bytes())
            if self._reached.is_complete and stored.fingerprint.holds(self._start):
                self._winner = stored.winner
                return model.model_validate(stored.result)
        return None

    def still_holds(self, winner: Watch) -> bool:
        """Return whether the winner still launches the same source, from a file or a string."""
        return winner.machine_code == self._winner

    def write(self, result: BaseModel, winner: Watch, work: digests.FilesRead) -> None:
        if self._reached.is_complete:
            mark = Fingerprint(start=self._start, files=digests.users_modules() | work.files)
            stored = _Stored(
                result=result.model_dump(mode="json"), winner=winner.machine_code, fingerprint=mark
            )
            files.write_to_cache(self._path, stored.model_dump_json())
