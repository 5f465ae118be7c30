"""Every kernel compiles for every supported GPU, as the planner would configure it there."""

import pytest

import gpukit
from gpukit import files
from gpukit.backends import emulator
from gpukit.device import current, source
from gpukit.device.interface import Limits
from tests.helpers import DTYPES

nvrtc = pytest.importorskip("gpukit.backends.cuda.nvrtc")

ARCHITECTURES = {
    "sm_75": Limits(multiprocessors=40, resident_threads=1024),
    "sm_80": Limits(multiprocessors=108),
    "sm_90": Limits(multiprocessors=132, cluster=16, shared_bytes=227 * 1024),
    "sm_120": Limits(multiprocessors=170, resident_threads=1536, cluster=8, shared_bytes=99 * 1024),
}


class Compiler(emulator.Emulator):
    """A device that compiles for a GPU and launches nothing."""

    def __init__(self, architecture):
        self.architecture, self.limits, self.read = architecture, ARCHITECTURES[architecture], set()

    def load(self, text):
        self.read |= set(text.read)
        self.binary = nvrtc.compile_cubin(text, self.architecture)[1]
        return self

    def launch(self, geometry, arguments):
        pass

    def resources(self, geometry):
        return {}

    def capacity(self, geometry):
        return self.limits.multiprocessors

    def copy(self, *arguments):
        pass

    def gemm(self, *arguments):
        pass

    def allocate(self, shape, dtype, pooled=True):
        array = super().allocate((1,), dtype)
        array.shape, array.strides = shape, None
        return array


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles(architecture):
    with current.using(Compiler(architecture)) as device:
        for dtype, shape in zip(
            DTYPES * 2,
            [(9, 50_257, 1), (9, 1000, 1000), (2, 10**7, 1), (9, 10**5, 64), (9999, 1000, 1)],
            strict=False,
        ):
            x = gpukit.empty(shape, dtype)
            gpukit.softmax_backward(x, gpukit.softmax(x, 1), 1)
        x = gpukit.random((4, 5, 6), "bfloat16")
        gpukit.softmax(x, (0, 2), variant="composed")
        for variant, pieces in [("per_row", 3), ("per_output", 3), ("tuned", 3), ("tuned", 100)]:
            best, which = gpukit.maxout(gpukit.empty((10**6, pieces), "float16"), variant=variant)
            gpukit.maxout_backward(best, which, pieces, variant=variant)
        for dtype, length in [
            ("float32", 81_920),
            ("float32", 327_680),
            ("bfloat16", 4096),
            ("float64", 10**6),
        ]:
            x, weight = gpukit.empty((8192, length), dtype), gpukit.empty(length, dtype)
            gpukit.layernorm_backward(gpukit.layernorm(x, weight, weight), x, weight)
        gpukit.layernorm(x, variant="block_per_row")
        for dtype, hidden in [("float16", 32), ("float64", 128), ("float32", 1024)]:
            x, weight = (
                gpukit.empty((2, 16, hidden), dtype),
                gpukit.empty((4 * hidden, hidden), dtype),
            )
            y, _, _, state = gpukit.lstm(x, weight, weight, gpukit.empty(4 * hidden, dtype))
            gpukit.lstm_backward(y, state)
        for dtype, count in [("float32", 46), ("float64", 1024)]:
            scores, matrix = gpukit.empty((2, 3, count), dtype), gpukit.empty((count, count), dtype)
            path = gpukit.crf_decode(scores, matrix).tags
            gpukit.crf_backward(gpukit.crf_loss(scores, path, matrix).state)
        for file, sizes in [
            ("embed", {"FEATURES": 8, "WIDTH": 32, "EMBEDDED": 229}),
            ("adam", {"TENSORS": 45}),
            ("note_loss", {}),
        ]:
            device.load(source.assemble(files.KERNELS / "tagger" / f"{file}.cu", file, sizes))
        device.load(source.assemble(files.KERNELS / "template" / "experiment.cu", "after", {}))
        for file, name in [
            ("timer", "gate"),
            ("copy", "copy"),
            ("empty", "nothing"),
            ("fingerprint",) * 2,
        ]:
            path = files.KERNELS / "measure" / f"{file}.cu"
            device.load(source.assemble(path, name, {"WORD": "short"}))
    missed = {path.name for path in set(files.KERNELS.rglob("*.cu*")) - device.read}
    assert missed == (set() if device.limits.cluster > 1 else {"tuned_long.cu"})
