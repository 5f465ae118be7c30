"""How a result draws itself without depending on the figures, which depend on results."""

import pkgutil
from typing import Any

BACKEND = "gpukit.figures"  # found by name when first used, as pandas finds its own


def figure(name: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(f"{BACKEND}:{name}")(*arguments)
