"""A Markdown cell as HTML that needs no other file: its images are inside, its TeX is MathML."""

import base64
import html
import mimetypes
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element
from markupsafe import Markup
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

MAX_IMAGE_BYTES = 16 * 2**20
_IMAGE = re.compile(r"""<img\b[^>]*?\bsrc=(["'])(.*?)\1[^>]*>""", re.IGNORECASE | re.DOTALL)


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
