"""The templates. Everything put into HTML is escaped unless it is marked as markup."""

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
