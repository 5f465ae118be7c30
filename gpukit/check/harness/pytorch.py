"""PyTorch's switches for precision, which hold for the whole process, and what it has compiled."""

import cProfile
import functools
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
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


def read_settings() -> Settings:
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
    return {
        name: value for name, value in read_settings().items() if earlier.get(name, value) != value
    }


def apply_settings(wanted: Settings) -> None:
    if not wanted or (now := read_settings()) == wanted:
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
        now = read_settings()


def record_calls(work: Callable[[], Any]) -> tuple[Callable[[], Any], list[CodeType]]:
    """Return ``work``, and a list that it fills with the code that it runs, for ``ran_eagerly``."""
    called: list[CodeType] = []
    if "torch._dynamo" not in sys.modules or sys.getprofile():
        return work, called

    def noted() -> Any:
        profile = cProfile.Profile(builtins=False)  # Dynamo would try to compile a Python hook.
        try:
            profile.enable()
        except ValueError:  # Another profiler is running.
            return work()
        try:
            return work()
        finally:
            profile.disable()
            called.extend(e.code for e in profile.getstats() if isinstance(e.code, CodeType))

    return noted, called


def ran_eagerly(called: list[CodeType]) -> bool:
    """Say whether torch.compile was called and ran nothing compiled, or has given up on a part."""
    if not called or _compile_wrapper() not in called:
        return False
    dynamo = sys.modules["torch._dynamo"]
    versions = (len(dynamo.eval_frame._debug_get_cache_entry_list(code)) for code in called)
    is_compiled = any(code in dynamo.utils.orig_code_map for code in called)
    return not is_compiled or max(versions) >= dynamo.config.cache_size_limit


@functools.cache
def _compile_wrapper() -> CodeType | None:
    """Every function that torch.compile returns has this code."""
    with suppress(RuntimeError):  # It does not support every Python.
        return sys.modules["torch"].compile(lambda: None, backend="eager").__code__  # type: ignore[no-any-return]
    return None
