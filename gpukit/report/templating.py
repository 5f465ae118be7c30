"""The HTML templates. Everything put into them is escaped unless it is marked as markup."""

import functools
from typing import Any

import jinja2


@functools.cache
def environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("gpukit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def macro(name: str) -> Any:
    return getattr(environment().get_template("macros.html").module, name)


def render(template: str, **values: Any) -> str:
    return environment().get_template(template).render(**values)
