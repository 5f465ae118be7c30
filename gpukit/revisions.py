"""``gpukit.revision``: a commit's files as a folder, without touching the repository."""

import difflib
import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PosixPath
from types import ModuleType
from typing import NamedTuple

from gpukit import files
from gpukit.errors import UsageError

WORK_TREE = "work tree"
MOST_DIFF = 500_000  # characters that a record keeps
_UNOBTRUSIVE = ("core.sparseCheckout=false", "core.splitIndex=false", "core.hooksPath=/dev/null")


class Known(NamedTuple):
    name: str  # as it was asked for
    commit: str  # for the work tree, the one that it stands on


_known: dict[Path, Known] = {}  # every folder that was given out, in that order
python_used: set[Path] = set()


class Folder(PosixPath):
    def load(self, file: str | os.PathLike[str]) -> ModuleType:
        """Import one of its Python files, with whatever that imports from the same revision."""
        if not (path := Path(self / file).resolve()).is_file():
            raise FileNotFoundError(f"there is no {label_of(path)}")
        root, top = next(p for p in path.parents if not (p / "__init__.py").exists()), Path(self)
        roots = [each for each in dict.fromkeys([root, top, top / "src"]) if each.is_dir()]
        dotted = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        theirs = {p.stem for r in roots for g in ("*.py", "*/__init__.py") for p in _tops(r, g)}
        theirs -= {"gpukit", "__main__", *sys.stdlib_module_names} - {dotted}
        hidden = {n: sys.modules.pop(n) for n in list(sys.modules) if n.split(".")[0] in theirs}
        before, outer = set(sys.modules), (sys.path[:], sys.dont_write_bytecode)
        sys.path[:0], sys.dont_write_bytecode = map(str, roots), True
        importlib.invalidate_caches()
        try:
            return importlib.import_module(dotted)
        finally:
            sys.path[:], sys.dont_write_bytecode = outer
            for name in set(sys.modules) - before:
                origin = vars(sys.modules[name]).get("__file__") or ""
                inside = Path(origin).is_relative_to(top) and "-packages/" not in origin
                python_used.update([Path(origin)] * inside)
                if inside or any((r / name.split(".")[0]).is_dir() for r in roots if not origin):
                    del sys.modules[name]
            sys.modules.update(hidden)


def _tops(root: Path, pattern: str) -> Iterable[Path]:
    return (root / path.relative_to(root).parts[0] for path in root.glob(pattern))


def revision(name: str | None = None, repo: str | os.PathLike[str] = ".") -> Folder:
    """The files of a branch, tag or commit, or with no name the work tree's own folder."""
    top = Path(_git(Path(repo), "rev-parse", "--show-toplevel")).resolve()
    try:
        wanted = f"{name or 'HEAD'}^{{commit}}"
        commit = _git(top, "rev-parse", "--verify", "--end-of-options", wanted)
    except UsageError:
        if name:
            raise UsageError(f"{top.name} has no revision {name!r}: is it fetched?") from None
        commit = ""
    folder = files.cache_folder("revisions").resolve() / commit if name else top
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _check_out(top, commit, draft := Path(scratch) / "files")
            with suppress(OSError):  # another process was quicker
                draft.rename(folder)
    _known.pop(folder, None)
    _known[folder] = Known(str(name or WORK_TREE), commit)
    return Folder(folder)


def _check_out(repo: Path, commit: str, folder: Path) -> None:
    """Through an index of its own. `git archive` would leave out what a project marks so."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        options = [word for setting in _UNOBTRUSIVE for word in ("-c", setting)]
        own = {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_LFS_SKIP_SMUDGE": "1"}
        _git(repo, *options, "read-tree", commit, **own)
        _git(repo, *options, "checkout-index", "--all", f"--prefix={folder}/", **own)
    for entry in _git(repo, "ls-tree", "-r", "-z", commit).split("\0"):
        if entry.startswith("160000"):  # a submodule, which is left empty unless it is there
            details, path = entry.split("\t", 1)
            if (repo / path / ".git").exists():
                _check_out(repo / path, details.split()[2], folder / path)


def _git(repo: Path, *words: str, **environment: str) -> str:
    inherited = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")}
    command = ["git", "-C", str(repo), *words]
    done = subprocess.run(command, capture_output=True, env=inherited | environment, check=False)
    if done.returncode:
        raise UsageError(f"git, in {repo}: {' '.join(os.fsdecode(done.stderr).split())}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def _home(path: Path) -> Path | None:
    if path.is_relative_to(files.KERNELS):
        return None
    return next((folder for folder in path.parents if folder in _known), None)


def label_of(path: Path) -> str:
    """A file's name without the folders that belong to this machine."""
    if home := _home(path):
        which = WORK_TREE if _known[home].name == WORK_TREE else _known[home].commit[:10]
        return f"{which}:{path.relative_to(home).as_posix()}"
    for root in (files.ROOT, Path.cwd().resolve()):
        if path.is_relative_to(root):
            return path.relative_to(root).as_posix()
    return path.name


def compared(used: Iterable[Path]) -> tuple[list[Known], str]:
    """The revisions that these files are from, and how they differ from the first's."""
    homes = {path: home for path in used if (home := _home(path))}
    folders = [folder for folder in _known if folder in homes.values()]
    folders.sort(key=lambda folder: _known[folder].name == WORK_TREE)
    names, lines = sorted({p.relative_to(home) for p, home in homes.items()}), list[str]()
    for folder in folders[1:]:
        for name in names:
            sides = folders[0] / name, folder / name
            (old, new), (was, now) = map(_lines, sides), map(label_of, sides)
            lines += difflib.unified_diff(old, new, was, now, lineterm="")
    diff = "".join(f"{line}\n" for line in lines)
    cut = "\n(The rest is left out.)\n" * (len(diff) > MOST_DIFF)
    return [_known[folder] for folder in folders], diff[:MOST_DIFF] + cut


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8-sig", "replace").splitlines() if path.is_file() else []
