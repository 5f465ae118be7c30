"""Starting a process that cannot outlive this one, under compute-sanitizer if this one is."""

import json
import os
import re
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from gpukit.paths import without_passwords

# A watcher waits for the end of its input, which comes when we are gone. It then ends the whole
# group. TERM comes first, so that a tool such as ninja can stop the groups that it has started.
_WATCHED = """exec 3<&0 </dev/null
(trap '' TERM; read _ <&3; kill -TERM 0; sleep 1; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-"""
_GRACE_SECONDS = 1
_LAST_LINES = 12
_ERROR = re.compile(
    r"\b(error|fatal)\b *:(?! subprocess-exited)|undefined reference"
    r"|(not found|No such file or directory|Permission denied|Killed|Segmentation fault)$"
)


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


def log_tail(log: Path) -> str:
    """Return the last lines. A tool's last words often bury the compiler's, so those are kept."""
    text = without_passwords(click.unstyle(log.read_text(errors="replace")))
    lines = [line[:300] for line in text.splitlines() if line.strip()]
    errors = [line for line in lines[:-_LAST_LINES] if _ERROR.search(line)]
    return "\n".join([*errors[:3], *(["..."] if errors else []), *lines[-_LAST_LINES:]])


# With any value in this variable, the process is under compute-sanitizer. run/sanitizer.py puts
# its settings there, as JSON.
SANITIZING = "GPUKIT_SANITIZING"


def under_sanitizer() -> bool:
    return bool(os.environ.get(SANITIZING))


def sanitizer_setting(key: str) -> Any:
    value = os.environ.get(SANITIZING, "")
    return json.loads(value)[key] if value.startswith("{") else None


def sanitizer_command() -> list[str]:
    """Return the words that put another process under the same tool, if this one is under any."""
    return sanitizer_setting("command") or []


def original_environment() -> dict[str, str]:
    """Return the environment without what was added for the sanitizer, or by it."""
    return dict(sanitizer_setting("environment") or os.environ)


def worker_environment() -> dict[str, str]:
    added = {SANITIZING: "1", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if under_sanitizer() else {}
    return original_environment() | added
