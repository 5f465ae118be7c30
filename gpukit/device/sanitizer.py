"""Whether this process was started under compute-sanitizer, as run/sanitizer.py starts some."""

import json
import os
from typing import Any

# Any value says so. That of run/sanitizer.py is JSON, with the keys that ``setting`` is asked for.
VARIABLE = "GPUKIT_SANITIZING"


def active() -> bool:
    return bool(os.environ.get(VARIABLE))


def setting(key: str) -> Any:
    value = os.environ.get(VARIABLE, "")
    return json.loads(value)[key] if value.startswith("{") else None


def command() -> list[str]:
    """Return the words that put another process under the same tool, if this one is under any."""
    return setting("command") or []


def original_environment() -> dict[str, str]:
    """Return the environment without what was added for the sanitizer, or by it."""
    return dict(setting("environment") or os.environ)


def worker_environment() -> dict[str, str]:
    added = {VARIABLE: "1", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if active() else {}
    return original_environment() | added
