"""A profile holds the GPU's activities and the host's spans. Its times are in microseconds."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pydantic import BaseModel

from gpukit import files

TO_DEVICE = "host to device"
TO_HOST = "device to host"
OUTSIDE = "(outside any span)"


class Activity(NamedTuple):
    kind: str  # This is "kernel", "memset", or the direction of a copy.
    name: str
    start: float
    end: float
    stream: int
    nbytes: int
    span: int  # It was queued in this innermost span, or in none if this is -1.

    @property
    def is_transfer(self) -> bool:
        """Return whether it is a copy between the host and the device."""
        return self.kind in (TO_DEVICE, TO_HOST)


class Span(NamedTuple):
    """A span is a named range of the host's work."""

    name: str
    start: float
    end: float
    parent: int  # This span lies inside that one, or in none if this is -1.
    operation: bool  # It is a call of one of gpukit's operations.


class Profile(BaseModel):
    gpu: str
    wall_us: float = 0
    activities: list[Activity] = []
    spans: list[Span] = []

    def table(self, by: str = "name") -> pd.DataFrame:
        """Sum the GPU's time as nvprof did, by kernel ``"name"`` or by innermost ``"span"``."""
        if by not in ("name", "span"):
            raise ValueError(f"by must be 'name' or 'span', not {by!r}")
        names = [a.name if by == "name" else self.name_of(a.span) for a in self.activities]
        times = pd.Series([a.end - a.start for a in self.activities], index=names, dtype=float)
        table = times.groupby(level=0).agg(
            Time="sum", Calls="size", Avg="mean", Min="min", Max="max"
        )
        table.insert(0, "Time %", 100 * table.Time / table.Time.sum())
        table["Name"] = table.index
        return table.sort_values("Time", ascending=False, ignore_index=True)

    def name_of(self, span: int) -> str:
        return self.spans[span].name if span >= 0 else OUTSIDE

    def busy_intervals(self) -> np.ndarray:
        """Return each start and end between which a kernel ran. Transfers leave the GPU idle."""
        merged: list[list[float]] = []
        working = [a for a in self.activities if not a.is_transfer]
        for start, end in sorted((a.start, a.end) for a in working):
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        return np.array(merged).reshape(-1, 2)

    @property
    def busy(self) -> float:
        """Return the share of the wall time in which the GPU was at work."""
        return float(np.diff(self.busy_intervals()).sum() / self.wall_us) if self.wall_us else 0.0

    @property
    def bytes_to_device(self) -> int:
        return sum(a.nbytes for a in self.activities if a.kind == TO_DEVICE)

    @property
    def bytes_to_host(self) -> int:
        return sum(a.nbytes for a in self.activities if a.kind == TO_HOST)

    def operations(self) -> pd.DataFrame:
        """Return where the wall time went, by gpukit's operations and your own innermost spans.

        A call's time is the GPU's work that it queued, and the GPU's idling during it.
        """
        owners = self._owners()
        rows = [
            (owner, 0.0, max(idle, 0.0), 0)
            for owner, idle in zip(owners, self._own_idle_times(), strict=True)
        ]
        for a in self.activities:
            if a.is_transfer:
                rows.append((owners[a.span], 0.0, 0.0, a.nbytes))
            else:
                rows.append((owners[a.span], a.end - a.start, 0.0, 0))
        calls = pd.DataFrame(rows, columns=["owner", "work", "idle", "copied"])
        calls = calls.groupby("owner").sum()
        calls["time"] = calls.work + calls.idle
        calls["name"] = [self.name_of(owner) for owner in calls.index]

        groups = calls.groupby("name")
        table = groups.time.agg(Calls="size", Total="sum", Min="min", Max="max", Mean="mean")
        copied = groups.copied.sum()
        where = np.select([groups.work.sum() <= 0, copied > 0], ["host", "GPU, with copies"], "GPU")
        table.insert(0, "Where", where)
        table["Bytes copied"] = copied
        table["GPU idle"] = groups.idle.sum()
        return table.sort_values("Total", ascending=False).rename_axis("Operation").reset_index()

    def _owners(self) -> list[int]:
        """Return the span that each span's time counts for: the operation round it, or itself.

        A last entry, which the index -1 finds, stands for what was in no span.
        """
        owners: list[int] = []
        for number, span in enumerate(self.spans):
            in_operation = span.parent >= 0 and self.spans[owners[span.parent]].operation
            owners.append(owners[span.parent] if in_operation else number)
        return [*owners, -1]

    def _own_idle_times(self) -> np.ndarray:
        """Return the GPU's idle time in each span but outside its children, then in no span."""
        busy = self.busy_intervals()
        # The time worked so far rises during each busy interval, and is level between them.
        worked = np.cumsum(np.diff(busy.ravel(), prepend=0) * np.tile([0, 1], len(busy)))
        edges = np.array([*((span.start, span.end) for span in self.spans), (0, self.wall_us)])
        idled = edges - np.interp(edges, [-1, *busy.ravel()], [0, *worked])
        idle = idled[:, 1] - idled[:, 0]
        own_idle: np.ndarray = idle.copy()
        np.subtract.at(own_idle, [span.parent for span in self.spans], idle[:-1])
        return own_idle

    def blame(self) -> list[str]:
        """Name the operations that left the GPU, and kept it idle for over 2% of the time."""
        table = self.operations().sort_values("GPU idle", ascending=False)
        guilty = (table.Where != "GPU") & (table["GPU idle"] > 0.02 * self.wall_us)
        return [name for name in table.Operation[guilty] if name != OUTSIDE]

    def diff(self, old: "Profile", by: str = "name") -> pd.DataFrame:
        """Return the calls and time in ``old`` and in this profile, the largest change first."""
        sides = {"old": old.table(by), "new": self.table(by)}
        columns = {
            f"{what} {side}": table.set_index("Name")[what]
            for what in ("Calls", "Time")
            for side, table in sides.items()
        }
        both = pd.DataFrame(columns).fillna(0).astype({"Calls old": int, "Calls new": int})
        both["Change"] = both["Time new"] - both["Time old"]
        return (
            both.sort_values("Change", key=abs, ascending=False).rename_axis("Name").reset_index()
        )

    def timeline(self) -> Any:
        """Draw the host's spans above the GPU's kernels and copies."""
        return timelines({"": self}, f"The GPU was busy for {self.busy:.0%} of the time")

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which ui.perfetto.dev opens."""
        events: list[dict[str, Any]] = [
            {"ph": "M", "pid": process, "name": "process_name", "args": {"name": name}}
            for process, name in enumerate(["host", self.gpu], start=1)
        ]
        items: list[Any] = [*self.spans, *self.activities]
        for each in items:
            event = {"ph": "X", "name": each.name, "ts": each.start, "dur": each.end - each.start}
            where: dict[str, Any] = {"pid": 1, "tid": 1, "args": {}}
            if isinstance(each, Activity):
                details = {"bytes": each.nbytes, "span": self.name_of(each.span)}
                where = {"pid": 2, "tid": each.stream, "args": details}
            events.append(event | where)
        files.write_atomically(Path(path), json.dumps({"traceEvents": events}))

    def _headline(self) -> str:
        blamed = f". It waited for: {', '.join(names)}" if (names := self.blame()) else ""
        return (
            f"{self.gpu}: busy for {self.busy:.0%} of {self.wall_us / 1000:,.2f} ms; copied "
            f"{self.bytes_to_device:,} bytes to the device and {self.bytes_to_host:,} to the host"
            f"{blamed}"
        )

    def __str__(self) -> str:
        table = self.table().to_string(index=False, float_format="{:.2f}".format, max_colwidth=80)
        return f"{self._headline()}\n{table}"

    __repr__ = __str__

    def _repr_html_(self) -> str:
        table = self.table().to_html(index=False, float_format="{:.2f}".format)
        return f"<p>{escape(self._headline())}</p>{table}"


def timelines(profiles: Mapping[str, Profile], title: str, shared_time: bool = True) -> Any:
    """Draw a panel for each profile. The host's row shows the outermost spans."""
    from gpukit.plots import charts

    drawn = {}
    for name, profile in profiles.items():
        host = defaultdict(list)
        for span in profile.spans:
            if span.parent < 0:
                host[span.name].append((span.start, span.end))
        copies = [(a.start, a.end) for a in profile.activities if a.is_transfer]
        kernels = profile.busy_intervals().tolist()
        drawn[name] = charts.Timeline(copies, kernels, host, profile.wall_us, profile.busy)
    return charts.draw_timelines(drawn, title, shared_time)
