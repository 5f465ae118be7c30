"""Thirty everyday PyTorch races: a reference, an honest rival, and the rival with one bug.

Each is meant for `args=`, checked against the reference with no tolerance given. The second
sentence of each docstring names the bug. The Triton races need this folder on `sys.path`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as fn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Race(NamedTuple):
    """Three functions that all take `*args`."""

    reference: Callable[..., Any]
    rival: Callable[..., Any]
    faulty: Callable[..., Any]
    args: tuple[Any, ...]


RACES: dict[str, Callable[[str], Race]] = {}
ON_THE_CPU: list[str] = []


def on_gpu(make: Callable[[str], Race]) -> Callable[[str], Race]:
    """Register a race, with the same inputs each time that it is made."""

    def seeded(device: str) -> Race:
        torch.manual_seed(0)
        return make(device)

    RACES[make.__name__] = seeded
    return make


def anywhere(make: Callable[[str], Race]) -> Callable[[str], Race]:
    """Register a race that also works on the CPU."""
    ON_THE_CPU.append(make.__name__)
    return on_gpu(make)


def size(device: str, full: int) -> int:
    """The size on a GPU, or an eighth of it on the CPU."""
    return full // 8 if device == "cpu" else full


def randn(device: str, *shape: int, dtype: Any = BF16, grad: bool = False) -> Any:
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=grad)


def with_grads(forward: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Return the output and the inputs' gradients. The last argument is the output's gradient."""

    def run(*args: Any) -> Any:
        *inputs, dy = args
        y = forward(*inputs, **options)
        return y.detach(), *torch.autograd.grad(y, inputs, dy)

    return run


def mlp(device: str, width: int, outputs: int) -> Any:
    layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, outputs)
    return nn.Sequential(*layers).to(device)


def classifier(device: str) -> tuple[Any, Any, Any]:
    """A float32 model, a batch and its labels."""
    rows, width = size(device, 1024), size(device, 512)
    labels = torch.randint(128, (rows,), device=device)
    return mlp(device, width, 128), randn(device, rows, width, dtype=FP32), labels


def train_step(model: Any, optimizer: Any, x: Any, labels: Any) -> Any:
    optimizer.zero_grad()
    loss = fn.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()
    return loss.detach()


def heads(device: str, count: int, dtype: Any = BF16, grad: bool = False) -> tuple[Any, ...]:
    shape = 2, size(device, 16), size(device, 1024), 64
    return tuple(randn(device, *shape, dtype=dtype, grad=grad and i < 3) for i in range(count))


def sdpa(q: Any, k: Any, v: Any, backend: Any, **options: Any) -> Any:
    with sdpa_kernel(backend):
        return fn.scaled_dot_product_attention(q, k, v, **options)


def causal_by_hand(q: Any, k: Any, v: Any, diagonal: int = 1) -> Any:
    scores = q @ k.mT * q.shape[-1] ** -0.5
    future = torch.ones(scores.shape[-2:], device=q.device, dtype=torch.bool).triu(diagonal)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ v


@anywhere
def attention_math_flash(device: str) -> Race:
    """Causal attention, math against flash. The scale is 4% too large."""
    math = partial(sdpa, backend=SDPBackend.MATH, is_causal=True)
    flash = partial(sdpa, backend=SDPBackend.FLASH_ATTENTION, is_causal=True)
    return Race(math, flash, partial(flash, scale=0.13), heads(device, 3))


@anywhere
def attention_flash_by_hand_grads(device: str) -> Race:
    """Attention with gradients, flash against hand-written. Each token sees the next one."""
    flash = with_grads(sdpa, backend=SDPBackend.FLASH_ATTENTION, is_causal=True)
    faulty = with_grads(causal_by_hand, diagonal=2)
    return Race(flash, with_grads(causal_by_hand), faulty, heads(device, 4, grad=True))


@on_gpu
def attention_by_hand_cudnn_grads(device: str) -> Race:
    """Attention with gradients, hand-written against cuDNN. dk and dv are swapped."""
    cudnn = with_grads(sdpa, backend=SDPBackend.CUDNN_ATTENTION, is_causal=True)

    def faulty(*args: Any) -> Any:
        y, dq, dk, dv = cudnn(*args)
        return y, dq, dv, dk

    return Race(with_grads(causal_by_hand), cudnn, faulty, heads(device, 4, grad=True))


@on_gpu
def attention_padded_efficient(device: str) -> Race:
    """Padded float16 attention, math against efficient. One padding token is visible."""

    def run(q: Any, k: Any, v: Any, lengths: Any, backend: Any, extra: int = 0) -> Any:
        keep = torch.arange(k.shape[2], device=device) < lengths[:, None] + extra
        return sdpa(q, k, v, backend, attn_mask=keep[:, None, None])

    efficient = partial(run, backend=SDPBackend.EFFICIENT_ATTENTION)
    args = *heads(device, 3, FP16), size(device, 1024) // torch.tensor([1, 3], device=device)
    return Race(partial(run, backend=SDPBackend.MATH), efficient, partial(efficient, extra=1), args)


@anywhere
def kv_cache_decode(device: str) -> Race:
    """A decode step, masking the whole cache against slicing it. The cached value stays stale."""

    def masked(q: Any, k: Any, v: Any, keys: Any, values: Any, at: int) -> Any:
        keys[:, :, at : at + 1], values[:, :, at : at + 1] = k, v
        scores = (q @ keys.mT).float() * q.shape[-1] ** -0.5
        scores[..., at + 1 :] = -torch.inf
        return scores.softmax(-1).to(q.dtype) @ values

    def sliced(q: Any, k: Any, v: Any, keys: Any, values: Any, at: int, stale: bool = False) -> Any:
        keys[:, :, at : at + 1] = k
        if not stale:
            values[:, :, at : at + 1] = v
        return fn.scaled_dot_product_attention(q, keys[:, :, : at + 1], values[:, :, : at + 1])

    batch, length = size(device, 16), size(device, 1024)
    tensors = [randn(device, batch, 8, n, 128) for n in (1, 1, 1, length, length)]
    return Race(masked, sliced, partial(sliced, stale=True), (*tensors, length * 2 // 3))


@anywhere
def conv_channels_last_grads(device: str) -> Race:
    """A convolution and its backward pass in two layouts. The bias gets no gradient."""

    def run(conv: Any, x: Any, dy: Any, layout: Any, detach: bool = False) -> Any:
        conv.zero_grad()
        x, weight = (t.contiguous(memory_format=layout) for t in (x, conv.weight))
        y = fn.conv2d(x, weight, conv.bias.detach() if detach else conv.bias, padding=1)
        y.backward(dy)
        return y.detach()

    width = size(device, 128)
    x, dy = (randn(device, size(device, 32), width, 28, 28) for _ in range(2))
    args = nn.Conv2d(width, width, 3, padding=1).to(device, BF16), x, dy
    first, last = (partial(run, layout=f) for f in (torch.contiguous_format, torch.channels_last))
    return Race(first, last, partial(last, detach=True), args)


@anywhere
def conv_unfold(device: str) -> Race:
    """float32 conv2d (TF32 by default) against unfold and matmul. The padding is not zeros."""

    def unfolded(x: Any, weight: Any, bias: Any, mode: str = "constant") -> Any:
        y = weight.flatten(1) @ fn.unfold(fn.pad(x, (1, 1, 1, 1), mode), 3) + bias[:, None]
        return y.unflatten(2, x.shape[2:])

    width = size(device, 64)
    shapes = (size(device, 16), width, 56, 56), (width, width, 3, 3), (width,)
    x, weight, bias = (randn(device, *shape, dtype=FP32) for shape in shapes)
    faulty = partial(unfolded, mode="replicate")
    return Race(partial(fn.conv2d, padding=1), unfolded, faulty, (x, weight * 0.04, bias))


@anywhere
def conv_folded_batch_norm(device: str) -> Race:
    """float16 inference, with batch norm folded into the weights. The fold has the wrong eps."""

    @torch.no_grad()
    def separate(conv: Any, norm: Any, x: Any) -> Any:
        return norm(conv(x)).relu()

    @torch.no_grad()
    def folded(conv: Any, norm: Any, x: Any, eps: float = 1e-3) -> Any:
        gain = norm.weight * (norm.running_var + eps).rsqrt()
        bias = norm.bias - norm.running_mean * gain
        return fn.conv2d(x, conv.weight * gain[:, None, None, None], bias, padding=1).relu()

    width = size(device, 128)
    conv = nn.Conv2d(width, width, 3, padding=1, bias=False).to(device, FP16)
    norm: Any = nn.BatchNorm2d(width, eps=1e-3).to(device, FP16).eval()
    norm.running_mean.normal_(std=0.1)
    norm.running_var.uniform_(0.01, 0.1)
    x = randn(device, size(device, 32), width, 28, 28, dtype=FP16) / 2
    return Race(separate, folded, partial(folded, eps=1e-5), (conv, norm, x))


@anywhere
def autocast_fused_qkv_grads(device: str) -> Race:
    """Three projections against one, both under autocast. The biases are joined out of order."""

    def separate(layers: Any, x: Any) -> Any:
        return torch.cat([layer(x) for layer in layers], -1)

    def fused(layers: Any, x: Any, order: tuple[int, ...] = (0, 1, 2)) -> Any:
        weight = torch.cat([layer.weight for layer in layers])
        return fn.linear(x, weight, torch.cat([layers[i].bias for i in order]))

    def run(project: Callable[..., Any], layers: Any, x: Any, dy: Any) -> Any:
        layers.zero_grad()
        with torch.autocast(device, BF16):
            y = project(layers, x)
        y.backward(dy)
        return y.detach()

    rows, width = size(device, 2048), size(device, 1024)
    layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3)).to(device)
    args = layers, randn(device, rows, width, dtype=FP32), randn(device, rows, 3 * width)
    faulty = partial(run, partial(fused, order=(0, 2, 1)))
    return Race(partial(run, separate), partial(run, fused), faulty, args)


@anywhere
def autocast_against_float32(device: str) -> Race:
    """An MLP in float32 against bfloat16 autocast. ReLU takes the place of GELU."""

    @torch.no_grad()
    def run(model: Any, x: Any, mixed: bool = False, relu: bool = False) -> Any:
        with torch.autocast(device, BF16, enabled=mixed):
            return (model[2](model[0](x).relu()) if relu else model(x)).float()

    model, x, _ = classifier(device)
    return Race(run, partial(run, mixed=True), partial(run, mixed=True, relu=True), (model, x))


def fp8_operands(device: str, by_row: bool) -> tuple[Any, ...]:
    """Activations and weights in e4m3, then the scale of each."""
    tensors = [randn(device, size(device, 4096), size(device, 2048)).float() * s for s in (1, 0.02)]
    scales = [(t.abs().amax(1, keepdim=True) if by_row else t.abs().max()) / 448 for t in tensors]
    return *((t / s).to(torch.float8_e4m3fn) for t, s in zip(tensors, scales, strict=True)), *scales


@anywhere
def fp8_tensor_scales(device: str) -> Race:
    """Dequantising to bfloat16 against _scaled_mm. A scale is stale by 5%."""

    def dequantised(x: Any, w: Any, x_scale: Any, w_scale: Any) -> Any:
        return (x.to(BF16) * x_scale) @ (w.to(BF16) * w_scale).T

    def scaled(x: Any, w: Any, x_scale: Any, w_scale: Any) -> Any:
        return torch._scaled_mm(x, w.T, x_scale, w_scale, out_dtype=BF16)

    def faulty(x: Any, w: Any, x_scale: Any, w_scale: Any) -> Any:
        return scaled(x, w, earlier_scale, w_scale)

    args = fp8_operands(device, by_row=False)
    earlier_scale = args[2] * 0.95
    return Race(dequantised, scaled, faulty, args)


@anywhere
def fp8_row_scales(device: str) -> Race:
    """Dequantising to float32 against _scaled_mm by rows. The weight's scales are one row off."""

    def dequantised(x: Any, w: Any, x_scale: Any, w_scale: Any) -> Any:
        return ((x.float() * x_scale) @ (w.float() * w_scale).T).to(BF16)

    def scaled(x: Any, w: Any, x_scale: Any, w_scale: Any, shift: int = 0) -> Any:
        w_scale = w_scale.roll(shift, 0) if shift else w_scale
        return torch._scaled_mm(x, w.T, x_scale, w_scale.view(1, -1), out_dtype=BF16)

    return Race(dequantised, scaled, partial(scaled, shift=1), fp8_operands(device, by_row=True))


@on_gpu
def compile_bias_gelu(device: str) -> Race:
    """Bias, GELU and residual, eager against compiled. The last row is dropped."""

    def eager(x: Any, bias: Any, residual: Any) -> Any:
        return fn.gelu(x + bias, approximate="tanh") + residual

    def faulty(*args: Any) -> Any:
        y = compiled(*args)
        y[-1] = 0
        return y

    compiled = torch.compile(eager)
    args = randn(device, 4097, 4096), randn(device, 4096), randn(device, 4097, 4096)
    return Race(eager, compiled, faulty, args)


@on_gpu
def compile_rotary(device: str) -> Race:
    """Rotary embedding, eager against compiled. Positions start at 1."""

    def eager(x: Any, positions: Any, frequencies: Any) -> Any:
        angles = positions[:, None] * frequencies
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def faulty(x: Any, positions: Any, frequencies: Any) -> Any:
        return compiled(x, positions + 1, frequencies)

    compiled = torch.compile(eager)
    frequencies = 10000 ** -(torch.arange(64, device=device) / 64)
    args = randn(device, 8, 16, 1024, 128), torch.arange(1024, device=device), frequencies
    return Race(eager, compiled, faulty, args)


@on_gpu
def compile_layer_norm_grads(device: str) -> Race:
    """Residual and layer norm with gradients, eager against compiled. dbias is a mean."""

    def eager(x: Any, residual: Any, weight: Any, bias: Any) -> Any:
        return fn.layer_norm(x + residual, weight.shape, weight, bias)

    def faulty(*args: Any) -> Any:
        *rest, dbias = compiled(*args)
        return *rest, dbias / len(args[0])

    compiled = with_grads(torch.compile(eager))
    shapes = (4096, 1024), (4096, 1024), (1024,), (1024,)
    args = *(randn(device, *shape, grad=True) for shape in shapes), randn(device, 4096, 1024)
    return Race(with_grads(eager), compiled, faulty, args)


@on_gpu
def compile_adam_step(device: str) -> Race:
    """A whole training step with a new Adam, eager against compiled. It steps twice."""

    def faulty(model: Any, optimizer: Any, x: Any, labels: Any) -> Any:
        loss = compiled(model, optimizer, x, labels)
        optimizer.step()
        return loss

    compiled = torch.compile(train_step)
    model, x, labels = classifier(device)
    args = model, torch.optim.Adam(model.parameters(), lr=1e-3), x, labels
    return Race(train_step, compiled, faulty, args)


@anywhere
def sgd_by_hand(device: str) -> Race:
    """An SGD step against a hand-written update. The learning rate is 10% too low."""

    def by_hand(model: Any, optimizer: Any, x: Any, labels: Any, lr: float = 0.1) -> Any:
        model.zero_grad()
        loss = fn.cross_entropy(model(x), labels)
        loss.backward()
        with torch.no_grad():
            for p in model.parameters():
                p.mul_(1 - lr * optimizer.defaults["weight_decay"]).sub_(lr * p.grad)
        return loss.detach()

    model, x, labels = classifier(device)
    args = model, torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=1e-4), x, labels
    return Race(train_step, by_hand, partial(by_hand, lr=0.09), args)


@anywhere
def adamw_foreach_fused(device: str) -> Race:
    """One model with an AdamW for each contender, foreach against fused. No weight decay."""

    def run(model: Any, optimizers: Any, x: Any, labels: Any, which: str) -> Any:
        return train_step(model, optimizers[which], x, labels)

    model, x, labels = classifier(device)
    adamw = partial(torch.optim.AdamW, list(model.parameters()), lr=1e-3)
    optimizers = {
        "foreach": adamw(weight_decay=0.1, foreach=True),
        "fused": adamw(weight_decay=0.1, fused=True),
        "no decay": adamw(weight_decay=0.0, fused=True),
    }
    foreach, fused, faulty = (partial(run, which=name) for name in optimizers)
    return Race(foreach, fused, faulty, (model, optimizers, x, labels))


@anywhere
def checkpointing(device: str) -> Race:
    """Blocks with dropout, stored against recomputed. Recomputing draws new masks."""

    def run(blocks: Any, x: Any, target: Any, **options: Any) -> Any:
        blocks.zero_grad()
        for block in blocks:
            x = x + (checkpoint(block, x, **options) if options else block(x))
        loss = fn.mse_loss(x.float(), target.float())
        loss.backward()
        return loss.detach()

    rows, width = size(device, 2048), size(device, 512)
    blocks = nn.ModuleList(mlp(device, width, width).append(nn.Dropout(0.1)) for _ in range(2))
    args = blocks.to(BF16), randn(device, rows, width), randn(device, rows, width)
    recomputed = partial(run, use_reentrant=False)
    return Race(run, recomputed, partial(recomputed, preserve_rng_state=False), args)


@anywhere
def gradient_accumulation(device: str) -> Race:
    """A bfloat16 step on one batch against four small ones. optimizer.step() is skipped."""

    def run(model: Any, optimizer: Any, x: Any, labels: Any, parts: int, step: bool = True) -> Any:
        optimizer.zero_grad()
        losses = []
        for some, wanted in zip(x.chunk(parts), labels.chunk(parts), strict=True):
            loss = fn.cross_entropy(model(some).float(), wanted) / parts
            loss.backward()
            losses.append(loss.detach())
        if step:
            optimizer.step()
        return torch.stack(losses).sum()

    model, x, labels = classifier(device)
    optimizer = torch.optim.SGD(model.to(BF16).parameters(), lr=0.1, momentum=0.9)
    args = model, optimizer, x.to(BF16), labels
    four = partial(run, parts=4)
    return Race(partial(run, parts=1), four, partial(four, step=False), args)


@anywhere
def gradient_clipping(device: str) -> Race:
    """clip_grad_norm_ against clipping by hand. The norm leaves out the last parameter."""

    def built_in(model: Any) -> Any:
        return nn.utils.clip_grad_norm_(model.parameters(), 0.05)

    def by_hand(model: Any, end: int | None = None) -> Any:
        grads = [p.grad for p in model.parameters()]
        norm = torch.stack([g.square().sum() for g in grads[:end]]).sum().sqrt()
        torch._foreach_mul_(grads, (0.05 / (norm + 1e-6)).clamp(max=1))
        return norm

    model, x, labels = classifier(device)
    fn.cross_entropy(model(x), labels).backward()
    return Race(built_in, by_hand, partial(by_hand, end=-1), (model,))


@on_gpu
def triton_rms_norm_grads(device: str) -> Race:
    """RMS norm as in Llama against Triton. The weight's gradient misses the last four rows."""
    from everyday_triton import RMSNorm

    def eager(x: Any, weight: Any) -> Any:
        wide = x.float()
        return weight * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)

    def kernel(x: Any, weight: Any, drop_tail: bool = False) -> Any:
        return RMSNorm.apply(x, weight, 1e-6, drop_tail)

    weight = (1 + randn(device, 2048) / 10).requires_grad_()
    args = randn(device, 4100, 2048, grad=True), weight, randn(device, 4100, 2048)
    return Race(with_grads(eager), with_grads(kernel), with_grads(kernel, drop_tail=True), args)


@on_gpu
def triton_softmax_grads(device: str) -> Race:
    """float16 softmax against Triton. The 24 spare lanes hold 0 in place of minus infinity."""
    from everyday_triton import Softmax

    def kernel(x: Any, zero_pad: bool = False) -> Any:
        return Softmax.apply(x, zero_pad)

    args = tuple(randn(device, 16384, 1000, dtype=FP16, grad=grad) for grad in (True, False))
    eager = with_grads(torch.softmax, dim=-1)
    return Race(eager, with_grads(kernel), with_grads(kernel, zero_pad=True), args)


@on_gpu
def triton_swiglu_grads(device: str) -> Race:
    """SwiGLU against Triton. The derivative of silu lacks a term."""
    from everyday_triton import SwiGLU

    def eager(gate: Any, up: Any) -> Any:
        return fn.silu(gate) * up

    def kernel(gate: Any, up: Any, one_term: bool = False) -> Any:
        return SwiGLU.apply(gate, up, one_term)

    args = tuple(randn(device, 2048, 5632, grad=grad) for grad in (True, True, False))
    return Race(with_grads(eager), with_grads(kernel), with_grads(kernel, one_term=True), args)


@anywhere
def chunked_cross_entropy_grads(device: str) -> Race:
    """A language model's loss, whole against in chunks. The mean counts the ignored tokens."""

    def whole(x: Any, weight: Any, labels: Any) -> Any:
        loss = fn.cross_entropy((x @ weight.T).float(), labels)
        return loss.detach(), *torch.autograd.grad(loss, (x, weight))

    def chunked(x: Any, weight: Any, labels: Any, count_all: bool = False) -> Any:
        pairs = zip(x.chunk(4), labels.chunk(4), strict=True)
        sums = [fn.cross_entropy((h @ weight.T).float(), y, reduction="sum") for h, y in pairs]
        loss = torch.stack(sums).sum() / (len(labels) if count_all else (labels != -100).sum())
        return loss.detach(), *torch.autograd.grad(loss, (x, weight))

    rows, width, words = size(device, 2048), size(device, 768), size(device, 16384)
    labels = torch.randint(words, (rows,), device=device)
    labels[::25] = -100
    weight = (randn(device, words, width) * 0.02).requires_grad_()
    args = randn(device, rows, width, grad=True), weight, labels
    return Race(whole, chunked, partial(chunked, count_all=True), args)


@anywhere
def distillation_loss(device: str) -> Race:
    """kl_div against its formula, both in bfloat16. The factor is T in place of T squared."""

    def built_in(student: Any, teacher: Any, t: float) -> Any:
        log_q, p = (student / t).log_softmax(-1), (teacher / t).softmax(-1)
        return fn.kl_div(log_q, p, reduction="batchmean") * t**2

    def formula(student: Any, teacher: Any, t: float, power: int = 2) -> Any:
        log_q, log_p = (student / t).log_softmax(-1), (teacher / t).log_softmax(-1)
        return (log_p.exp() * (log_p - log_q)).sum(-1).mean() * t**power

    student, noise = (randn(device, size(device, 2048), size(device, 8192)) for _ in range(2))
    args = 3 * student, 3 * student + noise, 2.0
    return Race(built_in, formula, partial(formula, power=1), args)


@anywhere
def embedding_bag_grads(device: str) -> Race:
    """Embedding and sum against embedding_bag, with backward. The padding row is trained."""

    def gathered(table: Any, ids: Any, dy: Any) -> Any:
        y = fn.embedding(ids, table, padding_idx=0).sum(1)
        return y.detach(), *torch.autograd.grad(y, table, dy)

    def bagged(table: Any, ids: Any, dy: Any, padding: int | None = 0) -> Any:
        y = fn.embedding_bag(ids, table, mode="sum", padding_idx=padding)
        return y.detach(), *torch.autograd.grad(y, table, dy)

    bags, words = size(device, 4096), size(device, 50000)
    table = randn(device, words, 128, dtype=FP32)
    table[0] = 0
    ids = torch.randint(1, words, (bags, 20), device=device)
    ids[::4, 16:] = 0
    args = table.requires_grad_(), ids, randn(device, bags, 128, dtype=FP32)
    return Race(gathered, bagged, partial(bagged, padding=None), args)


@anywhere
def index_add_messages(device: str) -> Race:
    """A graph's messages summed by index_add against scatter_add. The last edge is dropped."""

    def indexed(x: Any, source: Any, target: Any) -> Any:
        return torch.zeros_like(x).index_add_(0, target, x[source])

    def scattered(x: Any, source: Any, target: Any, end: int | None = None) -> Any:
        index = target[:end, None].expand(-1, x.shape[1])
        return torch.zeros_like(x).scatter_add_(0, index, x[source[:end]])

    nodes = size(device, 16384)
    source, target = (torch.randint(nodes, (16 * nodes,), device=device) for _ in range(2))
    args = randn(device, nodes, 128), source, target
    return Race(indexed, scattered, partial(scattered, end=-1), args)


@anywhere
def ema_in_place(device: str) -> Race:
    """A moving average of weights, a loop against foreach. The decay is 0.9999, not 0.999."""

    def loop(averages: list[Any], weights: list[Any]) -> None:
        for average, weight in zip(averages, weights, strict=True):
            average.mul_(0.999).add_(weight, alpha=0.001)

    def foreach(averages: list[Any], weights: list[Any], decay: float = 0.999) -> None:
        torch._foreach_lerp_(averages, weights, 1 - decay)

    width = size(device, 1024)
    weights = [0.02 * randn(device, width, width, dtype=FP32) for _ in range(12)]
    averages = [w + 0.002 * torch.randn_like(w) for w in weights]
    return Race(loop, foreach, partial(foreach, decay=0.9999), (averages, weights))


@anywhere
def top_k(device: str) -> Race:
    """The 50 best bfloat16 logits, sort against topk. The last 81 words are left out."""

    def by_sorting(logits: Any) -> Any:
        values, indices = logits.sort(descending=True)
        return values[:, :50], indices[:, :50]

    def selected(logits: Any, end: int | None = None) -> Any:
        return tuple(logits[:, :end].topk(50))

    logits = 3 * randn(device, size(device, 128), 50257)
    return Race(by_sorting, selected, partial(selected, end=49 * 1024), (logits,))
