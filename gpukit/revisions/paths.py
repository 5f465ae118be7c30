"""Taking this machine's folders and URLs' passwords out of what goes into a record or a page."""

import re
from pathlib import Path
from typing import Any

from gpukit import files
from gpukit.identity import contents
from gpukit.revisions import folders

_WHOLE = re.compile(r"/[^/\n]+(/[^/\n]*)+")
# A slash in a URL, in markup or in a division follows another character, and starts no path.
_INSIDE = re.compile(r"""(?<![\w./)\]}<*~…-])(?<!:(?=//))(/[\w.@+~-]+){2,}/?""")
# A token often stands in the user's place, so both go. A password may hold an unescaped / or @.
_CREDENTIALS = re.compile(r"""(?<=://)(?!git@)([^\s/:@"]*+:(?!\d+/)[^\s@"]*+)?[^\s/"]*@""")


def without_passwords(text: str) -> str:
    return _CREDENTIALS.sub("***@", text)


def without_paths(value: Any) -> Any:
    """Return text, or a JSON value, with each absolute path cut down to a name.

    A value that is a whole path keeps a short digest, so that two cases stay apart.
    """
    if isinstance(value, list):
        return [without_paths(each) for each in value]
    if isinstance(value, dict):
        return {without_paths(key): without_paths(each) for key, each in value.items()}
    if not isinstance(value, str) or "/" not in value:
        return value
    text = _from_known_folders(without_passwords(value))
    if _WHOLE.fullmatch(text):
        return f"{_name_of(text)} ({contents.of_text(text)[:4]})"
    return _INSIDE.sub(lambda path: _name_of(path[0]), text)


def in_code(text: str) -> str:
    """Shorten only paths that start on this machine, since in code ``a /b/c`` is a division."""

    def shortened(path: re.Match[str]) -> str:
        return _name_of(path[0]) if Path(*Path(path[0]).parts[:2]).is_dir() else path[0]

    return _INSIDE.sub(shortened, _from_known_folders(without_passwords(str(text))))


def _from_known_folders(text: str) -> str:
    """Replace the folders that we know first, since a space in one would end a pattern's match."""
    known = {str(Path.home()): "~", str(files.ROOT): ".", str(Path.cwd()): "."}
    for each in folders.asked:
        known.setdefault(str(each.folder), "." if each.is_work_tree else each.commit[:10])
    for folder in sorted(known.keys() - {"/"}, key=len, reverse=True):
        if folder in text:
            text = re.sub(rf"(?<![\w./-]){re.escape(folder)}(?![\w.-])", known[folder], text)
    return text


def _name_of(path: str) -> str:
    parts = Path(path).parts
    if len(parts) == 3 and parts[1] in ("home", "Users"):
        return "~"
    return f"…/{parts[-1]}"
