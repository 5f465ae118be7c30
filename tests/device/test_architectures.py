"""Every kernel compiles for every supported GPU, as the planner would configure it there.

Each file of tests/ops reaches its operation's kernels in a function `launch_every_kernel`.
"""

from importlib import import_module

import pytest

from gpukit import files
from gpukit.device import current, emulator, source
from gpukit.device.interface import Limits

nvrtc = pytest.importorskip("gpukit.device.cuda.nvrtc")

ARCHITECTURES = {
    "sm_75": Limits(multiprocessors=40, resident_threads=1024),
    "sm_80": Limits(multiprocessors=108, shared_bytes=163 * 1024),
    "sm_90": Limits(multiprocessors=132, cluster=16, shared_bytes=227 * 1024),
    "sm_120": Limits(multiprocessors=170, resident_threads=1536, cluster=8, shared_bytes=99 * 1024),
}


class Compiler(emulator.Emulator):
    """A device that compiles for a GPU and launches nothing."""

    def __init__(self, architecture):
        self.architecture, self.read = architecture, set()
        features = {"tensor_cores": architecture != "sm_75", "cooperative": True}
        self.limits = ARCHITECTURES[architecture]._replace(**features)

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

    fill = copy

    def gemm(self, *arguments):
        pass

    def allocate(self, shape, dtype, pooled=True):
        array = super().allocate((1,), dtype)
        array.shape, array.strides = shape, None
        return array


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles(architecture, monkeypatch):
    monkeypatch.setattr(current, "_device", device := Compiler(architecture))
    for path in (files.ROOT / "tests" / "ops").glob("test_*.py"):
        getattr(import_module(f"tests.ops.{path.stem}"), "launch_every_kernel", lambda: None)()
    for file, name, sizes in [
        ("tagger/embed", "embed", {"FEATURES": 8, "WIDTH": 32, "EMBEDDED": 229}),
        ("tagger/adam", "adam", {"TENSORS": 45}),
        ("tagger/note_loss", "note_loss", {}),
        ("template/experiment", "after", {}),
        ("measure/timer", "gate", {}),
        ("measure/copy", "copy", {}),
        ("measure/column_sums", "column_sums", {"T": "Half"}),
        ("measure/empty", "nothing", {}),
        ("measure/spoil_shared", "spoil_shared", {}),
        ("measure/scale", "scale", {"T": "Half"}),
        ("measure/compare", "compare", {"EXPECTED": "double", "FOUND": "BFloat", "WHOLE": 0}),
        ("measure/fingerprint", "fingerprint", {"WORD": "short"}),
    ]:
        device.load(source.assemble(files.KERNELS / f"{file}.cu", name, sizes))
    missed = {path.name for path in set(files.KERNELS.rglob("*.cu*")) - device.read}
    since_hopper = {"tuned_long.cu", "ring_backward.cu", "ring.cuh", "mailbox.cuh"}
    assert missed == (set() if device.limits.since_hopper else since_hopper)
