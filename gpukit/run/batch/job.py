"""A job of a sweep is one notebook with one set of parameters, in a folder of its own."""

import functools
import hashlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gpukit import files, parameters
from gpukit.fingerprint import Fingerprint
from gpukit.lab import journal
from gpukit.paths import without_passwords
from gpukit.report import export
from gpukit.results.summary import Problem, Summary


@dataclass
class Job:
    notebook: Path
    values: dict[str, Any]
    varied: tuple[str, ...]  # These parameters differ from job to job.
    root: Path  # The sweep's folder holds the folders of its jobs.
    minutes: float  # The job is stopped after this long.
    outcome: str = "finished earlier"
    start_digest: str = ""  # This covers the project, the software and the notebook.
    results: tuple[Path, ...] = ()  # These folders hold the sweep's results.

    @property
    def name(self) -> str:
        return self.notebook.stem

    @property
    def folder(self) -> Path:
        identity = json.dumps([self.notebook.name, self.values], sort_keys=True)
        return self.root / f"{self.name}-{hashlib.sha256(identity.encode()).hexdigest()[:10]}"

    @property
    def page(self) -> Path:
        """A run writes its page last, so a job that has one has finished."""
        return self.folder / f"{self.name}.html"

    @property
    def fingerprint_file(self) -> Path:
        return self.folder / ".fingerprint"

    def still_holds(self) -> bool:
        """Say whether the job has finished, and nothing has changed since.

        A failure may come from memory that was short, so such a job is always run again.
        """
        try:
            stored = Fingerprint.model_validate_json(self.fingerprint_file.read_bytes())
        except (OSError, ValidationError):
            return False
        summary = export.summary_in(self.page) if self.page.exists() else None
        if summary is None or any(each.outcome == "failed" for each in summary.problems):
            return False
        return stored.holds(self.start_digest, self.results)

    @property
    def label(self) -> str:
        shown = {k: Path(v).name if k in parameters.PATHS else v for k, v in self.values.items()}
        return without_passwords(", ".join(f"{k} {shown[k]}" for k in self.varied)) or "as given"

    @functools.cached_property
    def summary(self) -> Summary | None:
        return export.summary_in(self.page) if self.page.exists() else None

    @property
    def sound(self) -> bool:
        return self.summary is not None and self.summary.sound

    @property
    def problems(self) -> list[Problem]:
        if self.summary is None:
            return []
        return [problem for problem in self.summary.problems if not problem.on_purpose]

    def start(self, gpu: str | None) -> subprocess.Popen[bytes]:
        """Start it in a process group of its own, so that it hears of Ctrl-C only from us."""
        self.folder.mkdir(exist_ok=True)
        self.fingerprint_file.unlink(missing_ok=True)
        settings = self.folder / "parameters.yaml"
        files.write_atomically(settings, json.dumps(self.values, ensure_ascii=False))
        command = [sys.executable, "-m", "gpukit", "run", str(self.notebook)]
        command += ["-f", str(settings), "--out", str(self.folder)]
        env = os.environ | journal.job_environment(
            self.fingerprint_file, self.start_digest, self.results
        )
        if gpu is not None:
            env["CUDA_VISIBLE_DEVICES"] = gpu
        with (self.folder / "log.txt").open("wb") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, env=env, process_group=0)
