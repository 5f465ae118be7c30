"""Choosing where a run's times come from: the GPU, or a record."""

from pathlib import Path
from typing import Any

from gpukit import files
from gpukit.device import doctor
from gpukit.device.current import emulator_requested
from gpukit.errors import UsageError
from gpukit.parameters import SOURCES, injected, settle, unknown
from gpukit.results.record import load


def without_gpu() -> bool:
    return emulator_requested() or not doctor.gpu_present()


def record_to_replay(name: str, source: str, record: str) -> Path | None:
    """Return the record to re-analyse, or None to measure.

    A GPU whose software is broken is an error, so that nobody takes a record for their own times.
    """
    if source not in SOURCES:
        raise unknown("source", source, SOURCES)
    if record and source == "gpu":
        raise UsageError("a record is for re-analysis: it cannot go with source 'gpu'")
    if record:
        return Path(record) / f"{name}.json" if Path(record).is_dir() else Path(record)
    published = files.PUBLISHED / f"{name}.json"
    if source == "recorded" and not published.exists():
        raise UsageError(f"No record of {name} is published: name one with `-p record FILE`.")
    if source == "recorded" or (source == "auto" and without_gpu() and published.exists()):
        return published
    if not emulator_requested():
        doctor.require_gpu()
    return None


def parameters_and_record(
    name: str, namespace: dict[str, Any]
) -> tuple[dict[str, Any], Path | None]:
    """Return an experiment's parameters, and the record to re-analyse if there is one.

    A record that the user has named gives the parameters their defaults.
    """
    in_notebook = "In" in namespace
    given = settle(namespace) if in_notebook else namespace
    record = record_to_replay(name, given.get("source", "auto"), given.get("record", ""))
    if not record:
        return given, None
    stored = load(record).parameters
    chosen = injected(namespace)
    if "record" in chosen:
        defaults = {key: stored[key] for key in stored if key in namespace and key not in chosen}
        namespace |= defaults
        given = defaults | settle(namespace)
    for key, value in (("seed", given.get("seed", 0)), ("cold", given.get("cold", True))):
        if value != stored.get(key, value):
            raise UsageError(f"The record has {key} {stored[key]}. Only a GPU can measure {value}.")
    return given, record
