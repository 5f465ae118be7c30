"""An executed notebook as one HTML file that needs no network, and the index of such files."""

import json
import re
from pathlib import Path
from typing import Any

from markupsafe import Markup
from nbconvert.filters import markdown2html_mistune, strip_ansi
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from gpukit import files
from gpukit.report.templating import render
from gpukit.results.record import source_path
from gpukit.results.summary import MIME, Summary

_EMBEDDED = re.compile(r'<script type="application/json" id="summary">(.*?)</script>')


def summary_of(notebook: Any) -> Summary | None:
    for cell in reversed(notebook.cells):
        for output in cell.get("outputs", []):
            if found := output.get("data", {}).get(MIME):
                return Summary.model_validate_json(found["json"])
    return None


def page(notebook: Any, path: Path, command: str, index: str) -> str:
    """The opening Markdown cell is the question. The verdicts follow it, and then the rest."""
    cells, question, title = list(notebook.cells), Markup(), path.stem
    if cells and cells[0].cell_type == "markdown":
        opening = cells.pop(0).source
        heading = re.match(r"#\s+(.+)", opening)
        question, title = _markdown(opening), heading[1] if heading else title
    summary, sources = summary_of(notebook), {}
    if summary:
        summary.title = title
        labels = [each for each in summary.sources if not each.startswith("kernels/measure/")]
        if all(
            each.startswith("kernels/common/") for each in labels if each.startswith("kernels/")
        ):
            labels = [each for each in labels if not each.startswith("kernels/")]  # the referee's
        paths = {label: source_path(label, path.parent) for label in labels}
        sources = {label: p.read_text("utf-8", "replace") for label, p in paths.items() if p}
    return render(
        "report.html",
        title=title,
        question=question,
        summary=summary,
        cells=cells,
        markdown=_markdown,
        code=_code,
        plain=strip_ansi,
        sources=sources,
        command=command,
        index=index,
        code_style=Markup(HtmlFormatter().get_style_defs(".highlight")),
    )


def _markdown(text: str) -> Markup:
    return Markup(markdown2html_mistune(text).replace("&#182;", ""))


def _code(text: str, language: str) -> Markup:
    return Markup(highlight(text, get_lexer_by_name(language), HtmlFormatter()))


def summary_in(page: Path) -> Summary | None:
    """Each report carries its own summary. Anybody else's page has none."""
    found = _EMBEDDED.search(page.read_text("utf-8", "replace"))
    try:
        return Summary.model_validate_json(json.loads(found[1])) if found else None
    except ValueError:
        return None


def write_index(folder: Path) -> None:
    """List every report in the folder, those of earlier runs too."""
    pages = sorted(folder.glob("*.html"))
    reports = {page.name: summary for page in pages if (summary := summary_in(page))}
    index = render("index.html", title="gpukit reports", reports=reports)
    files.write_atomically(files.index_in(folder), index)
