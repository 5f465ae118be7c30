"""What compute-sanitizer found in a notebook, as ``gpukit run`` hands it to that notebook's run."""

import dataclasses
import functools
import os
from collections.abc import Collection

from pydantic import BaseModel

from gpukit.check.entry import WrongResult
from gpukit.check.trial import Trial

VARIABLE = "GPUKIT_SANITIZER_RESULT"


class SanitizerResult(BaseModel):
    # This is the reason if no sweep went through it.
    why_not: str = "only the command gpukit run asks it"
    sweeps: list[str] = []  # All three tools got through these.
    findings: dict[str, dict[str, str]] = {}  # These are listed by sweep, and then by contender.
    stopped: str = ""  # This names the cell at which the pass stopped, if one failed.
    doubt: str = ""  # This is what a tool that blamed nobody gave in place of a clean summary.

    @classmethod
    def from_environment(cls) -> "SanitizerResult":
        return cls.model_validate_json(os.environ.get(VARIABLE) or "{}")

    def apply(self, sweep: str, trial: Trial) -> Trial:
        """Make each contender with a finding wrong. It is not called: it could fault the GPU."""
        found = self.findings.get(sweep, {})
        contenders = {
            name: functools.partial(_refuse, found[name]) if name in found else work
            for name, work in trial.contenders.items()
        }
        return dataclasses.replace(trial, contenders=contenders)

    def sentence(self, sweeps: Collection[str]) -> str:
        """Say what the sanitizer did for a run with these sweeps."""
        missed = [sweep for sweep in sweeps if sweep not in self.sweeps]
        count = sum(map(len, self.findings.values()))
        if len(missed) == len(sweeps) and not count:
            if why := self.stopped or self.doubt:
                return f"compute-sanitizer got through no sweep: {why}."
            return f"compute-sanitizer did not run: {self.why_not}."
        if count:
            found = f"found a fault in {count} of the contenders"
        else:
            found = "were inconclusive" if self.doubt else "found nothing"
        tools = "compute-sanitizer's memcheck, racecheck and initcheck"
        parts = [f"On each sweep's smallest case, {tools} {found}", self.doubt]
        if missed:
            parts += [f"it did not get through {', '.join(missed)}", self.stopped]
        return f"{'; '.join(filter(None, parts))}."


def _refuse(finding: str, *args: object) -> None:
    raise WrongResult(finding)
