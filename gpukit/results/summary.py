"""What a finished notebook tells its report and the index page."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel

from gpukit.results.claims import Target, Verdict
from gpukit.results.record import Machine

MIME = "application/vnd.gpukit.summary+json"


class Standing(BaseModel):
    """Our kernel over some cases, against each one's fastest peer and the copy limit."""

    text: str
    cases: int
    over_peer: float  # a geometric mean
    least_over_peer: float
    losses: int  # cases in which a peer is measurably faster
    of_limit: float | None = None  # a median
    least_of_limit: float | None = None


class Summary(BaseModel):
    name: str
    title: str = ""
    banner: str  # where the times came from
    machine: Machine
    measured: datetime
    parameters: dict[str, Any]
    verdicts: list[Verdict]
    targets: list[Target]
    standings: list[Standing] = []
    sources: list[str]
    conditions: str
    untimed: list[str]  # contenders without a time, and why
