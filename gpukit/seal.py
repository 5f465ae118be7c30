"""A seal is stored beside a result, so that another process can tell whether that still holds."""

from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from gpukit.errors import UsageError
from gpukit.identity import contents, made
from gpukit.revisions import folders, revision
from gpukit.revisions.folders import Known


class Seal(BaseModel):
    software: str
    files: dict[Path, str]
    revisions: list[Known] = []
    doubt: str = ""

    @classmethod
    def of(cls, work: made.Made) -> Self:
        return cls(software=contents.of_software(), files=work.files, doubt=work.doubt)

    @classmethod
    def with_the_process(cls, work: made.Made) -> Self:
        """Work may also rest on whatever the process read before it, such as an array from a file.

        A file that was read long ago, and has changed since, says nothing about this work.
        """
        earlier = made.whole_process.files
        outdated = set(contents.changed(earlier))
        files = {path: digest for path, digest in earlier.items() if path not in outdated}
        latest = {(each.work_tree, each.name, each.of): each for each in folders.asked}
        return cls(
            software=contents.of_software(),
            files=files | work.files,
            revisions=[each for each in latest.values() if each.work_tree.is_dir()],
            doubt=work.doubt or made.whole_process.doubt,
        )

    def holds(self, confirmed: set[Known] | None = None) -> bool:
        """``confirmed`` keeps the revisions that were looked up, for a caller with many seals."""
        if self.doubt or self.software != contents.of_software():
            return False
        confirmed = set() if confirmed is None else confirmed
        for known in self.revisions:
            if known not in confirmed and _still_stands(known):
                confirmed.add(known)
        return confirmed.issuperset(self.revisions) and not contents.changed(self.files)


def _still_stands(known: Known) -> bool:
    """Say whether its name still means that commit. Asking also labels its files again."""
    with suppress(UsageError):
        revision(None if known.is_work_tree else known.name, known.work_tree, of=known.of)
        return folders.asked[-1] == known
    return False
