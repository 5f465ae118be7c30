"""These functions write the HTML that Jupyter shows for a timing, a race or a sweep."""

from collections.abc import Mapping
from html import escape
from typing import Any

from gpukit.results.statistics import readable


def warnings(problems: Mapping[str, object]) -> str:
    """Return a paragraph for each contender's problem, to go above a table."""
    sentences = [f"{name} is {problem}".strip() for name, problem in problems.items()]
    return "".join(f"<p><b>{escape(sentence)}</b></p>" for sentence in sentences)


def table(rows: list[dict[str, Any]]) -> str:
    """Return a table whose rows are headed by their contenders."""
    import pandas as pd

    return str(pd.DataFrame(rows).set_index("contender").to_html(float_format=readable, na_rep=""))
