"""What holds for every operation."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import gpukit
from gpukit import reference
from gpukit.device.transfer import to_host
from gpukit.device.watch import watching
from tests.helpers import assert_close, normal

# Each takes gpukit or its reference, and one array.
OPERATIONS = {
    "softmax": lambda ops, x: ops.softmax(x, 0),
    "softmax_backward": lambda ops, x: ops.softmax_backward(x, x),
    "maxout": lambda ops, x: ops.maxout(x).best,
    "maxout_backward": lambda ops, x: ops.maxout_backward(x, np.ones(x.shape, "int32"), 2),
    "layernorm": lambda ops, x: ops.layernorm(x, x[0], x[1]),
    "layernorm_backward": lambda ops, x: ops.layernorm_backward(x, x, x[0]).dx,
}
LAYOUTS = {
    "transposed": lambda x: x.transpose((1, 0)),
    "sliced": lambda x: x[::2, 2:10],
    "reversed": lambda x: x[::-1],
    "misaligned": lambda x: x.reshape(-1)[1:97].reshape(8, 12),
}


class Foreign:
    """An array of another library: nothing but the interface."""

    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (array.ptr, False),
            **changes,
        }


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OPERATIONS)
def test_any_layout_on_the_host_or_the_device(name, layout):
    operation, arrange, x = OPERATIONS[name], LAYOUTS[layout], normal((12, 12))
    expected = operation(reference, arrange(x))
    assert_close(operation(gpukit, arrange(x)), expected)
    assert_close(operation(gpukit, arrange(gpukit.to_device(x))).get(), expected)


@pytest.mark.parametrize("name", OPERATIONS)
def test_fortran_broadcast_and_byte_swapped_host_arrays(name):
    x = normal((12, 12))
    for array in (np.asfortranarray(x), np.broadcast_to(x[0], x.shape), x.astype(">f4")):
        assert_close(OPERATIONS[name](gpukit, array), OPERATIONS[name](reference, array))


def test_foreign_arrays_broadcast_or_off_their_element_boundary():
    x = normal((12, 12))
    broadcast = Foreign(gpukit.to_device(x), strides=(0, 4))
    assert_close(gpukit.softmax(broadcast).get(), reference.softmax(x[[0] * 12]))
    raw = gpukit.to_device(np.frombuffer(b"\0" + x.tobytes(), np.uint8))
    shifted = Foreign(raw, data=(raw.ptr + 1, False), shape=x.shape, typestr="<f4")
    gpukit.softmax(shifted, out=shifted)
    assert_close(to_host(shifted), reference.softmax(x))


def test_empty_arrays():
    none = np.zeros((0, 3), "float32")
    assert gpukit.softmax(none, 0).shape == gpukit.softmax(none, 1).shape == (0, 3)
    assert gpukit.softmax(gpukit.to_device(none)).shape == (0, 3)
    assert gpukit.softmax(np.zeros((2, 3, 0)), (0, 2)).shape == (2, 3, 0)
    assert gpukit.maxout(none).which.shape == (0,)
    assert gpukit.maxout_backward(none, none.astype("int32"), 2).shape == (0, 3, 2)
    assert gpukit.layernorm(none).shape == gpukit.layernorm(none.T).shape[::-1] == (0, 3)
    assert gpukit.layernorm_backward(none, none).dweight.tolist() == [0, 0, 0]


@pytest.mark.parametrize("variant", ["tuned", "composed"])
def test_out_of_every_kind(variant):
    x = normal((12, 12))
    expected = reference.softmax(x)
    host = x.copy()
    assert gpukit.softmax(host, out=host, variant=variant) is host
    assert_close(host, expected)

    both = gpukit.to_device(np.vstack([x, x]))
    gpukit.softmax(both[:12], out=both[6:18], variant=variant)  # overlapping, but not the same
    assert_close(both.get()[6:18], expected)

    same = gpukit.to_device(x)
    gpukit.softmax(same, out=same.transpose((1, 0)), variant=variant)
    assert_close(same.get().T, expected)

    dy = gpukit.to_device(x)
    gpukit.softmax_backward(dy, host, out=dy, variant=variant)
    assert_close(dy.get(), reference.softmax_backward(x, host))


X, WHICH = np.ones((2, 3), "float32"), np.zeros((2, 3), "int32")


@pytest.mark.parametrize(
    ("call", "error", "names"),
    [
        (lambda: gpukit.softmax(WHICH), TypeError, "x"),
        (lambda: gpukit.softmax("text"), TypeError, "x"),
        (lambda: gpukit.softmax([[1.0], [1.0, 2.0]]), TypeError, "x"),
        (lambda: gpukit.softmax(X, 2), ValueError, "axis"),
        (lambda: gpukit.softmax(X, (1, -1)), ValueError, "axis"),
        (lambda: gpukit.softmax(X, 1.0), TypeError, "axis"),
        (lambda: gpukit.softmax(X, variant="fast"), ValueError, "variant"),
        (lambda: gpukit.softmax(X, out=X.T), ValueError, "out"),
        (lambda: gpukit.softmax(X, out=X.astype(float)), TypeError, "out"),
        (lambda: gpukit.softmax(X, out=np.broadcast_to(X[0], X.shape)), ValueError, "out"),
        (lambda: gpukit.softmax_backward(X[:1], X), ValueError, "dy"),
        (lambda: gpukit.softmax_backward(X.astype(float), X), TypeError, "dy"),
        (lambda: gpukit.maxout(WHICH), TypeError, "x"),
        (lambda: gpukit.maxout(X[:, :0]), ValueError, "x"),
        (lambda: gpukit.maxout_backward(X, X, 3), TypeError, "which"),
        (lambda: gpukit.maxout_backward(X, WHICH.T, 3), ValueError, "which"),
        (lambda: gpukit.maxout_backward(X, WHICH, 0), ValueError, "pieces"),
        (lambda: gpukit.maxout_backward(X, WHICH, 3, out=X), ValueError, "out"),
        (lambda: gpukit.layernorm(X, X), ValueError, "weight"),
        (lambda: gpukit.layernorm(X, None, X[0].astype(float)), TypeError, "bias"),
        (lambda: gpukit.layernorm(X, axis=(0, 1)), TypeError, "axis"),
        (lambda: gpukit.layernorm(X, eps=-1), ValueError, "eps"),
        (lambda: gpukit.layernorm(X, eps=np.nan), ValueError, "eps"),
        (lambda: gpukit.layernorm(X, block_size=100), ValueError, "block_size"),
        (lambda: gpukit.layernorm(X, block_size="best"), ValueError, "block_size"),
        (lambda: gpukit.layernorm_backward(X.T, X), ValueError, "dy"),
    ],
)
def test_bad_arguments_are_named_before_any_launch(call, error, names):
    with watching() as watch, pytest.raises(error, match=f"^{names} "):
        call()
    assert not watch.launches and not watch.peak


def test_too_large_gives_bytes_needed_and_free():
    huge = Foreign(gpukit.empty(1), shape=(2**20, 2**20), strides=(0, 0))
    with pytest.raises(
        gpukit.OutOfMemoryError, match=r"4,398,046,511,104 bytes needed, [\d,]+ free"
    ):
        gpukit.softmax(huge)


# Libraries load slowly here, so that the threads meet in whatever is set up on first use.
FIRST_CALLS = """
import sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from gpukit import softmax
from gpukit.device.current import current

def work(_):
    together.wait()
    return softmax(np.ones((3, 8), "float32"))

current()
together = threading.Barrier(8)
sys.addaudithook(lambda event, _: event == "ctypes.dlopen" and time.sleep(0.1))
with ThreadPoolExecutor(8) as threads:
    assert (np.stack(list(threads.map(work, range(8)))) == 0.125).all()
"""


def test_a_process_s_first_calls_may_come_from_several_threads():
    run = subprocess.run([sys.executable, "-c", FIRST_CALLS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_several_threads_at_once():
    inputs, results = [normal((12, 12), seed=seed) for seed in range(4)], {}

    def work(n):
        results[n] = [gpukit.softmax(inputs[n]) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for n, x in enumerate(inputs):
        assert_close(np.stack(results[n]), np.stack([reference.softmax(x)] * 20))
