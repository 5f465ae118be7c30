"""A kernel's source, shown in a notebook and in its report."""

import os
import re
from pathlib import Path

from IPython.display import Markdown

from gpukit import files


def source(path: str | os.PathLike[str], start: str = "", end: str = "") -> Markdown:
    """Show a file of yours or of gpukit's ``kernels/``, highlighted.

    The listing runs from the first line that holds ``start`` up to the next that holds ``end``.
    """
    file = Path(path) if Path(path).is_file() else files.KERNELS / path
    lines = file.read_text("utf-8-sig", "replace").splitlines()

    def line_with(text: str, after: int) -> int:
        found = [n for n in range(after, len(lines)) if text in lines[n]]
        if not found:
            raise ValueError(f"{file.name} has no line with {text!r}")
        return found[0]

    first = line_with(start, 0)
    last = line_with(end, first + 1) if end else len(lines)
    code = "\n".join(lines[first:last]).strip("\n")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return Markdown(f"{fence}cpp\n// {file.parent.name}/{file.name}\n{code}\n{fence}")
