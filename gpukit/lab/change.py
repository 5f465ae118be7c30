"""Finding how the revisions that a run used differ, and whether the run saw any of that."""

import difflib
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gpukit import code_digest, digests, git
from gpukit.check.trial import Trial
from gpukit.device.watch import Watch
from gpukit.digests import FilesRead
from gpukit.paths import Checkout, asked, folder_of, home_of, label_of

MAX_DIFF = 500_000  # A record keeps this many characters of the diff.


class RevisionDiff(NamedTuple):
    revisions: list[Checkout]
    diff: str
    no_change: str  # This says why the run raced a revision against itself, if it did.


def of(
    made: FilesRead, requested: Iterable[Checkout], twins: tuple[str, str] | None
) -> RevisionDiff:
    """``requested`` has the revisions that the run asked for, whether or not it used them.

    ``twins`` are two contenders that made the very same call, if any did.
    """
    homes = {path: home for path in made.files.keys() - made.common if (home := home_of(path))}
    used = {home.folder: home for _, home in sorted(homes.items())}
    sides = {each.folder: each for each in requested}
    if len(used) > 1:
        sides = {folder: each for folder, each in sides.items() if folder in used}
    ordered = sorted((sides | used).values(), key=lambda each: each.is_work_tree)
    names = sorted({path.relative_to(home.folder) for path, home in homes.items()})

    reasons = [_no_change(made, names, *pair) for pair in itertools.combinations(ordered, 2)]
    if len(ordered) == 1 and used and twins:
        reasons.append(f"{twins[0]} and {twins[1]} are the same code, both from {_named(*ordered)}")
    lines = [line for side in ordered[1:] for line in _diff(names, ordered[0], side)]
    diff = "".join(f"{line}\n" for line in lines)
    if len(diff) > MAX_DIFF:
        diff = diff[:MAX_DIFF] + "\n(The rest is left out.)\n"
    return RevisionDiff(ordered, diff, next(filter(None, reasons), ""))


def _named(side: Checkout) -> str:
    return "the work tree" if side.is_work_tree else f"{side.name} ({side.commit[:10]})"


def _differing(names: list[Path], old: Checkout, new: Checkout) -> list[Path]:
    return [n for n in names if digests.of_file(old.folder / n) != digests.of_file(new.folder / n)]


def _no_change(made: FilesRead, names: list[Path], old: Checkout, new: Checkout) -> str:
    """Say why these two sides are the same as far as the run saw, or return nothing."""
    if old.work_tree != new.work_tree:
        return ""
    both = f"{_named(old)} and {_named(new)}"
    differing = _differing(names, old, new)
    # A file that git ignores is in no commit, so it is no part of the change.
    if len(differing) == len(git.ignored(new.work_tree / name for name in differing)):
        return f"no file that was used differs between {both}"
    ran = _what_ran(made, old)
    if ran and ran == _what_ran(made, new):  # If both sides failed, neither ran anything.
        return f"{both} ran the same machine code"
    return ""


def _what_ran(made: FilesRead, side: Checkout) -> set[str]:
    """Return digests of a side's machine code, its Python, and the other files that it opened."""

    def own(paths: Iterable[Path]) -> list[Path]:
        return [
            path for path in paths if folder_of(path) == side.folder and path not in made.common
        ]

    ran = {digest for folder, digest in made.machine_code if folder == side.folder}
    ran |= {code_digest.of_module(path.read_bytes()) for path in own(made.python)}
    return ran | {made.opened[path] for path in own(made.opened)}


def _diff(names: list[Path], old: Checkout, new: Checkout) -> list[str]:
    """A file that git does not track may hold keys, so it is only named."""
    trees = [side.folder for side in (old, new) if side.is_work_tree]
    tracked = {path for tree in trees for path in git.files_in(tree)[0]}
    lines: list[str] = []
    for name in _differing(names, old, new):
        if private := [p for tree in trees if (p := tree / name).exists() and p not in tracked]:
            lines.append(f"{label_of(private[0])} is untracked, so its contents are left out.")
            continue
        paths = old.folder / name, new.folder / name
        was, now = map(_as_git_stores_it, paths)
        if b"\0" in was + now:
            lines.append(f"{label_of(paths[1])} differs, and is not text.")
        else:
            before, after = (
                each.decode("utf-8-sig", "replace").splitlines() for each in (was, now)
            )
            labels = label_of(paths[0]), label_of(paths[1])
            lines += difflib.unified_diff(before, after, *labels, lineterm="")
    return lines


def _as_git_stores_it(path: Path) -> bytes:
    if path.is_symlink():  # The file that it leads to may be untracked.
        return bytes(path.readlink())
    return path.read_bytes() if path.is_file() else b""


def twins_in(trial: Trial, watches: list[Watch]) -> tuple[str, str] | None:
    """Find two contenders that launch the same code in the same way, or are the same Python."""
    if not asked:
        return None
    reached = map(code_digest.of, trial.contenders.values())
    calls = {
        name: (code.is_complete and code.digest, watch.machine_code)
        for name, code, watch in zip(trial.contenders, reached, watches, strict=True)
    }
    for one, other in itertools.combinations(calls, 2):
        pairs = zip(calls[one], calls[other], strict=True)
        if any(mine and mine == theirs for mine, theirs in pairs):
            return one, other
    return None
