"""The tuner keeps its winners on disk, in a small file for each that is replaced in one step.

Writers therefore need no lock, and a file that cannot be read only costs tuning again.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from gpukit import files
from gpukit.device.current import current
from gpukit.device.watch import Watch
from gpukit.identity import contents, made, reach
from gpukit.measure import tuning_cache_1
from gpukit.results.sweep import plain
from gpukit.seal import Seal

Model = TypeVar("Model", bound=BaseModel)


class _Stored(BaseModel):
    version: Literal[2] = 2
    result: dict[str, Any]
    winner: list[str]  # These are digests of the kernels that the winner launched.
    seal: Seal  # The seal covers the code of all the candidates.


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
        self._problem = (run, args, configs, cold)
        self._reached = reach.of((run, tuple(args)))
        key = contents.of_text(
            device.name, device.limits, self._reached.digest, plain(configs), cold
        )
        self._path = files.cache_folder("tuning") / f"{key[:32]}.json"
        self._winner: list[str] = []

    def read(self, model: type[Model]) -> Model | None:
        with suppress(OSError, ValueError):
            if not self._reached.doubt and (stored := self._stored()):
                self._winner = stored.winner
                return model.model_validate(stored.result)
        return None

    def _stored(self) -> _Stored | tuning_cache_1.Stored | None:
        if not self._path.exists():
            return tuning_cache_1.read(*self._problem, self._reached)
        stored = _Stored.model_validate_json(self._path.read_bytes())
        return stored if stored.seal.holds() else None

    def still_holds(self, winner: Watch) -> bool:
        """Return whether the winner still launches the same source, from a file or a string."""
        return winner.machine_code == self._winner

    def write(self, result: BaseModel, winner: Watch, work: made.Made) -> None:
        if not (self._reached.doubt or work.doubt):
            stored = _Stored(
                result=result.model_dump(mode="json"),
                winner=winner.machine_code,
                seal=Seal.of(work),
            )
            files.write_to_cache(self._path, stored.model_dump_json())
