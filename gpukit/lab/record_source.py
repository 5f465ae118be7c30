"""Where a run's times come from: the GPU, or a record."""

from pathlib import Path

from gpukit import files
from gpukit.backends import doctor, emulator_requested
from gpukit.errors import UsageError
from gpukit.parameters import SOURCES, unknown


def without_gpu() -> bool:
    return emulator_requested() or not doctor.gpu_present()


def record_to_replay(name: str, source: str, record: str) -> Path | None:
    """The record to re-analyse, or None to measure. A GPU whose software is broken is an error."""
    if source not in SOURCES:
        raise unknown("source", source, SOURCES)
    if record and source == "gpu":
        raise UsageError("a record is for re-analysis: it cannot go with source 'gpu'")
    path = Path(record) if record else files.PUBLISHED
    path = path / f"{name}.json" if path.is_dir() or not record else path
    if record or source == "recorded" or (source == "auto" and without_gpu() and path.exists()):
        if not record and not path.exists():
            raise UsageError(f"No record of {name} is published: name one with `-p record FILE`.")
        return path
    if not emulator_requested():
        doctor.require_gpu()
    return None
