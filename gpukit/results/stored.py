"""``gpukit.load`` opens a stored run, which can then be explored with no GPU."""

import os
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

import pandas as pd

from gpukit import files
from gpukit.errors import GpukitError, RecordError
from gpukit.parameters import unknown
from gpukit.results.compare import load_run
from gpukit.results.record import Case, Record, listing
from gpukit.results.sweep import Sweep


class _NoSweep(GpukitError, KeyError):
    """A mapping must raise ``KeyError``, and IPython should show only the message."""


class Run(Mapping[str, Sweep]):
    """A run maps names to sweeps. If it has several records, a name is ``notebook/sweep``."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.machine = records[0].machine
        self._cases: dict[str, list[Case]] = defaultdict(list)
        for record in records:
            prefix = f"{record.notebook}/" if len(records) > 1 else ""
            for case in record.cases:
                case._loaded_from = record.machine.gpu
                self._cases[prefix + case.sweep].append(case)
        names = ", ".join(record.notebook for record in records)
        when = records[0].created
        self._title = f"{names}, measured on {self.machine.gpu}, {when:%Y-%m-%d}"

    @property
    def sweeps(self) -> list[str]:
        return list(self._cases)

    def __getitem__(self, name: str) -> Sweep:
        if name not in self._cases:
            raise _NoSweep(str(unknown("sweep", str(name), self._cases)))
        return Sweep(self._cases[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._cases)

    def __len__(self) -> int:
        return len(self._cases)

    def _ipython_key_completions_(self) -> list[str]:
        return self.sweeps

    def table(self) -> pd.DataFrame:
        """Return a row for each sweep, case and contender."""
        return self._joined({name: sweep.table() for name, sweep in self.items()})

    def counters(self) -> pd.DataFrame:
        """Return a row for each kernel whose counters were read, with its sweep and case."""
        table = self._joined({name: sweep.counters() for name, sweep in self.items()})
        read = table[table.instructions.notna()] if "instructions" in table else table[:0]
        return read.dropna(axis=1, how="all").reset_index(drop=True)

    @staticmethod
    def _joined(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
        """Stack the sweeps' tables, with each sweep's name in a first column."""
        raced = {name: table for name, table in tables.items() if not table.empty}
        if not raced:
            return pd.DataFrame()
        whole = pd.concat(raced, names=["sweep"]).rename(columns={"sweep": "parameter sweep"})
        return whole.reset_index(0).reset_index(drop=True)

    def _contents(self) -> pd.DataFrame:
        """Return a row for each sweep, which is what a run displays."""
        rows = []
        for name, cases in self._cases.items():
            contenders = dict.fromkeys(each for case in cases for each in case.contenders)
            parameters = textwrap.shorten(listing(cases, cases[0].sweep), 200)
            rows.append((name, len(cases), ", ".join(contenders) or "observed", parameters))
        return pd.DataFrame(rows, columns=["sweep", "cases", "contenders", "parameters"])

    def __repr__(self) -> str:
        return f"{self._title}\n{self._contents().to_string(index=False, max_colwidth=60)}"

    def _repr_html_(self) -> str:
        return f"<p>{escape(self._title)}</p>{self._contents().to_html(index=False)}"


def load(name: str | os.PathLike[str]) -> Run:
    """Open a run by a published notebook's name, a record's path, or a folder of records.

    A name such as ``"h200/softmax_dims"`` opens another GPU's published run.
    """
    published = {path.stem: path for path in sorted(files.PUBLISHED.glob("*.json"))}
    for each in sorted(files.PUBLISHED.parent.glob("h*/*.json")):
        published[f"{each.parent.name}/{each.stem}"] = each
    path = Path(name).expanduser()
    if isinstance(name, str) and name in published:
        path = published[name]
    if not path.exists():
        raise RecordError(str(unknown("published run, record or folder", str(name), published)))
    return Run(load_run(path))
