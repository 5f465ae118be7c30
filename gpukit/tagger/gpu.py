"""The tagger's operations on the GPU: gpukit's own, and the few kernels of kernels/tagger."""

import functools
from typing import Any

import numpy as np

import gpukit
from gpukit import files, lstm, lstm_backward, matmul
from gpukit.tagger.corpus import FEATURES
from gpukit.tagger.model import EMBEDDED, WIDTH, Weights

__all__ = ["adam", "embed", "embed_backward", "lstm", "lstm_backward", "matmul", "note_loss"]


@functools.cache
def _kernel(file: str, name: str, **defines: int) -> gpukit.Kernel:
    return gpukit.Kernel(files.KERNELS / "tagger" / f"{file}.cu", name, **defines)


def _over(array: Any, name: str, *arguments: Any) -> None:
    kernel = _kernel("embed", name, FEATURES=FEATURES, WIDTH=WIDTH, EMBEDDED=EMBEDDED)
    kernel(*arguments, array, array.size, grid=-(-array.size // 256), block=256)


def embed(table: Any, features: Any) -> Any:
    with gpukit.span("embed"):
        embedded = gpukit.empty((*features.shape[:2], EMBEDDED))
        _over(embedded, "embed", table, features)
    return embedded


def embed_backward(dembedded: Any, features: Any, shape: tuple[int, int]) -> Any:
    with gpukit.span("embed_backward"):
        dtable = gpukit.empty(shape)
        _over(dtable, "clear")
        _over(dembedded, "embed_backward", dtable, features)
    return dtable


def adam(weights: Weights, gradients: Weights, moments: Weights, rate: Any) -> None:
    """Update all weights in one launch. ``rate`` is a device array, so that a graph can vary it."""
    with gpukit.span("adam"):
        rows = [(weights[n].ptr, g.ptr, moments[n].ptr, g.size) for n, g in gradients.items()]
        blocks = min(-(-max(row[-1] for row in rows) // 1024), 256)
        kernel = _kernel("adam", "adam", TENSORS=len(rows))
        kernel(np.array(rows, np.uint64), rate, grid=(blocks, len(rows)), block=256)


def note_loss(loss: Any, step: Any, history: Any) -> None:
    with gpukit.span("adam"):
        _kernel("note_loss", "note_loss")(loss, loss.size, step, history, grid=1, block=32)
