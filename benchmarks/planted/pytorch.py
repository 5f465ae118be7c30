"""Twenty changes in PyTorch and Triton for ``causes.py``: ten of one kernel, and ten of several.

What each should give is model-labelled from its code alone, and not from any explanation of it.
Keep it so: if a label is found to be mistaken, add a new pair.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional as fn

N = 2**26
BLOCK = 1024
SIDE = 4096
ROW = 16384
Work = Callable[[], Any]
PRODUCT = "gemm|nvjet|xmma|cutlass"
SPILLING = {"spills", "registers limit occupancy", "extra traffic"}


class Pair(NamedTuple):
    kernel: str  # The first row of the table must match this pattern.
    true_causes: set[str]  # Any other cause is false. To give none is never false.
    clean: Work
    planted: Work


@triton.jit
def permute(
    x: tl.tensor, y: tl.tensor, load_rows: tl.constexpr, store_rows: tl.constexpr, n: tl.constexpr
) -> None:
    """Copy, going down the columns of a matrix of so many rows. One row is a plain copy."""
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    values = tl.load(x + at % load_rows * (n // load_rows) + at // load_rows)
    tl.store(y + at % store_rows * (n // store_rows) + at // store_rows, values)


@triton.jit
def series(x: tl.tensor, y: tl.tensor, dtype: tl.constexpr) -> None:
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    value = tl.load(x + at).to(dtype)
    total = value
    for _ in tl.static_range(96):
        total = total * value * 0.125 + 0.5
    tl.store(y + at, total.to(tl.float32).to(y.dtype.element_ty))


@triton.jit
def scale(x: tl.tensor, y: tl.tensor, n: tl.tensor) -> None:
    for first in range(tl.program_id(0) * 1024, n, tl.num_programs(0) * 1024):
        at = first + tl.arange(0, 1024)
        tl.store(y + at, 2 * tl.load(x + at))


@triton.jit
def accumulate(x: tl.tensor, sums: tl.tensor, spacing: tl.constexpr) -> None:
    """Add each element to a sum of its own, or with a spacing of 0 to one of 32."""
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.atomic_add(sums + at % 32 + at // 32 * spacing, tl.load(x + at), sem="relaxed")


@triton.jit
def normalize(x: tl.tensor, y: tl.tensor, length: tl.constexpr) -> None:
    at = tl.program_id(0) * length + tl.arange(0, length)
    row = tl.load(x + at).to(tl.float32)
    centred = row - tl.sum(row) / length
    result = centred / tl.sqrt(tl.sum(centred * centred) / length + 1e-5)
    tl.store(y + at, result.to(y.dtype.element_ty))


@triton.jit
def add_digits(x: tl.tensor, y: tl.tensor, base: tl.tensor, is_known: tl.constexpr) -> None:
    """Add the digits of each index. A known base is divided by with a shift."""
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    divisor = tl.cast(4 if is_known else base, tl.uint32)
    rest = at.to(tl.uint32)
    total = tl.load(x + at)
    for _ in tl.static_range(13):
        total += (rest % divisor).to(tl.float32)
        rest //= divisor
    tl.store(y + at, total)


def _launch(kernel: Any, programs: int, *args: Any, **options: int) -> Work:
    def work() -> None:
        kernel[programs,](*args, **options)

    return work


def of_one_kernel(device: str = "cuda") -> dict[str, Pair]:
    x, y = torch.randn(N, device=device), torch.zeros(N, device=device)

    def copy(load_rows: int, store_rows: int) -> Work:
        return _launch(permute, N // BLOCK, x, y, load_rows, store_rows, N)

    aligned, odd = (torch.randn(n, n, device=device).half() for n in (SIDE, SIDE - 1))
    in_order, shuffled = torch.arange(N, device=device), torch.randperm(N, device=device)
    wide = torch.randn(SIDE, SIDE, device=device).bfloat16()
    narrow, one = wide.to(torch.float8_e4m3fn), torch.ones((), device=device)
    return {
        "strided loads": Pair(
            "permute", {"uncoalesced loads", "extra traffic"}, copy(1, 1), copy(8192, 1)
        ),
        "strided stores": Pair(
            "permute", {"uncoalesced stores", "extra traffic"}, copy(1, 1), copy(1, 8192)
        ),
        "a series in float64": Pair(
            "series",
            {"float64"},
            *(_launch(series, N // BLOCK, x, y, dtype) for dtype in (tl.float32, tl.float64)),
        ),
        "sixteen programs": Pair(
            "scale", {"too few threads"}, *(_launch(scale, n, x, y, N) for n in (8192, 16))
        ),
        "sums that are shared": Pair(
            "accumulate",
            {"contended atomics"},
            *(_launch(accumulate, 4096, x, y, spacing) for spacing in (32, 0)),
        ),
        "one warp for a long row": Pair(
            "normalize",
            SPILLING,
            *(_launch(normalize, N // ROW, x, y, ROW, num_warps=n) for n in (16, 1)),
        ),
        "a divisor that is not known": Pair(
            "add_digits",
            {"more instructions"},
            *(_launch(add_digits, N // BLOCK, x, y, 4, known) for known in (True, False)),
        ),
        "a product of 4,095 cubed": Pair(
            PRODUCT,
            {"more instructions", "too few bytes in flight", "uncoalesced loads"},
            lambda: aligned @ aligned,
            lambda: odd @ odd,
        ),
        "a random gather": Pair(
            "index|gather",
            {"uncoalesced loads", "extra traffic"},
            lambda: x[in_order],
            lambda: x[shuffled],
        ),
        "bfloat16 against fp8": Pair(
            PRODUCT,
            set(),
            lambda: torch._scaled_mm(narrow, narrow.T, one, one, out_dtype=torch.bfloat16),
            lambda: wide @ wide.T,
        ),
    }


def of_several_kernels(device: str = "cuda") -> dict[str, Pair]:
    def randn(*shape: int) -> Any:
        return torch.randn(shape, device=device).bfloat16()

    x, up, down = randn(SIDE, 1024), randn(ROW, 1024) / 32, randn(1024, ROW) / 128

    def mlp(middle: Callable[[Any], Any]) -> Work:
        return lambda: fn.linear(middle(fn.linear(x, up)), down).tanh()

    def in_place(kernel: Any, programs: int, *args: Any, **options: int) -> Callable[[Any], Any]:
        def middle(hidden: Any) -> Any:
            _launch(kernel, programs, hidden, hidden, *args, **options)()
            return hidden

        return middle

    def twice() -> Any:
        fn.linear(x, up)
        return mlp(fn.gelu)()

    def convolution(layout: Any) -> Work:
        image, weight = (each.contiguous(memory_format=layout) for each in pictures)
        return lambda: fn.conv2d(image, weight, padding=1).relu()

    pictures = randn(64, 64, 112, 112), randn(64, 64, 3, 3)
    a, b, c = (torch.randn(N, device=device) for _ in range(3))
    rows, logits, square = randn(200, 1024), randn(256, 50257).float(), randn(8192, 8192)
    small = torch.randn(2048, 2048, device=device)
    halves = small.half()
    return {
        "an activation in float64": Pair(
            "series",
            {"float64"},
            *(mlp(in_place(series, N // BLOCK, dtype)) for dtype in (tl.float32, tl.float64)),
        ),
        "a norm that spills": Pair(
            "normalize",
            SPILLING,
            *(mlp(in_place(normalize, SIDE, ROW, num_warps=n)) for n in (16, 1)),
        ),
        "a convolution's layout": Pair(
            "(?i)nchwToNhwc|nhwcToNchw",
            {"extra traffic"},
            convolution(torch.channels_last),
            convolution(torch.contiguous_format),
        ),
        "two passes": Pair(
            "Mul|_add\\b", {"extra traffic"}, lambda: torch.addcmul(c, a, b), lambda: a * b + c
        ),
        "a needless transpose": Pair(
            "copy",
            {"extra traffic", "uncoalesced loads"},
            lambda: (square.T @ square[:, :64]).relu(),
            lambda: (square.T.contiguous() @ square[:, :64]).relu(),
        ),
        "a needless clone": Pair(
            "copy", {"extra traffic"}, mlp(fn.gelu), mlp(lambda hidden: fn.gelu(hidden.clone()))
        ),
        "a loop over rows": Pair(
            "tanh|outside",
            {"launches"},
            lambda: rows.tanh(),
            lambda: torch.stack([row.tanh() for row in rows]),
        ),
        "a layer computed twice": Pair(PRODUCT, {"repeated kernels"}, mlp(fn.gelu), twice),
        "a product left in float32": Pair(
            PRODUCT,
            {"no tensor cores"},
            lambda: ((halves @ halves).relu(), a.sum()),
            lambda: ((small @ small).relu(), a.sum()),
        ),
        "sorting for the largest": Pair(
            "(?i)sort",
            {"extra traffic"},
            lambda: logits.softmax(-1).max(-1),
            lambda: logits.softmax(-1).sort(-1),
        ),
    }
