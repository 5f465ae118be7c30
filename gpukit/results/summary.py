"""What a finished notebook tells its report and the index page."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel

from gpukit.results.claims import Target, Verdict
from gpukit.results.record import Machine

MIME = "application/vnd.gpukit.summary+json"


class Summary(BaseModel):
    name: str
    title: str = ""
    banner: str  # where the times came from
    machine: Machine
    measured: datetime
    parameters: dict[str, Any]
    verdicts: list[Verdict]
    targets: list[Target]
    sources: list[str]
    conditions: str
    untimed: list[str]  # contenders without a time, and why
