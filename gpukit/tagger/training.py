"""Training the tagger with Adam: on the CPU alone, or on the GPU with any variant of the CRF."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import gpukit
from gpukit.device import transfer
from gpukit.device.arrays import view_of
from gpukit.tagger import cpu, gpu, model
from gpukit.tagger.corpus import FEATURES, Batch, Vocabulary

CPU_ONLY = "CPU only"
GRAPH = "tuned, from a graph"


class Trainer:
    """``way`` is a variant of the CRF, ``CPU_ONLY`` or ``GRAPH``.

    The rate rises over the first twentieth of ``steps`` and then falls to nothing.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        way: str,
        steps: int,
        rate: float,
        sizes: model.Sizes,
        seed: int = 0,
    ) -> None:
        self._way = way
        self._steps = steps
        self._rate = rate
        self._taken = 0
        self._variant = {CPU_ONLY: "per_sequence", GRAPH: "tuned"}.get(way, way)
        self._place: Callable[[Any], Any] = np.asarray if way == CPU_ONLY else gpukit.to_device
        start = model.initial_weights(vocabulary.size, len(vocabulary.labels), sizes, seed)
        self.weights = {name: self._place(value) for name, value in start.items()}
        self._moments = {
            n: self._place(np.zeros((2, *v.shape), np.float32)) for n, v in start.items()
        }
        self._history: Any = self._place(np.zeros(steps, np.float32))
        self._ready: dict[tuple[int, ...], tuple[Any, Callable[[], Any]]] = {}

    def step(self, batch: Batch) -> Any:
        """Queue one update, and give each sequence's loss without waiting for it."""
        number = min(self._taken, self._steps - 1)
        self._taken += 1
        schedule = min(20 * (number + 1) / self._steps, 1 - number / self._steps)
        rate = self._rate * schedule * (1 - 0.999**self._taken) ** 0.5 / (1 - 0.9**self._taken)
        if self._way == CPU_ONLY:
            loss, gradients = model.gradients(cpu, self.weights, *batch, self._variant)
            cpu.adam(self.weights, gradients, self._moments, rate)
            self._history[number] = loss.sum()
            return loss
        inbox, update = self._prepare(batch)
        with gpukit.span("send the batch"):
            extras = np.array([number, np.float32(rate).view(np.int32)], np.int32)
            inbox.set(np.concatenate([*(array.ravel() for array in batch), extras]))
        return update()

    def _prepare(self, batch: Batch) -> tuple[Any, Callable[[], Any]]:
        """Return the buffer that batches of this shape are sent to, and the work that reads it."""
        time, size = shape = batch.tags.shape
        if shape not in self._ready:
            ends = np.cumsum([0, time * size * FEATURES, time * size, size, 1, 1]).tolist()
            inbox = gpukit.to_device(np.zeros(ends[-1], np.int32))
            features, tags, lengths, number, rate = (
                inbox[a:b] for a, b in itertools.pairwise(ends)
            )
            arrays = Batch(
                features.reshape(time, size, FEATURES), tags.reshape(time, size), lengths
            )
            update: Callable[[], Any] = functools.partial(self._update, arrays, number, rate)
            if self._way == GRAPH:
                update = self._captured(update)
            self._ready[shape] = inbox, update
        return self._ready[shape]

    def _update(self, batch: Batch, number: Any, rate: Any) -> Any:
        loss, gradients = model.gradients(gpu, self.weights, *batch, self._variant)
        gpu.adam(self.weights, gradients, self._moments, rate)
        gpu.note_loss(loss, number, self._history)
        return loss

    @functools.cached_property
    def _stand_ins(self) -> tuple[Any, Any, Any]:
        weights, moments = (
            {name: self._place(np.zeros(array.shape, np.float32)) for name, array in each.items()}
            for each in (self.weights, self._moments)
        )
        return weights, moments, self._place(np.zeros(1, np.float32))

    def _captured(self, update: Callable[[], Any]) -> Callable[[], Any]:
        """A graph needs its work run once beforehand, and that must not count as training."""
        kept = self.weights, self._moments, self._history

        def warm_up() -> None:
            self.weights, self._moments, self._history = self._stand_ins
            try:
                update()
            finally:
                self.weights, self._moments, self._history = kept

        graph = gpukit.Graph(update, warm_up=warm_up)
        return lambda: _copy_of(graph())  # The next replay overwrites the graph's own result.

    def losses(self) -> np.ndarray:
        """Return the summed loss of each step so far."""
        history = self._history if self._way == CPU_ONLY else self._history.get()
        return np.array(history[: self._taken])


def _copy_of(array: Any) -> Any:
    copy = gpukit.empty(array.shape, array.dtype)
    transfer.copy(view_of(array, "array"), view_of(copy, "copy", writes=True))
    return copy
