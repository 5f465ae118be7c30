"""What swapping PyTorch's layers for ours does, by the wall clock.

    python benchmarks/layers.py

Needs a GPU and the `peers` extra. Each line is our time over the other's, and its target.
The exit status is 1 if one is missed.
"""

import copy
import functools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

import gpukit
import gpukit.torch
from gpukit.device.watch import watching

Work = Callable[[], Any]
Row = tuple[str, Work, Work, float]  # what, ours, the other, and the most that the ratio may be


def microseconds(works: list[Work], calls: int = 20, rounds: int = 9) -> np.ndarray:
    """For each call when they come back to back, as in a training loop. Rounds are interleaved."""
    taken = np.empty((rounds + 1, len(works)))
    for place in np.ndindex(taken.shape):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            works[place[1]]()
        torch.cuda.synchronize()
        taken[place] = 1e6 * (time.perf_counter() - began) / calls
    return np.median(taken[1:], axis=0)


def training(module: Any, x: Any) -> Work:
    def step() -> Any:
        y = module(x)
        y = y[0] if isinstance(y, tuple) else y
        y = y.data if isinstance(y, torch.nn.utils.rnn.PackedSequence) else y
        return torch.autograd.grad(y, list(module.parameters()), y)

    return step


def from_a_graph(step: Work) -> Work:
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def norms() -> Iterator[Row]:
    from liger_kernel.transformers import LigerLayerNorm

    x = torch.randn(4096, 768, requires_grad=True)
    ours, stock, liger = gpukit.torch.LayerNorm(768), torch.nn.LayerNorm(768), LigerLayerNorm(768)
    for name, other, forward, both in [("PyTorch", stock, 2, 1.6), ("Liger", liger, 1, 1)]:
        yield f"layer norm over {name}", lambda: ours(x), functools.partial(other, x), forward
        yield "  with backward", training(ours, x), training(other, x), both
    small = torch.randn(64, 256)
    yield "plain softmax", lambda: gpukit.softmax(small), lambda: small.softmax(-1), 1.5


def transformer() -> Iterator[Row]:
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    stock = torch.nn.Sequential(*(copy.deepcopy(layer) for _ in range(4)))
    ours, x = copy.deepcopy(stock), torch.randn(32, 128, 256)
    for each in ours:
        each.norm1, each.norm2 = gpukit.torch.LayerNorm(256), gpukit.torch.LayerNorm(256)
    steps = training(ours, x), training(stock, x)
    yield "transformer", *steps, 1.1
    yield "  from a graph", from_a_graph(steps[0]), from_a_graph(steps[1]), 1


def bilstms() -> Iterator[Row]:
    for batch, steps, units in [(32, 50, 128), (64, 100, 256)]:
        kinds, x = (gpukit.torch.LSTM, torch.nn.LSTM), torch.randn(steps, batch, units)
        ours, stock = (kind(units, units, 2, bidirectional=True) for kind in kinds)
        lengths = torch.linspace(steps, steps // 4, batch, device="cpu").long()
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths)
        for name, given in {f"BiLSTM of {units} units": x, "  packed": packed}.items():
            yield name, training(ours, given), training(stock, given), 1 / 1.5


def compilations(sizes: Iterable[int], call: Callable[[int], Any]) -> int:
    """The distinct kernels that these calls launch."""
    with watching() as watch:
        for size in sizes:
            call(size)
    return len({function for _, function, _ in watch.launches})


def varying() -> Iterator[tuple[str, int, int]]:
    lengths = np.random.default_rng(0).choice(np.arange(1, 4097), 200, replace=False).tolist()
    x, layer = torch.randn(256 * 4096, device="cuda"), gpukit.torch.LSTM(128, 128).cuda()
    made = compilations(lengths, lambda n: gpukit.softmax(x[: 256 * n].view(256, n)))
    yield "200 softmax lengths", made, 20
    made = compilations(range(1, 65), lambda n: training(layer, x[: 2560 * n].view(20, n, 128))())
    yield "64 LSTM batch sizes", made, 8


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.device("cuda"):  # left before timing, since it slows every call of PyTorch's
        rows = [*norms(), *transformer(), *bilstms()]
    met = True
    print(f"On {torch.cuda.get_device_name()}:")
    for what, one, other, most in rows:
        mine, theirs = microseconds([one, other])
        met &= mine <= most * theirs
        print(f"{what:<28}{mine:9.0f} µs /{theirs:9.0f} = {mine / theirs:.2f} (at most {most:.2f})")
    for what, count, allowed in varying():
        met &= count <= allowed
        print(f"{what:<28}{count:9} compilations (at most {allowed})")
    sys.exit(0 if met else 1)
