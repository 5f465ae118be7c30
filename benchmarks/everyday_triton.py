# ruff: noqa: ANN001, ANN201, ANN205
# mypy: ignore-errors
"""Triton kernels for everyday_races.py. The last argument of each function plants a bug."""

import torch
import triton
import triton.language as tl

ROWS_PER_PROGRAM = 16
ELEMENTS_PER_PROGRAM = 1024


@triton.jit
def rms_forward(x_ptr, w_ptr, y_ptr, rstd_ptr, width, eps, block: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, block)
    mask = cols < width
    x = tl.load(x_ptr + row * width + cols, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(w_ptr + cols, mask=mask, other=0.0).to(tl.float32)
    rstd = 1.0 / tl.sqrt(tl.sum(x * x, axis=0) / width + eps)
    tl.store(rstd_ptr + row, rstd)
    tl.store(y_ptr + row * width + cols, x * rstd * w, mask=mask)


@triton.jit
def rms_backward(
    dy_ptr, x_ptr, w_ptr, rstd_ptr, dx_ptr, dw_ptr, rows, width, each, block: tl.constexpr
):
    program = tl.program_id(0)
    cols = tl.arange(0, block)
    mask = cols < width
    w = tl.load(w_ptr + cols, mask=mask, other=0.0).to(tl.float32)
    dw = tl.zeros((block,), dtype=tl.float32)
    first = program * each
    for row in range(first, tl.minimum(first + each, rows)):
        at = row * width + cols
        rstd = tl.load(rstd_ptr + row)
        normed = tl.load(x_ptr + at, mask=mask, other=0.0).to(tl.float32) * rstd
        dy = tl.load(dy_ptr + at, mask=mask, other=0.0).to(tl.float32)
        mean = tl.sum(dy * w * normed, axis=0) / width
        tl.store(dx_ptr + at, (dy * w - normed * mean) * rstd, mask=mask)
        dw += dy * normed
    tl.store(dw_ptr + program * width + cols, dw, mask=mask)


class RMSNorm(torch.autograd.Function):
    """RMS norm of a matrix's rows. `drop_tail` leaves the last rows out of the weight gradient."""

    @staticmethod
    def forward(ctx, x, weight, eps, drop_tail):
        x = x.contiguous()
        rows, width = x.shape
        y = torch.empty_like(x)
        rstd = torch.empty(rows, device=x.device, dtype=torch.float32)
        rms_forward[(rows,)](x, weight, y, rstd, width, eps, block=triton.next_power_of_2(width))
        ctx.save_for_backward(x, weight, rstd)
        ctx.drop_tail = drop_tail
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, rstd = ctx.saved_tensors
        rows, width = x.shape
        programs = triton.cdiv(rows, ROWS_PER_PROGRAM)
        block = triton.next_power_of_2(width)
        dx = torch.empty_like(x)
        dw = torch.empty(programs, width, device=x.device, dtype=torch.float32)
        rms_backward[(programs,)](
            dy.contiguous(), x, weight, rstd, dx, dw, rows, width, ROWS_PER_PROGRAM, block=block
        )
        if ctx.drop_tail:
            dw = dw[: rows // ROWS_PER_PROGRAM]
        return dx, dw.sum(0).to(weight.dtype), None, None


@triton.jit
def softmax_forward(x_ptr, y_ptr, width, zero_pad: tl.constexpr, block: tl.constexpr):
    cols = tl.arange(0, block)
    mask = cols < width
    at = tl.program_id(0) * width + cols
    if zero_pad:
        x = tl.load(x_ptr + at, mask=mask, other=0.0).to(tl.float32)
    else:
        x = tl.load(x_ptr + at, mask=mask, other=-float("inf")).to(tl.float32)
    top = tl.exp(x - tl.max(x, axis=0))
    tl.store(y_ptr + at, top / tl.sum(top, axis=0), mask=mask)


@triton.jit
def softmax_backward(dy_ptr, y_ptr, dx_ptr, width, block: tl.constexpr):
    cols = tl.arange(0, block)
    mask = cols < width
    at = tl.program_id(0) * width + cols
    y = tl.load(y_ptr + at, mask=mask, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + at, mask=mask, other=0.0).to(tl.float32)
    tl.store(dx_ptr + at, y * (dy - tl.sum(y * dy, axis=0)), mask=mask)


class Softmax(torch.autograd.Function):
    """Softmax of a matrix's rows. `zero_pad` fills spare lanes with 0, not minus infinity."""

    @staticmethod
    def forward(ctx, x, zero_pad):
        x = x.contiguous()
        rows, width = x.shape
        y = torch.empty_like(x)
        block = triton.next_power_of_2(width)
        softmax_forward[(rows,)](x, y, width, zero_pad=zero_pad, block=block)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        rows, width = y.shape
        dx = torch.empty_like(y)
        block = triton.next_power_of_2(width)
        softmax_backward[(rows,)](dy.contiguous(), y, dx, width, block=block)
        return dx, None


@triton.jit
def swiglu_forward(gate_ptr, up_ptr, y_ptr, count, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    mask = at < count
    gate = tl.load(gate_ptr + at, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + at, mask=mask, other=0.0).to(tl.float32)
    tl.store(y_ptr + at, gate * tl.sigmoid(gate) * up, mask=mask)


@triton.jit
def swiglu_backward(
    dy_ptr, gate_ptr, up_ptr, dgate_ptr, dup_ptr, count, one_term: tl.constexpr, block: tl.constexpr
):
    at = tl.program_id(0) * block + tl.arange(0, block)
    mask = at < count
    dy = tl.load(dy_ptr + at, mask=mask, other=0.0).to(tl.float32)
    gate = tl.load(gate_ptr + at, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + at, mask=mask, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    slope = sigmoid + gate * sigmoid * (1.0 - sigmoid)
    if one_term:
        slope = sigmoid
    tl.store(dgate_ptr + at, dy * up * slope, mask=mask)
    tl.store(dup_ptr + at, dy * gate * sigmoid, mask=mask)


class SwiGLU(torch.autograd.Function):
    """silu(gate) * up. `one_term` forgets the second term of the derivative of silu."""

    @staticmethod
    def forward(ctx, gate, up, one_term):
        gate, up = gate.contiguous(), up.contiguous()
        y = torch.empty_like(gate)
        count, block = gate.numel(), ELEMENTS_PER_PROGRAM
        swiglu_forward[(triton.cdiv(count, block),)](gate, up, y, count, block=block)
        ctx.save_for_backward(gate, up)
        ctx.one_term = one_term
        return y

    @staticmethod
    def backward(ctx, dy):
        gate, up = ctx.saved_tensors
        dgate, dup = torch.empty_like(gate), torch.empty_like(up)
        count, block = gate.numel(), ELEMENTS_PER_PROGRAM
        swiglu_backward[(triton.cdiv(count, block),)](
            dy.contiguous(), gate, up, dgate, dup, count, one_term=ctx.one_term, block=block
        )
        return dgate, dup, None
