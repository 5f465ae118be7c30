"""What one race yields: a timing for each contender."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from gpukit.results.statistics import Estimate, median, paired_ratio, readable

COPIES = ("copy kernel", "memcpy")
LIMIT = "copy limit"  # whichever of the copies was faster
EMPTY = "empty launch"
WHOLE_CASE = "whole case"  # stands for every contender of a case that was skipped

Microseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Launch(BaseModel):
    kernel: str
    file: str
    blocks: int
    threads: int
    cluster: int = 1
    registers: int | None = None
    shared_bytes: int | None = None
    local_bytes: int | None = None
    occupancy: float | None = None  # the share of a multiprocessor's threads that can be resident


class Conditions(BaseModel):
    sm_mhz: int
    memory_mhz: int
    celsius: int
    throttled: list[str]
    other_processes: int


class Timing(BaseModel):
    """One contender's result. Only a ``timed`` one has samples."""

    status: Literal["timed", "checked", "wrong", "unavailable", "skipped"]
    note: str = ""
    error: float | None = None  # as the check measured it; None if there was no check
    samples: list[Microseconds] = []
    method: Literal["gated", "graph", "ungated"] = "gated"
    wall_us: float | None = None  # an eager call, until the GPU has finished
    host_us: float | None = None  # an eager call, until it returns
    extra_bytes: int | None = None  # the most that gpukit held at once, beyond the results
    launches: list[Launch] = []  # the distinct ones made through gpukit

    @model_validator(mode="after")
    def _samples_match_status(self) -> Self:
        if (self.status == "timed") != bool(self.samples):
            raise ValueError("a timing has samples if, and only if, its status is 'timed'")
        return self

    @property
    def time(self) -> Estimate:
        """The median in microseconds, with its interval."""
        if not self.samples:
            raise NotMeasured(f"there is no time: the contender is {self}")
        return median(self.samples)

    def __str__(self) -> str:
        if not self.samples:
            return f"{self.status}: {self.note}" if self.note else self.status
        time = self.time
        return f"{time.value:.2f} µs [{time.low:.2f}, {time.high:.2f}], {len(self.samples)} samples"

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return Race(timings={"": self})._repr_html_()


class Race(BaseModel):
    """Contenders that were timed in the same rounds."""

    timings: dict[str, Timing]
    nbytes: int | None = None  # that the work has to read and write
    cold: bool = True
    conditions: Conditions | None = None

    @model_validator(mode="after")
    def _rounds_agree(self) -> Self:
        if len({len(timing.samples) for timing in self.timings.values()} - {0}) > 1:
            raise ValueError("the contenders of a race must have as many samples as each other")
        return self

    def __getitem__(self, name: str) -> Timing:
        if name == LIMIT and (copy := self.fastest(*COPIES)):
            return self.timings[copy]
        return self.timings[name]

    def timed(self, name: str | None) -> bool:
        if name == LIMIT:
            return self.fastest(*COPIES) is not None
        return name in self.timings and self.timings[name].status == "timed"

    def fastest(self, *names: str) -> str | None:
        """Of these contenders, or of all but the limit. A wrong one wins nothing."""
        among = names or [name for name in self.timings if name not in (*COPIES, EMPTY)]
        timed = [name for name in among if self.timed(name)]
        return min(timed, key=lambda name: self[name].time.value, default=None)

    def speedup(self, name: str, over: str) -> Estimate:
        """How many times faster ``name`` is. They differ if the interval leaves out 1."""
        return paired_ratio(self._samples(over), self._samples(name))

    def time(self, name: str) -> Estimate:
        """A contender's median in microseconds, with its interval."""
        return median(self._samples(name))

    def _samples(self, name: str) -> list[float]:
        if not self.timed(name):
            why = self.timings.get(name) or self.timings.get(WHOLE_CASE) or "it was not in the race"
            raise NotMeasured(f"{name} was not timed ({why})")
        return self[name].samples

    def table(self) -> Any:
        """A pandas row for each contender."""
        import pandas as pd

        return pd.DataFrame(self.rows()).set_index("contender")

    def rows(self) -> list[dict[str, Any]]:
        names = [name for name in self.timings if name not in COPIES]
        rows = []
        for name in names + [LIMIT] * self.timed(LIMIT):
            timing = self[name]
            us, low, high = timing.time if timing.samples else (float("nan"),) * 3
            row = {"contender": name, "status": timing.status, "us": us, "low": low, "high": high}
            moves = self.nbytes and name != EMPTY
            row["gb_per_s"] = (self.nbytes or 0) / us / 1e3 if moves else float("nan")
            compared = moves and self.timed(LIMIT) and self.timed(name)
            row["of_limit"] = self.speedup(name, LIMIT).value if compared else float("nan")
            rows.append(row | timing.model_dump(include={"wall_us", "method", "error", "note"}))
        return rows

    def __str__(self) -> str:
        return "\n".join(f"{name}: {timing}" for name, timing in self.timings.items())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return str(self.table().to_html(float_format=readable, na_rep=""))


class NotMeasured(LookupError):
    """A time that was asked for is not there. The message says why."""
