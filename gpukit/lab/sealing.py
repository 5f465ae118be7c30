"""The notebook of a sweep's job leaves a seal, by which the next sweep can skip the job."""

import json
import os
from pathlib import Path

from pydantic import ValidationError

from gpukit import files
from gpukit.identity import contents
from gpukit.identity.made import Made
from gpukit.results.summary import Summary
from gpukit.revisions.folders import Known
from gpukit.seal import Seal

_VARIABLE = "GPUKIT_JOB_SEAL"


def asking_for(seal: Path, notebook: Path) -> dict[str, str]:
    """Return a job's environment. The notebook's digest is taken before the job reads it."""
    return {_VARIABLE: json.dumps([str(seal), str(notebook), contents.of_file(notebook)])}


def leave(work: Made, summary: Summary) -> None:
    """A failure may come from a file that is missing, so such a job is always run again."""
    if _VARIABLE in os.environ and all(each.outcome != "failed" for each in summary.problems):
        place, notebook, digest = json.loads(os.environ[_VARIABLE])
        seal = Seal.with_the_process(work)
        seal.files[Path(notebook)] = digest
        files.write_atomically(Path(place), seal.model_dump_json())


def holds(seal: Path, notebook: Path, confirmed: set[Known]) -> bool:
    try:
        stored = Seal.model_validate_json(seal.read_bytes())
    except (OSError, ValidationError):
        return False
    return notebook in stored.files and stored.holds(confirmed)
