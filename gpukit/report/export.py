"""An executed notebook as one HTML file that needs no network, and the index of such files."""

import base64
import html
import json
import mimetypes
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element
from markupsafe import Markup
from nbconvert.filters import strip_ansi
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from gpukit import files, git
from gpukit.paths import in_code
from gpukit.report import render
from gpukit.results.record import REFEREE, source_path
from gpukit.results.summary import MIME, Summary

MAX_SOURCE_BYTES = 400_000  # A project that carries CUB would make a page of many megabytes.
_EMBEDDED = re.compile(r'<script type="application/json" id="summary">(.*?)</script>')
_RUN = re.compile(r'<a class="run" href="(.*?)">(.*?)</a>')
_LINK = re.compile(r'<a href="(https://.*?)">(.*?)</a>', re.DOTALL)
_FIRST_FIGURE = re.compile(r'<figure id="figure-1">.*?<img src="(data:image/[^"]+)"', re.DOTALL)
_IMAGES = ("image/svg+xml", "image/png", "image/jpeg")

MAX_IMAGE_BYTES = 16 * 2**20
_IMAGE = re.compile(r"""<img\b[^>]*?\bsrc=(["'])(.*?)\1[^>]*>""", re.IGNORECASE | re.DOTALL)


class Block(NamedTuple):
    """A piece of a report: prose, code, text, output, a figure, a claim or the verdicts."""

    kind: str
    content: str = ""  # A claim's content is its anchor.
    details: Mapping[str, Any] = {}  # Only a figure has details and a number.
    number: int = 0
    tags: Sequence[str] = ()  # These are the tags of its cell.


def summary_of(notebook: Any) -> Summary | None:
    for cell in reversed(notebook.cells):
        for output in cell.get("outputs", []):
            if found := output.get("data", {}).get(MIME):
                return Summary.model_validate_json(found["json"])
    return None


def page(notebook: Any, path: Path, command: str, index: Path) -> str:
    """Return the report. The opening Markdown cell introduces it, and the answer follows."""
    blocks = [
        block._replace(tags=cell.metadata.get("tags", []))
        for cell in notebook.cells
        for block in _blocks(cell, path.parent)
    ]
    introduction = Markup(blocks.pop(0).content if blocks and blocks[0].kind == "prose" else "")
    heading = re.search(r"(?s)<h1>(.*?)</h1>", introduction)
    title = Markup(heading[1]).striptags() if heading else path.stem
    summary = summary_of(notebook)
    sources: dict[str, str] = {}
    untracked: list[str] = []
    times = b""
    if summary:
        summary.title = title
        if link := _LINK.search(introduction):
            summary.link, summary.project = (Markup(each).striptags() for each in link.groups())
        sources, untracked = _sources(summary.sources, path.parent)
        untracked += summary.private
        table = index.parent / f"{summary.name}.csv"
        if table.is_file():
            times = table.read_bytes()
    blocks = _numbered(blocks)
    return render(
        "report.html",
        title=title,
        introduction=introduction,
        summary=summary,
        **_sections(blocks),
        figures=_figures_of_claims(blocks),
        code=_code,
        sources=sources,
        untracked=sorted(untracked),
        times=base64.b64encode(times).decode(),
        command=command,
        index=index.name,
        code_style=Markup(HtmlFormatter().get_style_defs(".highlight")),
    )


def _is_main(block: Block) -> bool:
    return block.kind == "figure" and "main" in block.tags


def _numbered(blocks: list[Block]) -> list[Block]:
    """Number the figures as the page will have them, with the main one first."""
    places = [place for place, block in enumerate(blocks) if block.kind == "figure"]
    places.sort(key=lambda place: (not _is_main(blocks[place]), "appendix" in blocks[place].tags))
    numbers = {place: number for number, place in enumerate(places, start=1)}
    return [block._replace(number=numbers.get(place, 0)) for place, block in enumerate(blocks)]


def _figures_of_claims(blocks: list[Block]) -> dict[str, int]:
    """A claim goes with the last figure that the notebook showed before it."""
    figures = {}
    latest = 0
    for block in blocks:
        latest = block.number or latest
        if block.kind == "claim" and latest:
            figures[block.content] = latest
    return figures


def _sections(blocks: list[Block]) -> dict[str, list[Block]]:
    """Sort the blocks into what follows the answer, the body and the folded appendix."""
    sections: dict[str, list[Block]] = {"opening": [], "body": [], "appendix": []}
    for block in (each for each in blocks if each.kind != "claim"):
        name = "opening" if _is_main(block) else "appendix" if "appendix" in block.tags else "body"
        sections[name].append(block)
    if all(block.kind != "verdicts" for block in blocks):
        sections["opening"].append(Block("verdicts"))
    return {name: list(_with_code_folded(each)) for name, each in sections.items()}


def _with_code_folded(blocks: list[Block]) -> Iterator[Block]:
    """Gather the code under each heading into one fold, which ends that part of the page."""
    code = []
    for block in blocks:
        if block.kind == "code":
            code.append(block.content)
            continue
        if code and block.content.startswith("<h2>"):
            yield Block("code", "\n\n\n".join(code))
            code = []
        yield block
    if code:
        yield Block("code", "\n\n\n".join(code))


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
    room = MAX_SOURCE_BYTES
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
    tags = cell.metadata.get("tags", [])
    # Injected parameters may hold paths. The command at the foot of the page has the others.
    if "notebook-only" in tags or "injected-parameters" in tags:
        return
    if cell.cell_type == "markdown":
        yield Block("prose", in_code(as_html(cell.source, folder, cell.get("attachments"))))
    if cell.cell_type != "code":
        return
    if "unfolded" in tags:
        yield Block("output", _code(in_code(cell.source), "python"))
    else:
        yield Block("code", in_code(cell.source))
    for output in cell.outputs:
        data = output.get("data", {})
        metadata = output.get("metadata", {})
        if metadata.get("gpukit") == "notebook only":
            continue
        if "gpukit block" in metadata:
            yield Block(*metadata["gpukit block"])
        elif output.get("name") == "stdout":  # Progress and warnings, on stderr, are left out.
            yield Block("text", in_code(strip_ansi(output.text)))
        elif kind := next((each for each in _IMAGES if each in data), None):
            image = base64.b64encode(data[kind].encode()).decode() if "svg" in kind else data[kind]
            yield Block("figure", f"{kind};base64,{image.strip()}", metadata.get(kind, {}))
        elif "text/html" in data and not any("plotly" in kind for kind in data):
            html = in_code(data["text/html"])
            yield Block("prose" if re.fullmatch("<p>.*</p>", html) else "output", html)
        elif text := data.get("text/markdown") or data.get("text/latex"):
            yield Block("prose", as_html(in_code(text), folder))
        elif any(kind.startswith("application/") for kind in data):
            yield Block("prose", "<p><i>An interactive output is left out of this page.</i></p>")
        elif "text/plain" in data:
            yield Block("text", in_code(strip_ansi(data["text/plain"])))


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
    reports = dict(sorted(found.items(), key=lambda each: not each[1].verdicts))
    # Each report's banner goes on to its own date and sources.
    banners = {re.sub(r", \d+-\d+-\d+\..*", ".", each.banner): None for each in reports.values()}
    figures = {file: _FIRST_FIGURE.search((folder / file).read_text("utf-8")) for file in reports}
    index = render(
        "index.html",
        title="GPU performance claims, measured again",
        thumbnails={file: found and found[1] for file, found in figures.items()},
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


def _mathml(tex: str, display: str) -> str:
    try:
        tree = convert_to_element(tex, display=display)
    except Exception:  # The converter has a class of error for each way that TeX is malformed.
        return f"<code>{html.escape(tex)}</code>"
    # Its symbols are numeric references, and all other text must stay escaped.
    return re.sub(r"&amp;(#x[0-9A-Fa-f]+;)", r"&\1", ElementTree.tostring(tree, "unicode"))


class _Renderer(IPythonRenderer):
    def inline_math(self, body: str) -> str:
        return _mathml(body, "inline")

    def block_math(self, body: str) -> str:
        return _mathml(body, "block")

    def latex_environment(self, name: str, body: str) -> str:
        return _mathml(f"\\begin{{{name}}}{body}\\end{{{name}}}", "block")

    def _embed_image_or_attachment(self, src: str) -> str:
        return src  # as_html embeds the images, those in raw HTML included.


def as_html(
    text: str, folder: Path, attachments: Mapping[str, Mapping[str, str]] | None = None
) -> Markup:
    def embedded(tag: re.Match[str]) -> str:
        source = unquote(html.unescape(tag[2]))
        if source.startswith("data:"):
            return tag[0]
        if re.match(r"(https?:)?//", source):  # A report never fetches anything.
            return f'<a href="{html.escape(source)}">An image on the web</a>'
        kind = mimetypes.guess_type(source)[0] or ""
        path = folder / source
        if pasted := (attachments or {}).get(source.removeprefix("attachment:")):
            kind, data = next(iter(pasted.items()))
        elif kind.startswith("image/") and path.is_file() and path.stat().st_size < MAX_IMAGE_BYTES:
            data = base64.b64encode(path.read_bytes()).decode()
        else:
            return f"<i>(The image {html.escape(path.name)} is missing, or too large.)</i>"
        start, end = (place - tag.start() for place in tag.span(2))
        return tag[0][:start] + html.escape(f"data:{kind};base64,{data}") + tag[0][end:]

    renderer = _Renderer(escape=False, exclude_anchor_links=True)
    return Markup(_IMAGE.sub(embedded, MarkdownWithMath(renderer=renderer).render(text)))
