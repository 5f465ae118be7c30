"""One page with every claim on each of several GPUs."""

import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpukit import files
from gpukit.errors import RecordError, UsageError
from gpukit.report import render
from gpukit.report.export import reports_in
from gpukit.results.claims import Verdict
from gpukit.results.compare import load_run
from gpukit.results.record import REFEREE
from gpukit.results.summary import Summary

UNDECIDED = ("not measured", "inconclusive")


@dataclass
class Claim:
    """This is one claim, with each GPU's verdict and the page that has it."""

    report: str
    text: str
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    pages: dict[str, str] = field(default_factory=dict)

    @property
    def outcomes(self) -> list[str]:
        return [each.outcome for each in self.verdicts.values() if each.outcome not in UNDECIDED]

    @property
    def differs(self) -> bool:
        return len(set(self.outcomes)) > 1


def page(folders: Sequence[Path], home: Path) -> str:
    """Return the page, to lie in ``home``, for folders that each hold one GPU's reports."""
    runs = {folder: reports_in(folder) for folder in dict.fromkeys(folders)}
    gpus = {}
    for folder, reports in runs.items():
        if not reports:
            raise UsageError(f"{folder} holds no report. `gpukit run --out {folder}` writes them.")
        gpus[folder], *others = {each.machine.gpu for each in reports.values()}
        if others:
            raise UsageError(f"{folder} holds reports from several GPUs: give each its own folder.")
    counts = Counter(gpus.values())

    claims: dict[tuple[str, str], Claim] = {}
    versions: dict[str, list[tuple[Path, Summary]]] = defaultdict(list)
    indexes = {}
    for number, (folder, reports) in enumerate(runs.items(), start=1):
        gpu = gpus[folder] + (f" (run {number})" if counts[gpus[folder]] > 1 else "")
        indexes[gpu] = os.path.relpath(files.index_in(folder), home)
        for file, summary in reports.items():
            title = summary.title or summary.name
            versions[title].append((folder, summary))
            for verdict in summary.verdicts:
                key = title, verdict.claim
                claim = claims.setdefault(key, Claim(*key))
                claim.verdicts[gpu] = verdict
                claim.pages[gpu] = os.path.relpath(folder / file, home)
    reasons = {title: why for title, each in versions.items() if (why := _why_unlike(each))}
    compared = [claim for claim in claims.values() if claim.report not in reasons]
    alike = [claim for claim in compared if not claim.differs]
    return render(
        "across.html",
        title="Do the claims hold on other GPUs?",
        indexes=indexes,
        left_out=reasons,
        differing=[claim for claim in compared if claim.differs],
        undecided=[claim for claim in alike if len(claim.outcomes) < 2],
        agreeing=[claim for claim in alike if len(claim.outcomes) >= 2],
    )


def _why_unlike(runs: Sequence[tuple[Path, Summary]]) -> str:
    """Say what else than the GPU could set these runs of a notebook apart, or "" if nothing."""
    if len(runs) < 2:
        return ""
    sources, setups, parameters = [], [], []
    for folder, summary in runs:
        try:
            (record,) = load_run(folder / f"{summary.name}.json")
        except RecordError:
            record = None
        if record is None or record.created != summary.measured:
            return f"The record of the run on {summary.machine.gpu} is not beside its report."
        # No claim is about the referee's own kernels, and each should hold on any seed.
        sources.append({k: v for k, v in record.sources.items() if not k.startswith(REFEREE)})
        parameters.append({k: v for k, v in summary.parameters.items() if k != "seed"})
        setups.append({case.sweep: case.code for case in record.cases if case.code})

    kinds = {"files": sources, "parameters": parameters, "sweeps' set-ups": setups}
    return " ".join(
        f"These {kind} differ between the runs: {textwrap.shorten(', '.join(names), 200)}."
        for kind, mappings in kinds.items()
        if (names := _differing(mappings))
    )


def _differing(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """List the keys with several values. One may be absent, as when a GPU needs fewer kernels."""
    first = {key: value for mapping in reversed(mappings) for key, value in mapping.items()}
    return sorted({key for mapping in mappings for key in mapping if mapping[key] != first[key]})
