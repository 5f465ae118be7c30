"""The HTML pages and the comment for a pull request. Nothing here touches a device.

All of them are written with these functions, through which a user's text stays text.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import jinja2

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("gpukit.report"),
    autoescape=jinja2.select_autoescape(),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def macro(name: str) -> Any:
    return getattr(_environment.get_template("macros.html").module, name)


def render(template: str, **values: Any) -> str:
    return _environment.get_template(template).render(**values)


def as_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", " ".join(text.split()))


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *([*map(as_text, row)] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
