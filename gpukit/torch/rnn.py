"""The LSTM, as a function of one layer and as a module with PyTorch's interface."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

import gpukit
from gpukit import digests
from gpukit.device.arrays import View, tensor_view
from gpukit.device.current import current
from gpukit.device.kernel import Builtin
from gpukit.device.ownership import run_on_stream, this_thread
from gpukit.digests import track_reads
from gpukit.ops.lstm import kept_by, state_from
from gpukit.torch.bridge import (
    allocating,
    as_int32,
    autocast,
    capturing,
    like,
    operator,
    stream_for,
)

# An operation of many launches is called as one graph, when it comes again with the same addresses.
# PyTorch's allocator gives a training loop the same addresses each time round. The first call with
# given shapes notes what the operation allocates. Later ones allocate that beforehand, so that
# every address is known before anything is launched.

_ALIGNMENT = 512
Shape = tuple[int, ...]
Allocator = Callable[[Shape, np.dtype], View]


class _Needs:
    """What a call allocates: a tensor for each result, and one more for all its scratch space."""

    def __init__(
        self, workspace: list[View], made: list[View], results: Any, built: dict[Path, str]
    ) -> None:
        self._built = built
        self._checked = time.monotonic()
        self.tensors = [(tuple(each.shape), each.dtype) for each in results]
        numbers = {id(each): n for n, each in enumerate(results)}
        self._parts = []
        scratch = sum(view.nbytes for view in workspace)  # cuBLAS's workspace comes first.
        for view in made:
            if id(view.owner) in numbers:
                self._parts.append((view.shape, view.dtype, numbers[id(view.owner)], 0))
            else:
                self._parts.append((view.shape, view.dtype, -1, scratch))
                scratch += -(-view.nbytes // _ALIGNMENT) * _ALIGNMENT
        self.tensors.append(((scratch,), torch.uint8))

    def is_stale(self) -> bool:
        """Say whether a kernel has been edited, which a replay would not notice."""
        now = time.monotonic()
        if now - self._checked < Builtin.edit_check_interval:
            return False
        self._checked = now
        return bool(digests.changed(self._built))

    def allocator(self, tensors: list[Any]) -> Allocator:
        left = defaultdict(list)
        for shape, dtype, n, offset in reversed(self._parts):
            view = View(tensors[n].data_ptr() + offset, shape, dtype, None, tensors[n])
            left[shape, dtype].append(view)
        return lambda shape, dtype: left[shape, dtype].pop()


@functools.lru_cache(maxsize=1024)
def _known(*signature: Any) -> list[_Needs]:
    return []


def _logging_allocator(made: list[View], new: Any) -> Allocator:
    def allocate(shape: Shape, dtype: np.dtype) -> View:
        made.append(allocating(new)(shape, dtype))
        return made[-1]

    return allocate


def _replayed(operation: Callable[..., Any], *arguments: Any) -> Any:
    """Call an operation. Its arguments are a tensor, more tensors or None, and last an option."""
    *arrays, option = arguments
    stream = stream_for(*arrays)
    new = arrays[0].new_empty
    device = current()
    described = [a if a is None else (a.shape, a.stride(), a.dtype) for a in arrays]
    known = _known(operation, option, device.limits, *described)
    if known and known[0].is_stale():
        known.clear()

    def launches() -> None:
        this_thread.allocator = needs.allocator(tensors) if needs else _logging_allocator(made, new)
        results[:] = operation(*(a if a is None else tensor_view(a) for a in arrays), option)

    if needs := known[0] if known else None:
        *results, scratch = tensors = [new(shape, dtype=dtype) for shape, dtype in needs.tensors]
        key = needs, *[a if a is None else a.data_ptr() for a in (*arrays, *tensors)]
        run_on_stream(
            stream,
            lambda shape, dtype: View(scratch.data_ptr(), shape, dtype, None, scratch),
            device.replay,
            key,
            launches,
        )
    else:
        results = []
        workspace: list[View] = []
        made: list[View] = []
        with track_reads() as sources:
            run_on_stream(
                stream, _logging_allocator(workspace, new), device.replay, object(), launches
            )
        known.append(_Needs(workspace, made, results, sources.built))
    return tuple(results)


_INPUTS = "Tensor x, Tensor w_ih, Tensor w_hh, Tensor bias, Tensor? h0, Tensor? c0, Tensor? lengths"
_SIX = f"({', '.join(['Tensor'] * 6)})"


def _forward(*arguments: Any) -> Any:
    *arrays, lengths, reverse = arguments
    *results, state = gpukit.lstm(*arrays, lengths=lengths, reverse=reverse)
    return *results, *kept_by(state)


def _described(x: Any, w_ih: Any, w_hh: Any, *_: Any) -> Any:
    time, batch, _ = x.shape
    hidden = w_hh.shape[1]
    shapes = [(time, batch, hidden), (batch, hidden), (batch, hidden), (time, batch, 4 * hidden)]
    steps = (time + 1, batch, hidden)
    real = torch.promote_types(x.dtype, torch.float32)
    return *(like(x, shape) for shape in shapes), like(x, steps), like(x, steps, dtype=real)


def _gradients(dy: Any, dh: Any, dc: Any, *arguments: Any) -> Any:
    """h0 and c0 are given only so that autograd knows that the gradients depend on them."""
    x, w_ih, w_hh, bias, _, _, lengths, *kept, reverse = arguments
    state = state_from(reverse, [x, w_ih, w_hh, bias, lengths], kept)
    return tuple(gpukit.lstm_backward(dy, state, dh, dc))


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.reverse = inputs[-1]
    ctx.save_for_backward(*inputs[:-1], *output[3:])
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)  # Otherwise the saved state would get gradients of zeros.


def _backward(ctx: Any, dy: Any, dh: Any, dc: Any, *_: Any) -> Any:
    saved = ctx.saved_tensors
    dy = torch.zeros_like(saved[-2][1:]) if dy is None else dy
    found = _lstm_backward(dy, dh, dc, *saved, ctx.reverse)
    pairs = zip(found, ctx.needs_input_grad, strict=False)
    return *(gradient if needed else None for gradient, needed in pairs), None, None


_lstm_backward = operator(
    f"lstm_backward(Tensor dy, Tensor? dh, Tensor? dc, {_INPUTS},"
    f" Tensor gates, Tensor hs, Tensor cs, bool reverse) -> {_SIX}",
    functools.partial(_replayed, _gradients),
    lambda dy, dh, dc, *given: (*map(like, given[:4]), *(like(dy, dy.shape[1:]) for _ in "hc")),
)
_lstm = operator(
    f"lstm({_INPUTS}, bool reverse) -> {_SIX}",
    functools.partial(_replayed, _forward),
    _described,
    _keep,
    _backward,
)


def lstm(
    x: Any,
    w_ih: Any,
    w_hh: Any,
    bias: Any,
    h0: Any = None,
    c0: Any = None,
    *,
    lengths: Any = None,
    reverse: bool = False,
) -> tuple[Any, Any, Any]:
    """Run ``gpukit.lstm`` and return ``y``, ``h`` and ``c``. ``bias`` is PyTorch's two added up."""
    tensors = [x.contiguous(), w_ih, w_hh, bias, h0, c0]
    if torch.is_autocast_enabled(place := "cuda" if x.is_cuda else "cpu"):
        tensors = autocast(torch.get_autocast_dtype(place), *tensors)
    ends = None if lengths is None else as_int32(lengths, x)
    return _lstm(*tensors, ends, bool(reverse))[:3]


_in_graphs: list[Any] = []  # These are kept, since a graph reads them whenever it is replayed.


@functools.lru_cache(maxsize=64)
def _unpacking(batch_sizes: tuple[int, ...], device: Any) -> tuple[Any, Any]:
    """Return where each packed row lies in the padded array, and each sequence's length."""
    with torch.inference_mode(False):
        sizes = torch.tensor(batch_sizes, device="cpu")
        inside = torch.arange(batch_sizes[0], device="cpu") < sizes[:, None]
        rows = inside.flatten().nonzero()[:, 0]
        lengths = inside.sum(0, dtype=torch.int32)
        return rows.to(device), lengths.to(device)


class LSTM(torch.nn.Module):
    """An LSTM with the constructor, the results and the parameter names of ``torch.nn.LSTM``.

    It is no subclass of that, which torch.compile refuses to enter.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if proj_size:
            raise NotImplementedError("gpukit's LSTM has no proj_size")
        super().__init__()
        options = num_layers, bias, batch_first, dropout, bidirectional
        theirs = torch.nn.LSTM(input_size, hidden_size, *options, device=device, dtype=dtype)
        for name in theirs.__constants__:
            setattr(self, name, getattr(theirs, name))
        for name, parameter in theirs.named_parameters():  # Each gets memory of its own.
            self.register_parameter(name, torch.nn.Parameter(parameter.detach().clone()))

    extra_repr = torch.nn.RNNBase.extra_repr
    reset_parameters = torch.nn.RNNBase.reset_parameters

    @property
    def all_weights(self) -> list[list[Any]]:
        """As in PyTorch, this lists the parameters of each layer and direction."""
        parameters = list(self.parameters(recurse=False))
        each = 4 if self.bias else 2
        return [parameters[first : first + each] for first in range(0, len(parameters), each)]

    def flatten_parameters(self) -> None:
        """Do nothing, since only cuDNN needs flat parameters."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, tuple[Any, Any]]:
        if isinstance(input, PackedSequence):
            return self._packed(input, hx)
        if input.dim() == 2:  # one sequence
            y, final = self._layers(input[:, None], hx and [each[:, None] for each in hx], None)
            return y[:, 0], (final[0][:, 0], final[1][:, 0])
        y, final = self._layers(input.transpose(0, 1) if self.batch_first else input, hx, None)
        return y.transpose(0, 1) if self.batch_first else y, final

    def _packed(self, input: Any, hx: Any) -> tuple[Any, tuple[Any, Any]]:
        data, sizes, order, back = input
        rows, lengths = layout = _unpacking(tuple(sizes.tolist()), data.device)
        _in_graphs.extend(layout * capturing(data))
        padded = data.new_zeros(len(sizes) * len(lengths), data.shape[1]).index_copy(0, rows, data)
        if hx and order is not None:
            hx = [each.index_select(1, order) for each in hx]
        y, (h, c) = self._layers(padded.view(len(sizes), len(lengths), -1), hx, lengths)
        final = (h, c) if back is None else (h.index_select(1, back), c.index_select(1, back))
        return PackedSequence(y.flatten(0, 1).index_select(0, rows), sizes, order, back), final

    def _layers(self, x: Any, hx: Any, lengths: Any) -> tuple[Any, tuple[Any, Any]]:
        suffixes = ["", "_reverse"][: 1 + self.bidirectional]
        finals: list[Any] = []
        if x.dim() != 3 or x.shape[2] != self.input_size:
            raise ValueError(f"input must have 2 or 3 axes, the last of {self.input_size}")
        shape = (self.num_layers * len(suffixes), x.shape[1], self.hidden_size)
        if hx is not None and [each.shape for each in hx] != [shape, shape]:
            raise ValueError(f"hx must be two tensors of shape {shape}")
        for layer in range(self.num_layers):
            if layer and self.dropout:
                x = torch.nn.functional.dropout(x, self.dropout, self.training)
            outputs = []
            for suffix in suffixes:
                start = [each[len(finals)] for each in hx or ()]
                weights = self._weights(f"l{layer}{suffix}")
                y, h, c = lstm(x, *weights, *start, lengths=lengths, reverse=bool(suffix))
                outputs.append(y)
                finals.append((h, c))
            x = torch.cat(outputs, 2) if self.bidirectional else outputs[0]
        return x, (torch.stack([h for h, _ in finals]), torch.stack([c for _, c in finals]))

    def _weights(self, which: str) -> tuple[Any, Any, Any]:
        w_ih = getattr(self, f"weight_ih_{which}")
        w_hh = getattr(self, f"weight_hh_{which}")
        if not self.bias:
            return w_ih, w_hh, w_hh.new_zeros(len(w_hh))
        return w_ih, w_hh, getattr(self, f"bias_ih_{which}") + getattr(self, f"bias_hh_{which}")
