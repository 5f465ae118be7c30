"""The discussion's model, written once for both processors: ``ops`` is ``cpu`` or ``gpu``.

Embedded features are projected and summed. Each LSTM is fed a projection of the previous layer's
input and output, and directions alternate. One more such projection gives the CRF's emissions.
"""

from typing import Any, NamedTuple

import numpy as np

import gpukit

WIDTH = 32
MARK_WIDTH = 5
EMBEDDED = 7 * WIDTH + MARK_WIDTH
Weights = dict[str, Any]


class Sizes(NamedTuple):
    layers: int = 8
    mixed: int = 512
    cells: int = 128


def initial_weights(rows: int, labels: int, sizes: Sizes, seed: int) -> Weights:
    rng = np.random.default_rng(seed)
    layers, mixed, cells = sizes

    def scaled(inputs: int, outputs: int, gain: float = 1) -> np.ndarray:
        return rng.normal(0, gain * inputs**-0.5, (inputs, outputs))

    weights = {"table": rng.normal(0, 0.3, (rows, WIDTH)), "project": scaled(EMBEDDED, mixed)}
    weights["table"][2:4] *= 5  # The mark's five columns must not drown among the words' 224.
    for n in range(layers):
        last = n == layers - 1
        weights[f"w_ih {n}"] = scaled(mixed, 4 * cells).T
        weights[f"w_hh {n}"] = scaled(cells, 4 * cells).T
        weights[f"bias {n}"] = np.repeat([0, 1, 0, 0], cells)
        weights[f"from input {n}"] = scaled(mixed, labels, 0.1) if last else np.eye(mixed)
        weights[f"from output {n}"] = scaled(cells, labels if last else mixed, 0.1 if last else 1)
    weights |= {"transitions": np.zeros((labels, labels))}
    weights |= {"start": np.zeros(labels), "end": np.zeros(labels)}
    return {name: np.ascontiguousarray(value, np.float32) for name, value in weights.items()}


def _layers(weights: Weights) -> range:
    return range(sum(name.startswith("bias") for name in weights))


def emissions_of(ops: Any, weights: Weights, features: Any, lengths: Any) -> tuple[Any, list[Any]]:
    """Return the CRF's input, and what backward needs of the way there."""
    embedded = ops.embed(weights["table"], features)
    mixed = ops.matmul(embedded, weights["project"])
    tape = [embedded]
    for n in _layers(weights):
        recurrent = (weights[f"{name} {n}"] for name in ("w_ih", "w_hh", "bias"))
        y, _, _, state = ops.lstm(mixed, *recurrent, lengths=lengths, reverse=n % 2 == 1)
        tape.append((mixed, y, state))
        mixed = ops.matmul(mixed, weights[f"from input {n}"])
        ops.matmul(y, weights[f"from output {n}"], out=mixed, add=True)
    return mixed, tape


def gradients(
    ops: Any, weights: Weights, features: Any, tags: Any, lengths: Any, variant: str
) -> tuple[Any, Weights]:
    """Return each sequence's loss and their sum's gradient. As the discussion's did, it decodes."""
    emissions, (embedded, *tape) = emissions_of(ops, weights, features, lengths)
    options: dict[str, Any] = {"lengths": lengths, "variant": variant}
    scores = [weights[name] for name in ("transitions", "start", "end")]
    loss, chain = gpukit.crf_loss(emissions, tags, *scores, **options)
    gpukit.crf_decode(emissions, *scores, **options)

    found: Weights = {}
    dmixed, found["transitions"], found["start"], found["end"] = gpukit.crf_backward(chain)
    for n in reversed(_layers(weights)):
        mixed, y, state = tape.pop()
        found[f"from input {n}"] = ops.matmul(mixed, dmixed, transpose_a=True)
        found[f"from output {n}"] = ops.matmul(y, dmixed, transpose_a=True)
        dy = ops.matmul(dmixed, weights[f"from output {n}"], transpose_b=True)
        dx, found[f"w_ih {n}"], found[f"w_hh {n}"], found[f"bias {n}"] = ops.lstm_backward(
            dy, state
        )[:4]
        dmixed = ops.matmul(dmixed, weights[f"from input {n}"], transpose_b=True, out=dx, add=True)
    found["project"] = ops.matmul(embedded, dmixed, transpose_a=True)
    dembedded = ops.matmul(dmixed, weights["project"], transpose_b=True)
    found["table"] = ops.embed_backward(dembedded, features, weights["table"].shape)
    return loss, found
