"""Where a run's times come from: the GPU, or a record."""

from pathlib import Path

from gpukit import files
from gpukit.device import choice, stack
from gpukit.errors import UsageError
from gpukit.parameters import SOURCES, unknown


def record_to_replay(name: str, source: str, record: str) -> Path | None:
    """The record to re-analyse, or None to measure. A GPU whose software is broken is an error."""
    if source not in SOURCES:
        raise unknown("source", source, SOURCES)
    if record and source == "gpu":
        raise UsageError("a record is for re-analysis: it cannot go with source 'gpu'")
    path = Path(record) if record else files.PUBLISHED
    path = path / f"{name}.json" if path.is_dir() or not record else path
    emulated = choice.emulator_requested()
    no_gpu = emulated or not stack.gpu_present()
    if record or source == "recorded" or (source == "auto" and no_gpu and path.exists()):
        if not record and not path.exists():
            raise UsageError(f"No record of {name} is published: name one with `-p record FILE`.")
        return path
    if not emulated:
        stack.require_gpu()
    return None
