"""These functions write the HTML that Jupyter shows for a timing, a race or a sweep."""

from collections.abc import Mapping
from html import escape
from typing import Any

from gpukit.results.statistics import readable

# A page shows these columns under other headings. Programs keep the short names.
HEADINGS = {
    "us": "time (µs)",
    "gb_per_s": "bandwidth (GB/s)",
    "of_limit": "share of the limit",
    "tflop_per_s": "arithmetic (TFLOP/s)",
    "speedup": "speed-up (×)",
    "wall_us": "eager call (µs)",
    "eager_us": "in an eager loop (µs)",
    "peak_mb": "peak memory (MB)",
    "kernel_us": "kernels alone (µs)",
    "us_with_host": "with the host (µs)",
    "joules": "energy (J)",
    "error": "relative error",
    "low": "99% interval from",
    "high": "to",
}


def with_headings(table: Any) -> Any:
    """Our columns get headings, or are left out if they are empty, as under the emulator."""

    def heading(name: Any) -> Any:
        if isinstance(name, str) and name.endswith("_pct"):
            return f"{name.removesuffix('_pct').replace('_', ' ')} (%)"
        return HEADINGS.get(name, name)

    is_blank = (table.isna() | table.isin([""])).all()
    empty = [name for name, blank in is_blank.items() if blank and name in (*HEADINGS, "note")]
    return table.drop(columns=empty).rename(columns=heading)


def warnings(problems: Mapping[str, object]) -> str:
    """Return a paragraph for each contender's problem, to go above a table."""
    sentences = [f"{name} is {problem}".strip() for name, problem in problems.items()]
    parts = [escape(sentence).partition("\n") for sentence in sentences]
    outputs = dict.fromkeys(f"<pre>{output}</pre>" for _, _, output in parts if output)
    return "".join([*(f"<p><b>{headline}</b></p>" for headline, _, _ in parts), *outputs])


def table(rows: list[dict[str, Any]]) -> str:
    """Return a table whose rows are headed by their contenders."""
    import pandas as pd

    headed = with_headings(pd.DataFrame(rows).set_index("contender"))
    return str(headed.to_html(float_format=readable, na_rep=""))
