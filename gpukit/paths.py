"""What a file is called in a record, a page or a message, which show no folder of this machine.

A file of a git revision goes by that revision, so the checkouts that were asked for are kept here.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from gpukit import digests, files
from gpukit.errors import UsageError

WORK_TREE = "work tree"


class Checkout(NamedTuple):
    """This is a revision that somebody has asked for."""

    name: str  # It is spelt as the user gave it.
    commit: str  # For the work tree, this is the commit that it stands on.
    folder: Path
    work_tree: Path
    of: str | None = None  # A merge base is that of this revision with the main line.

    @property
    def is_work_tree(self) -> bool:
        return self.folder == self.work_tree


asked: list[Checkout] = []  # They are in the order of asking.
_latest: dict[Path, Checkout] = {}


def register(known: Checkout) -> None:
    asked.append(known)
    _latest[known.folder] = known


def home_of(path: Path) -> Checkout | None:
    """Return the revision that a file belongs to. gpukit's own kernels belong to none."""
    if not _latest or path.is_relative_to(files.KERNELS):
        return None
    return next((_latest[folder] for folder in path.parents if folder in _latest), None)


def folder_of(path: Path) -> Path | None:
    """Return the folder of the revision that a file belongs to."""
    home = home_of(path)
    return home.folder if home else None


def label_of(path: Path) -> str:
    """Return a file's name without the folders that belong to this machine."""
    if home := home_of(path):
        which = WORK_TREE if home.is_work_tree else home.commit[:10]
        return f"{which}:{path.relative_to(home.folder).as_posix()}"
    for root in (files.ROOT, Path.cwd().resolve()):
        if path.is_relative_to(root):
            return path.relative_to(root).as_posix()
    return path.name


def side_of(read: Iterable[Path]) -> Path | None:
    """Return the folder of the revision that a build belongs to. One that mixes two is refused."""
    paths = list(read)
    homes = [home for path in paths if (home := home_of(path))]
    side = next((each for each in homes if not each.is_work_tree), None)
    if side is None:
        return homes[0].folder if homes else None
    for path in paths:
        require_own(side, path)
    return side.folder


def require_own(side: Checkout, path: Path) -> None:
    """Refuse a file of the work tree if the commit has another in its place.

    Otherwise a broken change would be raced against itself, and agree with itself.
    """
    if path.is_relative_to(side.folder) or not path.is_relative_to(side.work_tree):
        return
    name = path.relative_to(side.work_tree)
    own = digests.of_file(side.folder / name)
    if own and own != digests.of_file(path) and not path.is_relative_to(files.KERNELS):
        raise UsageError(
            f"{side.name} ({side.commit[:10]}) reads the work tree's {name.as_posix()} in place of "
            "its own, so it would not be that revision. Name the file through the revision's "
            "folder, as in include=[folder / ...]."
        )


_WHOLE = re.compile(r"/[^/\n]+(/[^/\n]*)+")
# A slash in a URL, in markup or in a division follows another character, and starts no path.
_INSIDE = re.compile(r"""(?<![\w./)\]}<*~…-])(?<!:(?=//))(/[\w.@+~-]+){2,}/?""")
# A token often stands in the user's place, so both go. A password may hold an unescaped / or @.
_CREDENTIALS = re.compile(r"""(?<=://)(?!git@)([^\s/:@"]*+:(?!\d+/)[^\s@"]*+)?[^\s/"]*@""")
# A token may also stand in a URL's query, or in a variable that a command sets.
_TOKENS = re.compile(
    r"""((?:[?&](?i:[\w-]*(?:token|key|secret|password|signature|sig))"""
    r"""|(?:TOKEN|_KEY|SECRET|PASSWORD))=(?:\\?["'])?)(?!\d+\b)[\w.+/%~-]{6,}"""
)


def without_passwords(text: str) -> str:
    return _TOKENS.sub(r"\1***", _CREDENTIALS.sub("***@", text))


def without_paths(value: Any) -> Any:
    """Return text, or a JSON value, with each absolute path cut down to a name.

    A value that is a whole path keeps a short digest, so that two cases stay apart.
    """
    if isinstance(value, list):
        return [without_paths(each) for each in value]
    if isinstance(value, dict):
        return {without_paths(key): without_paths(each) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    text = _from_known_folders(without_passwords(value))
    if _WHOLE.fullmatch(text):
        return f"{_name_of(text)} ({digests.of_text(text)[:4]})"
    return _INSIDE.sub(lambda path: _name_of(path[0]), text)


def in_code(text: str) -> str:
    """Shorten only paths that start on this machine, since in code ``a /b/c`` is a division."""

    def shortened(path: re.Match[str]) -> str:
        return _name_of(path[0]) if Path(*Path(path[0]).parts[:2]).is_dir() else path[0]

    return _INSIDE.sub(shortened, _from_known_folders(without_passwords(str(text))))


def _from_known_folders(text: str) -> str:
    """Replace the folders that we know first, since a space in one would end a pattern's match."""
    known = {str(Path.home()): "~", str(files.ROOT): ".", str(Path.cwd()): "."}
    for each in asked:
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
