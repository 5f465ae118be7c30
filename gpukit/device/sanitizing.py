"""Whether this process was started under compute-sanitizer, as lab/sanitizer.py starts some."""

import os

VARIABLE = "GPUKIT_SANITIZING"


def active() -> bool:
    return bool(os.environ.get(VARIABLE))
