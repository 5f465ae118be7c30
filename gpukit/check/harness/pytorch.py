"""PyTorch's switches, which hold for the whole process, and what it has compiled."""

import operator
import sys
from contextlib import suppress
from typing import Any

Settings = dict[str, Any]

# Each of these is read by the function of torch that is given here, and set by ``set_NAME``.
_MODES = {
    "float32_matmul_precision": "get_float32_matmul_precision",
    "grad_enabled": "is_grad_enabled",
    "default_dtype": "get_default_dtype",
}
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
        for name, getter in _MODES.items():
            with suppress(RuntimeError):
                found[name] = getattr(torch, getter)()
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
        if name in _MODES:
            getattr(torch, f"set_{name}")(value)
        else:
            path, _, last = f"backends.{name}".rpartition(".")
            setattr(operator.attrgetter(path)(torch), last, value)
        now = read_settings()


class CompiledCalls:
    """Within this context, Dynamo tells whether it found compiled code for each frame."""

    def __init__(self) -> None:
        self.ran_eagerly = False  # torch.compile ran nothing compiled, or has given up on a part.
        self._hits: list[bool] = []
        dynamo = sys.modules.get("torch._dynamo")
        has_hook = dynamo and hasattr(dynamo.eval_frame, "set_guard_complete_hook")
        self._dynamo: Any = dynamo if has_hook else None

    def __enter__(self) -> "CompiledCalls":
        if self._dynamo:
            self._before = self._counts()
            self._usual = self._dynamo.eval_frame.set_guard_complete_hook(self._after_guards)
        return self

    def __exit__(self, *error: object) -> None:
        if self._dynamo:
            self._dynamo.eval_frame.set_guard_complete_hook(self._usual)
            calls, graphs = map(operator.sub, self._counts(), self._before)
            self.ran_eagerly = bool(calls and not graphs) and set(self._hits) != {True}

    def _after_guards(self, hit: bool) -> bool:
        self._hits.append(hit)
        return bool(self._usual(hit)) if self._usual else hit

    def _counts(self) -> tuple[int, int]:
        """Return how often a function of torch.compile's has been called, and has made a graph."""
        calls = self._dynamo.mutation_guard.GenerationTracker.generation
        return calls, self._dynamo.utils.counters["stats"]["unique_graphs"]
