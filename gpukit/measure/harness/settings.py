"""PyTorch's switches for precision, which hold for the whole process and so for every contender."""

import operator
import sys
from contextlib import suppress
from typing import Any

Settings = dict[str, Any]

_MATMUL_PRECISION = "float32_matmul_precision"
# These are attributes of torch.backends. The older switches come first, as they set the newer too.
_SWITCHES = (
    "cudnn.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.enabled",
)


def read() -> Settings:
    """Read the switches. PyTorch lacks some, and refuses an older one once a newer has been set."""
    found: Settings = {}
    if torch := sys.modules.get("torch"):
        with suppress(RuntimeError):
            found[_MATMUL_PRECISION] = torch.get_float32_matmul_precision()
        for name in _SWITCHES:
            with suppress(AttributeError, RuntimeError):
                found[name] = operator.attrgetter(name)(torch.backends)
    return found


def switched_since(earlier: Settings) -> Settings:
    return {name: value for name, value in read().items() if earlier.get(name, value) != value}


def apply(wanted: Settings) -> None:
    if not wanted or (now := read()) == wanted:
        return
    torch = sys.modules["torch"]
    for name, value in wanted.items():
        if now.get(name) == value:
            continue
        if name == _MATMUL_PRECISION:
            torch.set_float32_matmul_precision(value)
        else:
            path, _, last = f"backends.{name}".rpartition(".")
            setattr(operator.attrgetter(path)(torch), last, value)
        now = read()
