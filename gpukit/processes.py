"""Starting a process that cannot outlive this one, even if this one is killed."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

# A watcher waits for the end of its input, which comes when we are gone. It then ends the whole
# group. TERM comes first, so that a tool such as ninja can stop the groups that it has started.
_WATCHED = """exec 3<&0 </dev/null
(trap '' TERM; read _ <&3; kill -TERM 0; sleep 1; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-"""
_GRACE_SECONDS = 1


def start(command: Sequence[Any], **options: Any) -> subprocess.Popen[bytes]:
    """The options are those of ``subprocess.Popen``. Standard error goes where the output does."""
    return subprocess.Popen(
        ["/bin/sh", "-c", _WATCHED, "sh", *command],
        stdin=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        **options,
    )


def stop(process: subprocess.Popen[bytes]) -> None:
    """End the process, and all that it has started."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    if process.stdin:
        process.stdin.close()
    process.wait()
