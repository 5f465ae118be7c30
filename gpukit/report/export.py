"""An executed notebook as one HTML file that needs no network, and the index of such files."""

import base64
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from markupsafe import Markup
from nbconvert.filters import strip_ansi
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from gpukit import files, git
from gpukit.paths import in_code
from gpukit.report.prose import as_html
from gpukit.report.templating import render
from gpukit.results.record import REFEREE, source_path
from gpukit.results.summary import MIME, Summary

MOST_SOURCE_BYTES = 400_000  # A project that carries CUB would make a page of many megabytes.
_EMBEDDED = re.compile(r'<script type="application/json" id="summary">(.*?)</script>')
_RUN = re.compile(r'<a class="run" href="(.*?)">(.*?)</a>')
_IMAGES = ("image/svg+xml", "image/png", "image/jpeg")


class Block(NamedTuple):
    """A piece of a report, whose kind is prose, code, text, figure or output."""

    kind: str
    content: str
    details: Mapping[str, Any] = {}  # Only a figure has details and a number.
    number: int = 0


def summary_of(notebook: Any) -> Summary | None:
    for cell in reversed(notebook.cells):
        for output in cell.get("outputs", []):
            if found := output.get("data", {}).get(MIME):
                return Summary.model_validate_json(found["json"])
    return None


def page(notebook: Any, path: Path, command: str, index: Path) -> str:
    """Return the report. The opening Markdown cell is its question, and the answer follows."""
    blocks = [block for cell in notebook.cells for block in _blocks(cell, path.parent)]
    question = Markup(blocks.pop(0).content) if blocks and blocks[0].kind == "prose" else Markup()
    title = _text_of("h1", question) or path.stem
    summary = summary_of(notebook)
    sources: dict[str, str] = {}
    untracked: list[str] = []
    times = b""
    if summary:
        summary.title = title
        summary.question = _text_of("p", question)
        sources, untracked = _sources(summary.sources, path.parent)
        untracked += summary.private
        table = index.parent / f"{summary.name}.csv"
        if table.is_file():
            times = table.read_bytes()
    has_claim_chart = bool(summary and summary.verdicts)
    blocks = list(_numbered(blocks, first=2 if has_claim_chart else 1))
    text = render(
        "report.html",
        title=title,
        question=question,
        summary=summary,
        blocks=blocks,
        code=_code,
        sources=sources,
        untracked=sorted(untracked),
        times=base64.b64encode(times).decode(),
        command=command,
        index=index.name,
        code_style=Markup(HtmlFormatter().get_style_defs(".highlight")),
    )
    return _with_contents(text)


def _text_of(tag: str, markup: Markup) -> str:
    """Return the plain text of the first element with this tag, or "" if there is none."""
    found = re.search(rf"(?s)<{tag}>(.*?)</{tag}>", markup)
    return Markup(found[1]).striptags() if found else ""


def _sources(labels: list[str], folder: Path) -> tuple[dict[str, str], list[str]]:
    """Return the text of the kernel files that the report shows, and the names of untracked ones.

    The referee's own kernels are left out, as are the common files if only the referee used them.
    """
    shown = [each for each in labels if not each.startswith(REFEREE)]
    if all(each.startswith("kernels/common/") for each in shown if each.startswith("kernels/")):
        shown = [each for each in shown if not each.startswith("kernels/")]
    paths = {label: source_path(label, folder) for label in shown}
    found = {label: path for label, path in paths.items() if path}
    users = {label: path for label, path in found.items() if not path.is_relative_to(files.KERNELS)}
    untracked = [label for label, path in users.items() if git.is_untracked(path)]
    texts = {}
    room = MOST_SOURCE_BYTES
    for label, path in sorted(found.items(), key=lambda each: each[1].suffix != ".cu"):
        room -= path.stat().st_size
        if label not in untracked and room >= 0:
            texts[label] = in_code(path.read_text("utf-8", "replace"))
    return dict(sorted(texts.items())), untracked


def _code(text: str, language: str) -> Markup:
    """Highlight code. Tags round text that has no colour are dropped, or they fill the page."""
    marked = highlight(text, get_lexer_by_name(language), HtmlFormatter())
    return Markup(re.sub(r'<span class="[wnp]">([^<]*)</span>', r"\1", marked))


def _blocks(cell: Any, folder: Path) -> Iterator[Block]:
    if cell.cell_type == "markdown":
        yield Block("prose", in_code(as_html(cell.source, folder, cell.get("attachments"))))
    # Injected parameters may hold paths. The command at the foot of the page has the others.
    if cell.cell_type != "code" or "injected-parameters" in cell.metadata.get("tags", []):
        return
    if "unfolded" in cell.metadata.get("tags", []):
        yield Block("output", _code(in_code(cell.source), "python"))
    else:
        yield Block("code", in_code(cell.source))
    for output in cell.outputs:
        data = output.get("data", {})
        metadata = output.get("metadata", {})
        if metadata.get("gpukit") == "notebook only":
            continue
        if output.get("name") == "stdout":  # Progress and warnings, on stderr, are left out.
            yield Block("text", in_code(strip_ansi(output.text)))
        elif kind := next((each for each in _IMAGES if each in data), None):
            image = base64.b64encode(data[kind].encode()).decode() if "svg" in kind else data[kind]
            yield Block("figure", f"{kind};base64,{image.strip()}", metadata.get(kind, {}))
        elif "text/html" in data and not any("plotly" in kind for kind in data):
            yield Block("output", in_code(data["text/html"]))
        elif text := data.get("text/markdown") or data.get("text/latex"):
            yield Block("prose", as_html(in_code(text), folder))
        elif any(kind.startswith("application/") for kind in data):
            yield Block("prose", "<p><i>An interactive output is left out of this page.</i></p>")
        elif "text/plain" in data:
            yield Block("text", in_code(strip_ansi(data["text/plain"])))


def _numbered(blocks: list[Block], first: int) -> Iterator[Block]:
    """Give the figures their numbers, and join neighbouring cells of code into one fold."""
    numbers = itertools.count(first)
    for kind, run in itertools.groupby(blocks, lambda block: block.kind):
        if kind == "code":
            yield Block(kind, "\n\n".join(block.content for block in run))
        else:
            yield from (b._replace(number=next(numbers)) if kind == "figure" else b for b in run)


def _with_contents(text: str) -> str:
    entries: list[str] = []

    def anchored(heading: re.Match[str]) -> str:
        name = f"section-{len(entries) + 1}"
        entries.append(
            Markup('<li><a href="#{}">{}</a></li>').format(name, Markup(heading[1]).striptags())
        )
        return f'<h2 id="{name}">{heading[1]}</h2>'

    text = re.sub(r"<h2>(.*?)</h2>", anchored, text)
    return text.replace("<ol>@CONTENTS@</ol>", f"<ol>{''.join(entries)}</ol>", 1)


def summary_in(page: Path) -> Summary | None:
    """Return the summary that a report carries in itself, or None for any other page."""
    found = _EMBEDDED.search(page.read_text("utf-8", "replace"))
    try:
        return Summary.model_validate_json(json.loads(found[1])) if found else None
    except ValueError:
        return None


def reports_in(folder: Path) -> dict[str, Summary]:
    pages = sorted(folder.glob("*.html"))
    return {page.name: summary for page in pages if (summary := summary_in(page))}


def write_index(folder: Path) -> None:
    """List every report in the folder, those of earlier runs too."""
    found = reports_in(folder)
    # The atlas asks about our own kernels, and follows the discussions.
    reports = dict(sorted(found.items(), key=lambda each: each[1].name == "shape_atlas"))
    banners = {re.sub(r", [\d-]+\.$", ".", each.banner): None for each in reports.values()}
    index = render(
        "index.html",
        title="What was claimed, and what held",
        reports=reports,
        banners=banners,
        elsewhere=_elsewhere(folder),
    )
    files.write_atomically(files.index_in(folder), index)


def _elsewhere(folder: Path) -> dict[str, str]:
    """If the page across GPUs lies above this folder and has its run, return the links to add."""
    across = folder.resolve().parent / "across.html"
    text = across.read_text("utf-8", "replace") if across.is_file() else ""
    runs = {unquote(link): Markup(gpu).unescape() for link, gpu in _RUN.findall(text)}
    if not runs.pop(f"{folder.resolve().name}/{files.index_in(folder).name}", None):
        return {}
    others = {f"The run on {gpu}": f"../{link}" for link, gpu in runs.items()}
    return others | {"Every claim across GPUs": "../across.html"}
